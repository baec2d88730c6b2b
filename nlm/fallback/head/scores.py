"""Blocks of scores, and the steps on them that the twins share."""

import torch
from torch import Tensor

from nlm.fallback.product import SIDE, product, spans, wide
from nlm.kernels.head.operands import Head

TILE = 2048  # words that a temporary holds


def wide_empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=wide(like.dtype), device=like.device)


def cap_(products: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    if bias is not None:
        products += bias
    return products if softcap is None else products.div_(softcap).tanh_()


def scores_into(head: Head, out: Tensor) -> Tensor:
    product(head.x, head.weight.T, out, spare=head.spare)
    return cap_(out, head.bias, head.softcap)


def slope_of(scores: Tensor) -> Tensor:
    return scores.square().neg_().add_(1)


def cool_(values: Tensor, head: Head) -> Tensor:
    return values if head.coldness == 1 else values.mul_(head.coldness)


def zero_rows_(block: Tensor, rows: Tensor) -> None:
    # Looking first saves a pass over the block, and only on a CPU does it not mean waiting.
    if block.is_cpu:
        block.index_fill_(0, rows.nonzero()[:, 0], 0)
    else:
        block.masked_fill_(rows[:, None], 0)


def lowest(like: Tensor) -> float:
    return torch.finfo(like.dtype).min


def _columns(head: Head, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Indices that are safe for every token, and whether each is the id that it stands for."""
    column = ids - head.offset
    safe = column.clamp(0, len(head.weight) - 1)
    return safe, safe == column


def place(head: Head, ids: Tensor, values: Tensor, out: Tensor) -> None:
    columns, here = _columns(head, ids)
    # An id that is not here repeats a write that is, or else rewrites what the block holds.
    if ids.shape[1] > 1:
        other = here.int().argmax(1, keepdim=True)
        columns = columns.where(here, columns.gather(1, other))
        values, here = values.where(here, values.gather(1, other)), here.gather(1, other)
    out.scatter_(1, columns, torch.where(here, values.to(out.dtype), out.gather(1, columns)))


def target_scores(head: Head, target: Tensor) -> Tensor:
    columns, here = _columns(head, target)
    dots = wide_empty(head.x, *target.shape)
    for k, column in enumerate(columns.T):
        dots[:, k] = head.weight[column].to(dots.dtype).mul_(head.x).sum(1)
    bias = None if head.bias is None else head.bias[columns]
    return cap_(dots, bias, head.softcap).where(here, 0)


def scale_rows(source: Tensor, scale: Tensor, out: Tensor) -> None:
    N, D = source.shape
    if source.dtype == out.dtype == scale.dtype:
        torch.mul(source, scale[:, None], out=out[:, :D])
    else:  # a strip at a time, because mixed dtypes make wide copies
        for rows in spans(N, max(1, SIDE * SIDE // max(D, 1))):
            out[rows, :D] = source[rows] * scale[rows, None]
    out[:, D:] = 0
    out[:, D : D + 1] = scale[:, None]
    zero_rows_(out, scale == 0)
