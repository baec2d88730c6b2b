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
from nlm.kernels.head.operands import Randomness, RowStats
from nlm.kernels.runtime.launch import count_tiles, launch, power_of_two

MAX_BLOCK = 8192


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
    BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one token. Each attempt reads its logits, or those of its k `ids`, once."""
    n = tl.program_id(0).to(tl.int64)
    position = tl.load(tokens + n).to(tl.int32)
    if (position >= 0) & (tl.load(uniform + 3 * n) >= 0.0):
        logits += n * stride_logits
        top, logit_scale = tl.load(shift + n), tl.load(row_logit_scale + n)
        seed = tl.load(uniform + 3 * n + 2).to(tl.int32, bitcast=True)
        attempt = tl.zeros((), tl.int32)
        if ids is None:  # the sample of `lse_forward` is the first draw
            length, total = V, tl.exp2(tl.load(log_total + n) * LOG2_E)
        else:
            ids += n * k
            length = k
            total, position = _redraw(
                logits, ids, k, k, -float("inf"), top, logit_scale, -float("inf"), seed, attempt,
                BLOCK, STEPS,
            )  # fmt: skip
        logit = _logit_at(logits, ids, position, length)
        undecided = (logit - top) * logit_scale < log_min_p if top_p is None else position >= 0
        # A rejection moves strictly ahead, so this ends.
        while undecided:
            attempt += 1
            ahead, other = _redraw(
                logits,
                ids,
                length,
                position,
                logit,
                top,
                logit_scale,
                log_min_p,
                seed,
                attempt,
                BLOCK,
                STEPS,
            )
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
    logits: Tensor,
    stats: RowStats,
    randomness: Randomness,
    ids: Tensor | None,
    top_p: float | None,
    min_p: float | None,
) -> None:
    """Replace the sample in `stats` by one from the (N, k) `ids`, cut by `top_p`, then `min_p`."""
    N, V = logits.shape
    length = V if ids is None else ids.shape[1]
    block = min(power_of_two(length, least=128), MAX_BLOCK)
    launch(
        nlm_rejection_sample, (N,), logits.device,
        logits, ids, randomness.uniform, *stats[2:], V, length, logits.stride(0), top_p,
        math.log(min_p) if min_p else -1e30,
        BLOCK=block, STEPS=power_of_two(count_tiles(length, block), least=2),
        num_warps=8 if block > 1024 else 4,
    )  # fmt: skip
