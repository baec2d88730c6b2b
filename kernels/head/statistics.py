"""From partial results to each token's entropy and likeliest word."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, log1p
from nlm.kernels.head.combine import PARTIALS
from nlm.kernels.head.operands import Head, Partials
from nlm.kernels.head.scores import LOWEST, VANISHING
from nlm.kernels.runtime.launch import launch

NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["tiles"])
def nlm_statistics(
    shifts: tl.tensor, sums: tl.tensor, peaks: tl.tensor, places: tl.tensor, moments: tl.tensor,
    target: tl.tensor, target_score: tl.tensor, entropy: tl.tensor, argmax: tl.tensor,
    tiles: tl.tensor, coldness: tl.tensor,
) -> None:  # fmt: skip
    """entropy = log S - Σ exp(d) d / S, where d = (score - top) * coldness and S = Σ exp(d).

    A program owns one token, and reads its partials. Measured from the top score, both terms are
    positive, so nothing cancels.
    """
    n, lane = tl.program_id(0).to(tl.int64), tl.arange(0, PARTIALS)
    score = tl.load(target_score + n)
    highs = tl.full((PARTIALS,), LOWEST, tl.float32)
    for start in range(0, tiles, PARTIALS):
        slot, inside = n * tiles + start + lane, start + lane < tiles
        highs = tl.maximum(highs, tl.load(peaks + slot, inside, LOWEST))
    top = tl.maximum(tl.max(highs, 0), score)

    masses, moment = tl.zeros((PARTIALS,), tl.float32), tl.zeros((PARTIALS,), tl.float32)
    first = tl.full((PARTIALS,), NOWHERE, tl.int32)
    for start in range(0, tiles, PARTIALS):
        slot, inside = n * tiles + start + lane, start + lane < tiles
        peak = tl.load(peaks + slot, inside, LOWEST)
        factor = tl.exp2((tl.load(shifts + slot, inside, LOWEST) - top) * (coldness * LOG2_E))
        mass = tl.load(sums + slot, inside, 0.0) * factor
        masses += mass
        moment += tl.load(moments + slot, inside, 0.0) * factor * coldness
        moment += mass * tl.maximum((peak - top) * coldness, VANISHING)
        first = tl.minimum(first, tl.load(places + slot, inside & (peak == top), NOWHERE))

    gap = tl.maximum((score - top) * coldness, VANISHING)
    own, others = tl.exp2(gap * LOG2_E), tl.sum(masses, 0)
    mean = (tl.sum(moment, 0) + own * gap) / (others + own)
    tl.store(entropy + n, log1p(others + (own - 1.0)) - mean)
    word, best = tl.load(target + n), tl.min(first, 0)
    tl.store(argmax + n, tl.where((score == top) & (word < best) | (best == NOWHERE), word, best))


def statistics(
    head: Head, partials: Partials, target: Tensor, target_score: Tensor
) -> tuple[Tensor, Tensor]:
    """The entropy, and the lowest id among the likeliest words."""
    N, tiles = partials.sums.shape
    entropy = torch.empty(N, dtype=torch.float32, device=target.device)
    argmax = torch.empty(N, dtype=torch.int64, device=target.device)
    launch(
        nlm_statistics, (N,), target.device,
        partials.shifts, partials.sums, partials.peaks, partials.places, partials.moments,
        target, target_score, entropy, argmax, tiles, head.coldness,
    )  # fmt: skip
    return entropy, argmax
