"""Which rows and columns a program owns, and where they lie in memory at each step.

Steps count in the order of work. A reverse direction starts each row at its own last token, so in
both directions a row is live from step 0 until its length.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nlm.kernels.arithmetic import indices
from nlm.kernels.recurrent.multiply import Lines


class Batch(NamedTuple):
    T: Any
    B: Any
    N: Any  # tokens
    direction: Any
    first: Any  # the tile's first row
    share: Any  # this program's number in its team


class Seat(NamedTuple):
    """A block of the state. Rows are (ROWS, 1), and columns (1, COLUMNS)."""

    b: Any
    row: Any  # among all directions' rows
    seated: Any
    length: Any
    columns: Any
    inside: Any
    width: Any


class Place(NamedTuple):
    """A seat at one step."""

    saved: Any  # its rows in a (directions, N, ...) tensor
    output: Any  # and in an (N, directions, ...) one
    present: Any  # the token exists, though it may be padding
    live: Any
    carried: Any  # it is live, and the state that enters it was not reset


@triton.jit
def _seat(
    batch: Batch,
    marks: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
) -> Seat:
    b = batch.first + rows[:, None]
    seated = (b < batch.B) & (rows[:, None] < K.rows)
    if marks.lengths is None:
        length = tl.where(seated, batch.T, 0)
    else:  # the assertion on lengths does not stop a GPU in time
        length = tl.maximum(tl.load(marks.lengths + b, seated, 0), 0)
        length = tl.minimum(length, batch.T).to(tl.int32)
    columns = columns[None, :]
    return Seat(b, batch.direction * batch.B + b, seated, length, columns, columns < WIDTH, WIDTH)


@triton.jit
def seats(batch: Batch, marks: tl.tuple, K: tl.constexpr) -> tuple:
    """The program's seats: in products of H columns, at the cell, and in h.

    They are the same unless a layer normalises, which takes whole rows, or projects.
    """
    rows = indices(0, K.rows)
    units = _seat(batch, marks, rows, indices(batch.share * K.units, K.units), K.H, K)
    cell = units
    if K.regroups:
        own = indices(batch.share * K.cell_rows, K.cell_rows)
        cell = _seat(batch, marks, own, indices(0, K.whole), K.H, K)
    state = cell
    if K.projects:
        state = _seat(batch, marks, rows, indices(batch.share * K.outputs, K.outputs), K.P, K)
    return units, cell, state


@triton.jit
def _token(
    batch: Batch, marks: tl.tuple, b: tl.tensor, t: tl.tensor, live: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    if marks.offsets is not None:
        token = tl.load(marks.offsets + t, live, 0) + b
    elif K.batch_first:
        token = b * batch.T + t
    else:
        token = t.to(tl.int64) * batch.B + b
    return token


@triton.jit
def locate(batch: Batch, marks: tl.tuple, seat: Seat, step: tl.tensor, K: tl.constexpr) -> Place:
    live = (step >= 0) & (step < seat.length)
    reverse = batch.direction == 1
    t = tl.where(live & reverse, seat.length - 1 - step, step)
    token = _token(batch, marks, seat.b, t, live, K)
    present, carried = live, live
    if marks.offsets is None:
        present = seat.seated & (step >= 0) & (step < batch.T)
    if marks.resets is not None:
        # A reset lies between its token and the one before, which going backwards is a step later.
        marked = live & ((step > 0) | (batch.direction == 0))
        mark = _token(batch, marks, seat.b, t + reverse.to(tl.int32), marked, K)
        carried = live & (tl.load(marks.resets + mark, marked, 0) == 0)
    saved = batch.direction * batch.N + token
    return Place(saved, token * K.directions + batch.direction, present, live, carried)


@triton.jit
def read(
    base: tl.tensor | None,
    rows: tl.tensor,
    mask: tl.tensor,
    seat: Seat,
    COUNT: tl.constexpr = 1,
    SLOTS: tl.constexpr = 0,
) -> tuple:
    """A seat's float32 values in the first COUNT of a row's SLOTS blocks. None holds zeros."""
    blocks = ()
    for i in tl.static_range(COUNT):
        if base is None:
            block = tl.zeros((mask & seat.inside).shape, tl.float32)
        else:
            where = base + (rows * (SLOTS if SLOTS else COUNT) + i) * seat.width + seat.columns
            block = tl.load(where, mask & seat.inside, 0, cache_modifier=".cg").to(tl.float32)
        blocks += (block,)
    return blocks


@triton.jit
def write(
    base: tl.tensor | None, rows: tl.tensor, mask: tl.tensor, seat: Seat, blocks: tl.tuple
) -> None:
    if base is not None:
        for i in tl.static_range(len(blocks)):
            where = base + (rows * len(blocks) + i) * seat.width + seat.columns
            tl.store(where, blocks[i], mask & seat.inside)


@triton.jit
def parameter(base: tl.tensor | None, batch: Batch, seat: Seat, COUNT: tl.constexpr) -> tuple:
    return read(base, batch.direction, seat.inside, seat, COUNT)


@triton.jit
def kept(keep: tl.tensor, place: Place, seat: Seat) -> tl.tensor:
    """Zoneout's share of the old state: a mask in training, and else its mean."""
    if keep.dtype.element_ty == tl.float32:
        share = tl.load(keep)
    else:
        share = read(keep, place.saved, place.live, seat)[0]
    return share


@triton.jit
def whole_rows(
    base: tl.tensor, rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr = 1
) -> Lines:
    """Rows of COUNT blocks, as the operands of a product."""
    starts = ()
    for i in tl.static_range(COUNT):
        starts += (base + (rows * COUNT + i) * WIDTH,)
    return Lines(starts, mask, 1)


@triton.jit
def weight_slice(
    weight: tl.tensor, batch: Batch, seat: Seat, GATES: tl.constexpr, DEPTH: tl.constexpr
) -> Lines:
    """What makes a seat's columns, in a (directions, GATES, its width, DEPTH) weight."""
    starts = ()
    for gate in tl.static_range(GATES):
        starts += (weight + ((batch.direction * GATES + gate) * seat.width + seat.columns) * DEPTH,)
    return Lines(starts, seat.inside, 1)


@triton.jit
def take_place(
    first_team: tl.tensor, T: tl.tensor, B: tl.tensor, N: tl.tensor, K: tl.constexpr
) -> tuple:
    """A team is the programs that share one direction of one batch tile."""
    team = first_team + (tl.program_id(0) // K.shares).to(tl.int64)
    share = tl.program_id(0) % K.shares
    return team, Batch(T, B, N, team % K.directions, team // K.directions * K.rows, share)
