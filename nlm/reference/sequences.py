"""Recurrent layers as a loop over time, in the dtype of their arguments.

In float64 this is the exact formula. In a narrower dtype it is the loop that people write.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus


class Formula(NamedTuple):
    """A cell that is given as its function. The fields are as in `nlm.Cell`."""

    function: Callable[..., Tensor | Sequence[Tensor]]
    initial: Sequence[float]
    separate_gates: int = 0
    parameters: Sequence[str] = ()


def _slstm(z: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    _, c, n, m = state
    logs = torch.stack([z[0], m - softplus(-z[1], threshold=50)])
    write, keep = (logs - logs.amax(0)).exp()
    c, n = write * z[2].tanh() + keep * c, write + keep * n
    return [z[3].sigmoid() * (c / n), c, n, logs.amax(0)]


SLSTM = Formula(_slstm, (0.0, 0.0, 0.0, -math.inf))


def _dense(blocks: Tensor, H: int) -> Tensor:
    """A recurrent weight that holds only its heads' blocks, with the zeros between them."""
    if blocks.shape[1] == H:
        return blocks
    return torch.cat([torch.block_diag(*gate.split(blocks.shape[1])) for gate in blocks.split(H)])


def _standard(values: Tensor, gain: Tensor | None) -> Tensor:
    if gain is None:
        return values
    variance, mean = torch.var_mean(values, -1, correction=0, keepdim=True)
    return (values - mean) / (variance + 1e-5).sqrt() * gain


def step(cell: str | Formula, x: Tensor, state: list[Tensor], w: dict[str, Tensor]) -> list[Tensor]:
    """The next h and cell states. `w` has the names of a cell's state dict."""
    a = _standard(linear(x, w["weight_ih"]), w.get("gain_ih")) + w.get("bias_ih", 0)
    b = _standard(linear(state[0], w["weight_hh"]), w.get("gain_hh")) + w.get("bias_hh", 0)
    if isinstance(cell, Formula):
        left, right = (side.split(state[0].shape[-1], -1) for side in (a, b))
        joined = len(left) - cell.separate_gates
        z = (*(left[i] + right[i] for i in range(joined)), *left[joined:], *right[joined:])
        new = cell.function(z, tuple(state), **{name: w[name] for name in cell.parameters})
        return [new] if isinstance(new, Tensor) else list(new)
    if cell == "gru":
        (a_r, a_u, a_n), (b_r, b_u, b_n) = a.tensor_split(3, -1), b.tensor_split(3, -1)
        reset, update = (a_r + b_r).sigmoid(), (a_u + b_u).sigmoid()
        return [(1 - update) * (a_n + reset * b_n).tanh() + update * state[0]]
    if cell == "lstm":
        i, f, g, o = (a + b).tensor_split(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * (_standard(c, w.get("gain_cell")) + w.get("shift_cell", 0)).tanh()
        return [linear(h, w["weight_hr"]) if "weight_hr" in w else h, c]
    return [getattr(a + b, cell)()]


def layers(
    cell: str | Formula,
    input: Tensor,
    hx: Tensor,
    cx: Tensor | None = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    batch_first: bool = False,
    zoneout: tuple[float, float] = (0.0, 0.0),
    return_cells: bool = False,
    **parameters: Tensor,
) -> tuple[Tensor, ...]:
    """The output, the final states, and every c. `cx` has the cell states side by side.

    Zoneout takes its mean, as in evaluation.
    """
    initial = cell.initial if isinstance(cell, Formula) else (0.0, 0.0)
    given = [hx] if cx is None else [hx, *cx.tensor_split(len(initial) - 1, -1)]
    if batch_first:
        input, resets = input.transpose(0, 1), None if resets is None else resets.T
    T, B = input.shape[:2]
    times = torch.arange(T, device=input.device)[:, None].expand(T, B)
    real = (times < (T if lengths is None else lengths))[..., None]
    # The boundary before each token. There is none in a row's padding, or after its last step.
    starts = real.new_zeros(T + 1, B, 1)
    if resets is not None:
        starts[:T] = resets[..., None] & real
    directions = ["", "_reverse"][: 1 + ("weight_ih_l0_reverse" in parameters)]
    finals: list[list[Tensor]] = []
    cells = []
    for layer in itertools.takewhile(lambda n: f"weight_ih_l{n}" in parameters, itertools.count()):
        tokens, histories = input.where(real, 0).unbind(), []
        for reverse, suffix in enumerate(f"_l{layer}{each}" for each in directions):
            w = {n.removesuffix(suffix): t for n, t in parameters.items() if n.endswith(suffix)}
            w["weight_hh"] = _dense(w["weight_hh"], hx.shape[-1])
            state = [part[len(finals)] for part in given]
            history = {}
            for t in range(T)[:: -1 if reverse else 1]:
                start = starts[t + reverse]
                old = [a.masked_fill(start, b) for a, b in zip(state, initial, strict=False)]
                new = step(cell, tokens[t], old, w)
                for i, p in enumerate(zoneout[: len(new)]):
                    new[i] = p * old[i] + (1 - p) * new[i] if p else new[i]
                state = [a.where(real[t], b) for a, b in zip(new, state, strict=True)]
                history[t] = [part.where(real[t], 0) for part in new]
            finals.append(state)
            by_part = zip(*(history[t] for t in range(T)), strict=True)
            histories.append([torch.stack(steps) for steps in by_part])
        input, *c = (torch.cat(parts, -1) for parts in zip(*histories, strict=True))
        cells += c
    output, *every_c = [input, torch.stack(cells)] if return_cells else [input]
    if batch_first:
        output, every_c = output.transpose(0, 1), [c.transpose(1, 2) for c in every_c]
    return output, *(torch.stack(parts) for parts in zip(*finals, strict=True)), *every_c
