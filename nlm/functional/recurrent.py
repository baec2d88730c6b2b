"""The recurrent step."""

from typing import Any

import torch
from torch import Tensor

from nlm.fallback import recurrent as fallback
from nlm.functional.backends import takes_kernels
from nlm.functional.checks import check_shape, common_dtype
from nlm.functional.wiring import (
    opaque,
    refuse_double_backward,
    refuse_transforms,
    spread,
    wants_gradient,
)

NAMES = ("input", "hx", "weight_ih", "weight_hh", "bias_ih", "bias_hh")
WAY_OUT = 'run its forward pass inside `with nlm.backend("torch")`'


def check_nonlinearity(nonlinearity: str) -> None:
    if nonlinearity not in fallback.ACTIVATIONS:
        names = tuple(fallback.ACTIVATIONS)
        raise ValueError(f"nonlinearity is {nonlinearity!r}, and must be one of {names}")


def rnn_step(
    input: Tensor,
    hx: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
) -> Tensor:
    """One Elman step, f(input @ weight_ih.T + bias_ih + hx @ weight_hh.T + bias_hh).

    `input` is (B, D) and `hx` is (B, H), or (D,) and (H,); None stands for zeros. The weights are
    (H, D) and (H, H), and the biases (H,). f is "tanh", "relu" or "sigmoid". The result is shaped
    like `hx`, in the operands' dtype or autocast's.

    >>> x, h, eye = torch.tensor([1.0, -4.0]), torch.tensor([2.0, 1.0]), torch.eye(2)
    >>> rnn_step(x, h, eye, eye, nonlinearity="relu")
    tensor([3., 0.])
    """
    check_nonlinearity(nonlinearity)
    state = input if hx is None else hx  # a stand-in, until the zeros' shape is known
    dtype = common_dtype(NAMES, (input, state, weight_ih, weight_hh, bias_ih, bias_hh))
    shape, weight_shape = input.shape, weight_ih.shape
    if len(shape) not in (1, 2):
        raise ValueError(f"input has shape {tuple(shape)}, and needs (B, D) or (D,)")
    if len(weight_shape) != 2 or weight_shape[1] != shape[-1]:
        raise ValueError(
            f"weight_ih has shape {tuple(weight_shape)}, and needs (H, {shape[-1]}) to match input"
        )
    H, batched = weight_shape[0], len(shape) == 2
    state_shape = (shape[0], H) if batched else (H,)
    if hx is None:
        hx = input.new_zeros(state_shape, dtype=dtype)
    check_shape("hx", hx, state_shape, "input and weight_ih")
    check_shape("weight_hh", weight_hh, (H, H), "weight_ih")
    if bias_ih is not None:
        check_shape("bias_ih", bias_ih, (H,), "weight_ih")
    if bias_hh is not None:
        check_shape("bias_hh", bias_hh, (H,), "weight_ih")

    if not batched:
        input, hx = input[None], hx[None]
    tensors = (input, hx, weight_ih, weight_hh, bias_ih, bias_hh)
    if not takes_kernels(input, dtype):
        output = fallback.elman_step(*tensors, nonlinearity, dtype)
    else:
        refuse_transforms("rnn_step on the kernels", WAY_OUT)
        recorded = any(wants_gradient(tensor) for tensor in tensors) or torch.jit.is_tracing()
        output = (_Step.apply if recorded else elman_step)(*tensors, nonlinearity, dtype)
    return output if batched else output[0]


@opaque(lambda x, h, *rest: h.new_empty(h.shape, dtype=rest[-1]))
def elman_step(
    x: Tensor,
    h: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    nonlinearity: str,
    dtype: torch.dtype,
) -> Tensor:
    import nlm.kernels.recurrent.elman as kernels

    return kernels.elman_step(x, h, w_ih, w_hh, b_ih, b_hh, nonlinearity, dtype)


def _empty_gradients(
    upstream: Tensor,
    output: Tensor,
    x: Tensor,
    h: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    nonlinearity: str,
    wanted: list[bool],
) -> list[Tensor]:
    """Room for the wanted ones of dx, dh, dW_ih, dW_hh and db, each in its operand's dtype."""
    likes = [(tensor.shape, tensor.dtype) for tensor in (x, h, w_ih, w_hh)]
    likes.append((w_ih.shape[:1], w_ih.dtype))
    return [
        torch.empty(shape, dtype=dtype, device=x.device)
        for (shape, dtype), want in zip(likes, wanted, strict=True)
        if want
    ]


@opaque(_empty_gradients)
def elman_step_backward(
    upstream: Tensor,
    output: Tensor,
    x: Tensor,
    h: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    nonlinearity: str,
    wanted: list[bool],
) -> list[Tensor]:
    import nlm.kernels.recurrent.elman as kernels

    gradients = _empty_gradients(upstream, output, x, h, w_ih, w_hh, nonlinearity, wanted)
    dx, dh, dw_ih, dw_hh, db = spread(gradients, wanted)
    kernels.elman_gradients(upstream, output, w_ih, w_hh, dx, dh, None, nonlinearity)
    kernels.elman_gradients(upstream.T, output.T, x, h, dw_ih, dw_hh, db, nonlinearity)
    return gradients


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        h: Tensor,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None,
        b_hh: Tensor | None,
        nonlinearity: str,
        dtype: torch.dtype,
    ) -> Tensor:
        output = elman_step(x, h, w_ih, w_hh, b_ih, b_hh, nonlinearity, dtype)
        ctx.save_for_backward(output, x, h, w_ih, w_hh)
        ctx.nonlinearity = nonlinearity
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("rnn_step on the kernels", WAY_OUT)
        needs = ctx.needs_input_grad
        wanted = [*needs[:4], needs[4] or needs[5]]
        output, x, h, w_ih, w_hh = ctx.saved_tensors
        gradients = elman_step_backward(
            upstream, output, x, h, w_ih, w_hh, ctx.nonlinearity, wanted
        )
        dx, dh, dw_ih, dw_hh, db = spread(gradients, wanted)
        return dx, dh, dw_ih, dw_hh, db if needs[4] else None, db if needs[5] else None, None, None
