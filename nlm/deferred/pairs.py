"""`logsumexp(stack([a, b]), 0)`, which is how a mixture of two distributions is often written.

The stack mixes rows, and any other use builds it. That one use is `logaddexp(a, b)`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.deferred.call import HeadCall
from nlm.deferred.layout import Layout
from nlm.deferred.storage import Storage, rows_of, values_of


class Pair(NamedTuple):
    parts: tuple[Any, ...]
    calls: tuple[HeadCall, ...]

    def build(self) -> Tensor:
        return torch.stack([values_of(part, None, writes=False) for part in self.parts])


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any) -> Tensor:
        held = Storage(Pair((a, b), (*a.held.content.calls, *b.held.content.calls)))  # type: ignore[arg-type]
        return type(a)(held, Layout.contiguous((2, *a.shape)), a.dtype, a.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.unbind()


def stack(args: tuple, kwargs: dict) -> Tensor | None:
    given = dict(zip(("tensors", "dim"), args, strict=False)) | kwargs
    parts = given.pop("tensors")
    if given not in ({}, {"dim": 0}) or len(parts) != 2 or not all(map(rows_of, parts)):
        return None
    # Narrow ones would meet autocast, which widens `logsumexp` and not `logaddexp`.
    if len({(z.shape, z.dtype, z.device) for z in parts}) > 1 or parts[0].itemsize < 4:
        return None
    parts = [z.clone() for z in parts]  # the caller may change its own
    if not all(rows_of(z) and z.is_floating_point() for z in parts):
        return None
    result = _Stack.apply(*parts)
    for call in result.held.content.calls:
        call.keep()
    result.pair = result.held.content  # a view of it, or a detached one, has none
    return result


def logsumexp(z: Any, args: tuple, kwargs: dict) -> Tensor | None:
    unread = z.held.values is None and z.held.content is z.pair
    along_stack = (args, kwargs) in (((0,), {}), ((), {"dim": 0}))
    return torch.logaddexp(*z.pair.parts) if unread and along_stack else None
