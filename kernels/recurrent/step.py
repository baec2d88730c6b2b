"""One step of any cell.

A step is too small to be bound by arithmetic: launches are its cost. Forward is one launch, with
both matmuls, the biases and the gates. Backward is two: the pre-activations' gradients, then every
matmul.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices, rows_at
from nlm.kernels.recurrent import tiling
from nlm.kernels.recurrent.cells import (
    FUNCTIONS,
    Units,
    as_saved,
    carried_or_initial,
    hidden_part,
    plus,
    preactivations,
)
from nlm.kernels.recurrent.grouped_gemm import Gemm, grouped_gemm, grouped_gemm_tile
from nlm.kernels.recurrent.indexing import Offsets, read, write
from nlm.kernels.recurrent.matmul import Operand, matmul_streamed
from nlm.kernels.recurrent.operands import CELLS, Step
from nlm.kernels.runtime.gpus import gpu_of
from nlm.kernels.runtime.launch import cdiv, dot_precision, launch, power_of_two, row_alignment
from nlm.kernels.runtime.tiles import settings

GRADIENT_ROWS, GRADIENT_COLUMNS = 4, 128


@triton.jit
def _offsets(
    B: tl.tensor, HEAD_SIZE: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:  # fmt: skip
    """A program's block, and the first unit of its head. The grid's third axis counts heads."""
    b = indices(tl.program_id(0) * ROWS, ROWS)[:, None]
    j = indices(tl.program_id(1) * COLUMNS, COLUMNS)[None, :]
    head_start = tl.program_id(2).to(tl.int64) * HEAD_SIZE if HEADS > 1 else 0
    return Offsets(b, b, b < B, 1, head_start + j, j < HEAD_SIZE, HEADS * HEAD_SIZE), head_start


@triton.jit
def _carried(resets: tl.tensor | None, offs: Offsets) -> tl.tensor:
    carried = offs.row_mask
    if resets is not None:
        carried &= tl.load(resets + offs.b, offs.row_mask, 0) == 0
    return carried


@triton.jit
def _strided(tensors: tl.tuple, strides: tl.tuple, mask: tl.tensor, offs: Offsets) -> tuple:
    blocks = ()
    for i in tl.static_range(len(tensors)):
        where = tensors[i] + offs.b * strides[i][0] + offs.columns * strides[i][1]
        blocks += (tl.load(where, mask & offs.col_mask, 0.0).to(tl.float32),)
    return blocks


@triton.jit
def _old_state(
    state: tl.tuple, strides: tl.tuple, carried: tl.tensor, offs: Offsets, CELL: tl.constexpr
) -> tuple:
    old = _strided(state, strides, carried, offs)
    if CELL.traced:  # the others start from the zeros that a masked load gives
        h = tl.where(carried, old[0], CELL.initial[0])
        old = (h,) + carried_or_initial(carried, old[1:], CELL)
    return old


@triton.jit
def _units(unit: tl.tuple, offs: Offsets) -> Units:
    return Units([read(each, 0, offs.col_mask, offs)[0] for each in unit], offs.col_mask)


@triton.jit
def _gates(
    a: tl.tensor, a_strides: tl.tuple, mask: tl.tensor, w: tl.tensor, w_strides: tl.tuple,
    offs: Offsets, DTYPE: tl.constexpr, GATES: tl.constexpr, MM: tl.constexpr, ALIGN: tl.constexpr,
) -> tuple:  # fmt: skip
    starts = ()
    for gate in tl.static_range(GATES):
        starts += (rows_at(w, gate * offs.width + offs.columns, w_strides[0], ALIGN),)
    rows = Operand((rows_at(a, offs.b, a_strides[0], ALIGN),), mask, a_strides[1])
    return matmul_streamed(rows, Operand(starts, offs.col_mask, w_strides[1]), DTYPE, MM)


class Strides(NamedTuple):
    x: Any
    state: Any  # of h, and of each cell state
    w_ih: Any
    w_hh: Any


@triton.jit(do_not_specialize=["B"])
def nlm_step(
    step: Step, strides: Strides, new_state: tl.tuple, z_out: tl.tensor | None, B: tl.tensor,
    FORWARD: tl.constexpr, CELL: tl.constexpr, OVER_D: tl.constexpr, OVER_H: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS x COLUMNS of the new state, and so those columns of every gate."""
    DTYPE: tl.constexpr = new_state[0].dtype.element_ty
    GATES: tl.constexpr = CELL.gates
    offs, head_start = _offsets(B, OVER_H.K, HEADS, ROWS, COLUMNS)
    carried = _carried(step.resets, offs)
    from_input = _gates(
        step.x, strides.x, offs.row_mask, step.w_ih, strides.w_ih, offs, DTYPE, GATES, OVER_D, ALIGN
    )
    # A layer keeps this matmul in DTYPE, and a cell state would carry the difference.
    if GATES > 1 or CELL.traced:
        from_input = [block.to(DTYPE) for block in from_input]
    h_strides = strides.state[0]
    of_head = step.h + head_start * h_strides[1]
    from_state = _gates(
        of_head, h_strides, carried, step.w_hh, strides.w_hh, offs, DTYPE, GATES, OVER_H, ALIGN
    )
    b_ih, b_hh = (
        read(step.b_ih, 0, offs.col_mask, offs, GATES),
        read(step.b_hh, 0, offs.col_mask, offs, GATES),
    )
    z = preactivations([block.to(tl.float32) for block in from_input], from_state, CELL)
    z = as_saved(plus(z, preactivations(b_ih, b_hh, CELL)), DTYPE, CELL)
    old = _old_state((step.h,) + step.c, strides.state, carried, offs, CELL)
    new = FORWARD(z, old, _units(step.unit, offs) if CELL.traced else None)
    for i in tl.static_range(len(new) - 1, -1, -1):
        write(new_state[i], offs.b, offs.row_mask, offs, (new[i],))
    write(z_out, offs.b, offs.row_mask, offs, z)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _heads(step: Step) -> int:
    return step.h.shape[1] // step.w_hh.shape[1] if step.h.shape[1] else 1


