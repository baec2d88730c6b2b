"""Cross-entropy of a linear layer's logits, fused with the matmul."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.backends import kernels_can_assert
from nlm.functional.checks import check_shape, is_dtensor
from nlm.functional.head import arguments, driver, sharded
from nlm.functional.head.arguments import REDUCTIONS, check_range
from nlm.functional.head.dense_loss import dense_cross_entropy
from nlm.functional.head.gradients import empty_store
from nlm.functional.head.head_op import BlockGradient
from nlm.functional.head.loss_terms import Factors, LossTerms, Reduction
from nlm.functional.head.memory import WorkspaceSizes
from nlm.functional.head.options import Inputs, Options, Shapes
from nlm.functional.head.route import Plan
from nlm.functional.head.shards import Local, localise
from nlm.functional.head.target_op import TargetOp, TokenStats, rounds_tiles, target_workspace
from nlm.kernels.head.operands import ALL, DLogits, Epilogue, Rows, StoredLogits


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
        sampled_backward=arguments.check_sample_fraction(sampled_backward),
    )  # fmt: skip
    many_axes = isinstance(linear_weight, Tensor) and linear_weight.dim() > 2
    if many_axes or (isinstance(target, Tensor) and target.is_floating_point()):
        given = Inputs(
            input, linear_weight, linear_bias,
            ids=target, class_weight=weight, token_weight=token_weight,
        )  # fmt: skip
        results = dense_cross_entropy(given, chosen, ignore_index)
        return LossAndStats(*results) if return_stats else results[0]

    shard = None
    if is_dtensor(linear_weight):
        shard, input, linear_weight, linear_bias, target = localise(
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
    inputs = _with_draws(inputs, chosen, V, generator)
    if shard is None:
        results = driver.run(inputs, chosen)
    else:
        results = sharded.cross_entropy(Local(shard, inputs, chosen))
    if reduction == "none":
        results = [values.view(shape) for values in results]
    return LossAndStats(*results) if return_stats else results[0]


def _with_draws(
    inputs: Inputs, options: Options, V: int, generator: torch.Generator | None
) -> Inputs:
    """It draws whether or not a gradient is wanted, as reentrant checkpointing needs."""
    if generator is not None:
        arguments.check_generator(generator, inputs.x)
    if options.sampled_backward is None:
        return inputs
    return inputs._replace(uniform=arguments.uniform((V,), inputs.x, generator))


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
    chosen = arguments.options_for("cross_entropy", skip_ignored=True, return_rows=True, **options)
    inputs = Inputs(x, linear_weight, linear_bias, ids=target, class_weight=weight)
    return driver.run(_with_draws(inputs, chosen, V, None), chosen)


class CrossEntropy(TargetOp, name="cross_entropy"):
    plans = (Plan.KEEP_EXPONENTIALS, Plan.KEEP_LOGITS, Plan.CHUNKED, Plan.RECOMPUTE)

    @classmethod
    def count_results(cls, options: Options) -> int:
        return 1 + 2 * options.return_stats + options.return_rows

    @classmethod
    def workspace(cls, shapes: Shapes, options: Options) -> WorkspaceSizes:
        # Smoothing is no scaling of a row's exponentials, and float16 has too little range for any.
        logits = options.label_smoothing > 0 or shapes.dtype == torch.float16
        logits = logits or rounds_tiles(shapes, options)
        return target_workspace(shapes, options, 1, logits, options.return_stats)

    def prepare(self) -> Tensor:
        inputs, options, V = self.inputs, self.options, self.V
        assert inputs.ids is not None
        if not (options.kernels and kernels_can_assert(inputs.ids)):
            check_range("target", inputs.ids, options.ignore_index, V)
        self.targets = self.backend.read_targets(
            inputs.ids, inputs.token_weight, options.ignore_index, V, acc_dtype(inputs.x.dtype)
        )
        self.labels, self.counted = self.targets.labels, self.targets.counted
        self.is_plain = inputs.class_weight is None and not (
            options.label_smoothing or options.z_loss
        )
        self.epilogue = Epilogue(
            self.route.problem.sizes.stores_logits,
            statistics=options.return_stats,
            smoothing_weight=self.terms.smoothing_weight if options.label_smoothing else None,
        )
        return self.counted

    @functools.cached_property
    def terms(self) -> LossTerms:
        return LossTerms(self.head, self.targets, self.inputs.class_weight, self.options)

    @functools.cached_property
    def _plain_loss_and_factors(self) -> tuple[Tensor, Tensor]:
        """What `terms` would give, in one launch."""
        stats, reduction = self.stats, self.options.reduction
        scale = 1 / self.head.temperature
        return self.backend.reduce_loss(stats.loss, stats.total, self.targets, reduction, scale)

    def results(self) -> list[Tensor]:
        stats = self.stats
        results = [self._plain_loss_and_factors[0] if self.is_plain else self.terms.loss(stats)]
        if stats.entropy is not None and stats.argmax is not None:
            reduce = Reduction.of(self.counted.to(stats.entropy.dtype), self.options.reduction)
            results += [reduce(stats.entropy), reduce(stats.argmax == self.labels)]
        if self.options.return_rows:
            results.append(stats.logsumexp(self.head))
        return results

    def empty_results(self) -> list[Tensor]:
        options, N = self.options, self.N
        shape = (N,) if options.reduction == "none" else ()
        reduced = [self.empty(*shape) for _ in range(1 + 2 * options.return_stats)]
        return reduced + [self.empty(N)] * options.return_rows

    def _write_targets(self, labels: Tensor, factors: Factors, exponentials: Tensor) -> None:
        """z-loss changes the target's entry of the exponentials, which `combine` wrote without."""
        if factors.at_target is not None and self.V:
            entry = torch.where(factors.scale == 0, 0, factors.at_target / factors.scale)
            self.backend.scatter_ids(self.head, labels[:, None], entry[:, None], exponentials)

    def row_factors(self, rows: Rows, exponentials: Tensor) -> Tensor:
        if self.is_plain:
            return self._plain_loss_and_factors[1]
        factors = self.terms.factors(ALL, self.stats, always_at_target=False)
        if factors.at_target is not None:
            own = Factors(factors.scale[rows], None, factors.at_target[rows])
            self._write_targets(self.labels[rows], own, exponentials)
        return factors.scale

    def _state_of(self, rows: Rows, stats: TokenStats) -> list[Tensor]:
        scale, smoothing, at_target = self.terms.factors(rows, stats, always_at_target=True)
        assert at_target is not None
        smoothing = torch.zeros_like(scale) if smoothing is None else smoothing
        numbers = torch.stack([stats.shift, stats.others, scale, smoothing, at_target])
        classes = self.terms.smoothing_weight
        return [numbers, self.labels[rows], self.empty(0) if classes is None else classes.clone()]

    def state(self) -> list[Tensor]:
        return self._state_of(ALL, self.stats)

    def empty_state(self) -> list[Tensor]:
        N, classes = self.N, self.V if self.options.label_smoothing else 0
        return [self.empty(5, N), self.empty(N, dtype=torch.int64), self.empty(classes)]

    def dlogits(self, state: list[Tensor], upstream: list[Tensor]) -> BlockGradient:
        (numbers, labels, classes), [d_loss] = state, upstream
        (shift, others), factors = numbers[:2], numbers[2:]
        active, smooths = (labels >= 0) & (d_loss != 0), self.options.label_smoothing > 0
        scale, smoothing, at_target = torch.where(active, factors * d_loss, 0)
        dlogits = DLogits(
            active=active.to(scale.dtype), shift=shift, max_exp=others, scale=scale,
            entropy_scale=None, smoothing=smoothing if smooths else None, ids=labels[:, None],
            values=at_target[:, None], smoothing_weight=classes if smooths else None,
        )  # fmt: skip
        return self.block_gradient(dlogits)

    def forward_and_dlogits(self, rows: Rows, out: Tensor) -> Tensor:
        store = empty_store(self, len(out), out)
        stats = self.forward(rows, store)
        if self.epilogue.store_logits:
            fill = self.dlogits(self._state_of(rows, stats), [stats.loss.new_ones(())])
            return fill(ALL, slice(0, self.V), StoredLogits(*store), out)
        factors = self.terms.factors(rows, stats, always_at_target=False)
        self._write_targets(self.labels[rows], factors, out)
        return factors.scale
