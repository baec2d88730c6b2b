"""One layer on the kernels: large matmuls on either side of the time loop."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import gemm
from nlm.kernels.recurrent.operands import CELLS, NORM_EPSILON, Cell, Layer, Saved, Weights
from nlm.kernels.runtime.tiles import Tile

Product = tuple[Tensor, Tensor, Tensor, bool]  # a, b, out, and whether to add to out


def _empty(layer: Layer, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or layer.x.dtype, device=layer.x.device)


def _hidden(layer: Layer) -> int:
    return layer.weights.w_hh.shape[1] // CELLS[layer.cell].gates


def _by_token(layer: Layer, width: int) -> Tensor:
    return _empty(layer, layer.h.shape[0], math.prod(layer.x.shape[:-1]), width)


def empty_results(layer: Layer, cells: bool) -> list[Tensor]:
    """The output and the final h. Then, where they exist, the final c and every c."""
    (directions, _, P), tokens, c = layer.h.shape, layer.x.shape[:-1], layer.c
    results = [_empty(layer, *tokens, directions * P), _empty(layer, *layer.h.shape)]
    if c is not None:
        results.append(_empty(layer, *c.shape, dtype=c.dtype))
        if cells:
            results.append(_empty(layer, *tokens, directions * c.shape[2], dtype=c.dtype))
    return results


def saved_parts(layer: Layer) -> list[bool]:
    """Which fields of `Saved` this layer's backward needs."""
    optional = (layer.c, layer.weights.gain_hh, layer.weights.w_hr)
    return [True, True, *(tensor is not None for tensor in optional)]


def empty_saved(layer: Layer, save: bool) -> Saved:
    cell, H = CELLS[layer.cell], _hidden(layer)
    widths = (cell.num_preacts * H, layer.h.shape[2], H, cell.gates * H, H)
    needed = saved_parts(layer) if save else [True, False, False, False, False]
    return Saved._make(
        _by_token(layer, w) if need else None for w, need in zip(widths, needed, strict=True)
    )


def _multiply(work: list[Product]) -> None:
    """cuBLAS obeys the matmul setting for TF32. A layer owes cuDNN's, whose default differs."""
    from nlm.kernels.recurrent.grouped_gemm import Gemm, split_k_gemm
    from nlm.kernels.recurrent.tiling import grouped_gemm_tile
    from nlm.kernels.runtime.gpus import gpu_of
    from nlm.kernels.runtime.launch import dot_precision

    for a, b, out, accumulate in work:
        precision = dot_precision(a.dtype, in_layer=True)
        if precision == dot_precision(a.dtype):
            gemm(a, b, out, accumulate)
        else:
            tile = grouped_gemm_tile(gpu_of(a.device), a.dtype)
            split_k_gemm(Gemm(a, b, out, out if accumulate else None), tile, precision)


def _input_gemms(layer: Layer, out: Tensor) -> Tensor:
    x, w_ih = layer.x.flatten(0, -2), layer.weights.w_ih
    _multiply([(x, w.T, part, False) for w, part in zip(w_ih, out, strict=True)])
    return out


def _contiguous(layer: Layer) -> Layer:
    def each(tensors: Any) -> Any:
        return tensors._make(None if t is None else t.contiguous() for t in tensors)

    return layer._replace(weights=each(layer.weights), seq=each(layer.seq))


def forward(
    layer: Layer, cells: bool, save: bool, allowed: Callable[[Tile], bool]
) -> tuple[list[Tensor], Saved]:
    from nlm.kernels.recurrent.time_loop import recurrent_forward

    layer = _contiguous(layer)
    results, saved = empty_results(layer, cells), empty_saved(layer, save)
    gains, width = layer.weights.gain_ih, layer.weights.w_ih.shape[1]
    gates = _input_gemms(layer, saved.z[..., :width])
    if gains is not None:
        for part, gain in zip(gates, gains, strict=True):
            part.copy_(torch.layer_norm(part, (width,), gain, None, NORM_EPSILON))
    h, c = recurrent_forward(layer, saved, results[0], results[3] if cells else None, allowed)
    results[1] = h
    if c is not None:
        results[2] = c.to(results[2].dtype)
    return results, saved


def _hidden_part(preacts: Tensor, cell: Cell, H: int) -> list[Tensor]:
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


def _weight_gradient(pieces: list[Any], operands: Any, like: Tensor) -> Tensor:
    """Each piece is the gradient of some of a matmul's columns."""
    result = like.new_empty(like.shape)
    for piece, out in zip(pieces, result.split([p.shape[2] for p in pieces], 1), strict=True):
        _multiply([(g.T, operands[i], out[i], False) for i, g in enumerate(piece)])
    return result


def backward(
    layer: Layer,
    saved: Saved,
    upstream: list[Tensor],
    wanted: Any,
    inplace: bool,
    allowed: Callable[[Tile], bool],
) -> list[Tensor | None]:
    """The gradients of x, h, c and each weight. `wanted` is a Layer of booleans.

    With `inplace`, the pre-activations' gradients overwrite them, and the rest of `saved` is
    freed before dx is made.
    """
    from nlm.kernels.recurrent.time_loop import LayerGradients, recurrent_backward

    layer = _contiguous(layer)
    cell, H, w, want = CELLS[layer.cell], _hidden(layer), layer.weights, wanted.weights
    grads = LayerGradients(
        saved.z if inplace else _by_token(layer, cell.num_preacts * H),
        None if w.gain_hh is None else _by_token(layer, cell.gates * H),
        None if w.w_hr is None else _by_token(layer, layer.h.shape[2]),
        None if w.gain_cell is None else _by_token(layer, 2 * H),
    )
    dh, dc = _float32_copy(upstream[1]), _float32_copy(upstream[2]) if cell.has_cell_state else None
    d_cells = upstream[3].contiguous() if len(upstream) > 3 else None
    recurrent_backward(layer, saved, (upstream[0].contiguous(), d_cells), (dh, dc), grads, allowed)

    dw: dict[str, Any] = dict.fromkeys(Weights._fields)
    d_input, d_state = grads.z[..., : cell.gates * H], _hidden_part(grads.z, cell, H)
    if want.b_ih or want.b_hh:
        sums = grads.z.sum(1)
        dw["b_ih"] = sums[:, : cell.gates * H].contiguous()
        dw["b_hh"] = torch.cat(_hidden_part(sums, cell, H), 1)
    if grads.cell_norm is not None:
        dw["gain_cell"], dw["shift_cell"] = (part.sum(1) for part in grads.cell_norm.chunk(2, 2))
    if w.gain_ih is not None and w.gain_hh is not None:
        assert saved.unnormalised is not None and grads.unnormalised is not None
        if want.gain_hh:
            d_normalised = torch.cat(d_state, 2)
            dw["gain_hh"] = _norm_backward(d_normalised, saved.unnormalised, w.gain_hh, False)
        d_state = [grads.unnormalised]
        if wanted.x or want.w_ih or want.gain_ih:  # one more matmul, in place of keeping it
            unnormalised = _input_gemms(layer, _by_token(layer, cell.gates * H))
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
    dx = _empty(layer, *layer.x.shape) if wanted.x else None
    if dx is not None:
        _multiply([(g, w.w_ih[i], dx.view(x.shape), i > 0) for i, g in enumerate(d_input)])
    dc = None if dc is None else dc.to(upstream[2].dtype)
    return [dx, dh.to(layer.h.dtype), dc, *dw.values()]
