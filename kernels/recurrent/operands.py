"""What the recurrent launchers and their fallbacks take. This module does not import Triton."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

NORM_EPSILON = 1e-5
SINGLE_SM, MULTI_SM, PER_STEP = STRATEGIES = ("single-SM", "multi-SM", "per-step")


@dataclass(frozen=True)
class Cell:
    """What the code around a cell has to know of it.

    A cell sees its pre-activations as `num_preacts` blocks of H. The first `gates` are the sums of
    the input's and the state's matmuls. For the last `separate_gates` gates they hold the input's
    alone, and the state's follow in blocks of their own.
    """

    gates: int
    separate_gates: int = 0
    has_cell_state: bool = False  # whether it carries a cell state, c, beside h

    @property
    def num_preacts(self) -> int:
        return self.gates + self.separate_gates


CELLS = {
    "tanh": Cell(gates=1),
    "relu": Cell(gates=1),
    "sigmoid": Cell(gates=1),
    "gru": Cell(gates=3, separate_gates=1),
    "lstm": Cell(gates=4, has_cell_state=True),
}


class Step(NamedTuple):
    """One step's operands, for G gates."""

    x: Tensor  # (B, D)
    h: Tensor  # (B, H)
    c: Tensor | None
    w_ih: Tensor  # (G·H, D)
    w_hh: Tensor  # (G·H, H)
    b_ih: Tensor | None
    b_hh: Tensor | None
    resets: Tensor | None  # (B,)


class Weights(NamedTuple):
    """One layer's parameters, each with a first axis of directions. h is P wide, and c is H."""

    w_ih: Tensor  # (G·H, D)
    w_hh: Tensor  # (G·H, P)
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | None  # (P, H)
    gain_ih: Tensor | None
    gain_hh: Tensor | None
    gain_cell: Tensor | None
    shift_cell: Tensor | None


class SequenceInfo(NamedTuple):
    """Lengths, packing, resets and zoneout masks. Tokens are numbered as they lie in the input."""

    lengths: Tensor | None  # (B,)
    offsets: Tensor | None  # (T,): each step's first token, in a packed sequence
    resets: Tensor | None  # (N,)
    # Zoneout: booleans (directions, N, width) for what keeps its old value, or their float32 mean.
    keep_h: Tensor | None
    keep_c: Tensor | None


class Layer(NamedTuple):
    """One layer's operands. `flat` and `from_flat` carry them through autograd and `torch.ops`."""

    x: Tensor  # (T, B, D), or (B, T, D) if batch_first, or (N, D) if packed
    h: Tensor  # (directions, B, P)
    c: Tensor | None  # (directions, B, H)
    weights: Weights
    seq: SequenceInfo
    cell: str
    batch_first: bool

    def flat(self) -> list[Any]:
        return [self.x, self.h, self.c, *self.weights, *self.seq]

    @property
    def T(self) -> int:
        offsets = self.seq.offsets
        return self.x.shape[int(self.batch_first)] if offsets is None else offsets.shape[0]

    @property
    def H(self) -> int:
        return self.weights.w_hh.shape[1] // CELLS[self.cell].gates

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.x.dtype, device=self.x.device)

    def by_token(self, width: int) -> Tensor:
        return self.empty(self.h.shape[0], math.prod(self.x.shape[:-1]), width)

    def empty_results(self, cells: bool) -> list[Tensor]:
        """The output and the final h. Then, where they exist, the final c and every c."""
        (directions, _, P), tokens, c = self.h.shape, self.x.shape[:-1], self.c
        results = [self.empty(*tokens, directions * P), self.empty(*self.h.shape)]
        if c is not None:
            results.append(self.empty(*c.shape, dtype=c.dtype))
            if cells:
                results.append(self.empty(*tokens, directions * c.shape[2], dtype=c.dtype))
        return results

    def saved_parts(self) -> list[bool]:
        """Which fields of `Saved` this layer's backward needs."""
        optional = (self.c, self.weights.gain_hh, self.weights.w_hr)
        return [True, True, *(tensor is not None for tensor in optional)]

    def empty_saved(self, save: bool) -> "Saved":
        cell, H = CELLS[self.cell], self.H
        widths = (cell.num_preacts * H, self.h.shape[2], H, cell.gates * H, H)
        needed = self.saved_parts() if save else [True, False, False, False, False]
        return Saved._make(
            self.by_token(w) if need else None for w, need in zip(widths, needed, strict=True)
        )


def from_flat(tensors: Any, cell: str, batch_first: bool) -> Layer:
    x, h, c, *rest = tensors
    return Layer(x, h, c, Weights(*rest[:-5]), SequenceInfo(*rest[-5:]), cell, batch_first)


class Saved(NamedTuple):
    """What forward keeps for backward, each (directions, N, width). Inference has only `z`."""

    z: Tensor  # the pre-activations
    h: Tensor | None  # the state that entered each step
    c: Tensor | None
    unnormalised: Tensor | None  # the state's matmul
    unprojected: Tensor | None  # the cell's output
