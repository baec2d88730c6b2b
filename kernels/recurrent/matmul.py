"""A few rows times a slice of a weight: the matmul inside every recurrent step.

The weight has a block for each gate. Forward, one operand meets every block and gives a result for
each. Backward, each block has its own operand and they share one result. Both are a tuple of
operands and a tuple of blocks, so one function serves.

The result is too small to share among warps, and would be one long chain of dependent instructions.
With split-K, each warp takes a share of the reduced axis instead, as one batch of a 3-D `tl.dot`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from nlm.kernels.arithmetic import indices

MAX_HALVINGS = tl.constexpr(4)  # of 16 parts


@dataclass(frozen=True)
class MatmulConfig:
    K: int  # of the reduced axis, in each block
    block_k: int  # how much of it one `tl.dot` takes
    split_k: int
    precision: str
    prefetch: int = 0  # chunks of the operand in flight while resident weights multiply
    staged: int = 1  # chunks in shared memory at once, which share a pair of barriers
    merges_gates: bool = True  # whether shared memory has room for all the gates' parts at once
    masked_rows: float = 0.0  # what they hold: the initial h, where a reset masks them


class Operand(NamedTuple):
    """Rows of an operand, as (ROWS, 1), or columns of a weight, as (1, COLUMNS)."""

    starts: Any  # a tuple of pointers
    mask: Any
    step: Any  # along the reduced axis


@triton.jit
def _chunk(
    operand: Operand, which: tl.constexpr, start: tl.tensor, MM: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    """One chunk of the operand, with the reduced axis as AXIS: -1 for rows, -2 for columns."""
    k = tl.expand_dims(indices(start, MM.block_k // MM.split_k), -3 - AXIS)
    if MM.split_k > 1:
        k = k + tl.arange(0, MM.split_k)[:, None, None] * (MM.block_k // MM.split_k)
    mask = operand.mask
    if MM.K % MM.block_k != 0:
        mask = mask & (k < MM.K)
    OTHER: tl.constexpr = MM.masked_rows if AXIS == -1 else 0.0
    # Operands that other programs wrote must not come from this SM's cache.
    return tl.load(operand.starts[which] + k * operand.step, mask, OTHER, cache_modifier=".cg")


@triton.jit
def _zeros(
    COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MM: tl.constexpr
) -> tuple:
    SPLIT_K: tl.constexpr = MM.split_k
    if SPLIT_K > 1:
        zero = tl.zeros((SPLIT_K, ROWS, COLUMNS), tl.float32)
    else:
        zero = tl.zeros((ROWS, COLUMNS), tl.float32)
    totals = ()
    for _ in tl.static_range(COUNT):
        totals += (zero,)
    return totals


@triton.jit
def _accumulate(
    totals: tl.tuple, a: tl.tensor, blocks: tl.tuple, FIRST: tl.constexpr, MM: tl.constexpr
) -> tuple:
    result = ()
    for i in tl.static_range(len(totals)):
        result += (tl.dot(a, blocks[FIRST + i], totals[i], input_precision=MM.precision),)
    return result


@triton.jit
def _sum_of_parts(total: tl.tensor) -> tl.tensor:
    """`tl.sum` would leave every warp with the whole result, and so with the whole cell to compute.

    Splitting sends each value's parts to one thread, in a single trip through shared memory.
    """
    ROWS: tl.constexpr = total.shape[1]
    COLUMNS: tl.constexpr = total.shape[2]
    total = total.permute(1, 2, 0)
    for _ in tl.static_range(MAX_HALVINGS):
        if total.shape[2] > 1:
            left, right = total.reshape(ROWS, COLUMNS, total.shape[2] // 2, 2).split()
            total = left + right
    return total.reshape(ROWS, COLUMNS)


@triton.jit
def _merged(totals: tl.tuple, MM: tl.constexpr) -> tuple:
    """Each gate's sum over the warps. The gates are interleaved, to share that trip's barriers."""
    COUNT: tl.constexpr = len(totals)
    if MM.split_k == 1:
        sums = totals
    elif COUNT == 1 or not MM.merges_gates:
        sums = [_sum_of_parts(total) for total in totals]
    else:
        ROWS: tl.constexpr = totals[0].shape[1]
        COLUMNS: tl.constexpr = totals[0].shape[2]
        pairs, sums = (), ()
        for i in tl.static_range(0, COUNT, 2):
            pair = tl.join(totals[i], totals[(i + 1) % COUNT])
            pairs += (pair.reshape(MM.split_k, ROWS, 2 * COLUMNS),)
        merged = _merged(pairs, MM)
        for i in tl.static_range(COUNT):
            sums += (merged[i // 2].reshape(ROWS, COLUMNS, 2).split()[i % 2],)
    return sums


@triton.jit
def matmul_streamed(rows: Operand, weight: Operand, DTYPE: tl.constexpr, MM: tl.constexpr) -> tuple:
    """The matmul, reading the weight as it goes. Both sides are cast to DTYPE as they arrive."""
    GATES: tl.constexpr = len(weight.starts)
    RESULTS: tl.constexpr = GATES // len(rows.starts)
    # Gates that share a result still get an accumulator each. On sm_100, Triton 3.6 pipelines dots
    # that are chained through one, and reads it without a wait (triton 10821).
    totals = _zeros(GATES, rows.mask.shape[0], weight.mask.shape[1], MM)
    for start in range(0, MM.K, MM.block_k):
        blocks, sums = (), ()
        for gate in tl.static_range(GATES):
            blocks += (_chunk(weight, gate, start, MM, -2).to(DTYPE),)
        for i in tl.static_range(len(rows.starts)):
            a = _chunk(rows, i, start, MM, -1).to(DTYPE)
            sums += _accumulate(totals[i * RESULTS : (i + 1) * RESULTS], a, blocks, i, MM)
        totals = sums
    for _ in tl.static_range(GATES - RESULTS):
        totals = (totals[0] + totals[1],) + totals[2:]
    return _merged(totals, MM)


@triton.jit
def load_weights(weight: Operand, MM: tl.constexpr) -> tuple:
    """The whole slice, by chunk and then by gate. Loaded before a loop, it stays on the SM."""
    blocks = ()
    for start in tl.static_range(0, tl.constexpr(MM.K), tl.constexpr(MM.block_k)):
        for gate in tl.static_range(len(weight.starts)):
            blocks += (_chunk(weight, gate, start, MM, -2),)
    return blocks


@triton.jit
def matmul_resident(rows: Operand, resident_weights: tl.tuple, MM: tl.constexpr) -> tuple:
    """The matmul with a slice that `load_weights` gave."""
    OPERANDS: tl.constexpr = len(rows.starts)
    LOADS: tl.constexpr = (MM.K + MM.block_k - 1) // MM.block_k * OPERANDS
    RESULTS: tl.constexpr = len(resident_weights) // LOADS
    totals = _zeros(RESULTS, rows.mask.shape[0], resident_weights[0].shape[-1], MM)
    loaded, staged = (), ()
    # A matmul synchronises the warps, and no load moves past that, so they are issued early.
    # The compiler stages an operand, and so waits for it, right where it is made. Adding a zero
    # that it cannot see through makes that place the matmul, and not the load.
    zero = tl.program_id(1).to(resident_weights[0].dtype)
    for i in tl.static_range(LOADS + MM.prefetch):
        if i < LOADS:
            loaded += (_chunk(rows, i % OPERANDS, i // OPERANDS * MM.block_k, MM, -1),)
        if i >= MM.prefetch:
            staged += (loaded[i - MM.prefetch] + zero,)
            if len(staged) % MM.staged == 0 or len(staged) == LOADS:
                for j in tl.static_range((len(staged) - 1) // MM.staged * MM.staged, len(staged)):
                    totals = _accumulate(totals, staged[j], resident_weights, j * RESULTS, MM)
    return _merged(totals, MM)


@triton.jit
def matmul_registers(operands: tl.tuple, resident_weights: tl.tuple, MM: tl.constexpr) -> tuple:
    """The matmul of operands that the program has already, each of one chunk."""
    RESULTS: tl.constexpr = len(resident_weights) // len(operands)
    totals = _zeros(RESULTS, operands[0].shape[0], resident_weights[0].shape[1], MM)
    for i in tl.static_range(len(operands)):
        totals = _accumulate(
            totals, operands[i].to(resident_weights[0].dtype), resident_weights, i, MM
        )
    return totals
