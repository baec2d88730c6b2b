"""Plain matmuls with too few tiles to fill a GPU: several in one launch, or one by split-K."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.common.gemm import gemm as cublas_gemm
from nlm.kernels.arithmetic import indices
from nlm.kernels.runtime.gpus import GPUSpec, gpu_of
from nlm.kernels.runtime.launch import cdiv, dot_precision, launch
from nlm.kernels.runtime.tiles import Tile

MIN_SPLIT_STEPS = 8  # of a split's loop over K


class Gemm(NamedTuple):
    """out = a @ b + addend. Without b, the row sums of a. The rows of `out` are contiguous."""

    a: Tensor
    b: Tensor | None
    out: Tensor
    addend: Tensor | None = None  # laid out like `out`, which it may be


class _Sizes(NamedTuple):
    M: Any
    K: Any
    split: Any  # of K, for each program along the grid's second axis
    width: Any
    stride_am: Any
    stride_ak: Any
    stride_bk: Any
    stride_bn: Any
    stride_out: Any


@triton.jit
def _tile(
    left: tl.tensor, right: tl.tensor | None, out: tl.tensor, addend: tl.tensor | None, n: _Sizes,
    block: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = left.dtype.element_ty
    across = (n.width + BLOCK_N - 1) // BLOCK_N
    i = indices(block // across * BLOCK_M, BLOCK_M)[:, None]
    j = indices(block % across * BLOCK_N, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_K if right is None else BLOCK_N), tl.float32)
    first = tl.program_id(1) * n.split
    out += tl.program_id(1).to(tl.int64) * n.M * n.stride_out
    for start in range(first, tl.minimum(first + n.split, n.K), BLOCK_K):
        k = indices(start, BLOCK_K)
        a = tl.load(
            left + i * n.stride_am + k[None, :] * n.stride_ak, (i < n.M) & (k < n.K)[None, :], 0.0
        )
        if right is None:
            total += a.to(tl.float32)
        else:
            where = right + k[:, None] * n.stride_bk + j * n.stride_bn
            b = tl.load(where, (k < n.K)[:, None] & (j < n.width), 0.0)
            total = tl.dot(a, b.to(DTYPE), total, input_precision=PRECISION)
    if right is None:
        tl.store(out + i, tl.sum(total, 1, keep_dims=True), i < n.M)
    else:
        inside = (i < n.M) & (j < n.width)
        if addend is not None:
            total += tl.load(addend + i * n.stride_out + j, inside, 0.0).to(tl.float32)
            tl.debug_barrier()  # another warp may be about to overwrite what this one read
        tl.store(out + i * n.stride_out + j, total, inside)


@triton.jit
def nlm_grouped_gemm(
    a: tl.tuple, b: tl.tuple, out: tl.tuple, addend: tl.tuple, sizes: tl.tuple,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS x COLUMNS of one result. The jobs' programs follow one another."""
    block = tl.program_id(0)
    for i in tl.static_range(len(a)):
        blocks = (sizes[i].M + BLOCK_M - 1) // BLOCK_M * ((sizes[i].width + BLOCK_N - 1) // BLOCK_N)
        if (block >= 0) & (block < blocks):
            _tile(
                a[i], b[i], out[i], addend[i], sizes[i], block, BLOCK_M, BLOCK_N, BLOCK_K, PRECISION
            )
        block -= blocks


def grouped_gemm_tile(gpu: GPUSpec, dtype: torch.dtype) -> Tile:
    """One launch has results both thin and square."""
    return Tile(64, 64, 128 // dtype.itemsize, num_warps=4, num_stages=2 if gpu.is_amd else 3)


def _count_blocks(gemm: Gemm, tile: Tile) -> int:
    width = 1 if gemm.b is None else gemm.b.shape[1]
    return cdiv(len(gemm.a), tile.block_m) * cdiv(width, tile.block_n)


def grouped_gemm(gemms: list[Gemm], tile: Tile, precision: str, split: int | None = None) -> None:
    """Do every job. Each b is cast to its a's dtype as it is loaded.

    With `split`, each such length of K has a result of its own, and they follow one another.
    """
    sizes = []
    for a, b, out, _ in gemms:
        (M, K), (width, b_strides) = a.shape, (1, (0, 0)) if b is None else (b.shape[1], b.stride())
        sizes.append(
            _Sizes._make((M, K, split or K, width, *a.stride(), *b_strides, out.stride(0)))
        )
    if blocks := sum(_count_blocks(gemm, tile) for gemm in gemms):
        device, splits = gemms[0].out.device, cdiv(sizes[0].K, split) if split else 1
        launch(
            nlm_grouped_gemm, (blocks, splits), device, *zip(*gemms, strict=True), tuple(sizes),
            tile.block_m, tile.block_n, tile.block_k, precision, **tile.options(gpu_of(device)),
        )  # fmt: skip


def layer_gemm(gemm: Gemm) -> None:
    """cuBLAS obeys the matmul setting for TF32. A layer owes cuDNN's, whose default differs.

    Then the GEMM is ours. A weight's gradient has few tiles and a long K, so K is shared out, and
    the partial results are added in a fixed order, with no atomics.
    """
    a, b, out, addend = gemm
    precision = dot_precision(a.dtype, in_layer=True)
    if precision == dot_precision(a.dtype) and b is not None:
        return cublas_gemm(a, b, out, accumulate=addend is not None)
    tile = grouped_gemm_tile(gpu_of(a.device), a.dtype)
    most = 2 * gpu_of(out.device).num_sms // max(_count_blocks(gemm, tile), 1)
    steps = cdiv(a.shape[1], tile.block_k)
    splits = min(most, steps // MIN_SPLIT_STEPS)
    if splits < 2 or addend is not None:
        return grouped_gemm([gemm], tile, precision)
    split = cdiv(steps, splits) * tile.block_k
    shape = (cdiv(a.shape[1], split), *out.shape)
    partials = torch.empty(shape, dtype=out.dtype, device=out.device)
    grouped_gemm([Gemm(a, b, partials.flatten(0, 1))], tile, precision, split)
    torch.sum(partials, 0, out=out)
