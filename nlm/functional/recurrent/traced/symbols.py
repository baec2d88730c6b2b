"""A traced tensor, as a tag for each element: which line of the program it is, and where in it.

A kernel has only blocks of rows by units. A function may slice, stack and reshape them as it likes:
such an op runs on the tags, and adds no line. Arithmetic then adds a line for each combination of
blocks that meets in it, and is refused if it would bring different rows or units together.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nlm.functional.recurrent.traced import program as lines
from nlm.functional.recurrent.traced.program import MIXES_ROWS, Program, Untraceable

# A tag has three fields. Rows and units count from 1, and 0 is a value that all of them share. So
# an op that pads the tags with zeros pads with the line `ZERO`.
LINE_BITS, ROW_BITS, UNIT_BITS = 20, 4, 28
MIXES_UNITS = "mixes units, other than by a sum over all of them"
MAX_TERMS = 64  # of a sum that is written out


def _tags(line: Any, row: Any, unit: Any) -> Tensor:
    return (line << ROW_BITS | row) << UNIT_BITS | unit


def _fields(tags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The line, the row and the unit."""
    upper, unit = tags >> UNIT_BITS, tags % 2**UNIT_BITS
    return upper >> ROW_BITS, upper % 2**ROW_BITS, unit


def _varies(places: Tensor, dim: int) -> bool:
    return bool(((places != places.amax(dim, keepdim=True)) & (places != 0)).any())


def _operator(template: str, is_bool: bool = False, swap: bool = False) -> Callable[..., Any]:
    return lambda *both: apply(template, *(both[::-1] if swap else both), is_bool=is_bool)


