"""The time loop, backward. It mirrors `forward.py`, and leaves the weights' gradients for later.

A step first pulls the later step's gradient through W_hh, so there is one more round than there
are steps, and that round gives the initial state's gradient. The phases, in order:

    recur     the later step's dz times W_hh
    project   dh times W_hr
    cell      dz, from the saved slots and states
"""

import triton
import triton.language as tl

from nlm.kernels.recurrent.cells import of_state, times
from nlm.kernels.recurrent.exchange import arrive, assert_met, wait
from nlm.kernels.recurrent.multiply import Lines, by_held, hold, in_registers, streamed
from nlm.kernels.recurrent.norm import Norm, through_standardised
from nlm.kernels.recurrent.seats import (
    Place,
    Seat,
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


@triton.jit
def _fork(g: tl.tensor, keep: tl.tensor | None, at: Place, seat: Seat) -> tuple:
    """A state's gradient, as what goes into the cell and what passes it by."""
    past = tl.where(at.live, 0.0, g)
    g = tl.where(at.live, g, 0.0)
    if keep is not None:
        share = kept(keep, at, seat)
        past += tl.where(at.carried, share * g, 0.0)
        g *= 1.0 - share
    return g, past


@triton.jit(do_not_specialize=["first_round", "first_team", "T", "B", "N"])
def nlm_walk_back(
    first_round: tl.tensor, first_team: tl.tensor, T: tl.tensor, B: tl.tensor, N: tl.tensor,
    weights: tl.tuple, marks: tl.tuple, saved: tl.tuple, d_state: tl.tensor,
    d_memory: tl.tensor | None, dy: tl.tensor, d_cells: tl.tensor | None, out: tl.tuple,
    regrouped: tl.tensor | None, counters: tl.tensor | None, BACKWARD: tl.constexpr,
    K: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns its `seats` for all of time. Teams exchange through `out`.

    `d_state` and `d_memory` are float32. They hold the final states' gradients at the start, and
    the initial states' at the end. `out.z` may be `saved.z`. Each gate of a weight is transposed.
    """
    DTYPE: tl.constexpr = dy.dtype.element_ty
    CELL: tl.constexpr = K.cell
    GATES: tl.constexpr = CELL.gates
    RECURRENCE: tl.constexpr = K.recurrence
    PROJECTION: tl.constexpr = K.projection
    team, batch = take_place(first_team, T, B, N, K)
    units, seat, state = seats(batch, marks, K)
    pulling = state if K.projects else units

    w_hh = weight_slice(weights.w_hh, batch, pulling, GATES, K.H)
    if K.persistent:
        held_hh = hold(w_hh, RECURRENCE)
    if K.projects:
        w_hr = weight_slice(weights.w_hr, batch, units, 1, K.P)
        if K.persistent:
            held_hr = hold(w_hr, PROJECTION)
    gain = parameter(weights.gain_hh, batch, seat, GATES)
    cell_gain = parameter(weights.gain_cell, batch, seat, 1)[0]
    cell_shift = parameter(weights.shift_cell, batch, seat, 1)[0]
    dh = read(d_state, state.row, state.seated, state)[0]
    dc = read(d_memory, seat.row, seat.seated, seat)[0]
    d_product = [block.to(DTYPE) for block in read(None, seat.row, seat.seated, seat, GATES)]
    due = tl.zeros((), tl.int64)

    for done in range(first_round, T + 1 if K.persistent else first_round + 1):
        step = T - 1 - done
        at, state_at = locate(batch, marks, seat, step, K), locate(batch, marks, state, step, K)
        z = read(saved.z, at.saved, at.live, seat, CELL.slots)
        old = read(saved.c if CELL.memory else saved.h, at.saved, at.live, seat)[0]
        unnormalised = read(saved.unnormalised, at.saved, at.live, seat, GATES)
        from_output = read(dy, state_at.output, state_at.live, state)[0]
        from_cells = read(d_cells, at.output, at.live, seat)[0]

        if K.recurs:
            later = locate(batch, marks, pulling, step + 1, K)
            due = wait(counters, team, due)
            if K.alone:
                pulled = in_registers(d_product, held_hh, RECURRENCE)[0]
            else:
                if K.normalises:
                    rows = whole_rows(out.unnormalised, later.saved, later.live, K.H, GATES)
                else:
                    rows = whole_rows(out.z, later.saved, later.live, K.H, CELL.slots)
                    rows = Lines(of_state(rows.starts, CELL), rows.mask, 1)
                if K.persistent:
                    pulled = by_held(rows, held_hh, RECURRENCE)[0]
                else:
                    pulled = streamed(rows, w_hh, DTYPE, RECURRENCE)[0]
            pulled = tl.where(later.carried, pulled, 0.0)
            if K.projects:
                pulled, dh = _fork(dh + pulled + from_output, marks.keep_h, state_at, state)
                write(out.projected, state_at.saved, state_at.present, state, (pulled,))
                due = arrive(counters, team, due, K.shares)

        if K.unprojects:
            if K.alone:
                pulled = in_registers((pulled,), held_hr, PROJECTION)[0]
            else:
                now = locate(batch, marks, units, step, K)
                due = wait(counters, team, due)
                rows = whole_rows(out.projected, now.saved, now.live, K.P)
                if K.persistent:
                    pulled = by_held(rows, held_hr, PROJECTION)[0]
                else:
                    pulled = streamed(rows, w_hr, DTYPE, PROJECTION)[0]
        if K.regroups and (K.unprojects if K.projects else K.recurs):
            write(regrouped, units.row, units.seated, units, (pulled,))
            due = arrive(counters, team, due, K.shares)

        if K.updates:
            if K.regroups:
                due = wait(counters, team, due)
                pulled = read(regrouped, seat.row, seat.seated, seat)[0]
            if not K.projects:
                pulled, dh = _fork(dh + pulled + from_output, marks.keep_h, at, seat)
            if CELL.memory:
                inward, dc = _fork(dc + from_cells, marks.keep_c, at, seat)
                if K.normalises:
                    record = out.cell_norm + at.saved * 2 * K.H + seat.columns
                    norm = Norm(
                        cell_gain, cell_shift, seat.inside, K.H, record, at.present & seat.inside
                    )
                    dz, direct = BACKWARD(z, old, pulled, inward, norm)
                else:
                    dz, direct = BACKWARD(z, old, pulled, inward, None)
                dc += tl.where(at.carried, direct, 0.0)
            else:
                dz, direct = BACKWARD(z, old, pulled)
                dh += tl.where(at.carried, direct, 0.0)
            dz = [tl.where(at.live & seat.inside, block, 0.0) for block in dz]
            write(out.z, at.saved, at.present, seat, dz)
            onward = of_state(dz, CELL)
            if K.normalises:
                onward = through_standardised(times(onward, gain), unnormalised, seat.inside, K.H)
                # After a reset the factor is large enough to overflow float16, and nothing flows.
                onward = [tl.where(at.carried & seat.inside, block, 0.0) for block in onward]
                write(out.unnormalised, at.saved, at.present, seat, onward)
            d_product = [block.to(DTYPE) for block in onward]
            due = arrive(counters, team, due, K.shares)

    if K.recurs if K.projects else K.updates:
        write(d_state, state.row, state.seated, state, (dh,))
    if K.updates:
        write(d_memory, seat.row, seat.seated, seat, (dc,))
    assert_met(counters, due)