def step_forward(
    step: Step, cell: str, new_state: tuple[Tensor, ...], z: Tensor | None, in_layer: bool
) -> None:
    """Fill the new state and the pre-activations. Operands take the new h's dtype as they load."""
    x, h, c, w_ih, w_hh, b_ih, b_hh, resets, unit = step
    (B, D), head_size, heads, device = x.shape, w_hh.shape[1], _heads(step), x.device
    dtypes = (x.dtype, h.dtype, w_ih.dtype, w_hh.dtype)
    precision = dot_precision(new_state[0].dtype, in_layer)
    route = tiling.choose(cell, dtypes, B, D, head_size, precision, settings(device))
    tile, of_state = route.choice.take(), tuple(map(Tensor.stride, (h, *c)))
    strides = Strides(x.stride(), of_state, w_ih.stride(), w_hh.stride())
    vectors = (_contiguous(b_ih), _contiguous(b_hh), _contiguous(resets))
    launch(
        nlm_step, (cdiv(B, tile.block_m), cdiv(head_size, tile.block_n), heads), device,
        Step(x, h, c, w_ih, w_hh, *vectors, tuple(map(Tensor.contiguous, unit))), strides,
        new_state, z, B, FUNCTIONS[cell].forward, CELLS[cell], route.over_D, route.over_H, heads,
        tile.block_m, tile.block_n,
        row_alignment(strides.x[0], of_state[0][0], strides.w_ih[0], strides.w_hh[0]),
        **route.options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["B"])
