"""Top-k, top-p and min-p sampling by rejection, which is exact and needs no sort.

The classes that a filter keeps come first in the order of likelihood. So a drawn class
that turns out to be cut has every kept class ahead of it, and the next draw is among those.
Each rejection halves their mass on average. FlashInfer's samplers also reject in place of sorting.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, draw
from nlm.kernels.head.operands import Filters, Randomness, RowStats
from nlm.kernels.runtime.launch import cdiv, launch, power_of_two

MAX_BLOCK = 8192
NO_MIN_P = tl.constexpr(-1e30)  # as a logarithm


@triton.jit
def _logit_at(
    logits: tl.tensor, ids: tl.tensor, position: tl.tensor, length: tl.tensor
) -> tl.tensor:
    vocab_id = position
    if ids is not None:
        vocab_id = tl.load(ids + position, position < length, 0)
    return tl.load(logits + vocab_id, position < length, -float("inf"))


@triton.jit
def _mass_ahead(
    logits: tl.tensor, ids: tl.tensor, position: tl.tensor, length: tl.tensor, pivot: tl.tensor,
    pivot_logit: tl.tensor, top: tl.tensor, logit_scale: tl.tensor, log_min_p: tl.tensor,
) -> tl.tensor:  # fmt: skip
    logit = _logit_at(logits, ids, position, length)
    gap = (logit - top) * logit_scale
    ahead = (logit > pivot_logit) | (logit == pivot_logit) & (position < pivot)
    return tl.where(ahead & (gap >= log_min_p), tl.exp2(gap * LOG2_E), 0.0)


@triton.jit
def _redraw(
    logits: tl.tensor, ids: tl.tensor, length: tl.tensor, pivot: tl.tensor, pivot_logit: tl.tensor,
    top: tl.tensor, logit_scale: tl.tensor, log_min_p: tl.tensor, seed: tl.tensor,
    attempt: tl.tensor, BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The mass of the classes ahead of the pivot and above `log_min_p`, and a draw among
    them.

    Each lane sums its own classes. A lane is drawn, and then one of its classes.
    """
    lane = tl.arange(0, BLOCK)[None, :]
    masses = tl.zeros((1, BLOCK), tl.float32)
    for start in tl.range(0, length, BLOCK, num_stages=3):
        masses += _mass_ahead(
            logits, ids, start + lane, length, pivot, pivot_logit, top, logit_scale, log_min_p
        )
    first, second, _, _ = tl.rand4x(seed, attempt)
    column = tl.max(draw(masses, first))
    positions = column + tl.arange(0, STEPS)[None, :] * BLOCK
    mass = _mass_ahead(
        logits, ids, positions, length, pivot, pivot_logit, top, logit_scale, log_min_p
    )
    return tl.sum(masses), column + tl.max(draw(mass, second)) * BLOCK


@triton.jit(do_not_specialize=["k"])
def nlm_rejection_sample(
    logits: tl.tensor, ids: tl.tensor, uniform: tl.tensor, row_logit_scale: tl.tensor,
    shift: tl.tensor, log_total: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor,
    V: tl.tensor, k: tl.tensor, stride_logits: tl.tensor, top_p: tl.tensor, log_min_p: tl.tensor,
    row_k: tl.tensor, row_top_p: tl.tensor, row_min_p: tl.tensor,
    BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one token. Each attempt reads its logits, or those of its k `ids`, once.

    A filter that is given for each row takes the place of the number.
    """
    n = tl.program_id(0).to(tl.int64)
    position = tl.load(tokens + n).to(tl.int32)
    if (position >= 0) & (tl.load(uniform + 3 * n) >= 0.0):
        logits += n * stride_logits
        top, logit_scale = tl.load(shift + n), tl.load(row_logit_scale + n)
        seed = tl.load(uniform + 3 * n + 2).to(tl.int32, bitcast=True)
        attempt = tl.zeros((), tl.int32)
        if row_top_p is not None:
            top_p = tl.load(row_top_p + n)
            top_p = tl.where(top_p < 1.0, top_p, 2.0)  # so that no rounding cuts the last class
        if row_min_p is not None:
            log_min_p = tl.maximum(tl.log(tl.load(row_min_p + n)), NO_MIN_P)
        if ids is None:  # the sample of `lse_forward` is the first draw
            length, total = V, tl.exp2(tl.load(log_total + n) * LOG2_E)
        else:
            ids += n * k
            length = k
            if row_k is not None:  # the assertion on top_k does not stop a GPU in time
                length = tl.minimum(tl.maximum(tl.load(row_k + n), 1), k).to(tl.int32)
            total, position = _redraw(
                logits, ids, length, length, -float("inf"), top, logit_scale, -float("inf"), seed,
                attempt, BLOCK, STEPS,
            )  # fmt: skip
        logit = _logit_at(logits, ids, position, length)
        undecided = (logit - top) * logit_scale < log_min_p if top_p is None else position >= 0
        # A rejection moves strictly ahead, so this ends.
        while undecided:
            attempt += 1
            ahead, other = _redraw(
                logits, ids, length, position, logit, top, logit_scale, log_min_p, seed, attempt,
                BLOCK, STEPS,
            )  # fmt: skip
            cut = (logit - top) * logit_scale < log_min_p
            if top_p is not None:
                cut |= ahead >= top_p * total
            cut &= ahead > 0.0
            position = tl.where(cut, other, position)
            logit = _logit_at(logits, ids, position, length)
            undecided = cut & (attempt < length) & (top_p is not None)
        tl.store(tokens + n, position if ids is None else tl.load(ids + position))
        tl.store(logprobs + n, (logit - top) * logit_scale - tl.load(log_total + n))


def rejection_sample(
    logits: Tensor, stats: RowStats, randomness: Randomness, ids: Tensor | None, filters: Filters
) -> None:
    """Replace the sample in `stats` by one that passes the filters.

    With a top-k, `ids` has each row's likeliest classes in order, at least as many as it keeps.
    """
    by_row = Filters._make(each if isinstance(each, Tensor) else None for each in filters)
    top_p = filters.top_p if by_row.top_p is None else 1.0
    min_p = filters.min_p if by_row.min_p is None else None
    N, V = logits.shape
    length = V if ids is None else ids.shape[1]
    block = min(power_of_two(length, least=128), MAX_BLOCK)
    launch(
        nlm_rejection_sample, (N,), logits.device,
        logits, ids, randomness.uniform, *stats[2:], V, length, logits.stride(0), top_p,
        math.log(min_p) if min_p else NO_MIN_P.value, *by_row,
        BLOCK=block, STEPS=power_of_two(cdiv(length, block), least=2),
        num_warps=8 if block > 1024 else 4,
    )  # fmt: skip
