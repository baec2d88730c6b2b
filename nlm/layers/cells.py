"""Recurrent cells."""

import torch
from torch import Tensor, nn

from nlm.functional.recurrent.steps import check_nonlinearity, gru_step, lstm_step, rnn_step


class RNNCell(nn.RNNCellBase):
    """`torch.nn.RNNCell` on `rnn_step`, with "sigmoid" as a third nonlinearity.

    `cell(input, hx)` takes (B, D) and (B, H), or (D,) and (H,), and gives the next state. A row
    whose `resets` is true starts from zeros.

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

    def forward(
        self, input: Tensor, hx: Tensor | None = None, resets: Tensor | None = None
    ) -> Tensor:
        return rnn_step(
            input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh,
            nonlinearity=self.nonlinearity, resets=resets,
        )  # fmt: skip


class GRUCell(nn.RNNCellBase):
    """`torch.nn.GRUCell` on `gru_step`. It is called like `RNNCell`.

    >>> GRUCell(8, 32)(torch.randn(4, 8)).shape
    torch.Size([4, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, num_chunks=3, device=device, dtype=dtype)

    def forward(
        self, input: Tensor, hx: Tensor | None = None, resets: Tensor | None = None
    ) -> Tensor:
        return gru_step(
            input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, resets=resets
        )


class LSTMCell(nn.RNNCellBase):
    """`torch.nn.LSTMCell` on `lstm_step`. Its state is a pair (h, c), and c may stay float32.

    >>> cell = LSTMCell(8, 32, dtype=torch.bfloat16)
    >>> state = (torch.zeros(4, 32, dtype=torch.bfloat16), torch.zeros(4, 32))
    >>> [part.dtype for part in cell(torch.ones(4, 8, dtype=torch.bfloat16), state)]
    [torch.bfloat16, torch.float32]
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, num_chunks=4, device=device, dtype=dtype)

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return lstm_step(
            input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, resets=resets
        )
