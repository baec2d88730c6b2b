"""An activated matmul on the kernels, joined to autograd and `torch.compile`.

With `ids`, `x` is the table that they look up.
"""

from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype, add_rows, gemm
from nlm.functional.recurrent.arguments import WAY_OUT
from nlm.functional.wiring import (
    custom_op,
    empty_gradients,
    is_last_backward,
    needs_autograd,
    refuse_transforms,
    save_for_backward,
    saved_tensors,
    spread,
)
from nlm.kernels.mixing.operands import projections


def _name(ids: Tensor | None) -> str:
    return f"{'gated' if ids is None else 'window'}_linear on the kernels"


def on_kernels(
    x: Tensor, ids: Tensor | None, weight: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    refuse_transforms(_name(ids), WAY_OUT)
    if needs_autograd((x, weight, bias)):
        return _Activated.apply(x, weight, bias, ids, activation)
    return activated_forward(x, weight, bias, ids, activation, False)[0]


def _empty_results(
    x: Tensor, weight: Tensor, bias: Any, ids: Tensor | None, activation: str, save: bool
) -> list[Tensor]:
    N, width = (x if ids is None else ids).shape[0], weight.shape[0]
    widths = [width // projections(activation), width][: 1 + save]
    return [torch.empty((N, size), dtype=weight.dtype, device=x.device) for size in widths]


def _flops(x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, *_: Any) -> int:
    return 2 * len(x if ids is None else ids) * weight.numel()


def _backward_flops(*arguments: Any) -> int:
    *_, (needs_dx, needs_dw, _) = arguments
    return _flops(*arguments) * (needs_dx + needs_dw)


@custom_op(_empty_results, _flops)
def activated_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, activation: str, save: bool
) -> list[Tensor]:
    """The output and, to `save`, the pre-activations."""
    from nlm.kernels.mixing.linear import activated_matmul

    y, *z = results = _empty_results(x, weight, bias, ids, activation, save)
    bias = None if bias is None else bias.contiguous()
    activated_matmul(x, ids, weight, bias, activation, y, z[0] if z else None)
    return results


@custom_op(lambda x, w, bias, *rest: empty_gradients((x, w, bias), rest[-1]), _backward_flops)
def activated_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor | None,
    z: Tensor,
    upstream: Tensor,
    activation: str,
    inplace: bool,
    wanted: list[bool],
) -> list[Tensor]:
    from nlm.kernels.mixing.activations import activation_gradient

    dz = z if inplace else torch.empty(z.shape, dtype=z.dtype, device=z.device)
    activation_gradient(z, upstream, activation, dz)
    gradients = empty_gradients((x, weight, bias), wanted)
    dx, dw, db = spread(gradients, wanted)
    if db is not None:
        db.copy_(dz.sum(0, dtype=torch.float32))
    if ids is not None:
        _by_slots(x, ids, weight, dz, dx, dw)
        return gradients
    if dx is not None:
        gemm(dz, weight, dx)
    if dw is not None:
        gemm(dz.T, x, dw)
    return gradients


def _by_slots(
    table: Tensor, ids: Tensor, weight: Tensor, dz: Tensor, dx: Tensor | None, dw: Tensor | None
) -> None:
    """One place of the window at a time, so that backward builds no concatenation either."""
    D, dtype = table.shape[1], acc_dtype(dz.dtype)
    if dx is not None:
        total = dx.zero_() if dx.dtype == dtype else torch.zeros_like(dx, dtype=dtype)
        rows = dz.new_empty((len(dz), D), dtype=dtype)
    for k, words in enumerate(ids.T.contiguous()):
        slot = slice(k * D, (k + 1) * D)
        if dw is not None:
            gemm(dz.T, table[words].to(dz.dtype), dw[:, slot])
        if dx is not None:
            gemm(dz, weight[:, slot], rows)
            add_rows(total, words, rows)
    if dx is not None and total is not dx:
        dx.copy_(total)


class _Activated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ids: Tensor | None,
        activation: str,
    ) -> Tensor:
        y, z = activated_forward(x, weight, bias, ids, activation, True)
        save_for_backward(ctx, True, x, weight, bias, ids, z)
        ctx.activation, ctx.op = activation, _name(ids)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = saved_tensors(ctx, ctx.op, WAY_OUT, upstream)
        wanted = list(ctx.needs_input_grad[:3])
        gradients = activated_backward(*saved, upstream, ctx.activation, is_last_backward(), wanted)
        return *spread(gradients, wanted), None, None
