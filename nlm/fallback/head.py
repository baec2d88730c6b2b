"""The twin of each launcher in `nlm.kernels.head.launchers`, where the meanings are written.

They work in place on blocks that the caller reuses. On a CPU the plain formula spends a third of
its time faulting in the pages of four N x V tensors.
"""

import torch
from torch import Tensor

from nlm.fallback.product import SIDE, product, spans, wide
from nlm.kernels.head.operands import Head, Partials, Totals

TILE = 2048  # words scored at a time when the exponentials are not stored


def _wide_empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=wide(like.dtype), device=like.device)


def _cap_(products: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    if bias is not None:
        products += bias
    return products if softcap is None else products.div_(softcap).tanh_()


def _scores(head: Head, out: Tensor) -> Tensor:
    product(head.x, head.weight.T, out)
    return _cap_(out, head.bias, head.softcap)


def _slope(scores: Tensor) -> Tensor:
    return scores.square().neg_().add_(1)


def _cool_(values: Tensor, head: Head) -> Tensor:
    return values if head.coldness == 1 else values.mul_(head.coldness)


def _columns(head: Head, target: Tensor) -> tuple[Tensor, Tensor]:
    """An index that is safe for every token, and whether it is that token's target."""
    column = (target - head.offset)[:, None]
    safe = column.clamp(0, len(head.weight) - 1)
    return safe, safe == column


def _set_targets_(block: Tensor, head: Head, target: Tensor, value: Tensor | float) -> None:
    column, here = _columns(head, target)
    block.scatter_(1, column, torch.where(here, value, block.gather(1, column)))


def _zero_rows_(block: Tensor, rows: Tensor) -> None:
    # Looking first saves a pass over the block, and only on a CPU does it not mean waiting.
    if block.is_cpu:
        block.index_fill_(0, rows.nonzero()[:, 0], 0)
    else:
        block.masked_fill_(rows[:, None], 0)


def target_scores(head: Head, target: Tensor) -> Tensor:
    column, here = (values[:, 0] for values in _columns(head, target))
    dots = head.weight[column].to(wide(head.x.dtype)).mul_(head.x).sum(1)
    bias = None if head.bias is None else head.bias[column]
    return _cap_(dots, bias, head.softcap).where(here, 0)


def exponentials(head: Head, target: Tensor, target_score: Tensor, out: Tensor | None) -> Partials:
    N, V = len(head.x), len(head.weight)
    width = min(V, TILE) if out is None else V
    tiles = spans(V, width)
    block = _wide_empty(head.x, N, width) if out is None else out
    shifts, sums = _wide_empty(head.x, N, len(tiles)), _wide_empty(head.x, N, len(tiles))
    for tile, columns in enumerate(tiles):
        words = head.words(columns)
        scores = _scores(words, block[:, : len(words.weight)])
        slope = None if out is None or head.softcap is None else _slope(scores)
        _set_targets_(scores, words, target, -torch.inf)
        shift = torch.maximum(scores.amax(1), target_score).clamp_(min=torch.finfo(sums.dtype).min)
        shifts[:, tile] = shift
        sums[:, tile] = _cool_(scores.sub_(shift[:, None]), head).exp_().sum(1)
        if slope is not None:
            scores *= slope
    block[:, V:] = 0
    return Partials(shifts, sums, width)


def combine(
    head: Head,
    partials: Partials,
    target: Tensor,
    target_score: Tensor,
    losses: Tensor,
    totals: Totals,
    stored: Tensor | None,
) -> None:
    shift = partials.shifts.amax(1)
    others = _cool_(partials.shifts - shift[:, None], head).exp_().mul_(partials.sums).sum(1)
    gap = _cool_(shift - target_score, head)
    losses.copy_((gap + (others + (-gap).expm1()).log1p()).where(target >= 0, 0))
    for into, values in zip(totals, (shift, others, others + (-gap).exp()), strict=True):
        into.copy_(values)
    if stored is not None:  # as a single tile, so it already has the token's shift
        slope = 1 if head.softcap is None else _slope(target_score)
        _set_targets_(stored, head, target, (-others * slope)[:, None])
        _zero_rows_(stored, target < 0)


def loss_gradient(head: Head, target: Tensor, totals: Totals, scale: Tensor, out: Tensor) -> None:
    N, V = len(head.x), len(head.weight)
    in_place = out.dtype == wide(out.dtype)
    block = _scores(head, out[:, :V] if in_place else _wide_empty(out, N, V))
    slope = None if head.softcap is None else _slope(block)
    _cool_(block.sub_(totals.shift[:, None]), head).exp_().clamp_(max=totals.others[:, None])
    _set_targets_(block, head, target, -totals.others[:, None])
    block *= scale[:, None]
    if slope is not None:
        block *= slope
    _zero_rows_(block, scale == 0)
    if not in_place:
        out[:, :V] = block


def softmax(head: Head, out: Tensor, log: bool) -> None:
    logits = _scores(head, _wide_empty(out, *out.shape))
    if head.coldness != 1:
        _cool_(logits.sub_(logits.amax(1, keepdim=True)), head)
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
    block = out[:, :V] if in_place else _wide_empty(out, N, V)
    if log:
        block.copy_(output).exp_().mul_(-totals[:, None]).add_(upstream)
    else:
        block.copy_(upstream).sub_(totals[:, None]).mul_(output)
    if products is not None:
        block *= _slope(_cap_(products, head.bias, head.softcap))
    if head.temperature != 1:
        block /= head.temperature
    if not in_place:
        out[:, :V] = block


def scale_rows(source: Tensor, scale: Tensor, out: Tensor) -> None:
    N, D = source.shape
    if source.dtype == out.dtype == scale.dtype:
        torch.mul(source, scale[:, None], out=out[:, :D])
    else:  # a strip at a time, because mixed dtypes make wide copies
        for rows in spans(N, max(1, SIDE * SIDE // max(D, 1))):
            out[rows, :D] = source[rows] * scale[rows, None]
    out[:, D:] = 0
    out[:, D : D + 1] = scale[:, None]
    _zero_rows_(out, scale == 0)
