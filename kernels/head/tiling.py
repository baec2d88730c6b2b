"""Which tile the head's matmul kernels take, and the launch that they share."""

from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import gemm, spans
from nlm.kernels.head import operands
from nlm.kernels.head.operands import Head, Tiles, aligned
from nlm.kernels.runtime.gpus import KIB, GPUSpec, gpu_of
from nlm.kernels.runtime.launch import (
    cdiv,
    dot_precision,
    launch,
    row_alignment,
    tma_descriptor,
)
from nlm.kernels.runtime.tiles import Problem, Tile, choose, row_class, tuned_for

WIDE = Tile(128, 256, 64, num_warps=8, num_stages=4, epilogue_subtiles=4, persistent=1)
WIDE_ONCE = Tile(128, 256, 64, num_warps=8, num_stages=3, epilogue_subtiles=4)
# Two of these share an SM, so one's epilogue runs behind the other's matmul.
SQUARE = Tile(128, 128, 64, num_warps=4, num_stages=3, epilogue_subtiles=2)
SQUARE_SPREAD = Tile(128, 128, 64, num_warps=8, num_stages=3, epilogue_subtiles=2)
SQUARE_AMD = Tile(128, 128, 64, num_warps=8, num_stages=2)
# A warp holds whole rows of it, so its reductions cross no warps.
AFTER_CUBLAS = Tile(32, 128, 0, num_warps=4, num_stages=1)

# Writing and reading float32 logits costs about 800 / D of an H100's GEMM (a model). From this D
# on that is less than a GEMM of ours may lose on a GPU that it was not written for.
MIN_CUBLAS_DEPTH = 2048


def loss_candidates(gpu: GPUSpec, problem: Problem) -> tuple[Tile, ...]:
    """cuBLAS and the fused tiles, the rule's choice first. The others' tuned tile leads those."""
    if not gpu.has_fast_dot:
        return (AFTER_CUBLAS,)
    tuned = tuned_for(gpu).get(problem._replace(kernel="head").key())
    fused = sorted(candidates(gpu, problem), key=lambda tile: tile != tuned)
    if gpu.arch != "sm_90" and problem.depth >= MIN_CUBLAS_DEPTH:
        return (AFTER_CUBLAS, *fused)
    return (*fused, AFTER_CUBLAS)


def candidates(gpu: GPUSpec, problem: Problem) -> tuple[Tile, ...]:
    """The fused tiles worth trying, the rule's choice first."""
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


def loss_problem(dtype: torch.dtype, D: int, softcap: float | None) -> Problem:
    return Problem("loss", dtype, 0, int(D), softcap is not None)


def tiles_for(
    gpu: GPUSpec, dtype: torch.dtype, D: int, softcap: float | None, loss: bool, one_tile: bool
) -> Tiles:
    """Whether cuBLAS does a `loss`'s GEMM does not depend on N, so all its blocks agree."""
    problem = Problem("head", dtype, 0, int(D), softcap is not None)
    # Under that setting cuBLAS refuses float32 results.
    half_sums = dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if loss and not (half_sums and gpu.has_fast_dot):
        large = choose(loss_candidates, gpu, loss_problem(dtype, D, softcap))
    else:
        large = choose(candidates, gpu, problem)
    if one_tile or large.tile.by_cublas:
        return dict.fromkeys((0, 16, 64), large)
    return {0: large} | {n: choose(candidates, gpu, problem._replace(rows=n)) for n in (16, 64)}


def tile_for(head: Head) -> Tile:
    return head.tiles[row_class(head.x.shape[0])].take()


def cublas_slices(head: Head) -> list[slice]:
    """The classes of each launch that follows a GEMM of cuBLAS."""
    return spans(len(head.weight), operands.CUBLAS_CLASSES)


def padded(out: Tensor, columns: slice) -> Tensor:
    return out[:, columns.start : aligned(columns.stop)]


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
    programs = cdiv(N, tile.block_m) * cdiv(V, tile.block_n)
    if programs == 0:
        return
    source: tuple[Any, Any]
    if tile.by_cublas:
        logits = torch.empty((N, aligned(V)), dtype=torch.float32, device=x.device)
        gemm(x, w.T, logits[:, :V], budget=head.budget)
        source, strides, D = (logits, None), (*logits.stride(), 0, 0), 0
    else:
        source, strides = (x, w), (*x.stride(), *w.stride())
    # Decoding is short enough for the host's cost of encoding descriptors to show.
    tma = tile.block_m > 64 and gpu.has_tma
    tma_loads = tma and _suits_tma(x) and _suits_tma(w)
    tma_stores = tma_loads and out is not None and _suits_tma(out)
    subtile = (tile.block_m, tile.block_n // tile.epilogue_subtiles)
    if tma_loads:
        source = (
            tma_descriptor(x, (tile.block_m, tile.block_k)),
            tma_descriptor(w, (tile.block_n, tile.block_k)),
        )
    persistent = tma_loads and tile.persistent > 0
    if persistent:
        programs = min(programs, tile.persistent * gpu.num_sms)
    # Which multiply-adds are fused may differ between the builds with and without `out`.
    options["enable_fp_fusion"] = not head.batch_invariant
    launch(
        kernel, (programs,), x.device, *source, bias,
        tma_descriptor(out, subtile) if tma_stores and out is not None else out,
        N, V, 0 if out is None else out.shape[1], head.offset, *strides,
        0 if bias is None else bias.stride(0), 0 if out is None else out.stride(0),
        head.logit_scale, head.softcap, *args, D=D, BLOCK_N=tile.block_m, BLOCK_V=tile.block_n,
        BLOCK_D=tile.block_k, NUM_SUBTILES=tile.epilogue_subtiles, PRECISION=dot_precision(x.dtype),
        TMA_LOADS=tma_loads, TMA_STORES=tma_stores, PERSISTENT=persistent,
        ALIGN=row_alignment(x.stride(0), w.stride(0)), FAST_TANH=takes_fast_tanh(head),
        **tile.options(gpu), **options,
    )  # fmt: skip
