"""Top-k, top-p and min-p sampling by rejection, which is exact and needs no sort.

The words that a filter keeps come first in the order of likelihood. So a drawn word that turns out
to be cut has every kept word ahead of it, and the next draw is among those. Each rejection halves
their mass on average. FlashInfer's samplers also reject in place of sorting.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, draw
from nlm.kernels.head.operands import Draws, Survey
from nlm.kernels.runtime.launch import count_tiles, launch, power_of_two

WIDEST = 8192


@triton.jit
def _score_at(scores: tl.tensor, ids: tl.tensor, place: tl.tensor, length: tl.tensor) -> tl.tensor:
    word = place
    if ids is not None:
        word = tl.load(ids + place, place < length, 0)
    return tl.load(scores + word, place < length, -float("inf"))


@triton.jit
def _mass_ahead(
    scores: tl.tensor, ids: tl.tensor, place: tl.tensor, length: tl.tensor, pivot: tl.tensor,
    pivot_score: tl.tensor, top: tl.tensor, coldness: tl.tensor, least: tl.tensor,
) -> tl.tensor:  # fmt: skip
    score = _score_at(scores, ids, place, length)
    gap = (score - top) * coldness
    ahead = (score > pivot_score) | (score == pivot_score) & (place < pivot)
    return tl.where(ahead & (gap >= least), tl.exp2(gap * LOG2_E), 0.0)


@triton.jit
def _redraw(
    scores: tl.tensor, ids: tl.tensor, length: tl.tensor, pivot: tl.tensor, pivot_score: tl.tensor,
    top: tl.tensor, coldness: tl.tensor, least: tl.tensor, seed: tl.tensor, turn: tl.tensor,
    BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The mass of the words ahead of the pivot and above `least`, and a draw among them.

    Each lane sums its own words. A lane is drawn, and then one of its words.
    """
    lane = tl.arange(0, BLOCK)[None, :]
    masses = tl.zeros((1, BLOCK), tl.float32)
    for start in tl.range(0, length, BLOCK, num_stages=3):
        masses += _mass_ahead(
            scores, ids, start + lane, length, pivot, pivot_score, top, coldness, least
        )
    first, second, _, _ = tl.rand4x(seed, turn)
    column = tl.max(draw(masses, first))
    places = column + tl.arange(0, STEPS)[None, :] * BLOCK
    mass = _mass_ahead(scores, ids, places, length, pivot, pivot_score, top, coldness, least)
    return tl.sum(masses), column + tl.max(draw(mass, second)) * BLOCK


@triton.jit(do_not_specialize=["k"])
def nlm_truncate(
    scores: tl.tensor, ids: tl.tensor, uniform: tl.tensor, row_coldness: tl.tensor,
    shift: tl.tensor, log_total: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor,
    V: tl.tensor, k: tl.tensor, scores_row: tl.tensor, top_p: tl.tensor, least: tl.tensor,
    BLOCK: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one token. Each turn reads its scores, or those of its k `ids`, once."""
    n = tl.program_id(0).to(tl.int64)
    place = tl.load(tokens + n).to(tl.int32)
    if (place >= 0) & (tl.load(uniform + 3 * n) >= 0.0):
        scores += n * scores_row
        top, coldness = tl.load(shift + n), tl.load(row_coldness + n)
        seed = tl.load(uniform + 3 * n + 2).to(tl.int32, bitcast=True)
        turn = tl.zeros((), tl.int32)
        if ids is None:  # the survey's sample is the first draw
            length, total = V, tl.exp2(tl.load(log_total + n) * LOG2_E)
        else:
            ids += n * k
            length = k
            total, place = _redraw(
                scores, ids, k, k, -float("inf"), top, coldness, -float("inf"), seed, turn,
                BLOCK, STEPS,
            )  # fmt: skip
        score = _score_at(scores, ids, place, length)
        unsure = (score - top) * coldness < least if top_p is None else place >= 0
        # A rejection moves strictly ahead, so this ends.
        while unsure:
            turn += 1
            ahead, other = _redraw(
                scores, ids, length, place, score, top, coldness, least, seed, turn, BLOCK, STEPS
            )
            cut = (score - top) * coldness < least
            if top_p is not None:
                cut |= ahead >= top_p * total
            cut &= ahead > 0.0
            place = tl.where(cut, other, place)
            score = _score_at(scores, ids, place, length)
            unsure = cut & (turn < length) & (top_p is not None)
        tl.store(tokens + n, place if ids is None else tl.load(ids + place))
        tl.store(logprobs + n, (score - top) * coldness - tl.load(log_total + n))


def truncate(
    scores: Tensor,
    found: Survey,
    draws: Draws,
    ids: Tensor | None,
    top_p: float | None,
    min_p: float | None,
) -> None:
    """Replace the sample in `found` by one from the (N, k) `ids`, cut by `top_p`, then `min_p`."""
    N, V = scores.shape
    length = V if ids is None else ids.shape[1]
    block = min(power_of_two(length, least=128), WIDEST)
    launch(
        nlm_truncate, (N,), scores.device,
        scores, ids, draws.uniform, *found[2:], V, length, scores.stride(0), top_p,
        math.log(min_p) if min_p else -1e30,
        BLOCK=block, STEPS=power_of_two(count_tiles(length, block), least=2),
        num_warps=8 if block > 1024 else 4,
    )  # fmt: skip
