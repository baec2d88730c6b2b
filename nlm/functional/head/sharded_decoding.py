"""Top-k and sampling over a sharded vocabulary."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nlm import torch_private
from nlm.common.gemm import acc_dtype, spans
from nlm.functional.backends import takes_kernels
from nlm.functional.head import memory
from nlm.functional.head.backend import Backend
from nlm.functional.head.head_op import OPS, shapes_of
from nlm.functional.head.memory import WorkspaceSizes
from nlm.functional.head.route import outline
from nlm.functional.head.shards import Local, Shard, log_shares
from nlm.functional.wiring import op_scope
from nlm.kernels.head.operands import MAX_LOGIT_SCALE, Filters, Head, Randomness, aligned

PROBES = 16  # thresholds that one exchange tries
COPIES = 12  # of a shard's logits that sampling holds, at the most


def topk(head: Local) -> list[Tensor]:
    """The best k classes are among each shard's best k."""
    shard, k = head.shard, head.options.k
    width = max(min(k, shard.largest), 1)
    head, absent = head.nonempty()
    logprobs, ids = head.run("topk", k=min(width, len(head.inputs.weight)))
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


def _filtered(shard: Shard, p: Tensor, filters: Filters) -> Tensor:
    """`p` is relative to the likeliest class of all. Classes that tie at a filter's edge all
    stay."""
    top_k, top_p, min_p = (each[:, None] if isinstance(each, Tensor) else each for each in filters)
    least = p.new_zeros(len(p), 1)
    if top_k is not None or top_p is not None:
        rising = p.sort().values
        if top_k is not None:
            least = _least_kept(shard, rising, torch.ones_like(rising), top_k)
        if top_p is not None:
            kept = rising.where(rising >= least, 0)
            bound = top_p * shard.gather(kept.sum(1, keepdim=True)).sum(0)
            least = torch.maximum(least, _least_kept(shard, rising, kept, bound))
    return p.where(p >= least.clamp(min=0.0 if min_p is None else min_p), 0)


def _draw(mass: Tensor, uniform: Tensor) -> Tensor:
    """An (N, 1) column in proportion to `mass`, or for a negative `uniform` the first with any."""
    sums = mass.cumsum(1)
    reached = (sums >= uniform[:, None] * sums[:, -1:]) & (mass > 0)
    last = (mass > 0).cumsum(1).argmax(1, keepdim=True)
    return reached.byte().argmax(1, keepdim=True).where(reached.any(1, keepdim=True), last)


def _sample_rows(
    shard: Shard, head: Head, backend: Backend, randomness: Randomness, filters: Filters
) -> tuple[Tensor, Tensor]:
    N, V = len(head.x), len(head.weight)
    padded = head.x.new_empty((N, aligned(max(V, 1))), dtype=acc_dtype(head.x.dtype))
    if V:
        backend.lse_forward(head, None, padded)
    logits = padded[:, :V] if V else padded[:, :1].fill_(-torch.inf)
    logit_scale = logits.new_full((N,), head.logit_scale)
    if randomness.temperature is not None:
        logit_scale /= randomness.temperature
    max_logit = shard.gather(logits.amax(1)).amax(0)
    log_p = logits.sub_(max_logit[:, None]).mul_(logit_scale.clamp(max=MAX_LOGIT_SCALE)[:, None])
    p = log_p.exp().float()
    greedy = randomness.uniform[:, :1] < 0
    kept = _filtered(shard, p, filters).where(~greedy | (log_p == 0), 0)
    drawn = _draw(kept, randomness.uniform[:, 0])
    own = [kept.sum(1), log_p.exp().sum(1), log_p.gather(1, drawn)[:, 0], randomness.uniform[:, 1]]
    mass, total, chosen, uniform = shard.gather(torch.stack(own, 1)).permute(2, 1, 0)
    # Rank 0's number chooses the shard, so that ranks agree whatever their seeds.
    rank = _draw(mass, uniform[:, 0])
    tokens = shard.gather(drawn[:, 0] + shard.vocab_range.start).T.gather(1, rank)[:, 0]
    logprobs = chosen.gather(1, rank)[:, 0] - total.sum(1).log()
    return tokens.masked_fill(logprobs.isnan(), -1), logprobs


@torch_private.disable_compiler
def sample(local: Local, randomness: Randomness, filters: Filters) -> list[Tensor]:
    """Each rank draws from its own classes, and a shard is then drawn by its mass."""
    shard, x, chunks = local.shard, local.inputs.x, []
    options = local.options._replace(kernels=takes_kernels(x, x.dtype))
    kind = OPS[options.op]
    op = kind(local.inputs, options, outline(kind, shapes_of(local.inputs), options, traced=False))
    head = op.head._replace(exact_top=None)
    # Every rank takes the chunks of the largest shard, so that their collectives pair up.
    sizes = WorkspaceSizes(partials=5, tiles=5, unstored=COPIES)
    problem = op.route.problem._replace(V=shard.largest, sizes=sizes)
    with op_scope("sample_forward", x):
        for rows in spans(len(x), memory.forward_rows(problem)):
            own = (randomness.tokens(rows), filters.tokens(rows))
            chunks.append(_sample_rows(shard, head.tokens(rows), op.backend, *own))
    empty = (x.new_empty(0, dtype=torch.int64), x.new_empty(0, dtype=acc_dtype(x.dtype)))
    return [torch.cat(parts) for parts in zip(empty, *chunks, strict=True)]
