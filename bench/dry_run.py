"""A case on meta tensors: what it would choose and launch on a GPU, present or not."""

import contextlib
from typing import TYPE_CHECKING, NamedTuple

import torch

import nlm
from nlm.bench.case import Case
from nlm.bench.ops import OPS
from nlm.bench.ops.head import LOSS
from nlm.kernels.runtime.events import RouteChoice, listening
from nlm.kernels.runtime.gpus import GPUSpec, simulate
from nlm.kernels.runtime.tiles import Problem, Tile, force

if TYPE_CHECKING:
    from nlm.kernels.runtime.offline import Compiled


class Variant(NamedTuple):
    """A case, with one of its problems on a tile of our choosing."""

    case: Case
    forced: tuple[Tile, Problem] | None = None


def events_of(case: Case, gpu: GPUSpec) -> list[object]:
    if stand_in := OPS[case.op].stand_in:
        case = stand_in(case)
    if case.op != LOSS and not gpu.has_fast_dot:
        return [RouteChoice("the fallback, since only the loss has kernels for this GPU")]
    op = OPS[case.op]
    with simulate(gpu), nlm.backend("triton"), listening() as events:
        op.entrant(op.ours)(case, op.tensors(case, torch.device("meta")))()
    return events


def compile_case(variant: Variant, gpu: GPUSpec) -> tuple[list[object], list["Compiled"]]:
    """The events, and the kernel of each `Launch` among them. Also fills Triton's disk cache."""
    from nlm.kernels.runtime.offline import compiling_for

    tiling = force(*variant.forced) if variant.forced else contextlib.nullcontext()
    with compiling_for(gpu) as compiled, tiling:
        return events_of(variant.case, gpu), compiled
