"""Recurrent cells."""

from typing import Any

import torch
from torch import Tensor, nn

from nlm.functional.checks import check_flag
from nlm.functional.exporting import NotScriptable, is_exporting
from nlm.functional.recurrent import plain_cpu
from nlm.functional.recurrent.normalised_step import normalised_step
from nlm.functional.recurrent.steps import check_nonlinearity, take_step
from nlm.kernels.recurrent.operands import CELLS
from nlm.layers.recurrent import has_wide_c, initialise

THEIRS: dict[str, Any] = {"tanh": nn.RNNCell, "relu": nn.RNNCell}
THEIRS |= {"gru": nn.GRUCell, "lstm": nn.LSTMCell}


class _Cell(NotScriptable, nn.RNNCellBase):
    layer_norm = False  # for a cell that was converted, or pickled without one

    def __init__(
        self, cell: str, D: int, H: int, bias: bool, layer_norm: bool, **factory: Any
    ) -> None:
        check_flag("layer_norm", layer_norm)
        super().__init__(D, H, bias, CELLS[cell].gates, **factory)
        self.layer_norm = layer_norm
        for name in _norm_names(cell) if layer_norm else ():
            size = H if name.endswith("cell") else CELLS[cell].gates * H
            setattr(self, name, nn.Parameter(torch.empty(size, **factory)))
            initialise(name, getattr(self, name), H)

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            initialise(name, parameter, self.hidden_size)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", layer_norm=True" * self.layer_norm

    def _step(self, cell: str, input: Tensor, hx: Any, resets: Tensor | None) -> Any:
        if self.layer_norm:
            names = ("weight_ih", "weight_hh", *("bias_ih", "bias_hh") * bool(self.bias))
            parameters = {name: getattr(self, name) for name in (*names, *_norm_names(cell))}
            return normalised_step(cell, input, hx, parameters, resets)
        if is_exporting() and resets is None and cell in THEIRS and not has_wide_c(hx):
            return THEIRS[cell].forward(self, input, hx)
        weights = (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        H = self.hidden_size
        state = plain_cpu.step(cell, input, hx, weights, H) if resets is None else None
        return take_step(cell, input, hx, *weights, resets) if state is None else state


def _norm_names(cell: str) -> tuple[str, ...]:
    return ("gain_ih", "gain_hh", *("gain_cell", "shift_cell") * CELLS[cell].cell_states)


class RNNCell(_Cell):
    """`torch.nn.RNNCell` on `rnn_step`, with "sigmoid" as a third nonlinearity.

    `cell(input, hx)` takes (B, D) and (B, H), or (D,) and (H,), and gives the next state. A row
    whose `resets` is not zero starts from zeros. `layer_norm` is as in `LSTM`.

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
        *,
        layer_norm: bool = False,
    ) -> None:
        check_nonlinearity(nonlinearity)
        super().__init__(
            nonlinearity, input_size, hidden_size, bias, layer_norm, device=device, dtype=dtype
        )
        self.nonlinearity = nonlinearity

    def forward(
        self, input: Tensor, hx: Tensor | None = None, resets: Tensor | None = None
    ) -> Tensor:
        check_nonlinearity(self.nonlinearity)
        return self._step(self.nonlinearity, input, hx, resets)


class GRUCell(_Cell):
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
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(
            "gru", input_size, hidden_size, bias, layer_norm, device=device, dtype=dtype
        )

    def forward(
        self, input: Tensor, hx: Tensor | None = None, resets: Tensor | None = None
    ) -> Tensor:
        return self._step("gru", input, hx, resets)


class LSTMCell(_Cell):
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
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(
            "lstm", input_size, hidden_size, bias, layer_norm, device=device, dtype=dtype
        )

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._step("lstm", input, hx, resets)
