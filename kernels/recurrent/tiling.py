"""Which tile a recurrent step takes."""

from dataclasses import replace

import torch
from torch import Tensor

from nlm.kernels.recurrent.operands import CELLS
from nlm.kernels.runtime.gpus import KIB, GPUSpec, gpu_of
from nlm.kernels.runtime.tiles import Problem, Tile, choose, row_class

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
    shared = replace(narrow, splits=2)
    deep = Tile(16, 8 if problem.rows == 16 else 16, 2 * depth, 4, stages, splits=4)
    if gpu.is_amd:
        return (narrow, broad) if gated else (broad, narrow)
    rest = (narrow, deep) if gpu.shared_memory >= 160 * KIB else (narrow,)
    return (shared, broad, *rest) if gated else (broad, shared, *rest)


def problem_of(cell: str, operands: tuple[Tensor, ...], rows: int, H: int) -> Problem:
    kernel = ELMAN if CELLS[cell].gates == 1 else cell
    # Under autocast the operands differ, and the widest decides what fits in shared memory.
    dtype = operands[0].dtype
    for operand in operands:
        if operand.dtype != dtype:
            return Problem(kernel, torch.float32, row_class(rows), H)
    return Problem(kernel, dtype, row_class(rows), H)


def tile_for(
    cell: str, device: torch.device, operands: tuple[Tensor, ...], rows: int, H: int
) -> Tile:
    return choose(candidates, gpu_of(device), problem_of(cell, operands, rows, H))


def grouped_gemm_tile(gpu: GPUSpec, dtype: torch.dtype) -> Tile:
    """The tile of `grouped_gemm.py`, whose one launch has results both thin and square."""
    return Tile(64, 64, 128 // dtype.itemsize, num_warps=4, num_stages=2 if gpu.is_amd else 3)
