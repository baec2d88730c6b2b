"""Straight-line code over float32 blocks, and its text as Triton.

The text is made of this package's templates, numbered variables and floats, and nothing else.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

HEADER = """import triton
import triton.language as tl

from nlm.kernels.arithmetic import expm1, log1p, sigmoid, tanh
"""
ADD, SUBTRACT, MULTIPLY, DIVIDE = (f"{{0}} {sign} {{1}}" for sign in "+-*/")
NEGATE, WHERE = "-{0}", "tl.where({0:bool}, {1}, {2})"
MAXIMUM, MINIMUM = (
    f"tl.{name}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)" for name in ("maximum", "minimum")
)
SUM_OF_UNITS = "tl.sum(tl.where(own.col_mask, {0}, 0.0), 1, keep_dims=True)"
MAX_OF_UNITS = 'tl.max(tl.where(own.col_mask, {0}, float("-inf")), 1, keep_dims=True)'
SUM_OF_ROWS = "{0}"  # left to the caller; see `Line.awaits_row_sum`
SIGMOID, TANH = "sigmoid({0})", "tanh({0})"
OVER_UNITS = {SUM_OF_UNITS, MAX_OF_UNITS}
GATING = {ADD, SUBTRACT, MULTIPLY, NEGATE, SIGMOID, TANH, SUM_OF_ROWS}  # all that an LSTM needs
ZERO = 0  # the number of the line that holds it

MIXES_ROWS = "mixes the rows of the batch, which different programs hold"


class Untraceable(Exception):
    """Its text goes on from the name of an op."""


class Line(NamedTuple):
    template: str  # "{0}" is the first operand as a float, and "{0:bool}" as a condition
    operands: tuple[int, ...] = ()
    is_bool: bool = False
    by_row: bool = False  # whether the block has a value for each row
    by_unit: bool = False
    # A parameter's gradient is a sum over rows. The kernel keeps each row's share, and the host
    # adds them up at the end. That is the same thing so long as what follows the sum is linear.
    awaits_row_sum: bool = False

    @property
    def is_argument(self) -> bool:
        return self.by_unit and not self.operands


class _Variable(NamedTuple):
    name: str
    is_bool: bool

    def __format__(self, kind: str) -> str:
        if kind == "bool":
            return self.name if self.is_bool else f"({self.name} != 0.0)"
        return f"{self.name}.to(tl.float32)" if self.is_bool else self.name


class Program:
    """Its methods give the number of a line. An expression that comes again is the same line."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self._numbers: dict[Line, int] = {}
        self.constants: set[float] = set()
        self.in_backward = False
        self.constant(0.0)

    def _add(self, line: Line) -> int:
        if line not in self._numbers:
            self._numbers[line] = len(self.lines)
            self.lines.append(line)
        return self._numbers[line]

    def argument(self, expression: str, by_row: bool) -> int:
        return self._add(Line(expression, by_row=by_row, by_unit=True))

    def constant(self, value: float) -> int:
        value = float(value)
        if not math.isnan(value):
            self.constants.add(value)
        text = repr(value) if math.isfinite(value) else f'float("{value}")'
        return self._add(Line(f"tl.full((1, 1), {text}, tl.float32)"))

    def compute(self, template: str, operands: Sequence[int], is_bool: bool = False) -> int:
        if template == ADD and ZERO in operands:
            return max(operands)
        if template in (SUM_OF_ROWS, SUM_OF_UNITS) and operands[0] == ZERO:
            return ZERO
        lines = [self.lines[number] for number in operands]
        awaits = any(line.awaits_row_sum for line in lines)
        if template == SUM_OF_ROWS and not self.in_backward:
            raise Untraceable(MIXES_ROWS)
        if awaits and not self._is_linear(template, operands):
            raise Untraceable(MIXES_ROWS)
        by_row = any(line.by_row for line in lines)
        by_unit = any(line.by_unit for line in lines) and template not in OVER_UNITS
        awaits = awaits or template == SUM_OF_ROWS
        return self._add(Line(template, tuple(operands), is_bool, by_row, by_unit, awaits))

    def _is_linear(self, template: str, operands: Sequence[int]) -> bool:
        """In the operands that await their sum, with factors that are the same for every row."""
        shares = [number == ZERO or self.lines[number].awaits_row_sum for number in operands]
        factors = [not self.lines[number].by_row for number in operands]
        if template == MULTIPLY:
            return any(factors)
        if template == DIVIDE:
            return factors[1]
        if template == WHERE:
            return factors[0] and all(shares[1:])
        return template in (ADD, SUBTRACT, NEGATE, SUM_OF_UNITS) and all(shares)

    def needed_for(self, results: Sequence[int]) -> list[int]:
        needed = set(results)
        for number in reversed(range(len(self.lines))):
            if number in needed:
                needed.update(self.lines[number].operands)
        return sorted(needed)

    def operations(self, results: Sequence[int]) -> set[str]:
        """The templates that they are computed with."""
        return {self.lines[n].template for n in self.needed_for(results) if self.lines[n].operands}

    def function(self, signature: str, *results: Sequence[int]) -> str:
        """A device function that returns a tuple of whole blocks for each of `results`."""
        variables: dict[int, _Variable] = {}
        body: list[str] = []
        for number in self.needed_for([number for part in results for number in part]):
            line = self.lines[number]
            name = line.template if line.is_argument else f"v{len(body)}"
            variables[number] = _Variable(name, line.is_bool)
            if not line.is_argument:
                body.append(f"{name} = {line.template.format(*map(variables.get, line.operands))}")

        def whole(number: int) -> str:
            line, text = self.lines[number], f"{variables[number]}"
            return text if line.by_row and line.by_unit else f"tl.broadcast({text}, z[0])[0]"

        tuples = (f"({', '.join(map(whole, part))}{',' * (len(part) == 1)})" for part in results)
        body.append(f"return {', '.join(tuples)}")
        return f"\n\n@triton.jit\ndef {signature}:\n" + "".join(f"    {each}\n" for each in body)
