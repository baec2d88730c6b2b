"""The k likeliest classes, without a pass over the logits.

They all lie in the k subtiles with the highest maxima, so only those subtiles are read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nlm.kernels.head.operands import RowStats
from nlm.kernels.runtime.launch import launch, power_of_two

MIN_KEY = tl.constexpr(-(2**31))
MAX_CANDIDATES = 16_384  # that one program's registers hold


@triton.jit
def _keys(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. Unlike those, they are ordered even with a NaN."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(inside, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), MIN_KEY)


@triton.jit
def _keep_highest(keys: tl.tensor, ids: tl.tensor, k: tl.tensor, out: tl.tensor) -> None:
    """Write the `ids` of the k highest keys to `out`, in their order. Earlier ones win ties.

    A threshold is found a bit at a time, by counting. It stops as soon as just k keys reach it, so
    only a tie at the k-th key takes every bit.
    """
    reach = tl.sum((keys >= 0).to(tl.int32))
    kth, bit = tl.where(reach >= k, 0, MIN_KEY).to(tl.int32), 0x40000000
    while (bit > 0) & (reach != k):
        reach = tl.sum((keys >= kth + bit).to(tl.int32))
        kth, bit = tl.where(reach >= k, kth + bit, kth), bit >> 1
    ties = k - tl.sum((keys > kth).to(tl.int32))
    kept = (keys > kth) | (keys == kth) & (tl.cumsum((keys == kth).to(tl.int32)) <= ties)
    tl.store(out + tl.cumsum(kept.to(tl.int32)) - 1, ids, kept)
    tl.debug_barrier()  # other threads read these next


@triton.jit(do_not_specialize=["count", "k"])
def nlm_topk(
    logits: tl.tensor, maxima: tl.tensor, logit_scale: tl.tensor, shift: tl.tensor,
    log_total: tl.tensor, scratch: tl.tensor, logprobs: tl.tensor, ids: tl.tensor,
    V: tl.tensor, count: tl.tensor, k: tl.tensor, stride_logits: tl.tensor,
    MAX_SUBTILES: tl.constexpr, WIDTH: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one token. It reads the maxima and k subtiles of logits, and writes k
    classes."""
    n = tl.program_id(0).to(tl.int64)
    logits += n * stride_logits
    best_subtiles, best_ids = scratch + 2 * n * k, scratch + (2 * n + 1) * k

    subtile, taken = tl.arange(0, MAX_SUBTILES), tl.minimum(k, count)
    max_logit = tl.load(maxima + n * count + subtile, subtile < count, 0.0)
    _keep_highest(_keys(max_logit, subtile < count), subtile, taken, best_subtiles)

    entry = tl.arange(0, K * WIDTH)
    v = (
        tl.load(best_subtiles + entry // WIDTH, entry // WIDTH < taken, count) * WIDTH
        + entry % WIDTH
    )
    _keep_highest(_keys(tl.load(logits + v, v < V, 0.0), v < V), v, k, best_ids)

    position = tl.arange(0, K)
    vocab_id = tl.load(best_ids + position, position < k, 0)
    logit = tl.load(logits + vocab_id)
    key = _keys(logit, position < k)
    earlier = (key[None, :] == key[:, None]) & (position[None, :] < position[:, None])
    rank = tl.sum(((key[None, :] > key[:, None]) | earlier).to(tl.int32), 1)
    logprob = (logit - tl.load(shift + n)) * tl.load(logit_scale + n) - tl.load(log_total + n)
    tl.store(logprobs + n * k + rank, logprob, position < k)
    tl.store(ids + n * k + rank, vocab_id, position < k)


def topk(logits: Tensor, stats: RowStats, k: int) -> tuple[Tensor, Tensor]:
    """The log-probabilities and ids of each token's k likeliest classes, the likeliest first."""
    (N, V), K, device = logits.shape, power_of_two(k, least=16), logits.device
    if K * stats.width > MAX_CANDIDATES or K > 128:
        best = logits.topk(k)
        return stats.logprobs_of(best.values), best.indices
    scratch = torch.empty((N, 2, k), dtype=torch.int32, device=device)
    logprobs = torch.empty((N, k), dtype=torch.float32, device=device)
    ids = torch.empty((N, k), dtype=torch.int64, device=device)
    count = stats.maxima.shape[1]
    launch(
        nlm_topk, (N,), device,
        logits, stats.maxima, stats.logit_scale, stats.shift, stats.log_total, scratch, logprobs,
        ids, V, count, k, logits.stride(0), MAX_SUBTILES=power_of_two(count, least=256),
        WIDTH=stats.width, K=K, num_warps=8,
    )  # fmt: skip
    return logprobs, ids
