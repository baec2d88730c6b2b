"""Fallbacks for top-k and sampling."""

import torch
from torch import Tensor

from nlm.common.gemm import spans
from nlm.fallback.head import coarse_logits
from nlm.fallback.head.logits import TILE, empty_acc, logits_into, lowest
from nlm.kernels.head.operands import MAX_LOGIT_SCALE, Filters, Head, Randomness, RowStats

FEW_TOKENS = 32  # fewer take wider subtiles, since each subtile costs a dozen small ops
FEW_LOGITS = 2**20  # that are stored anyway, and then make one subtile


def _draw_(mass: Tensor, uniform: Tensor) -> Tensor:
    """An (N, 1) column in proportion to `mass`, which is overwritten. It has mass if any has."""
    if mass.is_cpu:
        sums = mass.cumsum_(1)
    else:  # a parallel sum may rise at a class without mass, or fall
        empty = mass == 0
        sums = mass.cumsum_(1).masked_fill_(empty, 0).cummax(1).values
    total = sums[:, -1:]
    point = torch.minimum(uniform[:, None] * total, total.nextafter(torch.zeros_like(total)))
    return torch.searchsorted(sums, point, right=True).clamp_(max=mass.shape[1] - 1)


def lse_forward(head: Head, randomness: Randomness | None, out: Tensor | None) -> RowStats:
    N, V = len(head.x), len(head.weight)
    width = min(V, TILE * (1 if head.batch_invariant else max(1, FEW_TOKENS // N)))
    small = out is not None and N * V <= FEW_LOGITS and coarse_logits.is_decoding(head)
    width = V if small or coarse_logits.suits(head) else width
    room = empty_acc(head.x, N * width)
    logit_scale = room.new_full((N, 1), min(head.logit_scale, MAX_LOGIT_SCALE))
    if randomness is not None and randomness.temperature is not None:
        logit_scale.div_(randomness.temperature[:, None]).clamp_(max=MAX_LOGIT_SCALE)
    subtiles = []
    for columns in spans(V, width):
        sliced = head.vocab_slice(columns)
        mass = room[: N * len(sliced.weight)].view(N, -1)
        logits = logits_into(sliced, mass if out is None else out[:, columns])
        max_logit, vocab_id = (
            logits.max(1, keepdim=True) if randomness else (logits.amax(1, keepdim=True), None)
        )
        max_logit.clamp_(min=lowest(max_logit))
        gaps = torch.sub(logits, max_logit, out=mass).mul_(logit_scale)
        if randomness is None or vocab_id is None:
            subtiles.append([max_logit, gaps.exp_().sum(1, keepdim=True)])
            continue
        mass = gaps.exp()
        total = mass.sum(1, keepdim=True)
        vocab_id = vocab_id.where(
            randomness.uniform[:, :1] < 0, _draw_(mass, randomness.uniform[:, 0])
        )
        subtiles.append([max_logit, total, vocab_id + sliced.offset, gaps.gather(1, vocab_id)])
    if out is not None:
        out[:, V:] = -torch.inf

    maxima, sums, *candidates = (torch.cat(parts, 1) for parts in zip(*subtiles, strict=True))
    shift, subtile = maxima.max(1, keepdim=True)
    below = (maxima - shift).mul_(logit_scale)
    masses = below.exp().mul_(sums)
    total = masses.sum(1, keepdim=True)
    tokens, logprobs = subtile, total
    if randomness is not None:
        subtile = subtile.where(
            randomness.uniform[:, :1] < 0, _draw_(masses, randomness.uniform[:, 1])
        )
        tokens = candidates[0].gather(1, subtile).where(total > 0, -1)
        logprobs = (candidates[1] + below).gather(1, subtile) - total.log()
    rows = (values[:, 0] for values in (logit_scale, shift, total.log(), tokens, logprobs))
    return RowStats(maxima, width, *rows)


def topk(logits: Tensor, stats: RowStats, k: int) -> tuple[Tensor, Tensor]:
    best = logits.topk(k)
    return stats.logprobs_of(best.values), best.indices


def rejection_sample(
    logits: Tensor, stats: RowStats, randomness: Randomness, ids: Tensor | None, filters: Filters
) -> None:
    """It sorts, which costs a CPU less than several passes do."""
    top_k, top_p, min_p = (each[:, None] if isinstance(each, Tensor) else each for each in filters)
    if ids is None and top_p is not None:
        values, ids = logits.sort(dim=1, descending=True, stable=True)
    else:
        values = logits if ids is None else logits.gather(1, ids)
    mass = (values - stats.shift[:, None]).mul_(stats.logit_scale[:, None]).exp_()
    del values
    if isinstance(top_k, Tensor):
        mass.masked_fill_(torch.arange(mass.shape[1], device=mass.device) >= top_k, 0)
    if top_p is not None:
        sums = mass.cumsum(1)
        mass[:, 1:].masked_fill_((sums[:, :-1] >= top_p * sums[:, -1:]) & (top_p < 1), 0)
        del sums
    if min_p is not None:
        mass.masked_fill_(mass < min_p, 0)
    column = _draw_(mass, randomness.uniform[:, 2])
    vocab_id = column if ids is None else ids.gather(1, column)
    settled = (stats.tokens < 0) | (randomness.uniform[:, 0] < 0)
    logprobs = stats.logprobs_of(logits.gather(1, vocab_id))[:, 0]
    stats.logprobs.copy_(stats.logprobs.where(settled, logprobs))
    stats.tokens.copy_(stats.tokens.where(settled, vocab_id[:, 0]))
