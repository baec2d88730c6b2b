"""Recurrent cells."""

import torch
from torch import Tensor, nn

from nlm.functional.recurrent import check_nonlinearity, rnn_step


class RNNCell(nn.RNNCellBase):
    """`torch.nn.RNNCell` on `rnn_step`, with "sigmoid" as a third nonlinearity.

    `cell(input, hx)` takes (B, D) and (B, H), or (D,) and (H,), and gives the next state.

    >>> cell, h = RNNCell(8, 32), None
    >>> for x in torch.randn(10, 4, 8):
    ...     h = cell(x, h)
    >>> h.shape
    torch.Size([4, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, num_chunks=1, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return rnn_step(
            input,
            hx,
            self.weight_ih,
            self.weight_hh,
            self.bias_ih,
            self.bias_hh,
            nonlinearity=self.nonlinearity,
        )
