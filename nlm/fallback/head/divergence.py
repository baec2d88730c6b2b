"""Twins for the divergences between a student and a teacher."""

import torch
from torch import Tensor

from nlm.fallback.head.scores import slope_of, zero_rows_
from nlm.fallback.product import spans
from nlm.kernels.head.operands import Side

STRIP = 512  # words; a step holds about a dozen temporaries of that width


def _logprobs(side: Side, columns: slice) -> Tensor:
    below = (side.scores[:, columns] - side.shift[:, None]).mul_(side.coldness)
    return below.sub_(side.log_total[:, None]).clamp_(max=0)


def _times(probability: Tensor, log: Tensor) -> Tensor:
    return (probability * log).masked_fill_(probability == 0, 0)


def _over_mixture(gap: Tensor, mix: float) -> Tensor:
    """log(p / m), given log(p / q)."""
    smaller = gap.abs().neg_().exp_()
    mixture = torch.where(gap > 0, (smaller * mix).add_(1 - mix), (smaller * (1 - mix)).add_(mix))
    return gap.clamp(max=0).sub_(mixture.log_())


def divergences(student: Side, teacher: Side, mix: float) -> tuple[Tensor, Tensor]:
    own, other = torch.zeros_like(student.shift), torch.zeros_like(student.shift)
    for columns in spans(student.scores.shape[1], STRIP):
        p, q = _logprobs(student, columns), _logprobs(teacher, columns)
        gap = p - q
        excess = p.exp_() - q.exp_()
        if mix == 0:
            other += _times(q, gap.neg_()).add_(excess).sum(1)
        elif mix == 1:
            own += _times(p, gap).sub_(excess).sum(1)
        else:
            own += _times(p, _over_mixture(gap, mix)).sub_(excess, alpha=mix).sum(1)
            other += _times(q, _over_mixture(-gap, 1 - mix)).add_(excess, alpha=1 - mix).sum(1)
    return own + other if mix in (0, 1) else (1 - mix) * own + mix * other, own


def divergence_gradient(
    student: Side,
    teacher: Side,
    mix: float,
    softcap: float | None,
    centres: Tensor,
    scale: Tensor,
    out: Tensor,
) -> None:
    for columns in spans(student.scores.shape[1], STRIP):
        log_p, log_q = _logprobs(student, columns), _logprobs(teacher, columns)
        if mix == 0:
            values = log_p.exp_().sub_(log_q.exp_())
        else:
            ratio = log_p - log_q if mix == 1 else _over_mixture(log_p - log_q, mix)
            values = _times(log_p.exp_(), ratio.sub_(centres[:, None]))
        if softcap is not None:
            values *= slope_of(student.scores[:, columns])
        out[:, columns] = values.mul_(scale[:, None] * (1 if mix in (0, 1) else 1 - mix))
    zero_rows_(out, scale == 0)
