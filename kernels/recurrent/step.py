"""One step of any cell.

A step is too small to be bound by arithmetic: launches are its cost. Forward is one launch, with
both matmuls, the biases and the gates. Backward is two: the pre-activations' gradients, then every
matmul.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import indices, rows_at
from nlm.kernels.recurrent import tiling
from nlm.kernels.recurrent.cells import FUNCTIONS, hidden_part, plus, preactivations
from nlm.kernels.recurrent.grouped_gemm import Gemm, grouped_gemm, grouped_gemm_tile
from nlm.kernels.recurrent.indexing import Offsets, read, write
from nlm.kernels.recurrent.matmul import Operand, matmul_streamed
from nlm.kernels.recurrent.operands import CELLS, Step
from nlm.kernels.runtime.gpus import gpu_of
from nlm.kernels.runtime.launch import cdiv, dot_precision, launch, row_alignment
from nlm.kernels.runtime.tiles import settings

GRADIENT_ROWS, GRADIENT_COLUMNS = 4, 128


@triton.jit
def _offsets(B: tl.tensor, H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Offsets:
    b = indices(tl.program_id(0) * ROWS, ROWS)[:, None]
    j = indices(tl.program_id(1) * COLUMNS, COLUMNS)[None, :]
    return Offsets(b, b, b < B, 1, j, j < H, H)


@triton.jit
def _carried(resets: tl.tensor | None, offs: Offsets) -> tl.tensor:
    carried = offs.row_mask
    if resets is not None:
        carried &= tl.load(resets + offs.b, offs.row_mask, 0) == 0
    return carried


@triton.jit
def _strided(base: tl.tensor, strides: tl.tuple, mask: tl.tensor, offs: Offsets) -> tl.tensor:
    where = base + offs.b * strides[0] + offs.columns * strides[1]
    return tl.load(where, mask & offs.col_mask, 0.0).to(tl.float32)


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
    offs = _offsets(B, OVER_H.K, ROWS, COLUMNS)
    carried = _carried(step.resets, offs)
    from_input = _gates(
        step.x, strides[0], offs.row_mask, step.w_ih, strides[3], offs, DTYPE, GATES, OVER_D, ALIGN
    )
    # A layer keeps this matmul in DTYPE, and a cell state would carry the difference.
    if GATES > 1:
        from_input = [block.to(DTYPE) for block in from_input]
    from_state = _gates(
        step.h, strides[1], carried, step.w_hh, strides[4], offs, DTYPE, GATES, OVER_H, ALIGN
    )
    b_ih, b_hh = (
        read(step.b_ih, 0, offs.col_mask, offs, GATES),
        read(step.b_hh, 0, offs.col_mask, offs, GATES),
    )
    z = preactivations([block.to(tl.float32) for block in from_input], from_state, CELL)
    z = plus(z, preactivations(b_ih, b_hh, CELL))
    if CELL.has_cell_state:
        h, c = FORWARD(z, _strided(step.c, strides[2], carried, offs), None)
        write(new_c, offs.b, offs.row_mask, offs, (c,))
    else:
        h = FORWARD(z, _strided(step.h, strides[1], carried, offs))
    write(new_h, offs.b, offs.row_mask, offs, (h,))
    write(z_out, offs.b, offs.row_mask, offs, z)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def step_forward(
    step: Step, cell: str, new_h: Tensor, new_c: Tensor | None, z: Tensor | None, in_layer: bool
) -> None:
    """Fill the new state and the pre-activations. Operands take `new_h`'s dtype as they load."""
    x, h, c, w_ih, w_hh, b_ih, b_hh, resets = step
    (B, D), H, device = x.shape, h.shape[1], x.device
    dtypes = (x.dtype, h.dtype, w_ih.dtype, w_hh.dtype)
    precision = dot_precision(new_h.dtype, in_layer)
    route = tiling.choose(cell, dtypes, B, D, H, precision, settings(device))
    tile, of_x, of_h = route.choice.take(), x.stride(), h.stride()
    of_w_ih, of_w_hh = w_ih.stride(), w_hh.stride()
    launch(
        nlm_step, (cdiv(B, tile.block_m), cdiv(H, tile.block_n)), device,
        Step(x, h, c, w_ih, w_hh, _contiguous(b_ih), _contiguous(b_hh), _contiguous(resets)),
        (of_x, of_h, (0, 0) if c is None else c.stride(), of_w_ih, of_w_hh), new_h, new_c, z, B,
        FUNCTIONS[cell][0], CELLS[cell], route.over_D, route.over_H, tile.block_m, tile.block_n,
        row_alignment(of_x[0], of_h[0], of_w_ih[0], of_w_hh[0]), **route.options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["B"])
