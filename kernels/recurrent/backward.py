"""The time loop, backward. It mirrors `forward.py`, and leaves the weights' gradients for later.

A step first takes the later step's gradient back through W_hh, so there is one more round than
there are steps, and that round gives the initial state's gradient. The phases, in order:

    recur     the later step's dz times W_hh
    project   dh times W_hr
    cell      dz, from the saved pre-activations and states
"""

import triton
import triton.language as tl

from nlm.kernels.recurrent.cells import Units, hidden_part, plus, times
from nlm.kernels.recurrent.grid_barrier import arrive, assert_no_timeout, wait
from nlm.kernels.recurrent.indexing import (
    Offsets,
    StepIndex,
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
    Operand,
    load_weights,
    matmul_registers,
    matmul_resident,
    matmul_streamed,
)
from nlm.kernels.recurrent.norm import Norm, standardised_backward


@triton.jit
def _fork(g: tl.tensor, keep: tl.tensor | None, at: StepIndex, offs: Offsets) -> tuple:
    """A state's gradient, as what goes into the cell and what passes it by."""
    past = tl.where(at.live, 0.0, g)
    g = tl.where(at.live, g, 0.0)
    if keep is not None:
        share = zoneout_keep(keep, at, offs)
        past += tl.where(at.carried, share * g, 0.0)
        g *= 1.0 - share
    return g, past


