"""Each cell's formula, on the pre-activations of `kernels/recurrent/cells.py`, and one step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from nlm.common.gemm import acc_dtype
from nlm.fallback.modes import without_autocast
from nlm.kernels.recurrent.operands import CELLS, CellSpec, Step
from nlm.torch_private import transforming

ELMAN = {"tanh": torch.tanh_, "relu": torch.relu_, "sigmoid": torch.sigmoid_}


def _gru(z: Sequence[Tensor], h: Tensor) -> Tensor:
    return torch.lerp((z[2] + z[0].sigmoid() * z[3]).tanh(), h, z[1].sigmoid())


def _lstm(
    z: Sequence[Tensor], c: Tensor, norm: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    c = z[1].sigmoid() * c + z[0].sigmoid() * z[2].tanh()
    return z[3].sigmoid() * norm(c).tanh(), c


FORMULAS: dict[str, Callable[..., Any]] = {
    "tanh": lambda z, h: z[0].tanh(),
    "relu": lambda z, h: z[0].relu(),
    "sigmoid": lambda z, h: z[0].sigmoid(),
    "gru": _gru,
    "lstm": _lstm,
}
# Given a traced cell's parameters, its own function of z and the state.
TRACED_FORMULAS: dict[str, Callable[[Sequence[Tensor]], Callable[..., Sequence[Tensor]]]] = {}


def preactivations(from_input: Tensor, from_state: Tensor, cell: CellSpec) -> Sequence[Tensor]:
    def gates(blocks: Tensor) -> tuple[Tensor, ...]:
        return blocks.unflatten(-1, (cell.gates, blocks.shape[-1] // cell.gates)).unbind(-2)

    if not cell.separate_gates:
        return gates(from_input + from_state)
    left, right, joined = gates(from_input), gates(from_state), cell.gates - cell.separate_gates
    return [*(left[i] + right[i] for i in range(joined)), *left[joined:], *right[joined:]]


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that `dtype` can hold, in the dtype that sums are kept in."""
    return values.to(dtype).to(acc_dtype(dtype))


def step_forward(step: Step, cell: str, dtype: torch.dtype) -> Sequence[Tensor]:
    """A built-in cell's new h, in `dtype`, and any new c, in its own."""
    x, h, cell_states, w_ih, w_hh, b_ih, b_hh, resets, _ = step
    c = cell_states[0] if cell_states else None
    if resets is not None:
        h = h.masked_fill(resets[:, None], 0)
        c = None if c is None else c.masked_fill(resets[:, None], 0)
    if cell in ELMAN:  # `linear` applies autocast by itself
        return [ELMAN[cell](linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh))]
    if x.dtype == dtype == acc_dtype(dtype) and h.shape[1] > 0 and not transforming():
        if cell == "gru":
            return [torch.gru_cell(x, h, w_ih, w_hh, b_ih, b_hh)]
        if cell == "lstm" and c is not None and c.dtype == dtype:
            return torch.lstm_cell(x, (h, c), w_ih, w_hh, b_ih, b_hh)
    with without_autocast(x):
        x, h, w_ih, w_hh = (rounded(tensor, dtype) for tensor in (x, h, w_ih, w_hh))
        from_input = rounded(linear(x, w_ih), dtype) + (0 if b_ih is None else b_ih)
        from_state = linear(h, w_hh) + (0 if b_hh is None else b_hh)
        z = preactivations(from_input, from_state, CELLS[cell])
        if c is None:
            return [FORMULAS[cell](z, h).to(dtype)]
        new_h, new_c = FORMULAS[cell](z, c.to(x.dtype), lambda same: same)
        return new_h.to(dtype), new_c.to(c.dtype)
