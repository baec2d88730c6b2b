"""The k likeliest words, without a pass over the scores.

They all lie in the k strips with the highest peaks, so only those strips are read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.head.operands import Survey
from nlm.kernels.runtime.launch import launch, power_of_two

LEAST_KEY = tl.constexpr(-(2**31))
MOST_CANDIDATES = 16_384  # that one program's registers hold


@triton.jit
def _keys(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. Unlike those, they are ordered even with a NaN."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(inside, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), LEAST_KEY)


@triton.jit
def _keep_highest(keys: tl.tensor, names: tl.tensor, k: tl.tensor, out: tl.tensor) -> None:
    """Write the `names` of the k highest keys to `out`, in their order. Earlier ones win ties.

    The k-th key is found a bit at a time, by counting.
    """
    kth = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= k, 0, LEAST_KEY).to(tl.int32)
    for bit in range(31):
        trial = kth + (0x40000000 >> bit)
        kth = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= k, trial, kth)
    ties = k - tl.sum((keys > kth).to(tl.int32))
    kept = (keys > kth) | (keys == kth) & (tl.cumsum((keys == kth).to(tl.int32)) <= ties)
    tl.store(out + tl.cumsum(kept.to(tl.int32)) - 1, names, kept)
    tl.debug_barrier()  # other threads read these next


@triton.jit(do_not_specialize=["count", "k"])
def nlm_top_words(
    scores: tl.tensor, peaks: tl.tensor, coldness: tl.tensor, shift: tl.tensor,
    log_total: tl.tensor, scratch: tl.tensor, logprobs: tl.tensor, ids: tl.tensor,
    V: tl.tensor, count: tl.tensor, k: tl.tensor, scores_row: tl.tensor,
    STRIPS: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one token. It reads the peaks and k strips of scores, and writes k words."""
    n = tl.program_id(0).to(tl.int64)
    scores += n * scores_row
    best_strips, best_words = scratch + 2 * n * k, scratch + (2 * n + 1) * k

    strip, taken = tl.arange(0, STRIPS), tl.minimum(k, count)
    peak = tl.load(peaks + n * count + strip, strip < count, 0.0)
    _keep_highest(_keys(peak, strip < count), strip, taken, best_strips)

    entry = tl.arange(0, K * WIDTH)
    v = tl.load(best_strips + entry // WIDTH, entry // WIDTH < taken, count) * WIDTH + entry % WIDTH
    _keep_highest(_keys(tl.load(scores + v, v < V, 0.0), v < V), v, k, best_words)

    place = tl.arange(0, K)
    word = tl.load(best_words + place, place < k, 0)
    score = tl.load(scores + word)
    key = _keys(score, place < k)
    earlier = (key[None, :] == key[:, None]) & (place[None, :] < place[:, None])
    rank = tl.sum(((key[None, :] > key[:, None]) | earlier).to(tl.int32), 1)
    logprob = (score - tl.load(shift + n)) * tl.load(coldness + n) - tl.load(log_total + n)
    tl.store(logprobs + n * k + rank, logprob, place < k)
    tl.store(ids + n * k + rank, word, place < k)


def top_words(scores: Tensor, found: Survey, k: int) -> tuple[Tensor, Tensor]:
    """The log-probabilities and ids of each token's k likeliest words, the likeliest first."""
    (N, V), K, device = scores.shape, power_of_two(k, least=16), scores.device
    if K * found.width > MOST_CANDIDATES or K > 128:
        best = scores.topk(k)
        return found.logprobs_of(best.values), best.indices
    scratch = torch.empty((N, 2, k), dtype=torch.int32, device=device)
    logprobs = torch.empty((N, k), dtype=torch.float32, device=device)
    ids = torch.empty((N, k), dtype=torch.int64, device=device)
    count = found.peaks.shape[1]
    launch(
        nlm_top_words, (N,), device,
        scores, found.peaks, found.coldness, found.shift, found.log_total, scratch, logprobs, ids,
        V, count, k, scores.stride(0),
        STRIPS=power_of_two(count, least=256), WIDTH=found.width, K=K, num_warps=8,
    )  # fmt: skip
    return logprobs, ids
