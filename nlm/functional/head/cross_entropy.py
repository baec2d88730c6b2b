"""Cross-entropy of a linear layer's logits, without the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.functional.checks import check_shape
from nlm.functional.head import arguments, sharded
from nlm.functional.head.arguments import REDUCTIONS, WAY_OUT, Settings
from nlm.functional.head.dense_loss import dense_cross_entropy, is_dense
from nlm.functional.head.logprobs import linear_logprobs
from nlm.functional.head.loss_ops import cross_entropy_backward, cross_entropy_forward
from nlm.functional.head.shards import Local, localise
from nlm.functional.wiring import is_last_backward, save_for_backward, saved_tensors, spread, traced


class LossAndStats(NamedTuple):
    loss: Tensor
    entropy: Tensor
    accuracy: Tensor


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    z_loss: float = 0.0,
    token_weight: Tensor | None = None,
    skip_ignored: bool = True,
    return_stats: bool = False,
    temperature: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | str | None = None,
) -> Any:
    """`cross_entropy(logits, target)`, where the logits are as in `linear_softmax`.

    `input` is (..., D), `linear_weight` (V, D), `linear_bias` (V,), and `target` holds an integer
    id for each token, shaped (...). The result is a scalar, or shaped like `target` for "none", in
    float32 (float64 for float64 operands). `weight` (V,), `reduction`, `ignore_index` (None means
    -100) and `label_smoothing` are as in `torch.nn.functional.linear_cross_entropy`, whose
    `options` are accepted and have no effect.

    `z_loss` adds that multiple of logsumexp(logits)². `token_weight` (...) multiplies each token's
    loss, and makes the mean a weighted one. Tokens that are ignored or weigh 0 are left out of the
    products, for which a GPU has to count them first; `skip_ignored=False` never waits for it.
    `return_stats` gives `(loss, entropy, accuracy)`, the last two unweighted and without gradient.

    >>> x, weight, target = torch.zeros(3, 8), torch.ones(100, 8), torch.tensor([7, -100, 0])
    >>> linear_cross_entropy(x, weight, target, reduction="none").exp().round()
    tensor([100.,   1., 100.])
    >>> linear_cross_entropy(x, weight, target, label_smoothing=0.1, return_stats=True)
    LossAndStats(loss=tensor(4.6052), entropy=tensor(4.6052), accuracy=tensor(0.5000))
    """
    reduction = "mean" if reduction == "elementwise_mean" else reduction  # torch's former name
    arguments.one_of("reduction", reduction, REDUCTIONS)
    smoothing = arguments.number("label_smoothing", label_smoothing, 0, 1)
    z_loss = arguments.number("z_loss", z_loss, 0)
    if ignore_index is not None:
        ignore_index = arguments.integer("ignore_index", ignore_index)
    if is_dense(linear_weight, target):
        results = dense_cross_entropy(
            input, linear_weight, target, linear_bias, weight, token_weight, reduction,
            ignore_index, smoothing, z_loss, return_stats, temperature, softcap, memory_budget,
        )  # fmt: skip
        return LossAndStats(*results) if return_stats else results[0]

    shard, (input, linear_weight, linear_bias, target) = localise(
        input, linear_weight, linear_bias, target
    )
    x, w, bias = arguments.operands("linear_cross_entropy", input, linear_weight, linear_bias)
    arguments.check_ids("target", target, x)
    shape = input.shape[:-1]
    check_shape("target", target, shape, "input without its last axis")
    V = shard.V if shard else w.shape[0]
    weight = arguments.constant("weight", weight, (V,), "linear_weight", x)
    token_weight = arguments.constant("token_weight", token_weight, shape, "target", x)
    ignored = -100 if ignore_index is None else ignore_index
    if shard is not None:
        head = Local(shard, x, w, bias, temperature, softcap, memory_budget, skip_ignored)
        results = sharded.cross_entropy(
            head, linear_logprobs, linear_cross_entropy, target.reshape(-1), weight, token_weight,
            reduction, ignored, smoothing, z_loss, return_stats,
        )  # fmt: skip
    else:
        results = _CrossEntropy.apply(
            x, w, bias, target.reshape(-1), weight, token_weight,
            arguments.settings(x, w, bias, temperature, softcap, memory_budget),
            (smoothing, bool(return_stats), bool(skip_ignored)), reduction, z_loss, ignored,
        )  # fmt: skip
    if reduction == "none":
        results = [values.view(shape) for values in results]
    return LossAndStats(*results) if return_stats else results[0]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        class_weight: Tensor | None,
        token_weight: Tensor | None,
        shared: Settings,
        own: tuple[float, bool, bool],
        reduction: str,
        z_loss: float,
        ignore_index: int,
    ) -> tuple[Tensor, ...]:
        ctx.shared, ctx.own = shared, own
        found = cross_entropy_forward(
            x, weight, bias, *shared, *own, reduction, traced(), z_loss, ignore_index,
            target, class_weight, token_weight,
        )  # fmt: skip
        count = 3 if own[1] else 1
        save_for_backward(ctx, shared[2], x, weight, bias, *found[count:])
        ctx.mark_non_differentiable(*found[1:count])
        return tuple(found[:count])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, *saved = saved_tensors(ctx, "linear_cross_entropy", WAY_OUT, upstream)
        gradients = cross_entropy_backward(
            x,
            weight,
            bias,
            *arguments.backward_settings(ctx),
            *ctx.own,
            is_last_backward(),
            upstream,
            saved,
        )
        return *spread(gradients, ctx.shared[3]), *[None] * 8
