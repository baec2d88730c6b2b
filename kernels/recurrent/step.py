"""One step of any cell.

A step is too small to be bound by arithmetic: launches are its cost. Forward is one launch, with
both products, the biases and the gates. Backward is two: the slots' gradients, then every product.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices, rows_at
from nlm.kernels.recurrent.cells import FUNCTIONS, of_state, plus, slots_of
from nlm.kernels.recurrent.multiply import Lines, Product, streamed
from nlm.kernels.recurrent.operands import CELLS, Step
from nlm.kernels.recurrent.products import Job, products
from nlm.kernels.recurrent.seats import Seat, read, write
from nlm.kernels.recurrent.tiling import products_tile, tile_for
from nlm.kernels.runtime.chips import chip_of
from nlm.kernels.runtime.launch import count_tiles, dot_precision, launch, row_alignment

GRADIENT_ROWS, GRADIENT_COLUMNS = 4, 128


@triton.jit
def _seat(B: tl.tensor, H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Seat:
    b = indices(tl.program_id(0) * ROWS, ROWS)[:, None]
    j = indices(tl.program_id(1) * COLUMNS, COLUMNS)[None, :]
    return Seat(b, b, b < B, 1, j, j < H, H)


@triton.jit
def _carried(resets: tl.tensor | None, seat: Seat) -> tl.tensor:
    carried = seat.seated
    if resets is not None:
        carried &= tl.load(resets + seat.b, seat.seated, 0) == 0
    return carried


@triton.jit
def _strided(base: tl.tensor, strides: tl.tuple, mask: tl.tensor, seat: Seat) -> tl.tensor:
    where = base + seat.b * strides[0] + seat.columns * strides[1]
    return tl.load(where, mask & seat.inside, 0.0).to(tl.float32)


@triton.jit
def _gates(
    a: tl.tensor, a_strides: tl.tuple, mask: tl.tensor, w: tl.tensor, w_strides: tl.tuple,
    seat: Seat, DTYPE: tl.constexpr, GATES: tl.constexpr, P: tl.constexpr, ALIGN: tl.constexpr,
) -> tuple:  # fmt: skip
    starts = ()
    for gate in tl.static_range(GATES):
        starts += (rows_at(w, gate * seat.width + seat.columns, w_strides[0], ALIGN),)
    rows = Lines((rows_at(a, seat.b, a_strides[0], ALIGN),), mask, a_strides[1])
    return streamed(rows, Lines(starts, seat.inside, w_strides[1]), DTYPE, P)


@triton.jit(do_not_specialize=["B"])
def nlm_step(
    step: Step, strides: tl.tuple, new_h: tl.tensor, new_c: tl.tensor | None,
    z_out: tl.tensor | None, B: tl.tensor, FORWARD: tl.constexpr, CELL: tl.constexpr,
    OVER_D: tl.constexpr, OVER_H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS x COLUMNS of the new state, and so those columns of every gate."""
    DTYPE: tl.constexpr = new_h.dtype.element_ty
    GATES: tl.constexpr = CELL.gates
    seat = _seat(B, OVER_H.depth, ROWS, COLUMNS)
    carried = _carried(step.resets, seat)
    from_input = _gates(
        step.x, strides[0], seat.seated, step.w_ih, strides[3], seat, DTYPE, GATES, OVER_D, ALIGN
    )
    # A layer keeps this product in DTYPE, and a cell state would carry the difference.
    if GATES > 1:
        from_input = [block.to(DTYPE) for block in from_input]
    from_state = _gates(
        step.h, strides[1], carried, step.w_hh, strides[4], seat, DTYPE, GATES, OVER_H, ALIGN
    )
    b_ih, b_hh = (
        read(step.b_ih, 0, seat.inside, seat, GATES),
        read(step.b_hh, 0, seat.inside, seat, GATES),
    )
    z = slots_of([block.to(tl.float32) for block in from_input], from_state, CELL)
    z = plus(z, slots_of(b_ih, b_hh, CELL))
    if CELL.memory:
        h, c = FORWARD(z, _strided(step.c, strides[2], carried, seat), None)
        write(new_c, seat.b, seat.seated, seat, (c,))
    else:
        h = FORWARD(z, _strided(step.h, strides[1], carried, seat))
    write(new_h, seat.b, seat.seated, seat, (h,))
    write(z_out, seat.b, seat.seated, seat, z)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def advance(step: Step, cell: str, new_h: Tensor, new_c: Tensor | None, z: Tensor | None) -> None:
    """Fill the new state, and the slots. Operands are cast to `new_h`'s dtype as they arrive."""
    x, h, c, w_ih, w_hh, b_ih, b_hh, resets = step
    (B, D), H, device = x.shape, h.shape[1], x.device
    strides = (
        x.stride(),
        h.stride(),
        (0, 0) if c is None else c.stride(),
        w_ih.stride(),
        w_hh.stride(),
    )
    tile, precision = tile_for(cell, device, (x, h, w_ih, w_hh), B, H), dot_precision(new_h.dtype)
    launch(
        nlm_step, (count_tiles(B, tile.rows), count_tiles(H, tile.columns)), device,
        Step(x, h, c, w_ih, w_hh, _contiguous(b_ih), _contiguous(b_hh), _contiguous(resets)),
        strides, new_h, new_c, z, B, FUNCTIONS[cell][0], CELLS[cell],
        Product(D, tile.depth, 1, precision), Product(H, tile.depth, 1, precision),
        tile.rows, tile.columns, row_alignment(*(strides[i][0] for i in (0, 1, 3, 4))),
        **tile.options(chip_of(device)),
    )  # fmt: skip


