"""Twins for softmax and log-softmax."""

import torch
from torch import Tensor

from nlm.fallback.head.scores import cap_, cool_, scores_into, slope_of, wide_empty
from nlm.fallback.product import wide
from nlm.kernels.head.operands import Head


def softmax(head: Head, out: Tensor, log: bool) -> None:
    logits = scores_into(head, wide_empty(out, *out.shape))
    if head.coldness != 1:
        cool_(logits.sub_(logits.amax(1, keepdim=True)), head)
    normalise = torch.log_softmax if log else torch.softmax
    if out.dtype == logits.dtype:
        normalise(logits, 1, out=out)
    else:
        out.copy_(normalise(logits, 1))


def upstream_totals(output: Tensor, upstream: Tensor, log: bool) -> Tensor:
    terms = upstream.to(wide(output.dtype), copy=not log)
    if log:
        return terms.sum(1)
    mass = output.to(terms.dtype)
    return terms.mul_(mass).sum(1) / mass.sum(1)


def softmax_gradient(
    head: Head,
    output: Tensor,
    upstream: Tensor,
    totals: Tensor,
    products: Tensor | None,
    out: Tensor,
    log: bool,
) -> None:
    N, V = output.shape
    in_place = out.dtype == wide(out.dtype)
    block = out[:, :V] if in_place else wide_empty(out, N, V)
    if log:
        block.copy_(output).exp_().mul_(-totals[:, None]).add_(upstream)
    else:
        block.copy_(upstream).sub_(totals[:, None]).mul_(output)
    if products is not None:
        block *= slope_of(cap_(products, head.bias, head.softcap))
    if head.temperature != 1:
        block /= head.temperature
    if not in_place:
        out[:, :V] = block
