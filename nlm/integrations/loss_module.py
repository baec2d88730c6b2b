"""torch 2.13's `nn.LinearCrossEntropyLoss`, on nlm's loss."""

from typing import Any

from torch import Tensor, nn

from nlm.deferred.settings import Settings
from nlm.functional import linear_cross_entropy

THEIRS: Any = getattr(nn, "LinearCrossEntropyLoss", None)


class LinearCrossEntropyLoss(THEIRS or nn.Module):  # type: ignore[misc]
    _nlm: Settings

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        shape, bias = (self.num_classes, *self.out_features), self.linear.bias
        return linear_cross_entropy(
            input, self.linear.weight.view(*shape, self.linear.in_features), target,
            linear_bias=None if bias is None else bias.view(shape), weight=self.weight,
            reduction=self.reduction, ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing, memory_budget=self._nlm.budget,
            sampled_backward=self._nlm.sampled_backward,
        )  # fmt: skip
