"""The launchers of a layer's walk through time, forward and backward."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.kernels.recurrent import regimes
from nlm.kernels.recurrent.backward import nlm_walk_back
from nlm.kernels.recurrent.cells import FUNCTIONS
from nlm.kernels.recurrent.exchange import SPACING
from nlm.kernels.recurrent.forward import nlm_walk
from nlm.kernels.recurrent.operands import CELLS, Layer, Saved, Weights
from nlm.kernels.runtime.chips import chip_of
from nlm.kernels.runtime.events import listeners, tell
from nlm.kernels.runtime.launch import Prepared, launch_in_turn, layer_precision
from nlm.kernels.runtime.tiles import Choice, Tile

Allowed = Callable[[Tile], bool]
# The driver's words, when MPS or MIG leaves too few SMs for a cooperative launch or forbids it.
REFUSALS = ("cooperative launch", "operation not supported", "operation not permitted")

unsplit: dict[torch.device, str] = {}  # devices on which the split regime has failed, and how


class Pulled(NamedTuple):
    """What a walk back leaves for the parameters' gradients, each (directions, N, width)."""

    z: Tensor
    unnormalised: Tensor | None
    projected: Tensor | None  # dh before zoneout
    cell_norm: Tensor | None  # each token's share of the gain's gradient, then of the shift's


def shape_of(layer: Layer) -> regimes.Shape:
    directions, B, P = layer.h.shape
    H, dtype = layer.weights.w_hh.shape[1] // CELLS[layer.cell].gates, layer.x.dtype
    precision = layer_precision(dtype)
    normalises = layer.weights.gain_hh is not None
    return regimes.Shape(
        layer.cell, dtype, precision, B, H, P, directions, normalises, layer.batch_first
    )


def stop_splitting(device: torch.device, why: str) -> None:
    unsplit[device] = why
    warnings.warn(
        f"nlm's multi-SM recurrent kernel cannot be used on {device}: {why}. Large layers will "
        "launch a kernel for each step, which is slower.",
        stacklevel=2,
    )


def _launched(phases: list[Prepared], shape: regimes.Shape, tile: Tile, rounds: int) -> bool:
    """False if the driver refuses a cooperative launch, and nothing has run."""
    device, teams = phases[0].device, shape.teams(tile)
    at_once = regimes.teams_at_once(chip_of(device), shape, tile)
    for first in range(0, teams, at_once):
        programs = min(at_once, teams - first) * shape.shares(tile)
        try:
            launch_in_turn(phases, programs, [(step, first) for step in range(rounds)])
        except RuntimeError as error:
            cooperative = regimes.regime_of(tile) == regimes.SPLIT
            if not (cooperative and first == 0 and any(words in str(error) for words in REFUSALS)):
                raise
            stop_splitting(device, f"the driver refuses its cooperative launch ({error})")
            return False
    return True


def _run(
    start: Callable[..., Prepared], layer: Layer, weights: Weights, saved: Saved, backward: bool,
    allowed: Allowed,
) -> None:  # fmt: skip
    """Take the first tile that can run. `start` prepares a kernel, given what the tile decides."""
    shape, device = shape_of(layer), layer.x.device
    chip = chip_of(device)
    if shape.B == 0:
        return
    common = (layer.T, shape.B, saved.z.shape[1], weights, layer.marks, saved)
    for tile in regimes.tiles_for(chip, shape, backward):
        teams, split = shape.teams(tile), regimes.regime_of(tile) == regimes.SPLIT
        if (split and device in unsplit) or not allowed(tile):
            continue
        counters = layer.x.new_zeros(teams * SPACING.value, dtype=torch.int64) if split else None
        phases = [
            start(common, counters, constants, regimes.options_for(chip, tile, constants))
            for constants in regimes.launches(shape._replace(B=0), tile, backward)
        ]
        # The rule only estimates shared memory. The compiler knows.
        if any(phase.shared_memory > chip.shared_memory for phase in phases):
            continue
        if _launched(phases, shape, tile, 1 if tile.resident else layer.T + backward):
            if listeners:
                tell(Choice(shape.problem(backward), tile, tuple(regimes.candidates(chip, shape))))
            return
    raise RuntimeError(f"no recurrent kernel for {shape} fits the shared memory of {chip.name}")


def _scratch(layer: Layer, wanted: bool, blocks: int, dtype: torch.dtype) -> Tensor | None:
    shape = shape_of(layer)
    size = (shape.directions, shape.B, blocks * shape.H)
    return torch.empty(size, dtype=dtype, device=layer.x.device) if wanted else None


def walk(
    layer: Layer, saved: Saved, y: Tensor, cells: Tensor | None, allowed: Allowed
) -> tuple[Tensor, Tensor | None]:
    """Fill `y`, `cells` and `saved`, whose z holds the input's products. Gives the final h and c.

    Operands are contiguous. It takes the best tile that is `allowed`.
    """
    weights, device, dtype = layer.weights, y.device, y.dtype
    states = torch.empty((2, *layer.h.shape), dtype=dtype, device=device)
    states[layer.T % 2].copy_(layer.h)
    memory = (
        None
        if layer.c is None
        else layer.c.new_empty(layer.c.shape, dtype=torch.float32).copy_(layer.c)
    )
    regrouped = _scratch(layer, weights.gain_hh is not None, CELLS[layer.cell].gates, torch.float32)
    unprojected = _scratch(layer, weights.w_hr is not None, 1, dtype)

    def start(common: tuple, counters: Tensor | None, constants: Any, options: dict) -> Prepared:
        return Prepared(
            nlm_walk, device, (0, 0), *common, states, memory, y, cells, regrouped, unprojected,
            counters, FUNCTIONS[layer.cell][0], constants, **options,
        )  # fmt: skip

    _run(start, layer, weights, saved, False, allowed)
    return states[0], memory


def walk_back(
    layer: Layer,
    saved: Saved,
    upstream: tuple[Tensor, Tensor | None],
    states: tuple[Tensor, Tensor | None],
    out: Pulled,
    allowed: Allowed,
) -> None:
    """Fill `out` from the gradients of y and the cells.

    `states` are the float32 gradients of the final h and c, and become those of the initial ones.
    """
    w = layer.weights
    regrouped = _scratch(layer, w.gain_hh is not None, 1, torch.float32)
    # Tensor cores take a weight best with its reduced axis contiguous, and every step reads it.
    w_hh = w.w_hh.unflatten(1, (CELLS[layer.cell].gates, -1)).mT.contiguous()
    w_hr = None if w.w_hr is None else w.w_hr.mT.contiguous()
    weights = w._replace(w_hh=w_hh, w_hr=w_hr)

    def start(common: tuple, counters: Tensor | None, constants: Any, options: dict) -> Prepared:
        return Prepared(
            nlm_walk_back, layer.x.device, (0, 0), *common, *states, *upstream, out, regrouped,
            counters, FUNCTIONS[layer.cell][1], constants, **options,
        )  # fmt: skip

    _run(start, layer, weights, saved, True, allowed)
