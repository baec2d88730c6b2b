"""The commonest calls on a CPU, handed straight to PyTorch's own op.

One token of a small layer takes tens of microseconds, and the general path's checks would add half
as much again. Whatever is not plainly right gives None here, and takes that path.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from nlm.fallback.recurrent import native
from nlm.functional import backends
from nlm.functional.checks import PLAIN
from nlm.kernels.recurrent.operands import CELLS
from nlm.torch_private import profiling, transforming

STEPS: dict[str, Any] = {
    "tanh": torch.rnn_tanh_cell,
    "relu": torch.rnn_relu_cell,
    "gru": torch.gru_cell,
    "lstm": torch.lstm_cell,
}


def _is_plain(x: Any, weight: Tensor, axes: int) -> bool:
    if torch.compiler.is_compiling() or type(x) not in PLAIN or type(weight) not in PLAIN:
        return False
    if not (x.is_cpu and weight.is_cpu):
        return False
    if x.dim() != axes or x.dtype is not weight.dtype or x.numel() == 0 or weight.numel() == 0:
        return False
    usual = backends.setting() in ("auto", "torch") and x.shape[-1] == weight.shape[1]
    return usual and not (torch.is_autocast_enabled("cpu") or transforming() or profiling())


def _is_state(cell: str, hx: Any, x: Tensor, shape: tuple[int, ...]) -> bool:
    if cell == "lstm" and not (type(hx) is tuple and len(hx) == 2):
        return False
    for part in hx if cell == "lstm" else (hx,):
        if not (
            type(part) in PLAIN and part.is_cpu and part.dtype is x.dtype and part.shape == shape
        ):
            return False
    return True


def step(cell: str, x: Any, hx: Any, weights: tuple, H: int) -> Any:
    if cell in STEPS and _is_plain(x, weights[0], 2) and _is_state(cell, hx, x, (x.shape[0], H)):
        return STEPS[cell](x, hx, *weights)
    return None


@functools.lru_cache(maxsize=256)
def _shapes(cell: str, D: int, H: int, layers: int, directions: int, bias: bool) -> list[tuple]:
    rows = CELLS[cell].gates * H
    widths = [D] * directions + [directions * H] * directions * (layers - 1)
    return [s for width in widths for s in ((rows, width), (rows, H), *[(rows,)] * 2 * bias)]


def layers(module: Any, x: Any, hx: Any, weights: list[Tensor]) -> Any:
    """For a module with none of nlm's own options."""
    cell, first = module.cell, module.batch_first
    if not (cell in native.OPS and _is_plain(x, weights[0], 3)) or module.proj_size:
        return None
    if cell == "lstm" and x.itemsize == 2:  # PyTorch's op would round c at every step
        return None
    H, layers, directions = module.hidden_size, module.num_layers, 1 + module.bidirectional
    if [w.shape for w in weights] != _shapes(cell, x.shape[2], H, layers, directions, module.bias):
        return None
    shape = (layers * directions, x.shape[1 - first], H)
    if hx is None:
        zeros = x.new_zeros(shape)
        hx = (zeros, zeros) if cell == "lstm" else zeros
    elif not _is_state(cell, hx, x, shape):
        return None
    output, *state = native.OPS[cell](
        x, hx, weights, module.bias, module.num_layers, module.dropout, module.training,
        module.bidirectional, first,
    )  # fmt: skip
    return output, tuple(state) if cell == "lstm" else state[0]