def nlm_step_gradients(
    z: tl.tensor, old: tl.tuple, old_strides: tl.tuple, d_new: tl.tuple, d_new_strides: tl.tuple,
    unit: tl.tuple, resets: tl.tensor | None, d_input: tl.tensor, d_state: tl.tensor | None,
    d_old: tl.tuple, d_unit: tl.tensor | None, B: tl.tensor, BACKWARD: tl.constexpr,
    CELL: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of the two matmuls, the direct ones of the `old` state, and each row's share
    of those of a traced cell's parameters."""
    offs = _offsets(B, H, 1, ROWS, COLUMNS)[0]
    carried = _carried(resets, offs)
    dz, direct, to_unit = BACKWARD(
        read(z, offs.b, offs.row_mask, offs, CELL.num_preacts),
        _old_state(old, old_strides, carried, offs, CELL),
        _strided(d_new, d_new_strides, offs.row_mask, offs),
        _units(unit, offs) if CELL.traced else None,
    )
    write(d_input, offs.b, offs.row_mask, offs, dz[: CELL.gates])
    write(d_state, offs.b, offs.row_mask, offs, hidden_part(dz, CELL))
    for i in tl.static_range(len(old)):
        write(d_old[i], offs.b, offs.row_mask, offs, (tl.where(carried, direct[i], 0.0),))
    write(d_unit, offs.b, offs.row_mask, offs, to_unit)


def _backward_by_heads(step: Step, h: Tensor, d_state: Tensor, out: Step, reads_h: bool) -> None:
    """The two matmuls with a block-diagonal weight, as batches of its blocks."""
    heads, head_size, dtype = _heads(step), step.w_hh.shape[1], d_state.dtype
    g = d_state.unflatten(1, (-1, heads, head_size))
    if out.h is not None:
        blocks = step.w_hh.to(dtype).unflatten(0, g.shape[1:])
        dh = torch.einsum("bgni,gnij->bnj", g, blocks).flatten(1)
        out.h.add_(dh) if reads_h else out.h.copy_(dh)
    if out.w_hh is not None:
        by_head = h.to(dtype).unflatten(1, (heads, head_size))
        out.w_hh.copy_(torch.einsum("bgni,bnj->gnij", g, by_head).flatten(0, 2))


def step_backward(
    step: Step, cell: str, z: Tensor, d_new: tuple[Tensor, ...], out: Step, in_layer: bool
) -> None:
    """Fill each contiguous gradient that `out` has, from those of the new state."""
    (B, H), device, spec = step.h.shape, z.device, CELLS[cell]
    size = (B, spec.gates * H)
    d_input = torch.empty(size, dtype=z.dtype, device=device)
    d_state = torch.empty(size, dtype=z.dtype, device=device) if spec.separate_gates else d_input
    d_unit = None
    if step.unit:
        d_unit = torch.empty((B, len(step.unit), H), dtype=torch.float32, device=device)
    old, direct_dh = (step.h, *step.c), out.h if spec.reads_h else None
    columns = power_of_two(H, 16) if spec.sums_units else GRADIENT_COLUMNS
    launch(
        nlm_step_gradients, (cdiv(B, GRADIENT_ROWS), cdiv(H, columns)), device,
        z, old, tuple(map(Tensor.stride, old)), d_new, tuple(map(Tensor.stride, d_new)),
        tuple(map(Tensor.contiguous, step.unit)), _contiguous(step.resets), d_input,
        d_state if spec.separate_gates else None, (direct_dh, *out.c), d_unit, B,
        FUNCTIONS[cell].backward, spec, H, GRADIENT_ROWS, columns,
    )  # fmt: skip
    h, dense = step.h, _heads(step) == 1
    if step.resets is not None and out.w_hh is not None:
        h = h.masked_fill(step.resets[:, None], spec.initial[0])
    gemms: list[Any] = [
        Gemm(d_input, step.w_ih, out.x),
        Gemm(d_state, step.w_hh, out.h, direct_dh) if dense else None,
        Gemm(d_input.T, step.x, out.w_ih),
        Gemm(d_state.T, h, out.w_hh) if dense else None,
        Gemm(d_input.T, None, out.b_ih),  # type: ignore[arg-type]
        Gemm(d_state.T, None, out.b_hh),  # type: ignore[arg-type]
    ]
    if d_unit is not None:
        gemms += [Gemm(d_unit[:, i].T, None, total) for i, total in enumerate(out.unit)]
    wanted = [gemm for gemm in gemms if gemm is not None and gemm.out is not None]
    tile = grouped_gemm_tile(gpu_of(device), z.dtype)
    grouped_gemm(wanted, tile, dot_precision(z.dtype, in_layer))
    if not dense:
        _backward_by_heads(step, h, d_state, out, spec.reads_h)
    if step.resets is not None and out.h is not None:
        out.h.masked_fill_(step.resets[:, None], 0)
