"""Twins for top-k and sampling."""

import torch
from torch import Tensor

from nlm.fallback.head.scores import TILE, lowest, scores_into, wide_empty
from nlm.fallback.product import spans
from nlm.kernels.head.operands import COLDEST, Draws, Head, Survey

FEW_TOKENS = 32  # fewer take wider strips, since each strip costs a dozen small ops


def _draw_(mass: Tensor, uniform: Tensor) -> Tensor:
    """An (N, 1) column in proportion to `mass`, which is overwritten. It has mass if any has."""
    if mass.is_cpu:
        sums = mass.cumsum_(1)
    else:  # a parallel sum may rise at a word without mass, or fall
        empty = mass == 0
        sums = mass.cumsum_(1).masked_fill_(empty, 0).cummax(1).values
    total = sums[:, -1:]
    point = torch.minimum(uniform[:, None] * total, total.nextafter(torch.zeros_like(total)))
    return torch.searchsorted(sums, point, right=True).clamp_(max=mass.shape[1] - 1)


def survey(head: Head, draws: Draws | None, out: Tensor | None) -> Survey:
    N, V = len(head.x), len(head.weight)
    width = min(V, TILE * max(1, FEW_TOKENS // N))
    room = wide_empty(head.x, N * width)
    coldness = room.new_full((N, 1), min(head.coldness, COLDEST))
    if draws is not None and draws.temperature is not None:
        coldness.div_(draws.temperature[:, None]).clamp_(max=COLDEST)
    strips = []
    for columns in spans(V, width):
        words = head.words(columns)
        mass = room[: N * len(words.weight)].view(N, -1)
        scores = scores_into(words, mass if out is None else out[:, columns])
        peak, word = scores.max(1, keepdim=True) if draws else (scores.amax(1, keepdim=True), None)
        peak.clamp_(min=lowest(peak))
        gaps = torch.sub(scores, peak, out=mass).mul_(coldness)
        if draws is None or word is None:
            strips.append([peak, gaps.exp_().sum(1, keepdim=True)])
            continue
        mass = gaps.exp()
        total = mass.sum(1, keepdim=True)
        word = word.where(draws.uniform[:, :1] < 0, _draw_(mass, draws.uniform[:, 0]))
        strips.append([peak, total, word + words.offset, gaps.gather(1, word)])
    if out is not None:
        out[:, V:] = -torch.inf

    peaks, sums, *candidates = (torch.cat(parts, 1) for parts in zip(*strips, strict=True))
    shift, strip = peaks.max(1, keepdim=True)
    below = (peaks - shift).mul_(coldness)
    masses = below.exp().mul_(sums)
    total = masses.sum(1, keepdim=True)
    tokens, logprobs = strip, total
    if draws is not None:
        strip = strip.where(draws.uniform[:, :1] < 0, _draw_(masses, draws.uniform[:, 1]))
        tokens = candidates[0].gather(1, strip).where(total > 0, -1)
        logprobs = (candidates[1] + below).gather(1, strip) - total.log()
    rows = (values[:, 0] for values in (coldness, shift, total.log(), tokens, logprobs))
    return Survey(peaks, width, *rows)


def top_words(scores: Tensor, found: Survey, k: int) -> tuple[Tensor, Tensor]:
    best = scores.topk(k)
    return found.logprobs_of(best.values), best.indices


def truncate(
    scores: Tensor,
    found: Survey,
    draws: Draws,
    ids: Tensor | None,
    top_p: float | None,
    min_p: float | None,
) -> None:
    if ids is None and top_p is not None:
        values, ids = scores.sort(dim=1, descending=True, stable=True)
    else:
        values = scores if ids is None else scores.gather(1, ids)
    mass = (values - found.shift[:, None]).mul_(found.coldness[:, None]).exp_()
    del values
    if top_p is not None:
        sums = mass.cumsum(1)
        mass[:, 1:].masked_fill_(sums[:, :-1] >= top_p * sums[:, -1:], 0)
        del sums
    if min_p is not None:
        mass.masked_fill_(mass < min_p, 0)
    column = _draw_(mass, draws.uniform[:, 2])
    word = column if ids is None else ids.gather(1, column)
    settled = (found.tokens < 0) | (draws.uniform[:, 0] < 0)
    logprobs = found.logprobs_of(scores.gather(1, word))[:, 0]
    found.logprobs.copy_(found.logprobs.where(settled, logprobs))
    found.tokens.copy_(found.tokens.where(settled, word[:, 0]))
