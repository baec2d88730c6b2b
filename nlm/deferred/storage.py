"""What a deferred tensor has in place of memory, and which rows a view of it holds.

Everything here reads a tensor's geometry, and so runs with `__torch_function__` off.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from nlm import torch_private
from nlm.deferred.call import HeadCall
from nlm.deferred.expression import Expression, Real, unobserved
from nlm.deferred.layout import Layout, index_of
from nlm.deferred.terms import Gradient

MAX_PIECES = 8  # each reads the whole weight, so a loop over slices soon builds everything


class Storage:
    """Views share one. Its values are described by `content` until something writes to them."""

    def __init__(self, content: Expression | Gradient | None) -> None:
        self.content: Expression | Gradient | None = content
        self.values: Tensor | None = None
        self.pieces = 0  # views that were built by themselves
        self.columns: dict[tuple[Expression, range], Tensor] = {}
        self.has_views = False
        self.replay: list[int] | None = None  # after which `values` were built, outside a graph

    def report(self, why: str | None) -> None:
        for call in self.content.calls if why and self.content else ():
            call.report(str(why))

    def build(self, why: str | None, writes: bool) -> Tensor:
        """Like a CUDA graph's own memory, values last only until its next replay."""
        content = self.content
        if content is not None and (self.values is None or self.replay is not None):
            replay = [call.latest_replay() for call in content.calls if call.is_replayed()] or None
            if self.values is None or replay != self.replay:
                self.report(why)
                self.values = None
                self.values, self.replay = content.build(), replay
        if self.replay is None and (writes or isinstance(content, Gradient)):
            self.content = None
        assert self.values is not None
        return self.values


class Wrapper(Tensor):
    """A tensor without memory. Its subclass in `tensor.py` says what each op does to it."""

    held: Storage

    @staticmethod
    def __new__(
        cls: Any, held: Storage, layout: Layout, dtype: torch.dtype, device: torch.device
    ) -> Any:
        self = torch_private.make_wrapper_subclass(cls, *layout, dtype=dtype, device=device)
        self.held = held
        return self

    def with_layout(self, layout: Layout) -> Self:
        return type(self)(self.held, layout, self.dtype, self.device)

    def like(self, content: Expression | Gradient, layout: Layout) -> Self:
        return type(self)(Storage(content), layout, content.dtype, self.device)


class Rows(NamedTuple):
    """A view that holds the same classes of some rows."""

    content: Any  # an Expression or a Gradient
    axis: int  # the classes'. It is one past the last if the view has one class, and no such axis.
    layout: Layout  # of the other axes, among the content's rows
    classes: range

    @property
    def call(self) -> HeadCall:
        return self.content.calls[0]

    def are_all(self) -> bool:
        """Whether it has each entry once, in any order."""
        size = (self.layout.numel(), len(self.classes))
        return size == (self.content.num_rows, self.content.width) and not self.layout.repeats()

    def node(self) -> Expression:
        return self.content.take(index_of(self.layout, self.content.num_rows)).cut(self.classes)


def _split(z: Any, kind: Any) -> Rows | None:
    content: Any = z.held.content if isinstance(z, Wrapper) else None
    found = Layout.of(z).split_rows(content.width) if isinstance(content, kind) else None
    return found and Rows(content, *found)


def rows_of(z: Any, replayed: bool = False) -> Rows | None:
    """Built logits are used as they are, except where checkpointing has to repeat its forward.

    Anything deferred that was made from a CUDA graph's logits would follow its later replays.
    So those have rows only for a caller that asks for the `replayed` too.
    """
    rows = _split(z, Expression)
    if rows is None or rows.axis == z.dim():
        return None
    if not replayed and any(call.is_replayed() for call in rows.content.calls):
        return None
    is_built = z.held.values is not None
    return None if is_built and not torch_private.has_saved_tensor_hooks() else rows


def column_of(z: Any) -> Rows | None:
    """The rows of a view such as `z[..., blank]`."""
    rows = _split(z, Expression)
    return rows if rows and rows.axis == z.dim() and z.held.values is None else None


def gradient_rows_of(z: Any) -> Rows | None:
    return _split(z, Gradient)


def is_gradient(z: Any) -> bool:
    return isinstance(z, Wrapper) and isinstance(z.held.content, Gradient)


class Frame(NamedTuple):
    """A tensor's shape seen as a matrix: one axis of classes, and the others in some order."""

    size: tuple[int, ...]
    axis: int
    order: list[int]  # the slowest first

    @staticmethod
    def of(size: tuple[int, ...], axis: int, stride: tuple[int, ...] | None = None) -> "Frame":
        others = [i for i in range(len(size)) if i != axis]
        return Frame(
            tuple(size), axis, sorted(others, key=lambda i: -stride[i]) if stride else others
        )

    def layout(self) -> Layout:
        """Of that matrix in memory."""
        axes = [*self.order, self.axis]
        dense = Layout.contiguous(tuple(self.size[i] for i in axes))
        return dense.pick([axes.index(i) for i in range(len(axes))])

    def arrange(self, rows: Rows) -> Rows | None:
        """Broadcast to this shape, with the rows in this order. None for another class axis."""
        size = self.size[: self.axis] + self.size[self.axis + 1 :]
        aligned = len(rows.layout.size) - rows.axis == len(size) - self.axis
        if not aligned or len(rows.classes) != self.size[self.axis]:
            return None
        order = [i - (i > self.axis) for i in self.order]
        return rows._replace(layout=rows.layout.expand(size).pick(order))

    def node_of(self, real: Tensor, copy: bool) -> Expression:
        """Broadcast axes take no memory. A `copy` lets the caller change the tensor later."""
        whole = real.detach()[(None,) * (len(self.size) - real.dim())].permute(
            *self.order, self.axis
        )
        own = whole[tuple(slice(None if step else 1) for step in whole.stride())]
        own = own.clone(memory_format=torch.contiguous_format) if copy else own
        matrix = own.reshape(-1, own.shape[-1]).expand(-1, whole.shape[-1])
        rows = Layout.contiguous(own.shape[:-1]).expand(tuple(self.size[i] for i in self.order))
        return Real(matrix).take(index_of(rows, len(matrix)))


def values_of(z: Wrapper, why: str | None, writes: bool) -> Tensor:
    """A real tensor. Reading `z[:, -1]` builds only those rows."""
    held, layout = z.held, Layout.of(z)
    rows = None if writes or held.values is not None or held.pieces >= MAX_PIECES else rows_of(z)
    if rows is None or rows.layout.repeats() or rows.layout.numel() == rows.content.num_rows:
        return layout.view_of(held.build(why, writes))
    held.pieces += 1
    held.report(why)
    with unobserved():
        piece = rows.node().build().view(*rows.layout.size, -1).movedim(-1, rows.axis)
        stride = torch.empty_like(layout.meta(z.dtype)).stride()
        if piece.stride() != stride:  # an op's result takes its order of axes from its input
            piece = piece.new_empty_strided(piece.shape, stride).copy_(piece)
    return piece
