"""Calls that are rewritten as simpler ones, whose backward keeps the gradient deferred.

Each lets PyTorch read the caller's arguments, by running the call on a stand-in for the logits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm.deferred.layout import Layout
from nlm.deferred.storage import Rows, Wrapper
from nlm.functional.checks import PLAIN

Gather = Callable[[Tensor, int, Tensor], Tensor]


def _classes(z: Tensor, rows: Rows) -> Tensor:
    """Each entry's class, in no memory."""
    ids = torch.arange(len(rows.classes), device=z.device)
    return ids[(..., *[None] * (z.dim() - 1 - rows.axis))].expand(z.shape)


def split(name: str, function: Callable, z: Wrapper, rows: Rows, args: tuple, kwargs: dict) -> Any:
    """As slices. A split's backward would join deferred gradients with real zeros."""
    # No two axes have the same stride, so a part's strides and offset say what it is a part of.
    marks = Layout.contiguous(tuple(length + 2 for length in z.shape))._replace(size=z.shape)
    parts = []
    for part in function(marks.meta(z.dtype), *args, **kwargs):
        kept = dict(zip(part.stride(), part.shape, strict=True))
        if kept.get(marks.stride[rows.axis], 1) == 1:  # as many columns are best built at once
            return None
        offset, own = int(part.storage_offset()), z
        for dim, step in reversed(list(enumerate(marks.stride))):
            start = offset // step % (z.shape[dim] + 2)
            if step not in kept:
                own = own.select(dim, start)  # type: ignore[assignment]
            elif kept[step] != z.shape[dim]:
                own = own.narrow(dim, start, kept[step])  # type: ignore[assignment]
        parts.append(z.view_as(z) if own is z else own)
    return iter(parts) if name == "__iter__" else tuple(parts)


def take_along_dim(
    gather: Gather, z: Wrapper, rows: Rows, args: tuple, kwargs: dict
) -> Tensor | None:
    given = dict(zip(("indices", "dim"), args, strict=False)) | kwargs
    along = given.get("dim") in (rows.axis, rows.axis - z.dim())
    if not along or given.keys() != {"indices", "dim"} or type(given["indices"]) not in PLAIN:
        return None
    ids = torch.take_along_dim(_classes(z, rows), *args, **kwargs)
    return (
        gather(z, rows.axis, ids)
        if ids.movedim(rows.axis, -1).shape[:-1] == rows.layout.size
        else None
    )


def _is_ids(part: Any) -> bool:
    if isinstance(part, list | range):
        return len(part) > 0 and all(type(each) is int for each in part)
    return type(part) in PLAIN and part.dtype == torch.int64 and part.dim() > 0


def index_by_ids(gather: Gather, z: Wrapper, rows: Rows, key: Any) -> Tensor | None:
    """`z[rows, ids]` and `z[..., ids]`."""
    if not (
        isinstance(key, tuple) and len(key) > 1 and _is_ids(key[-1]) and rows.axis == z.dim() - 1
    ):
        return None
    *leading, _ = key
    if len(key) == z.dim() and all(map(_is_ids, leading)):
        ids, chosen = _classes(z, rows)[key], z[tuple(leading)]
        if chosen.shape[:-1] == ids.shape:
            return gather(chosen, -1, ids[..., None]).squeeze(-1)
        return (
            gather(chosen.squeeze(-2), -1, ids)
            if chosen.shape[:-1] == (*ids.shape[:-1], 1)
            else None
        )
    reaches = len(key) == z.dim() or any(each is ... for each in leading)
    if reaches and all(each is ... or isinstance(each, slice) for each in leading):
        ids, chosen = _classes(z, rows)[key], z[(*leading, slice(None))]
        return gather(chosen, -1, ids) if ids.dim() == z.dim() else None
    return None
