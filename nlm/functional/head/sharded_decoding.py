"""Top-k and sampling over a sharded vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nlm import torch_private
from nlm.common.gemm import acc_dtype, spans
from nlm.functional.head.arguments import Settings, launchers
from nlm.functional.head.plan import Needs, forward_rows, work_of
from nlm.functional.head.shards import Local, Shard, log_shares
from nlm.kernels.head.operands import MAX_LOGIT_SCALE, Head, Randomness, aligned

PROBES = 16  # thresholds that one exchange tries
COPIES = 12  # of a shard's logits that sampling holds, at the most


def topk(head: Local, local_topk: Callable[..., Any], k: int) -> list[Tensor]:
    """The best k classes are among each shard's best k."""
    shard, width = head.shard, max(min(k, head.shard.largest), 1)
    head, absent = head.standing_in()
    logprobs, ids = local_topk(head.x, head.weight, min(width, len(head.weight)), **head.keywords())
    logsumexp = head.logit(ids[:, 0]) - logprobs[:, 0] + absent
    short = (0, width - ids.shape[1])
    found = shard.gather(torch.cat([pad(logprobs, short, value=-torch.inf), logsumexp[:, None]], 1))
    every_id = shard.gather(pad(ids + shard.vocab_range.start, short)).transpose(0, 1).flatten(1)
    merged = found[..., :-1] + log_shares(found[..., -1])[..., None]
    # Padding comes after every real class, so a stable sort never prefers it to a banned one.
    values, argmaxes = merged.transpose(0, 1).flatten(1).sort(descending=True, stable=True)
    return [values[:, :k].contiguous(), every_id.gather(1, argmaxes[:, :k])]


def _least_kept(shard: Shard, rising: Tensor, amounts: Tensor, bound: Tensor | float) -> Tensor:
    """The least probability, up to 1, above which all ranks' `amounts` sum to less than `bound`.

    `rising` holds each token's local probabilities in order. Positive floats are ordered as their
    bits are, so the search is among integers, and ends after eight exchanges.
    """
    above = pad(amounts.flip(1).cumsum(1).flip(1), (0, 1))
    low = rising.new_full((len(rising), 1), -1, dtype=torch.int32)  # too much lies above it
    one, steps = 0x3F800000, torch.arange(1, PROBES + 1, device=rising.device)
    for power in reversed(range(8)):
        probes = (low + steps * PROBES**power).clamp(max=one).int()
        argmaxes = torch.searchsorted(rising, probes.view(torch.float32), right=True)
        too_much = (shard.gather(above.gather(1, argmaxes)).sum(0) >= bound) & (probes < one)
        low = probes.where(too_much, low).amax(1, keepdim=True)
    return (low + 1).view(torch.float32)


def _filtered(
    shard: Shard, p: Tensor, top_k: int | None, top_p: float | None, min_p: float | None
) -> Tensor:
    """`p` is relative to the likeliest class of all. Classes that tie at a filter's edge all
    stay."""
    least = p.new_zeros(len(p), 1)
    if top_k is not None or top_p is not None:
        rising = p.sort().values
        if top_k is not None:
            least = _least_kept(shard, rising, torch.ones_like(rising), top_k)
        if top_p is not None:
            kept = rising.where(rising >= least, 0)
            bound = top_p * shard.gather(kept.sum(1, keepdim=True)).sum(0)
            least = torch.maximum(least, _least_kept(shard, rising, kept, bound))
    return p.where(p >= least.clamp(min=min_p or 0.0), 0)


def _draw(mass: Tensor, uniform: Tensor) -> Tensor:
    """An (N, 1) column in proportion to `mass`, or for a negative `uniform` the first with any."""
    sums = mass.cumsum(1)
    reached = (sums >= uniform[:, None] * sums[:, -1:]) & (mass > 0)
    last = (mass > 0).cumsum(1).argmax(1, keepdim=True)
    return reached.byte().argmax(1, keepdim=True).where(reached.any(1, keepdim=True), last)


def _sample_rows(
    shard: Shard, head: Head, kernels: bool, randomness: Randomness, filters: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    N, V = len(head.x), len(head.weight)
    padded = head.x.new_empty((N, aligned(max(V, 1))), dtype=acc_dtype(head.x.dtype))
    if V:
        launchers(kernels).lse_forward(head, None, padded)
    logits = padded[:, :V] if V else padded[:, :1].fill_(-torch.inf)
    logit_scale = logits.new_full((N,), head.logit_scale)
    if randomness.temperature is not None:
        logit_scale /= randomness.temperature
    max_logit = shard.gather(logits.amax(1)).amax(0)
    logs = logits.sub_(max_logit[:, None]).mul_(logit_scale.clamp(max=MAX_LOGIT_SCALE)[:, None])
    p = logs.exp().float()
    greedy = randomness.uniform[:, :1] < 0
    kept = _filtered(shard, p, *filters).where(~greedy | (logs == 0), 0)
    word = _draw(kept, randomness.uniform[:, 0])
    own = [kept.sum(1), logs.exp().sum(1), logs.gather(1, word)[:, 0], randomness.uniform[:, 1]]
    mass, total, chosen, uniform = shard.gather(torch.stack(own, 1)).permute(2, 1, 0)
    # Rank 0's number chooses the shard, so that ranks agree whatever their seeds.
    rank = _draw(mass, uniform[:, 0])
    tokens = shard.gather(word[:, 0] + shard.vocab_range.start).T.gather(1, rank)[:, 0]
    logprobs = chosen.gather(1, rank)[:, 0] - total.sum(1).log()
    return tokens.masked_fill(logprobs.isnan(), -1), logprobs


@torch_private.disable_compiler
def sample(
    shard: Shard,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: Settings,
    randomness: Randomness,
    *filters: Any,
) -> list[Tensor]:
    """Each rank draws from its own classes, and a shard is then drawn by its mass."""
    temperature, softcap, kernels, _, budget = settings
    head = Head(x, weight, bias, temperature, softcap)
    work = work_of(head, kernels, [False] * 3, budget, Needs(partials=5, tiles=5, unstored=COPIES))
    chunks = []
    with torch.autocast(x.device.type, enabled=False):
        # Every rank takes the chunks of the largest shard, so that their exchanges pair up.
        for rows in spans(len(x), forward_rows(work._replace(V=shard.largest))):
            some = Randomness._make(each if each is None else each[rows] for each in randomness)
            chunks.append(_sample_rows(shard, head.tokens(rows), kernels, some, filters))
    empty = (x.new_empty(0, dtype=torch.int64), x.new_empty(0, dtype=acc_dtype(x.dtype)))
    return [torch.cat(parts) for parts in zip(empty, *chunks, strict=True)]
