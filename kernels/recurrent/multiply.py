"""A few rows times a slice of a weight: the product inside every recurrent step.

The weight has a block for each gate. Forward, one operand meets every block and gives a result for
each. Backward, each block has its own operand and they share one result. Both are a tuple of
operands and a tuple of blocks, so one function serves.

The result is too small to share among warps, and would be one long chain of dependent instructions.
With `parts`, each warp takes a share of the reduced axis instead, as one batch of a 3-D `tl.dot`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from nlm.kernels.arithmetic import indices

MOST_HALVINGS = tl.constexpr(4)  # of 16 parts


@dataclass(frozen=True)
class Product:
    depth: int  # of the reduced axis, in each block
    chunk: int  # how much of it one `tl.dot` takes
    parts: int
    precision: str
    ahead: int = 0  # how many chunks of the operand are in flight while a held weight multiplies


class Lines(NamedTuple):
    """Rows of an operand, as (ROWS, 1), or columns of a weight, as (1, COLUMNS)."""

    starts: Any  # a tuple of pointers
    mask: Any
    step: Any  # along the reduced axis


@triton.jit
def _chunk(
    lines: Lines, which: tl.constexpr, start: tl.tensor, P: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    """One chunk of the lines, with the reduced axis as AXIS: -1 for rows, -2 for columns."""
    k = tl.expand_dims(indices(start, P.chunk // P.parts), -3 - AXIS)
    if P.parts > 1:
        k = k + tl.arange(0, P.parts)[:, None, None] * (P.chunk // P.parts)
    mask = lines.mask
    if P.depth % P.chunk != 0:
        mask = mask & (k < P.depth)
    # Operands that other programs wrote must not come from this multiprocessor's cache.
    return tl.load(lines.starts[which] + k * lines.step, mask, 0.0, cache_modifier=".cg")


@triton.jit
def _zeros(
    COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, P: tl.constexpr
) -> tuple:
    PARTS: tl.constexpr = P.parts
    if PARTS > 1:
        zero = tl.zeros((PARTS, ROWS, COLUMNS), tl.float32)
    else:
        zero = tl.zeros((ROWS, COLUMNS), tl.float32)
    totals = ()
    for _ in tl.static_range(COUNT):
        totals += (zero,)
    return totals


@triton.jit
def _accumulate(
    totals: tl.tuple, a: tl.tensor, blocks: tl.tuple, FIRST: tl.constexpr, P: tl.constexpr
) -> tuple:
    result = ()
    for i in tl.static_range(len(totals)):
        result += (tl.dot(a, blocks[FIRST + i], totals[i], input_precision=P.precision),)
    return result


@triton.jit
def _merged(total: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The sum of the warps' parts.

    `tl.sum` would leave every warp with the whole result, and so with the whole cell to compute.
    Splitting sends each value's parts to one thread, in a single trip through shared memory.
    """
    if P.parts > 1:
        ROWS: tl.constexpr = total.shape[1]
        COLUMNS: tl.constexpr = total.shape[2]
        total = total.permute(1, 2, 0)
        for _ in tl.static_range(MOST_HALVINGS):
            if total.shape[2] > 1:
                left, right = total.reshape(ROWS, COLUMNS, total.shape[2] // 2, 2).split()
                total = left + right
        total = total.reshape(ROWS, COLUMNS)
    return total


@triton.jit
def streamed(rows: Lines, weight: Lines, DTYPE: tl.constexpr, P: tl.constexpr) -> tuple:
    """The product, reading the weight as it goes. Both sides are cast to DTYPE as they arrive."""
    GATES: tl.constexpr = len(weight.starts)
    RESULTS: tl.constexpr = GATES // len(rows.starts)
    # Gates that share a result still get an accumulator each. On sm_100, Triton 3.6 pipelines dots
    # that are chained through one, and reads it without a wait (triton 10821).
    totals = _zeros(GATES, rows.mask.shape[0], weight.mask.shape[1], P)
    for start in range(0, P.depth, P.chunk):
        blocks, sums = (), ()
        for gate in tl.static_range(GATES):
            blocks += (_chunk(weight, gate, start, P, -2).to(DTYPE),)
        for i in tl.static_range(len(rows.starts)):
            a = _chunk(rows, i, start, P, -1).to(DTYPE)
            sums += _accumulate(totals[i * RESULTS : (i + 1) * RESULTS], a, blocks, i, P)
        totals = sums
    for _ in tl.static_range(GATES - RESULTS):
        totals = (totals[0] + totals[1],) + totals[2:]
    return [_merged(total, P) for total in totals]


@triton.jit
def hold(weight: Lines, P: tl.constexpr) -> tuple:
    """The whole slice, by chunk and then by gate. Loaded before a loop, it stays on the chip."""
    blocks = ()
    for start in tl.static_range(0, tl.constexpr(P.depth), tl.constexpr(P.chunk)):
        for gate in tl.static_range(len(weight.starts)):
            blocks += (_chunk(weight, gate, start, P, -2),)
    return blocks


@triton.jit
def by_held(rows: Lines, held: tl.tuple, P: tl.constexpr) -> tuple:
    """The product with a slice that `hold` gave."""
    OPERANDS: tl.constexpr = len(rows.starts)
    LOADS: tl.constexpr = (P.depth + P.chunk - 1) // P.chunk * OPERANDS
    RESULTS: tl.constexpr = len(held) // LOADS
    totals = _zeros(RESULTS, rows.mask.shape[0], held[0].shape[-1], P)
    loaded = ()
    # A product synchronises the warps, and no load moves past that, so they are issued early.
    # The compiler stages an operand, and so waits for it, right where it is made. Adding a zero
    # that it cannot see through makes that place the product, and not the load.
    zero = tl.program_id(1).to(held[0].dtype)
    for i in tl.static_range(LOADS + P.ahead):
        if i < LOADS:
            loaded += (_chunk(rows, i % OPERANDS, i // OPERANDS * P.chunk, P, -1),)
        if i >= P.ahead:
            a = loaded[i - P.ahead] + zero
            totals = _accumulate(totals, a, held, (i - P.ahead) * RESULTS, P)
    return [_merged(total, P) for total in totals]


@triton.jit
def in_registers(operands: tl.tuple, held: tl.tuple, P: tl.constexpr) -> tuple:
    """The product of operands that the program has already, each of one chunk."""
    RESULTS: tl.constexpr = len(held) // len(operands)
    totals = _zeros(RESULTS, operands[0].shape[0], held[0].shape[1], P)
    for i in tl.static_range(len(operands)):
        totals = _accumulate(totals, operands[i].to(held[0].dtype), held, i, P)
    return totals
