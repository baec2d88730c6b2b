"""What a deferred tensor has in place of memory, and which rows of logits a view of it holds.

Everything here reads a tensor's geometry, and so runs with `__torch_function__` off.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from nlm import torch_private
from nlm.deferred.call import HeadCall
from nlm.deferred.recipe import Recipe

MAX_PIECES = 8  # each reads the whole weight, so a loop over slices soon builds everything


class Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    def contiguous(size: tuple[int, ...]) -> "Layout":
        lengths = [max(length, 1) for length in size]
        return Layout(tuple(size), tuple(math.prod(lengths[i + 1 :]) for i in range(len(size))))

    def numel(self) -> int:
        return math.prod(self.size)

    def is_contiguous(self) -> bool:
        steps = zip(self.size, self.stride, Layout.contiguous(self.size).stride, strict=True)
        return all(length == 1 or own == usual for length, own, usual in steps)

    def repeats(self) -> bool:
        """Whether an entry may be in it twice, as after `expand` or `unfold`."""
        reach = 1
        for step, length in sorted(zip(self.stride, self.size, strict=True)):
            if length > 1 and step < reach:
                return True
            reach += step * (length - 1)
        return False

    def view_of(self, values: Tensor) -> Tensor:
        return values.as_strided(self.size, self.stride, values.storage_offset() + self.offset)

    def split_rows(self, V: int) -> "tuple[int, Layout] | None":
        """The vocabulary's axis, and the layout of the rows. None if it cuts through rows."""
        axes = [(n, step if n > 1 else 0) for n, step in zip(self.size, self.stride, strict=True)]
        if (V, 1) not in axes or self.offset % V or not self.numel():
            return None
        del axes[axis := axes.index((V, 1))]
        if any(step % V for _, step in axes):
            return None
        size, stride = tuple(n for n, _ in axes), tuple(step // V for _, step in axes)
        return axis, Layout(size, stride, self.offset // V)


class Logits(NamedTuple):
    """Rows of logits, one after another in memory."""

    call: HeadCall
    rows: Tensor | None  # which rows of x, on its device. None is all, in order.
    recipe: Recipe

    def num_rows(self) -> int:
        return self.call.N if self.rows is None else len(self.rows)

    def build(self) -> Tensor:
        return self.call.build(self.recipe, self.rows)


class Rows(NamedTuple):
    """A view that holds whole rows of logits."""

    logits: Logits
    axis: int  # the vocabulary's
    layout: Layout  # of the other axes, among the rows of `logits`
    dtype: torch.dtype

    def are_all(self) -> bool:
        return self.layout.is_contiguous() and self.layout.numel() == self.logits.num_rows()

    def numbers(self) -> Tensor:
        """Rows of x, shaped like the other axes."""
        call, rows, _ = self.logits
        return self.layout.view_of(
            torch.arange(call.N, device=call.x.device) if rows is None else rows
        )

    def x(self) -> Tensor:
        call, rows, _ = self.logits
        if rows is not None or not self.layout.is_contiguous():
            return call.x.index_select(0, self.numbers().flatten())
        return (
            call.x if self.are_all() else call.x.narrow(0, self.layout.offset, self.layout.numel())
        )

    def build(self) -> Tensor:
        rows = self.logits.rows if self.are_all() else self.numbers().flatten()
        z = self.logits._replace(rows=rows).build()
        return z.view(*self.layout.size, -1).movedim(-1, self.axis)


class Gradient(NamedTuple):
    """A gradient of logits that fused ops still owe. `notes` are those of `gradients.py`."""

    call: HeadCall
    notes: tuple[Any, ...]
    build: Callable[[], Tensor]


class Storage:
    """Views share one. Its values are described by `content` until something writes to them."""

    def __init__(self, content: Logits | Gradient) -> None:
        self.content: Logits | Gradient | None = content
        self.values: Tensor | None = None
        self.pieces: dict[Layout, Tensor] = {}  # views that were built by themselves
        self.has_views = False
        self.replay: int | None = None  # after which `values` were built, outside the CUDA graph

    def _after_replay(self, logits: Logits, why: str | None) -> Tensor:
        """Like a graph's own memory, they hold what is written to them until the next replay."""
        replay = logits.call.latest_replay()
        if self.values is None or self.replay != replay:
            if why is not None:
                logits.call.report(why)
            with torch.inference_mode(False), torch.no_grad():
                self.values = None
                self.values, self.replay = logits.build().contiguous(), replay
        return self.values

    def build(self, why: str | None, writes: bool) -> Tensor:
        if isinstance(self.content, Logits) and (self.values is None or self.replay is not None):
            if self.content.call.is_replayed():
                return self._after_replay(self.content, why)
            self.values = self.replay = None  # another graph reads them, and has to build them
        if self.values is None:
            assert self.content is not None
            if why is not None:
                self.content.call.report(why)
            with torch.inference_mode(False), torch.no_grad():
                self.values = self.content.build().contiguous()
                while self.pieces:  # a matmul of another shape may round otherwise
                    layout, piece = self.pieces.popitem()
                    layout.view_of(self.values).copy_(piece)
        if writes or isinstance(self.content, Gradient):
            self.content = None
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

    def like(self, held: Storage, layout: Layout, dtype: torch.dtype | None = None) -> Self:
        return type(self)(held, layout, dtype or self.dtype, self.device)


def meta_of(z: Tensor) -> Tensor:
    """To learn from PyTorch what an op does to a layout."""
    layout = Layout.of(z)
    reach = sum(step * max(n - 1, 0) for n, step in zip(layout.size, layout.stride, strict=True))
    return layout.view_of(torch.empty(layout.offset + reach + 1, dtype=z.dtype, device="meta"))


def rows_of(z: Any, replayed: bool = False) -> Rows | None:
    """Built logits are used as they are, except where checkpointing has to repeat its forward.

    Anything deferred that was made from a CUDA graph's logits would follow its later replays.
    So those have rows only for a caller that asks for the `replayed` too.
    """
    logits = z.held.content if isinstance(z, Wrapper) else None
    if not isinstance(logits, Logits) or (logits.call.is_replayed() and not replayed):
        return None
    if z.held.values is not None and not torch_private.has_saved_tensor_hooks():
        return None
    found = Layout.of(z).split_rows(logits.call.V)
    return found and Rows(logits, *found, z.dtype)


def gradient_of(z: Any) -> Gradient | None:
    content = z.held.content if isinstance(z, Wrapper) else None
    return content if isinstance(content, Gradient) else None


def _is_piece(rows: Rows) -> bool:
    """Only a whole storage is sure to agree with what `gather` has given."""
    some = rows.layout.numel() < rows.logits.num_rows()
    return some and not (rows.layout.repeats() or rows.logits.call.gathered)


def values_of(z: Wrapper, why: str | None, writes: bool) -> Tensor:
    """A real tensor. Reading `z[:, -1]` builds only those rows."""
    held, layout = z.held, Layout.of(z)
    rows = rows_of(z) if held.values is None and not writes else None
    if rows is not None and layout in held.pieces:
        return held.pieces[layout]
    if rows is None or not _is_piece(rows) or len(held.pieces) >= MAX_PIECES:
        return layout.view_of(held.build(why, writes))
    if why is not None:
        rows.logits.call.report(why)
    with torch.inference_mode(False), torch.no_grad():
        piece, stride = rows.build(), torch.empty_like(meta_of(z)).stride()
        if piece.stride() != stride:  # an op's result takes its order of axes from its input
            piece = piece.new_empty_strided(piece.shape, stride).copy_(piece)
    held.pieces[layout] = piece
    return piece