class Symbol:
    """`size` is the (B, H) of the trace."""

    def __init__(self, program: Program, size: tuple[int, int], tags: Tensor) -> None:
        self.program, self.size, self.tags = program, size, tags

    @classmethod
    def argument(cls, program: Program, size: tuple[int, int], text: str, by_row: bool) -> "Symbol":
        rows, units = (torch.arange(1, count + 1) for count in size)
        line = program.argument(text, by_row)
        return cls(program, size, _tags(line, rows[:, None] if by_row else 0, units))

    def tagged(self, tags: Tensor) -> "Symbol":
        return Symbol(self.program, self.size, tags)

    def filled(self, value: float, shape: Sequence[int] = ()) -> "Symbol":
        return self.tagged(torch.full(shape, _tags(self.program.constant(value), 0, 0)))  # type: ignore[call-overload]

    __add__, __radd__ = _operator(lines.ADD), _operator(lines.ADD, swap=True)
    __sub__, __rsub__ = _operator(lines.SUBTRACT), _operator(lines.SUBTRACT, swap=True)
    __mul__, __rmul__ = _operator(lines.MULTIPLY), _operator(lines.MULTIPLY, swap=True)
    __truediv__, __rtruediv__ = _operator(lines.DIVIDE), _operator(lines.DIVIDE, swap=True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = (
        _operator(f"{{0}} {sign} {{1}}", True) for sign in ("<", "<=", ">", ">=", "==", "!=")
    )
    __and__, __or__, __xor__ = (_operator(f"{{0:bool}} {sign} {{1:bool}}", True) for sign in "&|^")
    __neg__, __abs__ = _operator(lines.NEGATE), _operator("tl.abs({0})")
    __invert__ = _operator("~{0:bool}", True)

    @property
    def is_bool(self) -> bool:
        return all(self.program.lines[n].is_bool for n in _fields(self.tags)[0].unique().tolist())

    def axes(self, dims: Sequence[int] | None) -> list[int]:
        """As in ATen, no axes means all of them."""
        return [dim % self.tags.dim() for dim in dims or range(self.tags.dim())]

    def count(self, dims: Sequence[int] | None) -> int:
        return math.prod(self.tags.shape[dim] for dim in self.axes(dims))

    def sum(self, dims: Sequence[int] | None) -> "Symbol":
        """Like the other reductions, it keeps its axes."""
        return functools.reduce(_summed, self.axes(dims), self)

    def mean(self, dims: Sequence[int] | None) -> "Symbol":
        return self.sum(dims) / self.count(dims)

    def max(self, dims: Sequence[int] | None) -> "Symbol":
        """It may drop a NaN."""
        along = functools.partial(_reduced, pairwise=lines.MAXIMUM, of_units=lines.MAX_OF_UNITS)
        return functools.reduce(along, self.axes(dims), self)

    def line(self) -> int:
        """The line of a result, which has to be one block with every element in its place."""
        line, row, unit = _fields(self.tags)
        rows, units = (torch.arange(1, count + 1) for count in self.size)
        if ((row != rows[:, None]) & (row != 0)).any():
            raise Untraceable(MIXES_ROWS)
        if ((unit != units) & (unit != 0)).any() or line.min() != line.max():
            raise Untraceable(MIXES_UNITS)
        return int(line.max())


def apply(template: str, *operands: Any, is_bool: bool = False) -> Symbol:
    """An elementwise primitive of symbols and numbers, broadcast together."""
    first = next(each for each in operands if isinstance(each, Symbol))
    symbols = [each if isinstance(each, Symbol) else first.filled(each) for each in operands]
    line, row, unit = _fields(torch.stack(torch.broadcast_tensors(*(s.tags for s in symbols))))
    for places, fault in ((row, MIXES_ROWS), (unit, MIXES_UNITS)):
        if _varies(places, 0):
            raise Untraceable(fault)
    shifts = [LINE_BITS * i for i in range(len(symbols))]
    together = torch.stack([each << shift for each, shift in zip(line, shifts, strict=True)]).sum(0)
    combinations, which = together.unique(return_inverse=True)
    results = [
        first.program.compute(template, [(key >> s) % 2**LINE_BITS for s in shifts], is_bool)
        for key in combinations.tolist()
    ]
    return first.tagged(_tags(torch.tensor(results)[which], row.amax(0), unit.amax(0)))


def _summed(x: Symbol, dim: int) -> Symbol:
    line, row, unit = _fields(x.tags)
    if not _varies(row, dim):
        return _reduced(x, dim, lines.ADD, lines.SUM_OF_UNITS)
    share = _tags(line, 0, unit).narrow(dim, 0, 1)
    every_row = torch.arange(1, x.size[0] + 1)
    if row.shape[dim] != len(every_row) or (row.movedim(dim, -1) != every_row).any():
        raise Untraceable(MIXES_ROWS)
    if (_tags(line, 0, unit) != share).any():
        raise Untraceable(MIXES_ROWS)
    return apply(lines.SUM_OF_ROWS, x.tagged(share))


def _reduced(x: Symbol, dim: int, pairwise: str, of_units: str) -> Symbol:
    """The axis either runs through whole blocks of units, or is short and has a block a place."""
    tags, H = x.tags.movedim(dim, -1), x.size[1]

    def folded(terms: Sequence[Tensor]) -> Symbol:
        if not 0 < len(terms) <= MAX_TERMS:
            raise Untraceable(MIXES_UNITS)
        return functools.reduce(functools.partial(apply, pairwise), map(x.tagged, terms))

    if H > 1 and tags.shape[-1] % H == 0:
        line, row, unit = _fields(blocks := tags.unflatten(-1, (-1, H)))
        in_place = (unit == torch.arange(1, H + 1)).all(-1) | (unit == 0).all(-1)
        if in_place.all() and (_tags(line, row, 0).diff() == 0).all():
            line, row, _ = _fields(folded(blocks.unbind(-2)).tags[..., 0])
            return apply(of_units, x.tagged(_tags(line, row, 0).unsqueeze(dim)))
    return x.tagged(folded(tags.unbind(-1)).tags.unsqueeze(dim).clone())
