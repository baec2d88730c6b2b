"""The loss's options, as arithmetic on a few numbers for each token.

With ε the smoothing, c the class weights and L the log-sum-exp, a token's loss is

    (1 - ε) c[target] (L - logit[target]) + ε / V Σ c (L - logit) + z_loss L²
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nlm.functional.head.options import Options
from nlm.functional.head.target_op import TokenStats, slope_at
from nlm.kernels.head.operands import Head, Rows, Targets


class Reduction(NamedTuple):
    """A weighted "mean", "sum" or "none" of one value for each token."""

    weights: Tensor  # (N,), 0 for a token that does not count
    kind: str
    divisor: Tensor | None  # of a mean

    @staticmethod
    def of(weights: Tensor, kind: str, class_weights: Tensor | None = None) -> "Reduction":
        if kind != "mean":
            return Reduction(weights, kind, None)
        counts = weights if class_weights is None else weights * class_weights
        return Reduction(weights, kind, counts.sum())

    def gradient(self, rows: Rows) -> Tensor:
        weights = self.weights[rows]
        return weights if self.divisor is None else weights / self.divisor

    def __call__(self, values: Tensor) -> Tensor:
        values = (values * self.weights).masked_fill_(self.weights == 0, 0)
        if self.kind == "none":
            return values
        return values.sum() if self.divisor is None else values.sum() / self.divisor


class Factors(NamedTuple):
    """The fields of `DLogits` that are proportional to the upstream gradient, for one of 1."""

    scale: Tensor
    smoothing: Tensor | None
    at_target: Tensor | None


class LossTerms:
    def __init__(
        self,
        head: Head,
        targets: Targets,
        class_weight: Tensor | None,
        options: Options,
    ) -> None:
        self.head, self.V = head, len(head.weight)
        labels, weights, kind = targets.labels, targets.weights, options.reduction
        self.epsilon, self.z_loss = options.label_smoothing, options.z_loss
        self.target_weight = self.smoothing_weight = None
        if class_weight is not None and self.V:
            class_weight = class_weight.to(weights.dtype).contiguous()
            self.target_weight = class_weight[labels.clamp(0, self.V - 1)].where(labels >= 0, 0)
        if self.epsilon:
            classes = weights.new_ones(self.V) if class_weight is None else class_weight
            self.smoothing_weight, self.total_weight = classes, classes.sum()
        # Class weights do not reach the z-loss, so that scaling them all changes no mean.
        self.reduce = self.reduce_z = Reduction(
            weights, kind, targets.total if kind == "mean" else None
        )
        if self.target_weight is not None:
            self.reduce = Reduction.of(weights, kind, self.target_weight)

    def loss(self, stats: TokenStats) -> Tensor:
        losses = stats.loss if self.target_weight is None else stats.loss * self.target_weight
        if stats.weighted_logits is not None:
            uniform = self.total_weight * stats.shift - stats.weighted_logits
            uniform = uniform * self.head.logit_scale + self.total_weight * stats.log_total
            losses = (1 - self.epsilon) * losses + self.epsilon / max(self.V, 1) * uniform
        result = self.reduce(losses)
        if self.z_loss:
            result = result + self.z_loss * self.reduce_z(stats.logsumexp(self.head).square())
        return result

    def factors(self, rows: Rows, stats: TokenStats, always_at_target: bool) -> Factors:
        """d result / d logit = (hard + soft) p - hard [target] - smoothing c.

        The target's own entry is otherwise left out wherever `combine` has already written it.
        """
        head, share, ignored = self.head, self.reduce.gradient(rows), self.reduce.weights[rows] == 0
        own_weight: Tensor | float = 1.0 if self.target_weight is None else self.target_weight[rows]
        hard = share if self.target_weight is None else share * own_weight
        soft = smoothing = at_target = None
        if self.epsilon:
            hard, smoothing = hard * (1 - self.epsilon), share * (self.epsilon / max(self.V, 1))
            soft = smoothing * self.total_weight
        if self.z_loss:
            z = 2 * self.z_loss * self.reduce_z.gradient(rows) * stats.logsumexp(head)
            soft = z if soft is None else soft + z

        rate = hard
        if soft is not None:
            # Stored exponentials hold the target's entry divided by the rate, which z-loss can
            # bring to 0. This floor is far below the rounding of the sum.
            rate, least = hard + soft, hard * (torch.finfo(hard.dtype).eps / 128)
            rate = torch.where(rate.abs() < least.abs(), least, rate)
        if always_at_target or soft is not None:
            at_target = -hard * (stats.others / stats.total)
            if soft is not None:
                at_target += soft * (-stats.loss).exp()
            if smoothing is not None:
                at_target -= smoothing * own_weight
            at_target = (at_target * slope_at(head, stats.target_logit)).masked_fill_(ignored, 0)
        scale = rate / stats.total
        if head.temperature != 1:
            scale /= head.temperature
        if smoothing is not None:
            smoothing = (smoothing / head.temperature).masked_fill_(ignored, 0)
        return Factors(scale.masked_fill_(ignored, 0), smoothing, at_target)