@triton.jit(do_not_specialize=["B"])
def nlm_step_gradients(
    z: tl.tensor, old: tl.tensor, dh: tl.tensor, dc: tl.tensor | None, strides: tl.tuple,
    resets: tl.tensor | None, d_input: tl.tensor, d_state: tl.tensor | None,
    d_old: tl.tensor | None, B: tl.tensor, BACKWARD: tl.constexpr, CELL: tl.constexpr,
    H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of the two products, and the direct one of `old`: c if there is one, else h."""
    seat = _seat(B, H, ROWS, COLUMNS)
    carried = _carried(resets, seat)
    slots = read(z, seat.b, seat.seated, seat, CELL.slots)
    state, g = _strided(old, strides[0], carried, seat), _strided(dh, strides[1], seat.seated, seat)
    if CELL.memory:
        dz, direct = BACKWARD(slots, state, g, _strided(dc, strides[2], seat.seated, seat), None)
    else:
        dz, direct = BACKWARD(slots, state, g)
    write(d_input, seat.b, seat.seated, seat, dz[: CELL.gates])
    write(d_state, seat.b, seat.seated, seat, of_state(dz, CELL))
    write(d_old, seat.b, seat.seated, seat, (tl.where(carried, direct, 0.0),))


def pull(step: Step, cell: str, z: Tensor, dh: Tensor, dc: Tensor | None, out: Step) -> None:
    """Fill each contiguous gradient that `out` has, from those of the new state."""
    (B, H), device, kind = step.h.shape, z.device, CELLS[cell]
    size = (B, kind.gates * H)
    d_input = torch.empty(size, dtype=z.dtype, device=device)
    d_state = torch.empty(size, dtype=z.dtype, device=device) if kind.apart else d_input
    old, d_old = (step.h, out.h) if step.c is None else (step.c, out.c)
    launch(
        nlm_step_gradients, (count_tiles(B, GRADIENT_ROWS), count_tiles(H, GRADIENT_COLUMNS)),
        device,
        z, old, dh, dc, (old.stride(), dh.stride(), (0, 0) if dc is None else dc.stride()),
        _contiguous(step.resets), d_input, d_state if kind.apart else None, d_old, B,
        FUNCTIONS[cell][1], kind, H, GRADIENT_ROWS, GRADIENT_COLUMNS,
    )  # fmt: skip
    h = step.h
    if step.resets is not None and out.w_hh is not None:
        h = h.masked_fill(step.resets[:, None], 0)
    jobs = [
        (d_input, step.w_ih, out.x, None),
        (d_state, step.w_hh, out.h, None if kind.memory else out.h),
        (d_input.T, step.x, out.w_ih, None),
        (d_state.T, h, out.w_hh, None),
        (d_input.T, None, out.b_ih, None),
        (d_state.T, None, out.b_hh, None),
    ]
    wanted = [Job(*job) for job in jobs if job[2] is not None]  # type: ignore[arg-type]
    products(wanted, products_tile(chip_of(device), z.dtype), dot_precision(z.dtype))
    if step.resets is not None and out.h is not None:
        out.h.masked_fill_(step.resets[:, None], 0)
