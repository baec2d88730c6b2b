"""One layer on the kernels: large matmuls on either side of the time loop."""

from typing import Any

import torch
from torch import Tensor

from nlm.kernels.recurrent.grouped_gemm import Gemm, layer_gemm
from nlm.kernels.recurrent.operands import CELLS, NORM_EPSILON, CellSpec, Layer, Saved, Weights
from nlm.kernels.recurrent.time_loop import (
    Allowed,
    LayerGradients,
    recurrent_backward,
    recurrent_forward,
)


def _input_gemms(layer: Layer, out: Tensor) -> list[Gemm]:
    x, w_ih = layer.x.flatten(0, -2), layer.weights.w_ih
    return [Gemm(x, w_ih[i].T, out[i]) for i in range(w_ih.shape[0])]


def _contiguous(layer: Layer) -> Layer:
    def each(tensors: Any) -> Any:
        return tensors._make(None if t is None else t.contiguous() for t in tensors)

    return layer._replace(weights=each(layer.weights), seq=each(layer.seq))


def forward(layer: Layer, cells: bool, save: bool, allowed: Allowed) -> tuple[list[Tensor], Saved]:
    layer = _contiguous(layer)
    results, saved = layer.empty_results(cells), layer.empty_saved(save)
    gains, width = layer.weights.gain_ih, layer.weights.w_ih.shape[1]
    gates = saved.z[..., :width]
    for gemm in _input_gemms(layer, gates):
        layer_gemm(gemm)
    if gains is not None:
        for part, gain in zip(gates, gains, strict=True):
            part.copy_(torch.layer_norm(part, (width,), gain, None, NORM_EPSILON))
    h, c = recurrent_forward(layer, saved, results[0], results[3] if cells else None, allowed)
    results[1] = h
    if c is not None:
        results[2] = c.to(results[2].dtype)
    return results, saved


def _hidden_part(preacts: Tensor, cell: CellSpec, H: int) -> list[Tensor]:
    """The pre-activations that the state's matmul went into, in as few pieces as they allow."""
    if not cell.separate_gates:
        return [preacts]
    return [preacts[..., : (cell.gates - cell.separate_gates) * H], preacts[..., cell.gates * H :]]


def _norm_backward(g: Tensor, values: Tensor, gains: Tensor, inward: bool) -> Tensor:
    """The gains' gradient. With `inward`, `g` becomes the gradient of `values`."""
    d_gains = torch.empty_like(gains)
    for i, gain in enumerate(gains):
        _, *moments = torch.native_layer_norm(values[i], gain.shape, gain, None, NORM_EPSILON)
        d_values, d_gains[i], _ = torch.ops.aten.native_layer_norm_backward(
            g[i].contiguous(), values[i], gain.shape, *moments, gain, None, [inward, True, False]
        )
        if inward:
            g[i] = d_values
    return d_gains


def _float32_copy(values: Tensor) -> Tensor:
    return values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _zeros_by_row(layer: Layer, width: int) -> Tensor:
    return layer.h.new_zeros(*layer.h.shape[:2], width, dtype=torch.float32)


def _weight_gradient(pieces: list[Any], operands: Any, like: Tensor) -> Tensor:
    """Each piece is the gradient of some of a matmul's columns.

    A weight that is narrower than its operand is block-diagonal, and takes a GEMM for each block.
    """
    result, width = like.new_empty(like.shape), like.shape[2]
    by_head = [operand.split(width, 1) for operand in operands]
    heads = len(by_head[0])
    if heads > 1:
        pieces = [block for piece in pieces for block in piece.split(width, 2)]
    outs = result.split([piece.shape[2] for piece in pieces], 1)
    for number, (piece, out) in enumerate(zip(pieces, outs, strict=True)):
        for i, g in enumerate(piece):
            layer_gemm(Gemm(g.T, by_head[i][number % heads], out[i]))
    return result


def backward(
    layer: Layer,
    saved: Saved,
    upstream: list[Tensor],
    wanted: Any,
    inplace: bool,
    allowed: Allowed,
) -> list[Tensor | None]:
    """The gradients of x, h, c and each weight. `wanted` is a Layer of booleans.

    With `inplace`, the pre-activations' gradients overwrite them, and the rest of `saved` is
    freed before dx is made.
    """
    layer = _contiguous(layer)
    cell, H, w, want = CELLS[layer.cell], layer.H, layer.weights, wanted.weights
    grads = LayerGradients(
        saved.z if inplace else layer.by_token(cell.num_preacts * H),
        None if w.gain_hh is None else layer.by_token(cell.gates * H),
        None if w.w_hr is None else layer.by_token(layer.h.shape[2]),
        None if w.gain_cell is None else layer.by_token(2 * H),
        None if w.unit is None else _zeros_by_row(layer, w.unit.shape[1]),
    )
    dh, dc = _float32_copy(upstream[1]), _float32_copy(upstream[2]) if cell.cell_states else None
    d_cells = upstream[3].contiguous() if len(upstream) > 3 else None
    recurrent_backward(layer, saved, (upstream[0].contiguous(), d_cells), (dh, dc), grads, allowed)

    dw: dict[str, Any] = dict.fromkeys(Weights._fields)
    d_input, d_state = grads.z[..., : cell.gates * H], _hidden_part(grads.z, cell, H)
    if want.b_ih or want.b_hh:
        sums = grads.z.sum(1)
        dw["b_ih"] = sums[:, : cell.gates * H].contiguous()
        dw["b_hh"] = torch.cat(_hidden_part(sums, cell, H), 1)
    if want.unit and grads.unit is not None:
        dw["unit"] = grads.unit.sum(1).to(layer.x.dtype)
    if grads.cell_norm is not None:
        dw["gain_cell"], dw["shift_cell"] = (part.sum(1) for part in grads.cell_norm.chunk(2, 2))
    if w.gain_ih is not None and w.gain_hh is not None:
        assert saved.unnormalised is not None and grads.unnormalised is not None
        if want.gain_hh:
            d_normalised = torch.cat(d_state, 2)
            dw["gain_hh"] = _norm_backward(d_normalised, saved.unnormalised, w.gain_hh, False)
        d_state = [grads.unnormalised]
        if wanted.x or want.w_ih or want.gain_ih:  # one more matmul, in place of keeping it
            unnormalised = layer.by_token(cell.gates * H)
            for gemm in _input_gemms(layer, unnormalised):
                layer_gemm(gemm)
            dw["gain_ih"] = _norm_backward(d_input, unnormalised, w.gain_ih, True)

    x = layer.x.flatten(0, -2)
    for name, pieces, operands in (
        ("w_ih", [d_input], [x] * len(d_input)),
        ("w_hh", d_state, saved.h),
        ("w_hr", [grads.projected], saved.unprojected),
    ):
        if getattr(want, name):
            dw[name] = _weight_gradient(pieces, operands, getattr(w, name))
    for tensor in saved[1:] if inplace else ():
        if tensor is not None:
            tensor.set_()  # type: ignore[call-overload]
    dx = layer.empty(*layer.x.shape) if wanted.x else None
    if dx is not None:
        total = dx.view(x.shape)
        for i, g in enumerate(d_input):
            layer_gemm(Gemm(g, w.w_ih[i], total, addend=total if i else None))
    dc = None if dc is None else dc.to(upstream[2].dtype)
    return [dx, dh.to(layer.h.dtype), dc, *dw.values()]
