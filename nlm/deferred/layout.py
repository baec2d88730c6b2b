"""The geometry of a tensor without memory, and ways to number some rows of a matrix."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor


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

    def merged(self) -> "Layout":
        """The same entries in the same order, on as few axes as can be."""
        axes: list[tuple[int, int]] = []
        for length, step in zip(self.size, self.stride, strict=True):
            if axes and axes[-1][1] == length * step:
                axes[-1] = (axes[-1][0] * length, step)
            elif length != 1:
                axes.append((length, step))
        return Layout(*zip(*axes or [(1, 1)], strict=True), self.offset)  # type: ignore[call-arg, arg-type]

    def is_contiguous(self) -> bool:
        return self.merged().stride == (1,)

    def repeats(self) -> bool:
        """Whether an entry may be in it twice, as after `expand` or `unfold`."""
        reach = 1
        for step, length in sorted(zip(self.stride, self.size, strict=True)):
            if length > 1 and step < reach:
                return True
            reach += step * (length - 1)
        return False

    def expand(self, size: tuple[int, ...]) -> "Layout":
        steps = (step if n > 1 else 0 for n, step in zip(self.size, self.stride, strict=True))
        return Layout(size, (*[0] * (len(size) - len(self.size)), *steps), self.offset)

    def pick(self, axes: list[int]) -> "Layout":
        size, stride = (tuple(each[i] for i in axes) for each in (self.size, self.stride))
        return Layout(size, stride, self.offset)

    def view_of(self, values: Tensor) -> Tensor:
        return values.as_strided(self.size, self.stride, values.storage_offset() + self.offset)

    def meta(self, dtype: torch.dtype) -> Tensor:
        """To learn from PyTorch what an op does to a layout."""
        reach = sum(step * max(n - 1, 0) for n, step in zip(self.size, self.stride, strict=True))
        return self.view_of(torch.empty(self.offset + reach + 1, dtype=dtype, device="meta"))

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (every op asks, and a layout is a few numbers)
    def split_rows(self, width: int) -> "tuple[int, Layout, range] | None":
        """The classes' axis, the layout of the rows, and the classes. None if it mixes rows.

        The axis is `len(size)` where each row has one entry.
        """
        own = self.expand(self.size)
        axis = own.stride.index(1) if 1 in own.stride and width > 1 else len(own.size)
        first, rows = own.offset % width, own.pick([i for i in range(len(own.size)) if i != axis])
        classes = range(first, first + (*own.size, 1)[axis])
        if classes.stop > width or not own.numel() or any(step % width for step in rows.stride):
            return None
        steps = tuple(step // width for step in rows.stride)
        return axis, Layout(rows.size, steps, rows.offset // width), classes


# Some rows of a matrix: all of them in order, those of a merged layout, or a table of numbers.
# A layout is known to the host, so the same rows can be recognised without reading the device.
Index = Layout | Tensor | None


def index_of(rows: Layout, total: int) -> Index:
    rows = rows.merged()
    return None if rows == Layout((total,), (1,)) else rows


def key_of(index: Index) -> Layout | int | None:
    return id(index) if isinstance(index, Tensor) else index


def table_of(index: Layout | Tensor, device: torch.device) -> Tensor:
    if isinstance(index, Tensor):
        return index
    table = torch.full((), index.offset, device=device)
    for length, step in zip(index.size, index.stride, strict=True):
        table = torch.add(table[..., None], torch.arange(length, device=device), alpha=step)
    return table.flatten()


def compose(outer: Index, inner: Index, device: torch.device) -> Index:
    """`outer[inner]`."""
    if outer is None or inner is None:
        return inner if outer is None else outer
    if isinstance(outer, Layout) and isinstance(inner, Layout) and len(outer.size) == 1:
        [step] = outer.stride
        stride = tuple(each * step for each in inner.stride)
        return Layout(inner.size, stride, outer.offset + inner.offset * step).merged()
    return table_of(outer, device)[table_of(inner, device)]


def part_of(index: Index, span: slice, device: torch.device) -> slice | Tensor:
    """`index[span]`, as something that a tensor can be indexed with."""
    if index is None:
        return span
    if isinstance(index, Layout) and index.stride == (1,):
        return slice(index.offset + span.start, index.offset + span.stop)
    return table_of(index, device)[span]


def select(values: Tensor, index: Index) -> Tensor:
    if index is None:
        return values
    rows = part_of(index, slice(0, index.numel()), values.device)
    return values[rows] if isinstance(rows, slice) else values.index_select(0, rows)
