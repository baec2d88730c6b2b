"""The Elman step, h' = f(W_ih x + b_ih + W_hh h + b_hh).

A step is too small to be bound by arithmetic: launches are its cost. Forward is one launch where
PyTorch makes four, and backward is two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, add_product, indices, rows_at, tanh
from nlm.kernels.recurrent.tiling import tile_for
from nlm.kernels.runtime.chips import chip_of
from nlm.kernels.runtime.launch import count_tiles, dot_precision, launch, row_alignment


@triton.jit
def _activate(z: tl.tensor, NONLINEARITY: tl.constexpr) -> tl.tensor:
    if NONLINEARITY == "tanh":
        y = tanh(z)
    elif NONLINEARITY == "relu":
        y = tl.where(z < 0.0, 0.0, z)  # tl.maximum would turn a NaN into 0
    else:
        y = 1.0 / (1.0 + tl.exp2(-z * LOG2_E))
    return y


@triton.jit
def _through_activation(g: tl.tensor, y: tl.tensor, NONLINEARITY: tl.constexpr) -> tl.tensor:
    """g f'(z), from y = f(z)."""
    if NONLINEARITY == "tanh":
        dz = g * ((1.0 - y) * (1.0 + y))
    elif NONLINEARITY == "relu":
        dz = tl.where(y <= 0.0, 0.0, g)
    else:
        dz = g * (y * (1.0 - y))
    return dz


