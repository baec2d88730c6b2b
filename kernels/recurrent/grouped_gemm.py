"""Several plain matmuls in one launch, for when each is too small to fill a launch."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices
from nlm.kernels.runtime.gpus import gpu_of
from nlm.kernels.runtime.launch import count_tiles, launch
from nlm.kernels.runtime.tiles import Tile


class Gemm(NamedTuple):
    """out = a @ b + addend. Without b, the row sums of a. The rows of `out` are contiguous."""

    a: Tensor
    b: Tensor | None
    out: Tensor
    addend: Tensor | None = None  # laid out like `out`, which it may be


class _Sizes(NamedTuple):
    M: Any
    K: Any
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
    for start in range(0, n.K, BLOCK_K):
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


def grouped_gemm(gemms: list[Gemm], tile: Tile, precision: str) -> None:
    """Do every job. Each b is cast to its a's dtype as it is loaded."""
    sizes, blocks = [], 0
    for a, b, out, _ in gemms:
        width, b_strides = (1, (0, 0)) if b is None else (b.shape[1], b.stride())
        sizes.append(_Sizes._make((*a.shape, width, *a.stride(), *b_strides, out.stride(0))))
        blocks += count_tiles(a.shape[0], tile.block_m) * count_tiles(width, tile.block_n)
    if blocks:
        device: torch.device = gemms[0].out.device
        launch(
            nlm_grouped_gemm, (blocks,), device, *zip(*gemms, strict=True), tuple(sizes),
            tile.block_m, tile.block_n, tile.block_k, precision, **tile.options(gpu_of(device)),
        )  # fmt: skip
