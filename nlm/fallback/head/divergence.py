"""Fallbacks for the divergences between a student and a teacher."""

import torch
from torch import Tensor

from nlm.common.gemm import spans
from nlm.fallback.head.logits import slope_of, zero_rows_
from nlm.kernels.head.operands import KLOperand

SUBTILE = 512  # classes; a step holds about a dozen temporaries of that width


def _logprobs(side: KLOperand, columns: slice) -> Tensor:
    below = (side.logits[:, columns] - side.shift[:, None]).mul_(side.logit_scale)
    return below.sub_(side.log_total[:, None]).clamp_(max=0)


def _times(probability: Tensor, log: Tensor) -> Tensor:
    return (probability * log).masked_fill_(probability == 0, 0)


def _over_mixture(gap: Tensor, beta: float) -> Tensor:
    """log(p / m), given log(p / q)."""
    smaller = gap.abs().neg_().exp_()
    mixture = torch.where(
        gap > 0, (smaller * beta).add_(1 - beta), (smaller * (1 - beta)).add_(beta)
    )
    return gap.clamp(max=0).sub_(mixture.log_())


def divergences(student: KLOperand, teacher: KLOperand, beta: float) -> tuple[Tensor, Tensor]:
    own, other, surplus = (torch.zeros_like(student.shift) for _ in range(3))
    for columns in spans(student.logits.shape[1], SUBTILE):
        p, q = _logprobs(student, columns), _logprobs(teacher, columns)
        gap = p - q
        excess = p.exp_() - q.exp_()
        surplus += excess.sum(1)
        if beta == 0:
            other += _times(q, gap.neg_()).add_(excess).sum(1)
        elif beta == 1:
            own += _times(p, gap).sub_(excess).sum(1)
        else:
            own += _times(p, _over_mixture(gap, beta)).sub_(excess, alpha=beta).sum(1)
            other += _times(q, _over_mixture(-gap, 1 - beta)).add_(excess, alpha=1 - beta).sum(1)
    centres = surplus if beta == 0 else own + beta * surplus
    return own + other if beta in (0, 1) else (1 - beta) * own + beta * other, centres


def divergence_gradient(
    student: KLOperand,
    teacher: KLOperand,
    beta: float,
    softcap: float | None,
    centres: Tensor,
    scale: Tensor,
    out: Tensor,
) -> None:
    for columns in spans(student.logits.shape[1], SUBTILE):
        log_p, log_q = _logprobs(student, columns), _logprobs(teacher, columns)
        if beta == 0:
            p = log_p.exp_()
            values = torch.sub(p, log_q.exp_(), out=log_q).addcmul_(p, centres[:, None], value=-1)
        else:
            ratio = log_p - log_q if beta == 1 else _over_mixture(log_p - log_q, beta)
            values = _times(log_p.exp_(), ratio.sub_(centres[:, None]))
        if softcap is not None:
            values *= slope_of(student.logits[:, columns])
        out[:, columns] = values.mul_(scale[:, None] * (1 if beta in (0, 1) else 1 - beta))
    zero_rows_(out, scale == 0)