@triton.jit(do_not_specialize=["B"])
def _elman_step(
    x: tl.tensor, h: tl.tensor, w_ih: tl.tensor, w_hh: tl.tensor, b_ih: tl.tensor,
    b_hh: tl.tensor, out: tl.tensor, B: tl.tensor,
    x_row: tl.tensor, x_step: tl.tensor, h_row: tl.tensor, h_step: tl.tensor,
    ih_row: tl.tensor, ih_step: tl.tensor, hh_row: tl.tensor, hh_step: tl.tensor,
    D: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, NONLINEARITY: tl.constexpr, PRECISION: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS x COLUMNS of h'. Both products share its accumulator."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    b, j = indices(tl.program_id(0) * ROWS, ROWS), indices(tl.program_id(1) * COLUMNS, COLUMNS)
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    z = add_product(
        z, rows_at(x, b, x_row, ALIGN), b < B, x_step,
        rows_at(w_ih, j, ih_row, ALIGN), j < H, ih_step, D, DEPTH, DTYPE, PRECISION,
    )  # fmt: skip
    z = add_product(
        z, rows_at(h, b, h_row, ALIGN), b < B, h_step,
        rows_at(w_hh, j, hh_row, ALIGN), j < H, hh_step, H, DEPTH, DTYPE, PRECISION,
    )  # fmt: skip
    if b_ih is not None:
        z += tl.load(b_ih + j, j < H, 0.0).to(tl.float32)[None, :]
    if b_hh is not None:
        z += tl.load(b_hh + j, j < H, 0.0).to(tl.float32)[None, :]
    inside = (b < B)[:, None] & (j < H)[None, :]
    tl.store(out + b[:, None] * H + j[None, :], _activate(z, NONLINEARITY), inside)


def elman_step(
    x: Tensor,
    h: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    nonlinearity: str,
    dtype: torch.dtype,
) -> Tensor:
    """The next state. Operands of another dtype are cast to `dtype` inside the kernel."""
    (B, D), H = x.shape, h.shape[1]
    device = x.device
    out = torch.empty((B, H), dtype=dtype, device=device)
    strides = x.stride() + h.stride() + w_ih.stride() + w_hh.stride()
    tile = tile_for("elman", device, (x, h, w_ih, w_hh), B, H)
    launch(
        _elman_step, (count_tiles(B, tile.rows), count_tiles(H, tile.columns)), device,
        x, h, w_ih, w_hh,
        None if b_ih is None else b_ih.contiguous(), None if b_hh is None else b_hh.contiguous(),
        out, B, *strides,
        D, H, tile.rows, tile.columns, tile.depth, nonlinearity, dot_precision(dtype),
        row_alignment(*strides[::2]), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


@triton.jit
def _gradient_tile(
    g: tl.tensor, g_step: tl.tensor, y: tl.tensor, y_step: tl.tensor, i: tl.tensor,
    M: tl.tensor, K: tl.tensor, right: tl.tensor, right_row: tl.tensor, right_step: tl.tensor,
    out: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, NONLINEARITY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Rows `i` and one block of columns of dZ @ right. Without `right`, the row sums of dZ."""
    DTYPE: tl.constexpr = y.dtype.element_ty
    j = indices(block * COLUMNS, COLUMNS)[None, :]
    total = tl.zeros((i.shape[0], DEPTH if right is None else COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        k = indices(start, DEPTH)
        inside = (i < M) & (k < K)[None, :]
        dz = _through_activation(
            tl.load(g + k[None, :] * g_step, inside, 0.0).to(tl.float32),
            tl.load(y + k[None, :] * y_step, inside, 0.0).to(tl.float32),
            NONLINEARITY,
        )
        if right is None:
            total += dz
        else:
            where = right + k[:, None] * right_row + j * right_step
            other = tl.load(where, (k < K)[:, None] & (j < WIDTH), 0.0)
            total = tl.dot(dz.to(DTYPE), other.to(DTYPE), total, input_precision=PRECISION)
    if right is None:
        tl.store(out + i, tl.sum(total, 1, keep_dims=True), i < M)
    else:
        tl.store(out + i * WIDTH + j, total, (i < M) & (j < WIDTH))


@triton.jit
def _elman_gradients(
    g: tl.tensor, y: tl.tensor, first: tl.tensor, second: tl.tensor,
    first_out: tl.tensor, second_out: tl.tensor, sums_out: tl.tensor, M: tl.tensor, K: tl.tensor,
    g_row: tl.tensor, g_step: tl.tensor, y_row: tl.tensor, y_step: tl.tensor,
    first_row: tl.tensor, first_step: tl.tensor, second_row: tl.tensor, second_step: tl.tensor,
    FIRST: tl.constexpr, SECOND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, NONLINEARITY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """dZ @ first, dZ @ second and the row sums of dZ, where dZ = g f'(z) is M x K.

    A program owns ROWS x COLUMNS of one result. It makes dZ as it goes, so dZ is never stored.
    FIRST and SECOND are the results' widths, and 0 for a result that nobody needs.
    """
    FIRST_END: tl.constexpr = (FIRST + COLUMNS - 1) // COLUMNS
    SECOND_END: tl.constexpr = FIRST_END + (SECOND + COLUMNS - 1) // COLUMNS
    i, block = indices(tl.program_id(0) * ROWS, ROWS)[:, None], tl.program_id(1)
    g += i * g_row
    y += i * y_row
    if block < FIRST_END:
        if FIRST > 0:
            _gradient_tile(
                g, g_step, y, y_step, i, M, K, first, first_row, first_step, first_out,
                block, FIRST, COLUMNS, DEPTH, NONLINEARITY, PRECISION,
            )  # fmt: skip
    elif block < SECOND_END:
        if SECOND > 0:
            _gradient_tile(
                g, g_step, y, y_step, i, M, K, second, second_row, second_step, second_out,
                block - FIRST_END, SECOND, COLUMNS, DEPTH, NONLINEARITY, PRECISION,
            )  # fmt: skip
    elif sums_out is not None:
        _gradient_tile(
            g, g_step, y, y_step, i, M, K, None, 0, 0, sums_out,
            block, 1, COLUMNS, DEPTH, NONLINEARITY, PRECISION,
        )  # fmt: skip


def elman_gradients(
    upstream: Tensor,
    output: Tensor,
    first: Tensor,
    second: Tensor,
    first_out: Tensor | None,
    second_out: Tensor | None,
    sums_out: Tensor | None,
    nonlinearity: str,
) -> None:
    """Fill each contiguous result that is given: dZ @ first, dZ @ second and dZ's row sums.

    With the two weights these are dx and dh. With `upstream` and `output` transposed, and x and h,
    they are the gradients of the two weights and of a bias.
    """
    M, K = output.shape
    widths = [0 if out is None else out.shape[1] for out in (first_out, second_out)]
    tile = tile_for("elman-gradients", output.device, (upstream, first, second), M, second.shape[1])
    blocks = sum(count_tiles(width, tile.columns) for width in widths) + (sums_out is not None)
    launch(
        _elman_gradients, (count_tiles(M, tile.rows), blocks), output.device,
        upstream, output, first, second, first_out, second_out, sums_out, M, K,
        *upstream.stride(), *output.stride(), *first.stride(), *second.stride(),
        *widths, tile.rows, tile.columns, tile.depth, nonlinearity, dot_precision(output.dtype),
        **tile.options(chip_of(output.device)),
    )  # fmt: skip
