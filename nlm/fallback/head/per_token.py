"""The plain loss's arithmetic on one number for each token."""

import torch
from torch import Tensor

from nlm.kernels.head.operands import Targets


def read_targets(
    ids: Tensor, token_weight: Tensor | None, ignore_index: int, V: int, dtype: torch.dtype
) -> Targets:
    ids = ids.long()
    ignored = ids == ignore_index
    weights = (~ignored if token_weight is None else token_weight.where(~ignored, 0)).to(dtype)
    counted = weights != 0
    return Targets(ids.where(counted, -1).contiguous(), counted, weights, weights.sum())


def reduce_loss(
    losses: Tensor, totals: Tensor, targets: Targets, reduction: str, logit_scale: float
) -> tuple[Tensor, Tensor]:
    divisor = targets.total if reduction == "mean" else 1
    factors = (targets.weights / divisor / totals * logit_scale).where(targets.counted, 0)
    weighted = (losses * targets.weights).where(targets.counted, 0)
    return weighted if reduction == "none" else weighted.sum() / divisor, factors


def scale_by_grad_output(factors: Tensor, upstream: Tensor) -> Tensor:
    return (factors * upstream).masked_fill_((factors == 0) | (upstream == 0), 0)
