"""Which rows and columns a program owns, and where they lie in memory at each step.

Steps count in the order of work. A reverse direction starts each row at its own last token, so in
both directions a row is live from step 0 until its length.

With several heads the recurrent weight is block-diagonal. A program's columns then lie within one
head, and its matmul reduces over that head's units alone.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nlm.kernels.arithmetic import indices
from nlm.kernels.recurrent.matmul import Operand


class Batch(NamedTuple):
    T: Any
    B: Any
    N: Any  # tokens
    direction: Any
    first: Any  # the tile's first row
    rank: Any  # this program's number in its group
    head_start: Any  # the first unit of its head
    rank_in_head: Any


class Offsets(NamedTuple):
    """A block of the state. Rows are (ROWS, 1), and columns (1, COLUMNS)."""

    b: Any
    row: Any  # among all directions' rows
    row_mask: Any
    length: Any
    columns: Any
    col_mask: Any
    width: Any


class StepIndex(NamedTuple):
    """Where a block's tokens lie at one time step, and their masks."""

    saved: Any  # its rows in a (directions, N, ...) tensor
    output: Any  # and in an (N, directions, ...) one
    present: Any  # the token exists, though it may be padding
    live: Any
    carried: Any  # it is live, and the state that enters it was not reset


@triton.jit
def _offsets(
    batch: Batch,
    seq: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    CFG: tl.constexpr,
) -> Offsets:
    b = batch.first + rows[:, None]
    row_mask = (b < batch.B) & (rows[:, None] < CFG.rows)
    if seq.lengths is None:
        length = tl.where(row_mask, batch.T, 0)
    else:  # the assertion on lengths does not stop a GPU in time
        length = tl.maximum(tl.load(seq.lengths + b, row_mask, 0), 0)
        length = tl.minimum(length, batch.T).to(tl.int32)
    columns = columns[None, :]
    return Offsets(
        b, batch.direction * batch.B + b, row_mask, length, columns, columns < WIDTH, WIDTH
    )


