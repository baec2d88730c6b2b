"""One layer with any options, as a loop over time that rounds where the kernels do."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from nlm.common.gemm import acc_dtype
from nlm.fallback.modes import without_autocast
from nlm.fallback.recurrent.cells import FORMULAS, preactivations, rounded
from nlm.kernels.recurrent.operands import CELLS, NORM_EPSILON, Layer, Weights


class _Tokens:
    """Moves values between (N, ...), the input's order of tokens, and (T, B, ...)."""

    def __init__(self, layer: Layer) -> None:
        self.T, self.B = layer.T, layer.h.shape[1]
        self.offsets, self.batch_first = layer.seq.offsets, layer.batch_first

    def by_step(self, values: Tensor) -> tuple[Tensor, ...]:
        if self.offsets is not None:
            tokens = self.offsets[:, None] + torch.arange(self.B, device=values.device)
            return values[tokens.clamp(max=len(values) - 1)].unbind()
        if self.batch_first:
            return values.unflatten(0, (self.B, self.T)).unbind(1)
        return values.unflatten(0, (self.T, self.B)).unbind()

    def from_steps(self, steps: list[Tensor], N: int) -> Tensor:
        if self.offsets is None:
            return torch.stack(steps, int(self.batch_first))
        tokens = torch.arange(N, device=self.offsets.device)
        t = torch.searchsorted(self.offsets, tokens, right=True) - 1
        return torch.stack(steps)[t, tokens - self.offsets[t]]


def _normalised(values: Tensor, gain: Tensor | None, shift: Tensor | None = None) -> Tensor:
    return values if gain is None else layer_norm(values, gain.shape, gain, shift, NORM_EPSILON)


def _direction(layer: Layer, direction: int, cells: bool) -> list[Tensor | None]:
    dtype, T, tokens = layer.x.dtype, layer.T, _Tokens(layer)
    w = Weights(*(None if t is None else t[direction].to(acc_dtype(dtype)) for t in layer.weights))  # type: ignore[arg-type]
    lengths, _, resets, *keeps = layer.seq
    x = layer.x.flatten(0, -2).to(acc_dtype(dtype))
    products = rounded(_normalised(rounded(linear(x, w.w_ih), dtype), w.gain_ih), dtype)
    from_input = tokens.by_step(products if w.b_ih is None else products + w.b_ih)
    norm = functools.partial(_normalised, gain=w.gain_cell, shift=w.shift_cell)

    fresh = None if resets is None else tokens.by_step(resets[:, None])
    shares = [
        keep if keep is None else [keep] * T if keep.dim() == 0 else tokens.by_step(keep[direction])
        for keep in keeps
    ]
    state = [
        part[direction].to(acc_dtype(dtype)) for part in (layer.h, layer.c) if part is not None
    ]
    history: list[list[Tensor]] = [[] for _ in state[: 1 + cells]]
    for t in reversed(range(T)) if direction else range(T):
        old, mark = state, t + direction
        if fresh is not None and mark < T:
            reset = fresh[mark] if lengths is None else fresh[mark] & (lengths > mark)[:, None]
            old = [part.masked_fill(reset, 0) for part in state]
        live = None if lengths is None else (lengths > t)[:, None]
        if live is not None:  # a dead row's step is thrown away, and must not be NaN
            old = [part.where(live, 0) for part in old]
        if w.gain_hh is None:
            from_state = linear(old[0], w.w_hh, w.b_hh)
        else:
            from_state = _normalised(linear(old[0], w.w_hh), w.gain_hh, w.b_hh)
        z = preactivations(
            from_input[t] if live is None else from_input[t].where(live, 0),
            from_state,
            CELLS[layer.cell],
        )
        formula = FORMULAS[layer.cell]
        new = [formula(z, old[0])] if layer.c is None else list(formula(z, old[1], norm))
        if w.w_hr is not None:
            new[0] = linear(rounded(new[0], dtype), w.w_hr)
        for i, share in enumerate(shares):
            if share is not None:
                new[i] = torch.lerp(new[i], old[i], share[t].to(new[i].dtype))
        new[0] = rounded(new[0], dtype)
        state = new if live is None else [a.where(live, b) for a, b in zip(new, state, strict=True)]
        for steps, part in zip(history, new, strict=False):
            steps.append(part if live is None else part.where(live, 0))
    y, *every_c = (tokens.from_steps(steps[:: -1 if direction else 1], len(x)) for steps in history)
    return [y, state[0], None if layer.c is None else state[1], every_c[0] if cells else None]


def recurrent_forward(layer: Layer, cells: bool) -> list[Tensor]:
    """The output and the final h. Then, where they exist, the final c and every c."""
    with without_autocast(layer.x):
        directions = [_direction(layer, i, cells) for i in range(len(layer.h))]
    y, h, c, every_c = zip(*directions, strict=True)
    results = [torch.cat(y, -1).to(layer.x.dtype), torch.stack(h).to(layer.x.dtype)]
    if layer.c is not None:
        results.append(torch.stack(c).to(layer.c.dtype))
        if cells:
            results.append(torch.cat(every_c, -1).to(layer.c.dtype))
    return results
