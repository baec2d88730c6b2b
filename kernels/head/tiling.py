"""Which tile the head's matmul kernels take, and the launch that they share."""

from typing import Any

from torch import Tensor

from nlm.kernels.head.operands import Head
from nlm.kernels.runtime.gpus import KIB, GPUSpec, gpu_of
from nlm.kernels.runtime.launch import (
    count_tiles,
    describe,
    dot_precision,
    launch,
    row_alignment,
)
from nlm.kernels.runtime.tiles import Problem, Tile, choose, row_class

WIDE = Tile(128, 256, 64, num_warps=8, num_stages=4, splits=4, persistent=1)
WIDE_ONCE = Tile(128, 256, 64, num_warps=8, num_stages=3, splits=4)
# Two of these share an SM, so one's epilogue runs behind the other's matmul.
SQUARE = Tile(128, 128, 64, num_warps=4, num_stages=3, splits=2)
SQUARE_SPREAD = Tile(128, 128, 64, num_warps=8, num_stages=3, splits=2)
SQUARE_AMD = Tile(128, 128, 64, num_warps=8, num_stages=2)


def candidates(gpu: GPUSpec, problem: Problem) -> tuple[Tile, ...]:
    """The tiles worth trying, the rule's choice first."""
    stages = 2 if gpu.is_amd else 3
    if problem.dtype.itemsize == 4:
        return (Tile(16 if problem.rows == 16 else 64, 64, 32, num_warps=4, num_stages=stages),)
    if problem.rows:
        # Decoding reads W once, so a tile only has to keep many bytes in flight.
        few = Tile(problem.rows, 128, 64, num_warps=4, num_stages=stages + 1)
        return (few, Tile(problem.rows, 64, 128, num_warps=4, num_stages=stages))
    if gpu.is_amd:
        return (SQUARE_AMD,)
    if gpu.shared_memory < 160 * KIB:
        return (SQUARE, SQUARE_SPREAD)
    if gpu.arch != "sm_90":
        return (WIDE_ONCE, SQUARE) if problem.depth > 1024 else (SQUARE, WIDE_ONCE)
    if problem.depth > 1024:
        return (WIDE, WIDE_ONCE, SQUARE)
    # A short matmul cannot hide its epilogue, so the overlap is worth more than a wide tile's
    # reuse. Two programs of eight warps have the registers for it only without a cap.
    return (SQUARE, SQUARE_SPREAD, WIDE) if problem.softcap else (SQUARE_SPREAD, SQUARE, WIDE)


def problem_of(head: Head) -> Problem:
    N, D = head.x.shape
    rows = 0 if head.batch_invariant else row_class(N)
    return Problem("head", head.x.dtype, rows, D, head.softcap is not None)


def tile_for(head: Head) -> Tile:
    return choose(candidates, gpu_of(head.x.device), problem_of(head))


def takes_fast_tanh(head: Head) -> bool:
    """The quick tanh is off by 3e-7 of the cap: nothing beside 16-bit inputs and a usual cap."""
    return head.x.itemsize == 2 and head.softcap is not None and head.softcap <= 100


def _suits_tma(matrix: Tensor) -> bool:
    """Whether TMA can address `matrix`: whole rows, each on a 16-byte boundary."""
    row_bytes = matrix.stride(0) * matrix.itemsize
    return (
        matrix.itemsize == 2
        and matrix.stride(1) == 1
        and matrix.stride(0) >= matrix.shape[1] > 0
        and row_bytes % 16 == 0
        and matrix.data_ptr() % 16 == 0
    )


def launch_tiles(
    kernel: Any, head: Head, tile: Tile, out: Tensor | None, *args: Any, **options: Any
) -> None:
    """Run a matmul kernel over every tile of the head. `args` follow the shared parameters."""
    x, w, bias = head.x, head.weight, head.bias
    (N, D), V = x.shape, w.shape[0]
    gpu = gpu_of(x.device)
    programs = count_tiles(N, tile.block_m) * count_tiles(V, tile.block_n)
    if programs == 0:
        return
    # Decoding is short enough for the host's cost of encoding descriptors to show.
    tma = gpu.has_tma and tile.block_m > 64
    tma_loads = tma and _suits_tma(x) and _suits_tma(w)
    tma_stores = tma_loads and out is not None and _suits_tma(out)
    subtile = (tile.block_m, tile.block_n // tile.splits)
    persistent = tma_loads and tile.persistent > 0
    if persistent:
        programs = min(programs, tile.persistent * gpu.num_sms)
    # Which multiply-adds are fused may differ between the builds with and without `out`.
    options["enable_fp_fusion"] = not head.batch_invariant
    launch(
        kernel, (programs,), x.device,
        describe(x, (tile.block_m, tile.block_k)) if tma_loads else x,
        describe(w, (tile.block_n, tile.block_k)) if tma_loads else w,
        bias,
        describe(out, subtile) if tma_stores and out is not None else out,
        N, V, 0 if out is None else out.shape[1], head.offset, *x.stride(), *w.stride(),
        0 if bias is None else bias.stride(0), 0 if out is None else out.stride(0),
        head.logit_scale, head.softcap, *args, D=D, BLOCK_N=tile.block_m, BLOCK_V=tile.block_n,
        BLOCK_D=tile.block_k, NUM_SUBTILES=tile.splits, PRECISION=dot_precision(x.dtype),
        TMA_LOADS=tma_loads, TMA_STORES=tma_stores, PERSISTENT=persistent,
        ALIGN=row_alignment(x.stride(0), w.stride(0)), FAST_TANH=takes_fast_tanh(head),
        **tile.options(gpu), **options,
    )  # fmt: skip
