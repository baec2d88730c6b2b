"""The loss's options, as arithmetic on a few numbers for each token.

With ε the smoothing, c the class weights and L the log-sum-exp, a token's loss is

    (1 - ε) c[target] (L - logit[target]) + ε / V Σ c (L - logit) + z_loss L²
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nlm.functional.head.scoring import Scored, slope_at
from nlm.kernels.head.operands import Head, Rows


class Shares(NamedTuple):
    """Each token's part in the result, as `token_weight` and the reduction decide it."""

    weights: Tensor  # (N,), 0 for a token that does not count
    divisor: Tensor | None  # of a mean

    @staticmethod
    def of(weights: Tensor, reduction: str, classes: Tensor | None = None) -> "Shares":
        if reduction != "mean":
            return Shares(weights, None)
        return Shares(weights, (weights if classes is None else weights * classes).sum())

    def at(self, rows: Rows) -> Tensor:
        weights = self.weights[rows]
        return weights if self.divisor is None else weights / self.divisor

    def reduce(self, values: Tensor, reduction: str) -> Tensor:
        values = torch.where(self.weights == 0, 0, values * self.weights)
        if reduction == "none":
            return values
        return values.sum() if self.divisor is None else values.sum() / self.divisor


class Factors(NamedTuple):
    """What of a `DLogits` is proportional to the upstream gradient, for an upstream of 1."""

    scale: Tensor
    smoothing: Tensor | None
    value: Tensor | None  # at the target


class Terms:
    def __init__(
        self,
        head: Head,
        labels: Tensor,
        weights: Tensor,
        class_weight: Tensor | None,
        smoothing: float,
        z_loss: float,
        reduction: str,
    ) -> None:
        self.head, self.smoothing, self.z_loss, self.reduction = head, smoothing, z_loss, reduction
        self.V = len(head.weight)
        self.classes = self.smoothing_weight = None
        if class_weight is not None and self.V:
            class_weight = class_weight.to(weights.dtype).contiguous()
            self.classes = class_weight[labels.clamp(0, self.V - 1)].where(labels >= 0, 0)
        if smoothing:
            self.smoothing_weight = (
                weights.new_ones(self.V) if class_weight is None else class_weight
            )
            self.all_classes = self.smoothing_weight.sum()
        self.shares = Shares.of(weights, reduction, self.classes)
        # Class weights do not reach the z-loss, so that scaling them all changes no mean.
        self.z_shares = self.shares if self.classes is None else Shares.of(weights, reduction)

    def loss(self, scored: Scored) -> Tensor:
        losses = scored.loss if self.classes is None else scored.loss * self.classes
        if scored.weighted is not None:
            spread = (self.all_classes * scored.shift - scored.weighted) * self.head.logit_scale
            spread += self.all_classes * scored.log_total
            losses = (1 - self.smoothing) * losses + self.smoothing / max(self.V, 1) * spread
        result = self.shares.reduce(losses, self.reduction)
        if self.z_loss:
            squares = scored.logsumexp(self.head).square()
            result = result + self.z_loss * self.z_shares.reduce(squares, self.reduction)
        return result

    def factors(self, rows: Rows, scored: Scored, exact_target: bool) -> Factors:
        """d result / d logit = (hard + soft) p - hard [target] - floor c.

        Without `exact_target`, the value is left out wherever `combine` has already written it.
        """
        head, share, dead = self.head, self.shares.at(rows), self.shares.weights[rows] == 0
        classes: Tensor | float = 1.0 if self.classes is None else self.classes[rows]
        hard = share if self.classes is None else share * classes
        soft = smoothing = value = None
        if self.smoothing:
            hard, smoothing = hard * (1 - self.smoothing), share * (self.smoothing / max(self.V, 1))
            soft = smoothing * self.all_classes
        if self.z_loss:
            z = 2 * self.z_loss * self.z_shares.at(rows) * scored.logsumexp(head)
            soft = z if soft is None else soft + z

        rate = hard
        if soft is not None:
            # Stored exponentials hold the target's entry divided by the rate, which z-loss can
            # bring to 0. This floor is far below the rounding of the sum.
            rate, least = hard + soft, hard * (torch.finfo(hard.dtype).eps / 128)
            rate = torch.where(rate.abs() < least.abs(), least, rate)
        if exact_target or soft is not None:
            value = -hard * (scored.others / scored.total)
            if soft is not None:
                value += soft * (-scored.loss).exp()
            if smoothing is not None:
                value -= smoothing * classes
            value = (value * slope_at(head, scored.own)).masked_fill_(dead, 0)
        scale = rate / scored.total
        if head.temperature != 1:
            scale /= head.temperature
        if smoothing is not None:
            smoothing = (smoothing / head.temperature).masked_fill_(dead, 0)
        return Factors(scale.masked_fill_(dead, 0), smoothing, value)
