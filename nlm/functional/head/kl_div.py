"""Divergences between a student's and a teacher's heads, for distillation."""

from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.checks import ArgumentError, ArgumentTypeError, check_device, check_shape
from nlm.functional.head import arguments
from nlm.functional.head.arguments import REDUCTIONS, WAY_OUT, Settings
from nlm.functional.head.kl_ops import kl_div_backward, kl_div_forward
from nlm.functional.wiring import is_last_backward, save_for_backward, saved_tensors, spread, traced

MIXES = {"forward": 0.0, "reverse": 1.0, "jensen-shannon": 0.5}


def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    divergence: str = "forward",
    beta: float | None = None,
    reduction: str = "mean",
    token_weight: Tensor | None = None,
    skip_ignored: bool = True,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    memory_budget: int | str | None = None,
) -> Tensor:
    """The divergence between a student's distribution p and a teacher's q, for each token.

    Both are as in `linear_softmax`, at one `temperature` and over one vocabulary. The teacher's
    input is (..., Dt) and its weight (V, Dt). It is a constant, and gets no gradient.

    `divergence` is "forward", KL(q ‖ p); "reverse", KL(p ‖ q); or "jensen-shannon",
    beta KL(q ‖ m) + (1 - beta) KL(p ‖ m), where m = beta q + (1 - beta) p and `beta` is 0.5 unless
    given. `reduction`, `token_weight` (which may be a boolean mask), `skip_ignored` and the
    result's dtype are as in `linear_cross_entropy`, so "mean" is over tokens.

    >>> student, teacher = torch.zeros(2, 4), torch.tensor([[0.0], [-torch.inf]])
    >>> linear_kl_div(torch.ones(3, 4), student, torch.ones(3, 1), teacher)
    tensor(0.6931)
    """
    x, weight, bias = arguments.operands("linear_kl_div", input, linear_weight, linear_bias)
    names = ("teacher_input", "teacher_weight", "teacher_bias")
    if isinstance(teacher_input, Tensor):
        check_device(names[0], teacher_input, x.device)
    teacher = arguments.operands(
        "linear_kl_div", teacher_input, teacher_weight, teacher_bias, names
    )
    shape, width = input.shape[:-1], teacher_input.shape[-1]
    check_shape(names[0], teacher_input, (*shape, width), "input's tokens")
    check_shape(names[1], teacher_weight, (weight.shape[0], width), "linear_weight's vocabulary")
    if acc_dtype(teacher[0].dtype) != acc_dtype(x.dtype):
        raise ArgumentTypeError(
            f"{names[0]} has dtype {teacher[0].dtype}, and needs {x.dtype} like input"
        )
    mix = MIXES[arguments.one_of("divergence", divergence, tuple(MIXES))]
    if beta is not None:
        mix = arguments.number("beta", beta, 0, 1)
        if divergence != "jensen-shannon" or mix in (0, 1):
            raise ArgumentError(
                f'beta is {beta}, and must be between 0 and 1, with divergence="jensen-shannon"'
            )
    result = _Divergence.apply(
        x, weight, bias, *(None if tensor is None else tensor.detach() for tensor in teacher),
        arguments.constant("token_weight", token_weight, shape, "input's tokens", x),
        arguments.settings(x, weight, bias, temperature, softcap, memory_budget),
        (arguments.cap_of(teacher_softcap, "teacher_softcap"), mix, bool(skip_ignored)),
        arguments.one_of("reduction", reduction, REDUCTIONS),
    )  # fmt: skip
    return result.view(shape) if reduction == "none" else result


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        teacher_x: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        token_weight: Tensor | None,
        shared: Settings,
        own: tuple[float | None, float, bool],
        reduction: str,
    ) -> Tensor:
        ctx.shared, ctx.own = shared, own
        teacher = (teacher_x, teacher_weight, teacher_bias)
        result, *saved = kl_div_forward(
            x, weight, bias, *shared, *teacher, *own, reduction, traced(), token_weight
        )
        save_for_backward(ctx, shared[2], x, weight, bias, *teacher, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = saved_tensors(ctx, "linear_kl_div", WAY_OUT, upstream)
        gradients = kl_div_backward(
            *saved[:3], *arguments.backward_settings(ctx), *saved[3:6], *ctx.own,
            is_last_backward(), upstream, list(saved[6:]),
        )  # fmt: skip
        return *spread(gradients, ctx.shared[3]), *[None] * 7
