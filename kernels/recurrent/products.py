"""Several plain matrix products in one launch, for when each is too small to fill a launch."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices
from nlm.kernels.runtime.chips import chip_of
from nlm.kernels.runtime.launch import count_tiles, launch
from nlm.kernels.runtime.tiles import Tile


class Job(NamedTuple):
    """out = a @ b + addend. Without b, the row sums of a. The rows of `out` are contiguous."""

    a: Tensor
    b: Tensor | None
    out: Tensor
    addend: Tensor | None = None  # laid out like `out`, which it may be


class _Sizes(NamedTuple):
    M: Any
    K: Any
    width: Any
    a_row: Any
    a_step: Any
    b_row: Any
    b_step: Any
    out_row: Any


@triton.jit
def _tile(
    left: tl.tensor, right: tl.tensor | None, out: tl.tensor, addend: tl.tensor | None, n: _Sizes,
    block: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = left.dtype.element_ty
    across = (n.width + COLUMNS - 1) // COLUMNS
    i = indices(block // across * ROWS, ROWS)[:, None]
    j = indices(block % across * COLUMNS, COLUMNS)[None, :]
    total = tl.zeros((ROWS, DEPTH if right is None else COLUMNS), tl.float32)
    for start in range(0, n.K, DEPTH):
        k = indices(start, DEPTH)
        a = tl.load(left + i * n.a_row + k[None, :] * n.a_step, (i < n.M) & (k < n.K)[None, :], 0.0)
        if right is None:
            total += a.to(tl.float32)
        else:
            where = right + k[:, None] * n.b_row + j * n.b_step
            b = tl.load(where, (k < n.K)[:, None] & (j < n.width), 0.0)
            total = tl.dot(a, b.to(DTYPE), total, input_precision=PRECISION)
    if right is None:
        tl.store(out + i, tl.sum(total, 1, keep_dims=True), i < n.M)
    else:
        inside = (i < n.M) & (j < n.width)
        if addend is not None:
            total += tl.load(addend + i * n.out_row + j, inside, 0.0).to(tl.float32)
            tl.debug_barrier()  # another warp may be about to overwrite what this one read
        tl.store(out + i * n.out_row + j, total, inside)


@triton.jit
def nlm_products(
    a: tl.tuple, b: tl.tuple, out: tl.tuple, addend: tl.tuple, sizes: tl.tuple, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS x COLUMNS of one result. The jobs' programs follow one another."""
    block = tl.program_id(0)
    for i in tl.static_range(len(a)):
        blocks = (sizes[i].M + ROWS - 1) // ROWS * ((sizes[i].width + COLUMNS - 1) // COLUMNS)
        if (block >= 0) & (block < blocks):
            _tile(a[i], b[i], out[i], addend[i], sizes[i], block, ROWS, COLUMNS, DEPTH, PRECISION)
        block -= blocks


def products(jobs: list[Job], tile: Tile, precision: str) -> None:
    """Do every job. Each b is cast to its a's dtype as it is loaded."""
    sizes, blocks = [], 0
    for a, b, out, _ in jobs:
        width, b_strides = (1, (0, 0)) if b is None else (b.shape[1], b.stride())
        sizes.append(_Sizes._make((*a.shape, width, *a.stride(), *b_strides, out.stride(0))))
        blocks += count_tiles(a.shape[0], tile.rows) * count_tiles(width, tile.columns)
    if blocks:
        device: torch.device = jobs[0].out.device
        launch(
            nlm_products, (blocks,), device, *zip(*jobs, strict=True), tuple(sizes),
            tile.rows, tile.columns, tile.depth, precision, **tile.options(chip_of(device)),
        )  # fmt: skip
