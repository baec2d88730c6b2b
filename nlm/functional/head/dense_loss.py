"""The loss for probability targets and weights of more than two axes, on PyTorch's own ops.

Probability targets are as large as the logits, so there is little to save by not building those.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from nlm.common.gemm import acc_dtype
from nlm.functional.backends import refuse_under_triton
from nlm.functional.checks import (
    ArgumentError,
    ArgumentTypeError,
    check_device,
    check_shape,
    check_tensor,
    common_dtype,
)
from nlm.functional.head import arguments
from nlm.functional.head.loss_terms import Reduction
from nlm.functional.head.options import Inputs, Options

COPIES = 8  # of the logits, at the most, in forward and backward with every option


def _checked(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor
) -> tuple[tuple[int, ...], bool]:
    """Check the tensors. Gives the logits' shape, and whether `target` holds probabilities."""
    common_dtype(("input", "linear_weight", "linear_bias"), (input, linear_weight, linear_bias))
    check_device("target", target, input.device)
    if input.dim() == 0 or linear_weight.dim() < 2 or linear_weight.shape[-1] != input.shape[-1]:
        raise ArgumentError(
            f"linear_weight has shape {tuple(linear_weight.shape)}, and needs (V, ..., D) for an "
            f"input of (..., D); input has {tuple(input.shape)}"
        )
    if linear_bias is not None:
        check_shape("linear_bias", linear_bias, linear_weight.shape[:-1], "linear_weight")
    shape = (*input.shape[:-1], *linear_weight.shape[:-1])
    if not target.is_floating_point():
        arguments.check_ids("target", target, input)
        ids = (*input.shape[:-1], *linear_weight.shape[1:-1])
        check_shape("target", target, ids, f"a linear_weight of {tuple(linear_weight.shape)}")
    elif target.shape != shape:
        raise ArgumentTypeError(
            f"target has dtype {target.dtype}, and needs integer ids, or the logits' shape {shape} "
            "to hold probabilities"
        )
    return shape, target.is_floating_point()


def dense_cross_entropy(inputs: Inputs, options: Options, ignore_index: int | None) -> list[Tensor]:
    """`inputs` are the caller's own, not yet checked."""
    input, linear_weight, linear_bias = inputs.x, inputs.weight, inputs.bias
    target, reduction, budget = (
        check_tensor("target", inputs.ids),
        options.reduction,
        options.budget,
    )
    shape, soft = _checked(input, linear_weight, linear_bias, target)
    V, *positions = linear_weight.shape[:-1]
    tokens = (*input.shape[:-1], *positions)
    classes = arguments.constant("weight", inputs.class_weight, (V,), "linear_weight", input)
    weights = arguments.constant("token_weight", inputs.token_weight, tokens, "the tokens", input)
    temperature, softcap, ignored = options.temperature, options.softcap, options.ignore_index
    if soft and ignore_index is not None:
        raise ArgumentError(f"ignore_index is {ignore_index}, and must be None with probabilities")
    what = "probability targets" if soft else "a linear_weight of more than two axes"
    dtype = acc_dtype(input.dtype)
    needed = COPIES * dtype.itemsize * math.prod(shape)
    if budget is not None and budget < needed:
        raise ArgumentError(
            f"memory_budget is {budget:,} bytes, and needs at least {needed:,} for the logits that "
            f"are built for {what}"
        )
    refuse_under_triton(what)

    def by_token(values: Tensor) -> Tensor:
        return values.reshape(shape).movedim(input.dim() - 1, -1).reshape(math.prod(tokens), V)

    bias = None if linear_bias is None else linear_bias.flatten()
    z = by_token(linear(input, linear_weight.flatten(0, -2), bias)).to(dtype)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    if temperature != 1:
        z = z / temperature
    truth = by_token(target).to(dtype) if soft else target.flatten().long()
    classes = None if classes is None else classes.to(dtype)
    losses = cross_entropy(
        z,
        truth,
        classes,
        ignore_index=ignored,
        reduction="none",
        label_smoothing=options.label_smoothing,
    )

    counted = torch.ones_like(losses, dtype=torch.bool) if soft else truth != ignored
    weights = (counted if weights is None else weights.where(counted, 0)).to(dtype)
    # As in PyTorch, class weights enter the mean's divisor only when the targets are ids.
    own = None if soft or classes is None else classes[truth.where(counted, 0)]
    results = [Reduction.of(weights, reduction, own)(losses)]
    if options.z_loss:
        results[0] += options.z_loss * Reduction.of(weights, reduction)(z.logsumexp(1) ** 2)
    if options.return_stats:
        z, reduce = z.detach(), Reduction.of((weights != 0).to(dtype), reduction)
        right = z.argmax(1) == (truth.argmax(1) if soft else truth)
        results += [reduce(torch.special.entr(z.softmax(1)).sum(1)), reduce(right)]
    return [values.view(tokens) for values in results] if reduction == "none" else results
