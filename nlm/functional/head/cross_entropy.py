"""Cross-entropy of a linear layer's logits, fused with the matmul."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.functional.checks import check_shape
from nlm.functional.head import (
    arguments,
    driver,
    loss_op,  # noqa: F401 (it registers the op)
    sharded,
)
from nlm.functional.head.arguments import REDUCTIONS
from nlm.functional.head.dense_loss import dense_cross_entropy, is_dense
from nlm.functional.head.options import Inputs, Options
from nlm.functional.head.shards import Local, localise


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
    sampled_backward: float | None = None,
    generator: torch.Generator | None = None,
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

    `sampled_backward` is experimental. Backward then multiplies only that share of the vocabulary,
    drawn with `generator`. The loss stays exact, and the gradients are unbiased but noisy.

    >>> x, weight, target = torch.zeros(3, 8), torch.ones(100, 8), torch.tensor([7, -100, 0])
    >>> linear_cross_entropy(x, weight, target, reduction="none").exp().round()
    tensor([100.,   1., 100.])
    >>> linear_cross_entropy(x, weight, target, label_smoothing=0.1, return_stats=True)
    LossAndStats(loss=tensor(4.6052), entropy=tensor(4.6052), accuracy=tensor(0.5000))
    """
    reduction = "mean" if reduction == "elementwise_mean" else reduction  # torch's former name
    ignored = -100 if ignore_index is None else arguments.integer("ignore_index", ignore_index)
    chosen = arguments.options_for(
        "cross_entropy", temperature, softcap, memory_budget,
        reduction=arguments.one_of("reduction", reduction, REDUCTIONS), ignore_index=ignored,
        label_smoothing=arguments.number("label_smoothing", label_smoothing, 0, 1),
        z_loss=arguments.number("z_loss", z_loss, 0),
        skip_ignored=bool(skip_ignored), return_stats=bool(return_stats),
        sampled_backward=arguments.share_of(sampled_backward),
    )  # fmt: skip
    if is_dense(linear_weight, target):
        given = Inputs(
            input, linear_weight, linear_bias,
            ids=target, class_weight=weight, token_weight=token_weight,
        )  # fmt: skip
        results = dense_cross_entropy(given, chosen, ignore_index)
        return LossAndStats(*results) if return_stats else results[0]

    shard, (input, linear_weight, linear_bias, target) = localise(
        input, linear_weight, linear_bias, target
    )
    x, w, bias = arguments.operands("linear_cross_entropy", input, linear_weight, linear_bias)
    arguments.check_ids("target", target, x)
    shape, V = input.shape[:-1], shard.V if shard else w.shape[0]
    check_shape("target", target, shape, "input without its last axis")
    inputs = Inputs(
        x, w, bias, ids=target.reshape(-1),
        class_weight=arguments.constant("weight", weight, (V,), "linear_weight", x),
        token_weight=arguments.constant("token_weight", token_weight, shape, "target", x),
    )  # fmt: skip
    inputs, chosen = _with_draws(inputs, chosen, V, generator)
    if shard is None:
        results = driver.run(inputs, chosen)
    else:
        results = sharded.cross_entropy(Local(shard, inputs, chosen))
    if reduction == "none":
        results = [values.view(shape) for values in results]
    return LossAndStats(*results) if return_stats else results[0]


def _with_draws(
    inputs: Inputs, options: Options, V: int, generator: torch.Generator | None
) -> tuple[Inputs, Options]:
    """It draws whether or not a gradient is wanted, as reentrant checkpointing needs."""
    if generator is not None:
        arguments.check_generator(generator, inputs.x)
    if options.sampled_backward in (None, 1):
        return inputs, options._replace(sampled_backward=None)
    return inputs._replace(uniform=arguments.uniform((V,), inputs.x, generator)), options


def cross_entropy_and_rows(
    x: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    **options: Any,
) -> list[Tensor]:
    """The loss of checked (N, D) operands, and each counted row's log-sum-exp."""
    V = len(linear_weight)
    weight = arguments.constant("weight", weight, (V,), "linear_weight", x)
    chosen = arguments.options_for(
        "cross_entropy", skip_ignored=True, return_logsumexp=True, **options
    )
    inputs = Inputs(x, linear_weight, linear_bias, ids=target, class_weight=weight)
    return driver.run(*_with_draws(inputs, chosen, V, None))
