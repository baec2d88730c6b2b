"""The time loop, forward: one kernel for every cell, option and strategy.

The input's matmuls are in `saved.z` beforehand. A step has up to three phases, and the programs of
a group exchange their results after each:

    recur     the state's matmul, by columns. Unless the layer regroups, the cell follows at once.
    cell      gates, normalisation and the cell state
    project   the cell's output times W_hr

A persistent launch takes every phase of every step, and holds its weights. Otherwise a launch takes
the phases between two barriers, and its end is the barrier.
"""

import triton
import triton.language as tl

from nlm.kernels.recurrent.cells import (
    Units,
    as_saved,
    carried_or_initial,
    plus,
    preactivations,
    select,
    times,
)
from nlm.kernels.recurrent.grid_barrier import arrive, assert_no_timeout, wait
from nlm.kernels.recurrent.indexing import (
    block_offsets,
    index_at,
    parameter,
    program_coordinates,
    read,
    weight_slice,
    whole_rows,
    write,
    zoneout_keep,
)
from nlm.kernels.recurrent.matmul import (
    load_weights,
    matmul_registers,
    matmul_resident,
    matmul_streamed,
)
from nlm.kernels.recurrent.norm import Norm, standardised


@triton.jit(do_not_specialize=["first_step", "first_group", "T", "B", "N"])
def nlm_recurrent_forward(
    first_step: tl.tensor, first_group: tl.tensor, T: tl.tensor, B: tl.tensor, N: tl.tensor,
    weights: tl.tuple, seq: tl.tuple, saved: tl.tuple, states: tl.tensor,
    cell_state: tl.tensor | None, y: tl.tensor, cells: tl.tensor | None,
    regrouped: tl.tensor | None, unprojected: tl.tensor | None, counters: tl.tensor | None,
    FORWARD: tl.constexpr, CFG: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one block of the state for all of time, and keeps their h and c in registers.

    `states` has two copies of h. Steps write them in turn, so that one barrier a step is enough,
    and the last step writes the first copy. `cell_state` holds the cell states, in float32, at the
    start and the end.
    """
    DTYPE: tl.constexpr = y.dtype.element_ty
    CELL: tl.constexpr = CFG.cell
    GATES: tl.constexpr = CELL.gates
    INITIAL_H: tl.constexpr = CELL.initial[0]
    # Resetting after the matmul keeps the mask's latency out of its way. That takes a zero h.
    RESETS_FIRST: tl.constexpr = INITIAL_H != 0.0
    RECURRENCE: tl.constexpr = CFG.recurrence
    PROJECTION: tl.constexpr = CFG.projection
    group, batch = program_coordinates(first_group, T, B, N, CFG)
    units, offs, state = block_offsets(batch, seq, CFG)
    copy = CFG.directions * B.to(tl.int64) * CFG.P

    w_hh = weight_slice(weights.w_hh, batch, units, GATES, CFG.P // CFG.heads)
    if CFG.persistent:
        resident_hh = load_weights(w_hh, RECURRENCE)
    if CFG.projects:
        w_hr = weight_slice(weights.w_hr, batch, state, 1, CFG.H)
        if CFG.persistent:
            resident_hr = load_weights(w_hr, PROJECTION)
    b_ih, b_hh = (
        parameter(weights.b_ih, batch, offs, GATES),
        parameter(weights.b_hh, batch, offs, GATES),
    )
    bias, gain = preactivations(b_ih, b_hh, CELL), parameter(weights.gain_hh, batch, offs, GATES)
    cell_gain = parameter(weights.gain_cell, batch, offs, 1)[0]
    cell_shift = parameter(weights.shift_cell, batch, offs, 1)[0]
    own = None
    if CELL.traced:
        own = Units(parameter(weights.unit, batch, offs, CELL.unit_parameters), offs.col_mask)
    elif CFG.normalises:
        own = Norm(cell_gain, cell_shift, offs.col_mask, CFG.H, 0, 0)
    h = read(states + (T - first_step) % 2 * copy, state.row, state.row_mask, state)[0]
    c = read(cell_state, offs.row, offs.row_mask, offs, CELL.cell_states)
    expected = tl.zeros((), tl.int64)

    for step in range(first_step, T if CFG.persistent else first_step + 1):
        at, state_at = index_at(batch, seq, offs, step, CFG), index_at(batch, seq, state, step, CFG)
        old_h = tl.where(state_at.carried, h, INITIAL_H)
        from_input = read(saved.z, at.saved, at.live, offs, GATES, CELL.num_preacts)

        if CFG.does_matmul:
            expected = wait(counters, group, expected)
            latest = states + (T - step) % 2 * copy + batch.head_start
            loaded = units.row_mask
            if RESETS_FIRST:
                loaded = index_at(batch, seq, units, step, CFG).carried
            rows = whole_rows(latest, units.row, loaded, CFG.P)
            if CFG.single_sm:
                from_state = matmul_registers(
                    (old_h if RESETS_FIRST else h,), resident_hh, RECURRENCE
                )
            elif CFG.persistent:
                from_state = matmul_resident(rows, resident_hh, RECURRENCE)
            else:
                from_state = matmul_streamed(rows, w_hh, DTYPE, RECURRENCE)
            if CFG.regroups:
                write(regrouped, units.row, units.row_mask, units, from_state)
                expected = arrive(counters, group, expected, CFG.group_size)

        if CFG.does_cell:
            if CFG.regroups:
                expected = wait(counters, group, expected)
                from_state = read(regrouped, offs.row, offs.row_mask, offs, GATES)
            if not RESETS_FIRST:
                from_state = [tl.where(at.carried, block, 0.0) for block in from_state]
            if CFG.normalises:
                write(saved.unnormalised, at.saved, at.present, offs, from_state)
                from_state = times(standardised(from_state, offs.col_mask, CFG.H)[0], gain)
            z = as_saved(plus(preactivations(from_input, from_state, CELL), bias), DTYPE, CELL)
            old_c = carried_or_initial(at.carried, c, CELL)
            new = FORWARD(z, (old_h,) + old_c, own)
            new_h, new_c = new[0], new[1:]
            if seq.keep_c is not None:
                keep = zoneout_keep(seq.keep_c, at, offs)
                new_c = (keep * old_c[0] + (1.0 - keep) * new_c[0],)
            c = select(at.live, new_c, c)
            if CFG.projects:
                new_h = tl.where(at.live & offs.col_mask, new_h, 0.0)
                if not CFG.single_sm:
                    write(unprojected, offs.row, offs.row_mask, offs, (new_h,))
                    expected = arrive(counters, group, expected, CFG.group_size)
                write(saved.unprojected, at.saved, at.present, offs, (new_h,))

        if CFG.does_output:
            if CFG.projects:
                if CFG.single_sm:
                    new_h = matmul_registers((new_h,), resident_hr, PROJECTION)[0]
                else:
                    expected = wait(counters, group, expected)
                    rows = whole_rows(unprojected, state.row, state.row_mask, CFG.H)
                    if CFG.persistent:
                        new_h = matmul_resident(rows, resident_hr, PROJECTION)[0]
                    else:
                        new_h = matmul_streamed(rows, w_hr, DTYPE, PROJECTION)[0]
            if seq.keep_h is not None:
                keep = zoneout_keep(seq.keep_h, state_at, state)
                new_h = keep * old_h + (1.0 - keep) * new_h
            # h is rounded at every step, as it would be between calls.
            h = tl.where(state_at.live & state.col_mask, new_h.to(DTYPE).to(tl.float32), h)
            if not CFG.single_sm:
                write(states + (T - step - 1) % 2 * copy, state.row, state.row_mask, state, (h,))
                expected = arrive(counters, group, expected, CFG.group_size)
            # The group is not waiting for any store below.
            write(y, state_at.output, state_at.present, state, (tl.where(state_at.live, h, 0.0),))
            write(saved.h, state_at.saved, state_at.present, state, (old_h,))

        if CFG.does_cell:
            write(cells, at.output, at.present, offs, [tl.where(at.live, each, 0.0) for each in c])
            write(saved.c, at.saved, at.present, offs, old_c)
            if saved.h is not None:
                write(saved.z, at.saved, at.live, offs, z)

    if CFG.single_sm:
        write(states, state.row, state.row_mask, state, (h,))
    if CFG.does_cell:
        write(cell_state, offs.row, offs.row_mask, offs, c)
    assert_no_timeout(counters, expected)
