"""Twins that make a block of the products' gradient from a `Pull`."""

from torch import Tensor

from nlm.fallback.head.scores import TILE, cool_, scores_into, slope_of, wide_empty, zero_rows_
from nlm.fallback.product import spans, wide
from nlm.kernels.head.operands import VANISHING, Head, Logs, Pull


def _pull_(words: Head, d: Tensor, slope: Tensor | None, pull: Pull, out: Tensor) -> None:
    """Turn a tile of d into G, which ends in `out`."""
    factor = pull.scale[:, None]
    if pull.tilt is not None:
        factor = d.clamp(min=VANISHING).mul_(pull.tilt[:, None]).add_(factor)
    d.exp_().clamp_(max=pull.ceiling[:, None]).mul_(factor)
    if pull.floor is not None and pull.word_weight is not None:
        d.addcmul_(pull.floor[:, None], pull.word_weight[words.offset :][: d.shape[1]], value=-1)
    if slope is not None:
        d *= slope.clamp_(min=0)
    if d.data_ptr() != out.data_ptr():
        out.copy_(d)


def recomputed_gradient(head: Head, pull: Pull, out: Tensor) -> None:
    for columns in spans(len(head.weight), TILE):
        words, tile = head.words(columns), out[:, columns]
        in_place = out.dtype == wide(out.dtype)
        scores = scores_into(words, tile if in_place else wide_empty(out, *tile.shape))
        slope = None if head.softcap is None else slope_of(scores)
        _pull_(words, cool_(scores.sub_(pull.shift[:, None]), head), slope, pull, tile)
    zero_rows_(out, pull.live == 0)


def stored_gradient(head: Head, logs: Logs, pull: Pull, out: Tensor) -> None:
    """Blocks start on a multiple of ROW_ALIGNMENT, which need not be the start of a tile."""
    V, first = len(head.weight), -head.offset % TILE
    edges = sorted({0, *range(first, V, TILE), V})
    for columns in map(slice, edges, edges[1:]):
        values, bases = logs.part(slice(None), columns)
        values, base, tile = (
            values[:, : columns.stop - columns.start],
            bases[:, :1],
            out[:, columns],
        )
        slope = None if head.softcap is None else slope_of((values / head.coldness).add_(base))
        if values.data_ptr() != tile.data_ptr():
            tile.copy_(values)
        tile += cool_(base - pull.shift[:, None], head)
        _pull_(head.words(columns), tile, slope, pull, tile)
    zero_rows_(out, pull.live == 0)