@triton.jit
def block_offsets(batch: Batch, seq: tl.tuple, CFG: tl.constexpr) -> tuple:
    """The program's blocks: in matmuls of H columns, at the cell, and in h.

    They are the same unless the cell takes whole rows, to sum over units, or the layer projects.
    """
    rows = indices(0, CFG.rows)
    in_head = indices(batch.rank_in_head * CFG.units, CFG.units)
    units = _offsets(batch, seq, rows, in_head, CFG.H // CFG.heads, CFG)
    if CFG.heads > 1:
        columns = batch.head_start + units.columns
        units = Offsets(
            units.b, units.row, units.row_mask, units.length, columns, units.col_mask, CFG.H
        )
    cell = units
    if CFG.regroups:
        own = indices(batch.rank * CFG.cell_rows, CFG.cell_rows)
        cell = _offsets(batch, seq, own, indices(0, CFG.whole), CFG.H, CFG)
    state = cell
    if CFG.projects:
        state = _offsets(
            batch, seq, rows, indices(batch.rank * CFG.outputs, CFG.outputs), CFG.P, CFG
        )
    return units, cell, state


@triton.jit
def _token(
    batch: Batch, seq: tl.tuple, b: tl.tensor, t: tl.tensor, live: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    if seq.offsets is not None:
        token = tl.load(seq.offsets + t, live, 0) + b
    elif CFG.batch_first:
        token = b * batch.T + t
    else:
        token = t.to(tl.int64) * batch.B + b
    return token


@triton.jit
def index_at(
    batch: Batch, seq: tl.tuple, offs: Offsets, step: tl.tensor, CFG: tl.constexpr
) -> StepIndex:
    live = (step >= 0) & (step < offs.length)
    reverse = batch.direction == 1
    t = tl.where(live & reverse, offs.length - 1 - step, step)
    token = _token(batch, seq, offs.b, t, live, CFG)
    present, carried = live, live
    if seq.offsets is None:
        present = offs.row_mask & (step >= 0) & (step < batch.T)
    if seq.resets is not None:
        # A reset lies between its token and the one before, which going backwards is a step later.
        marked = live & ((step > 0) | (batch.direction == 0))
        mark = _token(batch, seq, offs.b, t + reverse.to(tl.int32), marked, CFG)
        carried = live & (tl.load(seq.resets + mark, marked, 0) == 0)
    saved = batch.direction * batch.N + token
    return StepIndex(saved, token * CFG.directions + batch.direction, present, live, carried)


@triton.jit
def read(
    base: tl.tensor | None,
    rows: tl.tensor,
    mask: tl.tensor,
    offs: Offsets,
    COUNT: tl.constexpr = 1,
    PREACTS: tl.constexpr = 0,
) -> tuple:
    """A block's float32 values in the first COUNT of a row's PREACTS parts. None holds zeros."""
    blocks = ()
    for i in tl.static_range(COUNT):
        if base is None:
            block = tl.zeros((mask & offs.col_mask).shape, tl.float32)
        else:
            where = base + (rows * (PREACTS if PREACTS else COUNT) + i) * offs.width + offs.columns
            block = tl.load(where, mask & offs.col_mask, 0, cache_modifier=".cg").to(tl.float32)
        blocks += (block,)
    return blocks


@triton.jit
def write(
    base: tl.tensor | None, rows: tl.tensor, mask: tl.tensor, offs: Offsets, blocks: tl.tuple
) -> None:
    if base is not None:
        for i in tl.static_range(len(blocks)):
            where = base + (rows * len(blocks) + i) * offs.width + offs.columns
            tl.store(where, blocks[i], mask & offs.col_mask)


@triton.jit
def parameter(base: tl.tensor | None, batch: Batch, offs: Offsets, COUNT: tl.constexpr) -> tuple:
    return read(base, batch.direction, offs.col_mask, offs, COUNT)


@triton.jit
def zoneout_keep(keep: tl.tensor, at: StepIndex, offs: Offsets) -> tl.tensor:
    """Zoneout's share of the old state: a mask in training, and else its mean."""
    if keep.dtype.element_ty == tl.float32:
        share = tl.load(keep)
    else:
        share = read(keep, at.saved, at.live, offs)[0]
    return share


@triton.jit
def whole_rows(
    base: tl.tensor, rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr = 1
) -> Operand:
    """Rows of COUNT blocks, as the operands of a matmul."""
    starts = ()
    for i in tl.static_range(COUNT):
        starts += (base + (rows * COUNT + i) * WIDTH,)
    return Operand(starts, mask, 1)


@triton.jit
def weight_slice(
    weight: tl.tensor, batch: Batch, offs: Offsets, GATES: tl.constexpr, DEPTH: tl.constexpr
) -> Operand:
    """What makes a block's columns, in a (directions, GATES, its width, DEPTH) weight."""
    starts = ()
    for gate in tl.static_range(GATES):
        starts += (weight + ((batch.direction * GATES + gate) * offs.width + offs.columns) * DEPTH,)
    return Operand(starts, offs.col_mask, 1)


@triton.jit
def program_coordinates(
    first_group: tl.tensor, T: tl.tensor, B: tl.tensor, N: tl.tensor, CFG: tl.constexpr
) -> tuple:
    """A group is the programs that share one direction of one batch tile, and one head unless the
    cell takes whole rows."""
    group = first_group + (tl.program_id(0) // CFG.group_size).to(tl.int64)
    rank = tl.program_id(0) % CFG.group_size
    direction, tile, head, rank_in_head = group % CFG.directions, group // CFG.directions, 0, rank
    if CFG.heads > 1:
        if CFG.regroups:
            PER_HEAD: tl.constexpr = CFG.group_size // CFG.heads
            head, rank_in_head = rank // PER_HEAD, rank % PER_HEAD
        else:
            tile, head = tile // CFG.heads, tile % CFG.heads
    head_start = head * (CFG.H // CFG.heads)
    return group, Batch(T, B, N, direction, tile * CFG.rows, rank, head_start, rank_in_head)
