"""Which tile a recurrent step takes."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch

from nlm.kernels.recurrent.matmul import MatmulConfig
from nlm.kernels.recurrent.operands import CELLS
from nlm.kernels.runtime import tiles
from nlm.kernels.runtime.gpus import KIB, GPUSpec
from nlm.kernels.runtime.launch import power_of_two
from nlm.kernels.runtime.tiles import Choice, Problem, Settings, Tile, row_class

ELMAN = "elman"  # what tuned tables call the cells of one gate


def candidates(gpu: GPUSpec, problem: Problem) -> tuple[Tile, ...]:
    """The tiles worth trying, the rule's choice first.

    A small batch needs small tiles to reach many SMs, and deep ones to wait for
    memory few times.
    """
    stages = 2 if gpu.is_amd else 3
    depth = 256 // problem.dtype.itemsize
    gated = problem.kernel != ELMAN  # every gate has its own columns of the weight
    if problem.rows == 0:
        return (Tile(64, 32 if gated else 64, depth // 4, num_warps=4, num_stages=stages),)
    narrow = Tile(16, 16, depth, num_warps=2, num_stages=stages + (not gated))
    broad = Tile(16, 32, depth // 2 if gated else depth, num_warps=4, num_stages=stages)
    # 16 rows are one warp's work, so without split-K both of the narrow tile's would do all of it.
    shared = replace(narrow, split_k=2)
    deep = Tile(16, 8 if problem.rows == 16 else 16, 2 * depth, 4, stages, split_k=4)
    if gpu.is_amd:
        return (narrow, broad) if gated else (broad, narrow)
    rest = (narrow, deep) if gpu.shared_memory >= 160 * KIB else (narrow,)
    return (shared, broad, *rest) if gated else (broad, shared, *rest)


def _traced_candidates(gpu: GPUSpec, problem: Problem) -> tuple[Tile, ...]:
    """A traced cell may need whole rows, or have more gates than those tiles leave room for."""
    spec = CELLS[problem.kernel]
    if spec.sums_units:
        return (Tile(16, power_of_two(problem.depth, 16), 16, num_warps=8, num_stages=1),)
    shallower = power_of_two(spec.gates, 4) // 4
    return tuple(
        replace(tile, block_k=max(tile.block_k // shallower, 16 * tile.split_k))
        for tile in candidates(gpu, problem)
    )


class Route(NamedTuple):
    choice: Choice
    over_D: MatmulConfig
    over_H: MatmulConfig
    options: dict[str, int]  # Triton's


@functools.lru_cache(maxsize=1024)
def choose(
    cell: str,
    dtypes: tuple[torch.dtype, ...],
    B: int,
    D: int,
    head_size: int,
    precision: str,
    settings: Settings,
) -> Route:
    spec = CELLS[cell]
    kernel = ELMAN if spec.gates == 1 and not spec.traced else cell
    # Under autocast the operands differ, and the widest decides what fits in shared memory.
    dtype = dtypes[0] if len(set(dtypes)) == 1 else torch.float32
    problem = Problem(kernel, dtype, row_class(B), head_size)
    choice = tiles.choose(_traced_candidates if spec.traced else candidates, settings.gpu, problem)
    tile = choice.tile
    over_D = MatmulConfig(D, tile.block_k, tile.split_k, precision)
    over_H = replace(over_D, K=head_size, masked_rows=spec.initial[0])
    return Route(choice, over_D, over_H, tile.options(settings.gpu))