def nlm_step_gradients(
    z: tl.tensor, old: tl.tensor, dh: tl.tensor, dc: tl.tensor | None, strides: tl.tuple,
    resets: tl.tensor | None, d_input: tl.tensor, d_state: tl.tensor | None,
    d_old: tl.tensor | None, B: tl.tensor, BACKWARD: tl.constexpr, CELL: tl.constexpr,
    H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of the two matmuls, and the direct one of `old`: c if there is one, else h."""
    offs = _offsets(B, H, ROWS, COLUMNS)
    carried = _carried(resets, offs)
    preacts = read(z, offs.b, offs.row_mask, offs, CELL.num_preacts)
    state, g = (
        _strided(old, strides[0], carried, offs),
        _strided(dh, strides[1], offs.row_mask, offs),
    )
    if CELL.has_cell_state:
        dz, direct = BACKWARD(
            preacts, state, g, _strided(dc, strides[2], offs.row_mask, offs), None
        )
    else:
        dz, direct = BACKWARD(preacts, state, g)
    write(d_input, offs.b, offs.row_mask, offs, dz[: CELL.gates])
    write(d_state, offs.b, offs.row_mask, offs, hidden_part(dz, CELL))
    write(d_old, offs.b, offs.row_mask, offs, (tl.where(carried, direct, 0.0),))


def step_backward(
    step: Step, cell: str, z: Tensor, dh: Tensor, dc: Tensor | None, out: Step, in_layer: bool
) -> None:
    """Fill each contiguous gradient that `out` has, from those of the new state."""
    (B, H), device, kind = step.h.shape, z.device, CELLS[cell]
    size = (B, kind.gates * H)
    d_input = torch.empty(size, dtype=z.dtype, device=device)
    d_state = torch.empty(size, dtype=z.dtype, device=device) if kind.separate_gates else d_input
    old, d_old = (step.h, out.h) if step.c is None else (step.c, out.c)
    launch(
        nlm_step_gradients, (cdiv(B, GRADIENT_ROWS), cdiv(H, GRADIENT_COLUMNS)),
        device,
        z, old, dh, dc, (old.stride(), dh.stride(), (0, 0) if dc is None else dc.stride()),
        _contiguous(step.resets), d_input, d_state if kind.separate_gates else None, d_old, B,
        FUNCTIONS[cell][1], kind, H, GRADIENT_ROWS, GRADIENT_COLUMNS,
    )  # fmt: skip
    h = step.h
    if step.resets is not None and out.w_hh is not None:
        h = h.masked_fill(step.resets[:, None], 0)
    gemms = [
        (d_input, step.w_ih, out.x, None),
        (d_state, step.w_hh, out.h, None if kind.has_cell_state else out.h),
        (d_input.T, step.x, out.w_ih, None),
        (d_state.T, h, out.w_hh, None),
        (d_input.T, None, out.b_ih, None),
        (d_state.T, None, out.b_hh, None),
    ]
    wanted = [Gemm(*each) for each in gemms if each[2] is not None]  # type: ignore[arg-type]
    tile = grouped_gemm_tile(gpu_of(device), z.dtype)
    grouped_gemm(wanted, tile, dot_precision(z.dtype, in_layer))
    if step.resets is not None and out.h is not None:
        out.h.masked_fill_(step.resets[:, None], 0)
