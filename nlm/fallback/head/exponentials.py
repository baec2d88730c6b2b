"""Twins for the sums of exponentials, and for what is made of them."""

import torch
from torch import Tensor

from nlm.fallback.head.scores import (
    TILE,
    cool_,
    lowest,
    place,
    scores_into,
    slope_of,
    wide_empty,
    zero_rows_,
)
from nlm.fallback.product import spans
from nlm.kernels.head.operands import VANISHING, Extras, Head, Partials, Totals


def exponentials(
    head: Head, target: Tensor, target_score: Tensor, out: Tensor | None, extras: Extras
) -> Partials:
    N, V = len(head.x), len(head.weight)
    # Stored exponentials are a single tile, so that they all have the token's shift.
    width = TILE if out is None or extras.log else V
    tiles = spans(V, width)
    block = wide_empty(head.x, N, min(width, V)) if out is None else out
    banned = target_score.new_full((N, 1), -torch.inf)
    found: dict[str, list[Tensor]] = {}

    def note(name: str, values: Tensor) -> Tensor:
        found.setdefault(name, []).append(values)
        return values

    for columns in tiles:
        words = head.words(columns)
        scores = block[:, : len(words.weight)] if out is None else out[:, columns]
        scores_into(words, scores)
        slope = None if out is None or head.softcap is None else slope_of(scores)
        if extras.word_weight is not None:
            note("weighted", scores @ extras.word_weight[words.offset :][: len(words.weight)])
        place(words, target[:, None], banned, scores)
        peak = scores.amax(1).clamp_(min=lowest(scores))
        shift = note("shifts", peak if extras.log else torch.maximum(peak, target_score))
        if extras.statistics:
            note("peaks", peak)
            note("places", scores.argmax(1) + words.offset)
            gaps = (scores - peak[:, None]).clamp_(min=lowest(scores))
        cool_(scores.sub_(shift[:, None]), head)
        values = scores.exp() if extras.log and out is not None else scores.exp_()
        note("sums", values.sum(1))
        if extras.statistics:
            note("moments", gaps.mul_(values).sum(1))
            del gaps
        if slope is not None and extras.log:
            scores.masked_fill_(slope == 0, -torch.inf)
        elif slope is not None:
            values *= slope
        del values, slope
    if out is not None:
        out[:, V:] = -torch.inf if extras.log else 0
    return Partials(width=width, **{name: torch.stack(parts, 1) for name, parts in found.items()})


def _masses(head: Head, partials: Partials, shift: Tensor) -> Tensor:
    """What moves each tile's sums to the token's `shift`."""
    return cool_(partials.shifts - shift[:, None], head).exp_()


def combine(
    head: Head, partials: Partials, target: Tensor, target_score: Tensor, stored: Tensor | None
) -> Totals:
    shift = torch.maximum(partials.shifts.amax(1), target_score)
    others = _masses(head, partials, shift).mul_(partials.sums).sum(1)
    gap = cool_(shift - target_score, head)
    log_total = (others + (-gap).expm1()).log1p()
    if stored is not None:
        slope = 1 if head.softcap is None else slope_of(target_score)
        place(head, target[:, None], (-others * slope)[:, None], stored)
        zero_rows_(stored, target < 0)
    loss = (gap + log_total).where(target >= 0, 0)
    return Totals(loss, shift, others, others + (-gap).exp(), log_total)


def statistics(
    head: Head, partials: Partials, target: Tensor, target_score: Tensor
) -> tuple[Tensor, Tensor]:
    assert partials.peaks is not None and partials.places is not None
    assert partials.moments is not None
    peak, tile = partials.peaks.max(1, keepdim=True)
    top = torch.maximum(peak[:, 0], target_score)
    factors = _masses(head, partials, top)
    masses = factors * partials.sums
    gaps = cool_(partials.peaks - top[:, None], head).clamp_(min=VANISHING)
    moment = cool_(factors.mul_(partials.moments), head).addcmul_(masses, gaps).sum(1)
    gap, others = cool_(target_score - top, head).clamp_(min=VANISHING), masses.sum(1)
    mean = (moment + gap.exp() * gap) / (others + gap.exp())
    best = partials.places.gather(1, tile)[:, 0]
    wins = (target_score > peak[:, 0]) | (target_score == peak[:, 0]) & (target < best)
    return (others + gap.expm1()).log1p() - mean, target.where(wins, best)