@triton.jit(do_not_specialize=["first_round", "first_group", "T", "B", "N"])
def nlm_recurrent_backward(
    first_round: tl.tensor, first_group: tl.tensor, T: tl.tensor, B: tl.tensor, N: tl.tensor,
    weights: tl.tuple, seq: tl.tuple, saved: tl.tuple, d_state: tl.tensor,
    d_cell_state: tl.tensor | None, dy: tl.tensor, d_cells: tl.tensor | None, out: tl.tuple,
    regrouped: tl.tensor | None, counters: tl.tensor | None, BACKWARD: tl.constexpr,
    CFG: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one block of the state for all of time. Groups exchange through `out`.

    `d_state` and `d_cell_state` are float32. They hold the final states' gradients at the start,
    and the initial states' at the end. `out.z` may be `saved.z`. Each block of a weight
    is transposed.
    """
    DTYPE: tl.constexpr = dy.dtype.element_ty
    CELL: tl.constexpr = CFG.cell
    GATES: tl.constexpr = CELL.gates
    RECURRENCE: tl.constexpr = CFG.recurrence
    PROJECTION: tl.constexpr = CFG.projection
    group, batch = program_coordinates(first_group, T, B, N, CFG)
    units, offs, state = block_offsets(batch, seq, CFG)
    grad_offs = state if CFG.projects else units

    w_hh = weight_slice(weights.w_hh, batch, grad_offs, GATES, CFG.H // CFG.heads)
    if CFG.persistent:
        resident_hh = load_weights(w_hh, RECURRENCE)
    if CFG.projects:
        w_hr = weight_slice(weights.w_hr, batch, units, 1, CFG.P)
        if CFG.persistent:
            resident_hr = load_weights(w_hr, PROJECTION)
    gain = parameter(weights.gain_hh, batch, offs, GATES)
    cell_gain = parameter(weights.gain_cell, batch, offs, 1)[0]
    cell_shift = parameter(weights.shift_cell, batch, offs, 1)[0]
    dh = read(d_state, state.row, state.row_mask, state)[0]
    dc = read(d_cell_state, offs.row, offs.row_mask, offs, CELL.cell_states)
    unit = parameter(weights.unit, batch, offs, CELL.unit_parameters)
    d_unit = read(out.unit, offs.row, offs.row_mask, offs, CELL.unit_parameters)
    d_matmul = [block.to(DTYPE) for block in read(None, offs.row, offs.row_mask, offs, GATES)]
    expected = tl.zeros((), tl.int64)

    for done in range(first_round, T + 1 if CFG.persistent else first_round + 1):
        step = T - 1 - done
        at, state_at = index_at(batch, seq, offs, step, CFG), index_at(batch, seq, state, step, CFG)
        z = read(saved.z, at.saved, at.live, offs, CELL.num_preacts)
        old = read(None if CFG.projects else saved.h, at.saved, at.live, offs)
        old += read(saved.c, at.saved, at.live, offs, CELL.cell_states)
        unnormalised = read(saved.unnormalised, at.saved, at.live, offs, GATES)
        from_output = read(dy, state_at.output, state_at.live, state)[0]
        from_cells = read(d_cells, at.output, at.live, offs, CELL.cell_states)

        if CFG.does_matmul:
            later = index_at(batch, seq, grad_offs, step + 1, CFG)
            expected = wait(counters, group, expected)
            if CFG.single_sm:
                grad = matmul_registers(d_matmul, resident_hh, RECURRENCE)[0]
            else:
                if CFG.normalises:
                    rows = whole_rows(out.unnormalised, later.saved, later.live, CFG.H, GATES)
                else:
                    of_head = out.z + batch.head_start
                    rows = whole_rows(of_head, later.saved, later.live, CFG.H, CELL.num_preacts)
                    rows = Operand(hidden_part(rows.starts, CELL), rows.mask, 1)
                if CFG.persistent:
                    grad = matmul_resident(rows, resident_hh, RECURRENCE)[0]
                else:
                    grad = matmul_streamed(rows, w_hh, DTYPE, RECURRENCE)[0]
            grad = tl.where(later.carried, grad, 0.0)
            if CFG.projects:
                grad, dh = _fork(dh + grad + from_output, seq.keep_h, state_at, state)
                write(out.projected, state_at.saved, state_at.present, state, (grad,))
                expected = arrive(counters, group, expected, CFG.group_size)

        if CFG.does_projection:
            if CFG.single_sm:
                grad = matmul_registers((grad,), resident_hr, PROJECTION)[0]
            else:
                now = index_at(batch, seq, units, step, CFG)
                expected = wait(counters, group, expected)
                rows = whole_rows(out.projected, now.saved, now.live, CFG.P)
                if CFG.persistent:
                    grad = matmul_resident(rows, resident_hr, PROJECTION)[0]
                else:
                    grad = matmul_streamed(rows, w_hr, DTYPE, PROJECTION)[0]
        if CFG.regroups and (CFG.does_projection if CFG.projects else CFG.does_matmul):
            write(regrouped, units.row, units.row_mask, units, (grad,))
            expected = arrive(counters, group, expected, CFG.group_size)

        if CFG.does_cell:
            if CFG.regroups:
                expected = wait(counters, group, expected)
                grad = read(regrouped, offs.row, offs.row_mask, offs)[0]
            if not CFG.projects:
                grad, dh = _fork(dh + grad + from_output, seq.keep_h, at, offs)
            d_new, past = (grad,), ()
            for i in tl.static_range(len(dc)):
                inward, passed = _fork(dc[i] + from_cells[i], seq.keep_c, at, offs)
                d_new, past = d_new + (inward,), past + (passed,)
            own = None
            if CELL.traced:
                own = Units(unit, offs.col_mask)
            elif out.cell_norm is not None:
                record = out.cell_norm + at.saved * 2 * CFG.H + offs.columns
                present = at.present & offs.col_mask
                own = Norm(cell_gain, cell_shift, offs.col_mask, CFG.H, record, present)
            dz, direct, to_unit = BACKWARD(z, old, d_new, own)
            direct = [tl.where(at.carried, block, 0.0) for block in direct]
            if CELL.reads_h:
                dh += direct[0]
            dc = plus(past, direct[1:])
            d_unit = plus(d_unit, [tl.where(at.live, block, 0.0) for block in to_unit])
            dz = [tl.where(at.live & offs.col_mask, block, 0.0) for block in dz]
            write(out.z, at.saved, at.present, offs, dz)
            onward = hidden_part(dz, CELL)
            if CFG.normalises:
                onward = standardised_backward(
                    times(onward, gain), unnormalised, offs.col_mask, CFG.H
                )
                # After a reset the factor is large enough to overflow float16, and nothing flows.
                onward = [tl.where(at.carried & offs.col_mask, block, 0.0) for block in onward]
                write(out.unnormalised, at.saved, at.present, offs, onward)
            d_matmul = [block.to(DTYPE) for block in onward]
            expected = arrive(counters, group, expected, CFG.group_size)

    if CFG.does_matmul if CFG.projects else CFG.does_cell:
        write(d_state, state.row, state.row_mask, state, (dh,))
    if CFG.does_cell:
        write(d_cell_state, offs.row, offs.row_mask, offs, dc)
        write(out.unit, offs.row, offs.row_mask, offs, d_unit)
    assert_no_timeout(counters, expected)
