"""What the recurrent launchers and their fallbacks take. This module does not import Triton."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

NORM_EPSILON = 1e-5
SINGLE_SM, MULTI_SM, PER_STEP = STRATEGIES = ("single-SM", "multi-SM", "per-step")


@dataclass(frozen=True)
class CellSpec:
    """What the code around a cell has to know of it.

    A cell sees its pre-activations as `num_preacts` blocks of H. The first `gates` are the sums of
    the input's and the state's matmuls. For the last `separate_gates` gates they hold the input's
    alone, and the state's follow in blocks of their own.

    Its state is h, which is the output and meets the recurrent weight, and any number of cell
    states, c.
    """

    gates: int
    separate_gates: int = 0
    initial: tuple[float, ...] = (0.0,)  # of h and each cell state, at the start and after a reset
    reads_h: bool = True  # whether h has a gradient other than through the recurrent weight
    traced: bool = False  # from a PyTorch function. Only such a cell has the fields below.
    unit_parameters: int = 0  # its own, each with a value for every unit
    sums_units: bool = False  # so that a program needs whole rows
    # Backward runs the cell again, on what forward saved. Sums and products of sigmoids and tanhs
    # bear its being rounded to 16 bits, and a threshold or an exponential does not. So a sensitive
    # cell's states are saved in float32, and forward too sees z as it is saved.
    sensitive: bool = False

    @property
    def num_preacts(self) -> int:
        return self.gates + self.separate_gates

    @property
    def cell_states(self) -> int:
        return len(self.initial) - 1


# Registered ops take no objects, so a cell goes by its name. A traced cell's is a hash of all that
# these two tables hold for it, so nothing that is cached under a name can go stale.
CELLS = {
    "tanh": CellSpec(gates=1),
    "relu": CellSpec(gates=1),
    "sigmoid": CellSpec(gates=1),
    "gru": CellSpec(gates=3, separate_gates=1),
    "lstm": CellSpec(gates=4, initial=(0.0, 0.0), reads_h=False),
}
TRACED_SOURCES: dict[str, str] = {}  # the Triton of each traced cell


def spec_of(cell: str) -> CellSpec:
    """For a name that an exported program may have brought from another process."""
    if cell not in CELLS:
        raise RuntimeError(
            f"this program runs the recurrent cell {cell}, which this process has not traced; "
            "first make an nlm.Recurrent of the same cell and hidden size"
        )
    return CELLS[cell]


class Step(NamedTuple):
    """One step's operands, for G gates. `flat` and `step_from_flat` are as for a `Layer`."""

    x: Tensor  # (B, D)
    h: Tensor  # (B, H)
    c: tuple[Tensor, ...]  # the cell states
    w_ih: Tensor  # (G·H, D)
    w_hh: Tensor  # (G·H, H / heads)
    b_ih: Tensor | None
    b_hh: Tensor | None
    resets: Tensor | None  # (B,)
    unit: tuple[Tensor, ...] = ()  # a traced cell's own parameters, each (H,)

    def flat(self) -> list[Any]:
        """Exported programs hold this order, with a place for one c among the first eight."""
        x, h, c, *others, unit = self
        return [x, h, c[0] if c else None, *others, *c[1:], *unit]


def step_from_flat(tensors: Any, cell: str) -> Step:
    x, h, first_c, w_ih, w_hh, b_ih, b_hh, resets, *more = tensors
    count = spec_of(cell).cell_states
    c_and_unit = (first_c, *more) if count else tuple(more)
    return Step(x, h, c_and_unit[:count], w_ih, w_hh, b_ih, b_hh, resets, c_and_unit[count:])


class Weights(NamedTuple):
    """One layer's parameters, each with a first axis of directions. h is P wide, and c is H."""

    w_ih: Tensor  # (G·H, D)
    w_hh: Tensor  # (G·H, P / heads): the blocks on each gate's diagonal, one below another
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | None  # (P, H)
    gain_ih: Tensor | None
    gain_hh: Tensor | None
    gain_cell: Tensor | None
    shift_cell: Tensor | None
    unit: Tensor | None = None  # a traced cell's own, side by side. Older exports lack it.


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
    c: Tensor | None  # (directions, B, cell states · H)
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

    @property
    def heads(self) -> int:
        return self.h.shape[2] // self.weights.w_hh.shape[2]

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.x.dtype, device=self.x.device)

    def by_token(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.empty(self.h.shape[0], math.prod(self.x.shape[:-1]), width, dtype=dtype)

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
        widths = (cell.num_preacts * H, self.h.shape[2], cell.cell_states * H, cell.gates * H, H)
        dtypes = (None, None, torch.float32 if cell.sensitive else None, None, None)
        needed = self.saved_parts() if save else [True, False, False, False, False]
        return Saved._make(
            self.by_token(width, dtype) if need else None
            for width, dtype, need in zip(widths, dtypes, needed, strict=True)
        )


def from_flat(tensors: Any, cell: str, batch_first: bool) -> Layer:
    spec_of(cell)
    x, h, c, *rest = tensors
    return Layer(x, h, c, Weights(*rest[:-5]), SequenceInfo(*rest[-5:]), cell, batch_first)


class Saved(NamedTuple):
    """What forward keeps for backward, each (directions, N, width). Inference has only `z`."""

    z: Tensor  # the pre-activations
    h: Tensor | None  # the state that entered each step
    c: Tensor | None
    unnormalised: Tensor | None  # the state's matmul
    unprojected: Tensor | None  # the cell's output
