"""The time loop, forward: one kernel for every cell, option and regime.

The input's products are in `saved.z` beforehand. A step has up to three phases, and the programs of
a team exchange their results after each:

    recur     the state's product, by columns. Unless the layer regroups, the cell follows at once.
    cell      gates, normalisation and the cell state
    project   the cell's output times W_hr

A persistent launch takes every phase of every step, and holds its weights. Otherwise a launch takes
the phases between two exchanges, and its end is the barrier.
"""

import triton
import triton.language as tl

from nlm.kernels.recurrent.cells import plus, slots_of, times
from nlm.kernels.recurrent.exchange import arrive, assert_met, wait
from nlm.kernels.recurrent.multiply import by_held, hold, in_registers, streamed
from nlm.kernels.recurrent.norm import Norm, standardised
from nlm.kernels.recurrent.seats import (
    kept,
    locate,
    parameter,
    read,
    seats,
    take_place,
    weight_slice,
    whole_rows,
    write,
)


@triton.jit(do_not_specialize=["first_step", "first_team", "T", "B", "N"])
def nlm_walk(
    first_step: tl.tensor, first_team: tl.tensor, T: tl.tensor, B: tl.tensor, N: tl.tensor,
    weights: tl.tuple, marks: tl.tuple, saved: tl.tuple, states: tl.tensor,
    memory: tl.tensor | None, y: tl.tensor, cells: tl.tensor | None, regrouped: tl.tensor | None,
    unprojected: tl.tensor | None, counters: tl.tensor | None, FORWARD: tl.constexpr,
    K: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns its `seats` for all of time, and keeps their h and c in registers.

    `states` has two copies of h. Steps write them in turn, so that one barrier a step is enough,
    and the last step writes the first copy. `memory` is c, in float32, at the start and the end.
    """
    DTYPE: tl.constexpr = y.dtype.element_ty
    CELL: tl.constexpr = K.cell
    GATES: tl.constexpr = CELL.gates
    RECURRENCE: tl.constexpr = K.recurrence
    PROJECTION: tl.constexpr = K.projection
    team, batch = take_place(first_team, T, B, N, K)
    units, seat, state = seats(batch, marks, K)
    copy = K.directions * B.to(tl.int64) * K.P

    w_hh = weight_slice(weights.w_hh, batch, units, GATES, K.P)
    if K.persistent:
        held_hh = hold(w_hh, RECURRENCE)
    if K.projects:
        w_hr = weight_slice(weights.w_hr, batch, state, 1, K.H)
        if K.persistent:
            held_hr = hold(w_hr, PROJECTION)
    b_ih, b_hh = (
        parameter(weights.b_ih, batch, seat, GATES),
        parameter(weights.b_hh, batch, seat, GATES),
    )
    bias, gain = slots_of(b_ih, b_hh, CELL), parameter(weights.gain_hh, batch, seat, GATES)
    cell_gain = parameter(weights.gain_cell, batch, seat, 1)[0]
    cell_shift = parameter(weights.shift_cell, batch, seat, 1)[0]
    h = read(states + (T - first_step) % 2 * copy, state.row, state.seated, state)[0]
    c = read(memory, seat.row, seat.seated, seat)[0]
    due = tl.zeros((), tl.int64)

    for step in range(first_step, T if K.persistent else first_step + 1):
        at, state_at = locate(batch, marks, seat, step, K), locate(batch, marks, state, step, K)
        old_h = tl.where(state_at.carried, h, 0.0)
        from_input = read(saved.z, at.saved, at.live, seat, GATES, CELL.slots)

        if K.recurs:
            due = wait(counters, team, due)
            rows = whole_rows(states + (T - step) % 2 * copy, units.row, units.seated, K.P)
            if K.alone:
                from_state = in_registers((h,), held_hh, RECURRENCE)
            elif K.persistent:
                from_state = by_held(rows, held_hh, RECURRENCE)
            else:
                from_state = streamed(rows, w_hh, DTYPE, RECURRENCE)
            if K.regroups:
                write(regrouped, units.row, units.seated, units, from_state)
                due = arrive(counters, team, due, K.shares)

        if K.updates:
            if K.regroups:
                due = wait(counters, team, due)
                from_state = read(regrouped, seat.row, seat.seated, seat, GATES)
            # Resetting after the product keeps the marks' latency out of its way.
            from_state = [tl.where(at.carried, block, 0.0) for block in from_state]
            if K.normalises:
                write(saved.unnormalised, at.saved, at.present, seat, from_state)
                from_state = times(standardised(from_state, seat.inside, K.H)[0], gain)
            z = plus(slots_of(from_input, from_state, CELL), bias)
            old_c = tl.where(at.carried, c, 0.0)
            if CELL.memory:
                if K.normalises:
                    new_h, new_c = FORWARD(
                        z, old_c, Norm(cell_gain, cell_shift, seat.inside, K.H, 0, 0)
                    )
                else:
                    new_h, new_c = FORWARD(z, old_c, None)
                if marks.keep_c is not None:
                    keep = kept(marks.keep_c, at, seat)
                    new_c = keep * old_c + (1.0 - keep) * new_c
                c = tl.where(at.live, new_c, c)
            else:
                new_h = FORWARD(z, old_h)
            if K.projects:
                new_h = tl.where(at.live & seat.inside, new_h, 0.0)
                if not K.alone:
                    write(unprojected, seat.row, seat.seated, seat, (new_h,))
                    due = arrive(counters, team, due, K.shares)
                write(saved.unprojected, at.saved, at.present, seat, (new_h,))

        if K.finishes:
            if K.projects:
                if K.alone:
                    new_h = in_registers((new_h,), held_hr, PROJECTION)[0]
                else:
                    due = wait(counters, team, due)
                    rows = whole_rows(unprojected, state.row, state.seated, K.H)
                    if K.persistent:
                        new_h = by_held(rows, held_hr, PROJECTION)[0]
                    else:
                        new_h = streamed(rows, w_hr, DTYPE, PROJECTION)[0]
            if marks.keep_h is not None:
                keep = kept(marks.keep_h, state_at, state)
                new_h = keep * old_h + (1.0 - keep) * new_h
            # h is rounded at every step, as it would be between calls.
            h = tl.where(state_at.live & state.inside, new_h.to(DTYPE).to(tl.float32), h)
            if not K.alone:
                write(states + (T - step - 1) % 2 * copy, state.row, state.seated, state, (h,))
                due = arrive(counters, team, due, K.shares)
            # The team is not waiting for any store below.
            write(y, state_at.output, state_at.present, state, (tl.where(state_at.live, h, 0.0),))
            write(saved.h, state_at.saved, state_at.present, state, (old_h,))

        if K.updates:
            write(cells, at.output, at.present, seat, (tl.where(at.live, c, 0.0),))
            write(saved.c, at.saved, at.present, seat, (old_c,))
            if saved.h is not None:
                write(saved.z, at.saved, at.live, seat, z)

    if K.alone:
        write(states, state.row, state.seated, state, (h,))
    if K.updates:
        write(memory, seat.row, seat.seated, seat, (c,))
    assert_met(counters, due)
