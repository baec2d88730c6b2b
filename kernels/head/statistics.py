"""From partial results to each token's entropy and likeliest class."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.arithmetic import LOG2_E, log1p
from nlm.kernels.head.combine import PARTIALS
from nlm.kernels.head.logits import LOWEST, MIN_LOG
from nlm.kernels.head.operands import Head, Partials
from nlm.kernels.runtime.launch import launch

NOWHERE = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["tiles"])
def nlm_statistics(
    shifts: tl.tensor, sums: tl.tensor, maxima: tl.tensor, argmaxes: tl.tensor, moments: tl.tensor,
    target: tl.tensor, target_logit: tl.tensor, entropy: tl.tensor, argmax: tl.tensor,
    tiles: tl.tensor, logit_scale: tl.tensor,
) -> None:  # fmt: skip
    """entropy = log S - Σ exp(d) d / S, where d = (logit - top) * logit_scale and S = Σ exp(d).

    A program owns one token, and reads its partials. Measured from the top logit, both terms are
    positive, so nothing cancels.
    """
    n, lane = tl.program_id(0).to(tl.int64), tl.arange(0, PARTIALS)
    logit = tl.load(target_logit + n)
    highs = tl.full((PARTIALS,), LOWEST, tl.float32)
    for start in range(0, tiles, PARTIALS):
        index, inside = n * tiles + start + lane, start + lane < tiles
        highs = tl.maximum(highs, tl.load(maxima + index, inside, LOWEST))
    top = tl.maximum(tl.max(highs, 0), logit)

    masses, moment = tl.zeros((PARTIALS,), tl.float32), tl.zeros((PARTIALS,), tl.float32)
    first = tl.full((PARTIALS,), NOWHERE, tl.int32)
    for start in range(0, tiles, PARTIALS):
        index, inside = n * tiles + start + lane, start + lane < tiles
        max_logit = tl.load(maxima + index, inside, LOWEST)
        factor = tl.exp2((tl.load(shifts + index, inside, LOWEST) - top) * (logit_scale * LOG2_E))
        mass = tl.load(sums + index, inside, 0.0) * factor
        masses += mass
        moment += tl.load(moments + index, inside, 0.0) * factor * logit_scale
        moment += mass * tl.maximum((max_logit - top) * logit_scale, MIN_LOG)
        first = tl.minimum(first, tl.load(argmaxes + index, inside & (max_logit == top), NOWHERE))

    gap = tl.maximum((logit - top) * logit_scale, MIN_LOG)
    own, others = tl.exp2(gap * LOG2_E), tl.sum(masses, 0)
    mean = (tl.sum(moment, 0) + own * gap) / (others + own)
    tl.store(entropy + n, log1p(others + (own - 1.0)) - mean)
    vocab_id, best = tl.load(target + n), tl.min(first, 0)
    tl.store(
        argmax + n, tl.where((logit == top) & (vocab_id < best) | (best == NOWHERE), vocab_id, best)
    )


def statistics(
    head: Head, partials: Partials, target: Tensor, target_logit: Tensor
) -> tuple[Tensor, Tensor]:
    """The entropy, and the lowest id among the likeliest classes."""
    N, tiles = partials.sums.shape
    entropy = torch.empty(N, dtype=torch.float32, device=target.device)
    argmax = torch.empty(N, dtype=torch.int64, device=target.device)
    launch(
        nlm_statistics, (N,), target.device,
        partials.shifts, partials.sums, partials.maxima, partials.argmaxes, partials.moments,
        target, target_logit, entropy, argmax, tiles, head.logit_scale,
    )  # fmt: skip
    return entropy, argmax
