"""Whether a layer may take the multi-SM kernel: the device has to show that it gets it right.

The multi-SM kernel's programs pass h to each other through global memory, and only hardware can
show that its barrier orders them. So before a process first uses a compiled multi-SM kernel, it
runs that kernel on a few steps of made-up data, beside the kernel that is launched for each step.
"""

import math
import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nlm.functional.recurrent import passes
from nlm.functional.wiring import is_capturing
from nlm.kernels.recurrent import time_loop
from nlm.kernels.recurrent.operands import CELLS, Layer, SequenceInfo, Weights, from_flat
from nlm.kernels.recurrent.strategies import PER_STEP, Route
from nlm.kernels.runtime.events import unheard
from nlm.kernels.runtime.gpus import gpu_of
from nlm.kernels.runtime.tiles import Tile

SWITCH = "NLM_MULTI_SM_RNN"
STEPS = 16
RUNS = 3  # of the multi-SM kernel. A stale read that comes and goes shows as bits that differ.


class Call(NamedTuple):
    """What decides the compiled kernel, besides the layer and the tile."""

    backward: bool
    saves: bool
    cells: bool


_passed: set[tuple] = set()
_barred: set[tuple] = set()  # calls of traced cells that did not pass, on whichever tile


def forced() -> bool | None:
    setting = os.environ.get(SWITCH)
    if setting not in (None, "", "0", "1"):
        raise ValueError(f"{SWITCH} is {setting!r}, and must be 0, 1 or unset")
    return setting == "1" if setting else None


def why_opt_in(device: torch.device) -> str | None:
    """Where a short check is not enough, and no long run has been made."""
    if gpu_of(device).is_amd:
        return "on AMD GPUs"
    # A collective's kernel also waits, and holds SMs that the multi-SM kernel needs all at once.
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return "in a distributed job"
    return None


def allows(layer: Layer, backend: str, call: Call, tile: Tile) -> bool:
    device = layer.x.device
    if (setting := forced()) is not None:
        return setting
    if backend == "triton":
        return True
    if why_opt_in(device):
        return False
    dtypes = tuple(None if tensor is None else tensor.dtype for tensor in layer.flat())
    untiled = (device, time_loop.shape_of(layer)._replace(B=0), dtypes, call)
    kernel = (*untiled, tile)
    # The check waits for the device, which a graph cannot.
    if kernel not in _passed and untiled not in _barred and not is_capturing(device):
        with unheard():
            fault = _fault_of(layer, call, tile)
        if fault and CELLS[layer.cell].traced:  # the cell may be to blame, and not the device
            _barred.add(untiled)
            warnings.warn(
                f"nlm's multi-SM kernel cannot be used for {layer.cell}: {fault}, perhaps because "
                "the cell is chaotic or not finite. It will launch a kernel for each step, which "
                f"is slower; {SWITCH}=1 skips the check.",
                stacklevel=2,
            )
        elif fault:
            time_loop.disable_multi_sm(device, fault)
        elif device not in time_loop.multi_sm_failures:  # or its launch was refused
            _passed.add(kernel)
    return kernel in _passed


def _made_up(layer: Layer, random: Callable[..., Tensor]) -> Layer:
    """A short layer that compiles to the same kernel. It is not chaotic, and h matters in it."""
    (directions, B, _), D, seq = layer.h.shape, layer.x.shape[-1], layer.seq
    N = STEPS * B
    tokens = (B, STEPS) if layer.batch_first else (STEPS, B)

    def weight(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        bound = math.sqrt(3 / tensor.shape[-1]) if tensor.dim() == 3 else 0.25
        return random(tensor, tensor.shape, bound)

    def zoneout(keep: Tensor | None) -> Tensor | None:
        if keep is None or keep.dim() == 0:
            return keep
        return keep.new_zeros(directions, N, keep.shape[2])

    return layer._replace(
        x=random(layer.x, (*tokens, D) if seq.offsets is None else (N, D)),
        h=random(layer.h, layer.h.shape),
        c=None if layer.c is None else random(layer.c, layer.c.shape),
        weights=Weights._make(map(weight, layer.weights)),
        seq=SequenceInfo(
            None if seq.lengths is None else torch.full_like(seq.lengths, STEPS),
            None if seq.offsets is None else torch.arange(0, N, B, device=layer.x.device),
            None if seq.resets is None else seq.resets.new_zeros(N),
            zoneout(seq.keep_h),
            zoneout(seq.keep_c),
        ),
    )


def _tamed(trial: Layer, layer: Layer, generator: torch.Generator) -> Layer:
    """Random values may lie outside a traced cell's domain, so it starts from its initial states
    and keeps its own parameters. It may also have a threshold, which a sum's last bit could cross.
    With one entry in each row of the recurrent weight, every order of addition gives the same z.
    """
    w_hh, c = trial.weights.w_hh, trial.c
    rows, depth = (*w_hh.shape[:2], 1), w_hh.shape[2]
    entries = torch.randint(depth, rows, generator=generator, device=w_hh.device)
    w_hh.zero_().scatter_(2, entries, 0.5)
    if c is not None:
        for part, value in zip(c.split(layer.H, 2), CELLS[layer.cell].initial[1:], strict=True):
            part.copy_(part.new_full((), value, dtype=torch.float32))
    return trial._replace(weights=trial.weights._replace(unit=layer.weights.unit))


def _fault_of(layer: Layer, call: Call, tile: Tile) -> str | None:
    generator = torch.Generator(layer.x.device).manual_seed(0)

    def random(like: Tensor, shape: tuple[int, ...], bound: float = 1.0) -> Tensor:
        return like.new_empty(shape).uniform_(-bound, bound, generator=generator)

    def per_step(route: Route) -> bool:
        return route.strategy == PER_STEP

    trial = _made_up(layer, random)
    if CELLS[layer.cell].traced:
        trial = _tamed(trial, layer, generator)
    forward, saved = passes.forward(trial, call.cells, call.saves, per_step)
    upstream = [random(result, result.shape) for result in forward]
    nothing = from_flat([False] * len(trial.flat()), trial.cell, trial.batch_first)
    inputs_only = nothing._replace(x=True)  # type: ignore[arg-type]

    def run(allowed: time_loop.Allowed) -> list[Tensor]:
        if not call.backward:
            return passes.forward(trial, call.cells, call.saves, allowed)[0]
        gradients = passes.backward(trial, saved, upstream, inputs_only, False, allowed)
        return [gradient for gradient in gradients if gradient is not None]

    wanted = run(per_step) if call.backward else forward
    first, *others = (run(lambda r: r.choice.tile == tile or per_step(r)) for _ in range(RUNS))
    # The two kernels add in another order, which now and then changes a value's last bit.
    rounding = torch.float16 if time_loop.shape_of(layer).precision == "tf32" else layer.x.dtype
    bound = max(2 * torch.finfo(rounding).eps, 1e-5)
    for result, truth in zip(first, wanted, strict=True):
        if not torch.dist(result.float(), truth.float()) <= bound * truth.float().norm():
            return "its results differ from the per-step kernel's"
    if not all(all(map(torch.equal, first, other)) for other in others):
        return "its results differ from run to run"
    return None
