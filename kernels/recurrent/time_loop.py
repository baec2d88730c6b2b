"""The launchers of a layer's time loop, forward and backward."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.kernels.recurrent import strategies
from nlm.kernels.recurrent.backward import nlm_recurrent_backward
from nlm.kernels.recurrent.cells import FUNCTIONS
from nlm.kernels.recurrent.forward import nlm_recurrent_forward
from nlm.kernels.recurrent.grid_barrier import SPACING
from nlm.kernels.recurrent.operands import CELLS, Layer, Saved
from nlm.kernels.recurrent.strategies import MULTI_SM, PER_STEP, Route
from nlm.kernels.runtime.events import RouteChoice, listeners, tell
from nlm.kernels.runtime.gpus import gpu_of
from nlm.kernels.runtime.launch import CompiledLaunch, dot_precision, launch_steps
from nlm.kernels.runtime.tiles import settings

Allowed = Callable[[Route], bool]
# The driver's words, when MPS or MIG leaves too few SMs for a cooperative launch or forbids it.
REFUSALS = ("cooperative launch", "operation not supported", "operation not permitted")

multi_sm_failures: dict[torch.device, str] = {}  # how that strategy failed on each device


class LayerGradients(NamedTuple):
    """What the time loop leaves for the parameters' gradients, each (directions, N, width)."""

    z: Tensor
    unnormalised: Tensor | None
    projected: Tensor | None  # dh before zoneout
    cell_norm: Tensor | None  # each token's share of the gain's gradient, then of the shift's
    unit: Tensor | None  # by row, not by token: float32 sums over time, which start at zero


def shape_of(layer: Layer) -> strategies.Shape:
    directions, B, P = layer.h.shape
    H, dtype = layer.H, layer.x.dtype
    precision = dot_precision(dtype, in_layer=True)
    normalises = layer.weights.gain_hh is not None
    return strategies.Shape(
        layer.cell, dtype, precision, B, H, P, directions, normalises, layer.batch_first,
        layer.heads,
    )  # fmt: skip


def disable_multi_sm(device: torch.device, why: str) -> None:
    multi_sm_failures[device] = why
    warnings.warn(
        f"nlm's multi-SM recurrent kernel cannot be used on {device}: {why}. Large layers will "
        "launch a kernel for each step, which is slower.",
        stacklevel=2,
    )


def _run(
    kernel: Any, layer: Layer, operands: tuple, cell: Any, backward: bool, allowed: Allowed
) -> None:
    """Take the first route that can run. `operands` are the kernel's, from T to its scratch."""
    shape, device = shape_of(layer), layer.x.device
    gpu = gpu_of(device)
    if shape.B == 0:
        return
    for route in strategies.choose(shape, backward, settings(device)):
        multi_sm, groups, at_once = route.strategy == MULTI_SM, route.groups, route.groups_at_once
        if (multi_sm and device in multi_sm_failures) or not allowed(route):
            continue
        counters = (
            layer.x.new_zeros(groups * SPACING.value, dtype=torch.int64) if multi_sm else None
        )
        phases = [
            CompiledLaunch(kernel, device, (0, 0), *operands, counters, cell, config, **options)
            for config, options in route.launches
        ]
        # The rule only estimates shared memory. The compiler knows.
        if any(phase.shared_memory > gpu.shared_memory for phase in phases):
            continue
        steps, first = range(layer.T + backward if route.strategy == PER_STEP else 1), 0
        try:
            for first in range(0, groups, at_once):
                programs = min(at_once, groups - first) * route.group_size
                launch_steps(phases, programs, [(step, first) for step in steps])
        except RuntimeError as error:
            if not (multi_sm and first == 0 and any(words in str(error) for words in REFUSALS)):
                raise
            disable_multi_sm(device, f"the driver refuses its cooperative launch ({error})")
            continue  # nothing has run
        if listeners:
            tell(RouteChoice(route))
            tell(route.choice)
        return
    raise RuntimeError(f"no recurrent kernel for {shape} fits the shared memory of {gpu.name}")


def _regroups(layer: Layer) -> bool:
    return layer.weights.gain_hh is not None or CELLS[layer.cell].sums_units


def _scratch(layer: Layer, wanted: bool, blocks: int, dtype: torch.dtype) -> Tensor | None:
    size = (*layer.h.shape[:2], blocks * layer.H)
    return torch.empty(size, dtype=dtype, device=layer.x.device) if wanted else None


def recurrent_forward(
    layer: Layer, saved: Saved, y: Tensor, cells: Tensor | None, allowed: Allowed
) -> tuple[Tensor, Tensor | None]:
    """Fill `y`, `cells` and `saved`, whose z holds the input's matmuls. Gives the final h and c.

    Operands are contiguous. It takes the best route that is `allowed`.
    """
    weights, device, dtype = layer.weights, y.device, y.dtype
    states = torch.empty((2, *layer.h.shape), dtype=dtype, device=device)
    states[layer.T % 2].copy_(layer.h)
    cell_state = (
        None
        if layer.c is None
        else layer.c.new_empty(layer.c.shape, dtype=torch.float32).copy_(layer.c)
    )
    regrouped = _scratch(layer, _regroups(layer), CELLS[layer.cell].gates, torch.float32)
    unprojected = _scratch(layer, weights.w_hr is not None, 1, dtype)
    operands = (
        layer.T, layer.h.shape[1], saved.z.shape[1], weights, layer.seq, saved, states, cell_state,
        y, cells, regrouped, unprojected,
    )  # fmt: skip
    _run(nlm_recurrent_forward, layer, operands, FUNCTIONS[layer.cell].forward, False, allowed)
    return states[0], cell_state


def recurrent_backward(
    layer: Layer,
    saved: Saved,
    upstream: tuple[Tensor, Tensor | None],
    states: tuple[Tensor, Tensor | None],
    out: LayerGradients,
    allowed: Allowed,
) -> None:
    """Fill `out` from the gradients of y and the cells.

    `states` are the float32 gradients of the final h and c, and become those of the initial ones.
    """
    w = layer.weights
    regrouped = _scratch(layer, _regroups(layer), 1, torch.float32)
    # Tensor cores take a weight best with its reduced axis contiguous, and every step reads it.
    w_hh = w.w_hh.unflatten(1, (CELLS[layer.cell].gates * layer.heads, -1)).mT.contiguous()
    w_hr = None if w.w_hr is None else w.w_hr.mT.contiguous()
    operands = (
        layer.T, layer.h.shape[1], saved.z.shape[1], w._replace(w_hh=w_hh, w_hr=w_hr), layer.seq,
        saved, *states, *upstream, out, regrouped,
    )  # fmt: skip
    _run(nlm_recurrent_backward, layer, operands, FUNCTIONS[layer.cell].backward, True, allowed)
