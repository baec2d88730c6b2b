"""Log-probabilities of chosen classes, with each token's entropy, log-sum-exp and argmax."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype, spans
from nlm.functional.checks import ArgumentError
from nlm.functional.head import arguments, sharded
from nlm.functional.head import tokens as selection
from nlm.functional.head.arguments import WAY_OUT, Settings, launchers
from nlm.functional.head.gradients import gradients_like
from nlm.functional.head.plan import Plan, Work, choose_plan, forward_rows, sweep_blocks, work_of
from nlm.functional.head.scoring import empty_store, pull_back, score_all, scoring_needs, slope_at
from nlm.functional.head.shards import Local, localise
from nlm.functional.wiring import (
    is_last_backward,
    opaque,
    save_for_backward,
    saved_tensors,
    spread,
    traced,
)
from nlm.kernels.head.operands import MIN_LOG, DLogits, Epilogue, Head

EXTRAS = Epilogue(store_logits=True, statistics=True)


class LogProbs(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    logsumexp: Tensor
    argmax: Tensor


def linear_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    skip_ignored: bool = True,
    temperature: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | str | None = None,
) -> LogProbs:
    """`log_softmax(logits)` at the ids in `index`, where the logits are as in `linear_softmax`.

    For an `input` of (..., D), `index` is (...) or (..., K), and `.logprobs` has its shape.
    `.entropy`, `.logsumexp` and `.argmax` are (...). The first three are differentiable, and in
    float32 (float64 for float64 operands). An id of `ignore_index` gives 0. A token with no other
    id gives 0 in all four and is left out of the products, as in `linear_cross_entropy`.

    On the kernels, a token's results have the same bits whatever else is in the batch.

    >>> scores = linear_logprobs(torch.ones(2, 8), torch.ones(4, 8), torch.tensor([3, -100]))
    >>> scores.logprobs, scores.entropy
    (tensor([-1.3863,  0.0000]), tensor([1.3863, 0.0000]))
    """
    shard, (input, linear_weight, linear_bias, index) = localise(
        input, linear_weight, linear_bias, index
    )
    x, weight, bias = arguments.operands("linear_logprobs", input, linear_weight, linear_bias)
    arguments.check_ids("index", index, x)
    shape = input.shape[:-1]
    if index.shape != shape and index.shape[:-1] != shape:
        raise ArgumentError(
            f"index has shape {tuple(index.shape)}, and needs {tuple(shape)} to match input "
            "without its last axis, or that and one more axis of ids"
        )
    K = index.shape[-1] if index.dim() > len(shape) else 1
    ids, ignored = index.reshape(x.shape[0], K), arguments.integer("ignore_index", ignore_index)
    if shard is not None:
        head = Local(shard, x, weight, bias, temperature, softcap, memory_budget, skip_ignored)
        logprobs, *rest = sharded.logprobs(head, linear_logprobs, ids, ignored)
    else:
        shared = arguments.settings(x, weight, bias, temperature, softcap, memory_budget)
        logprobs, *rest = _LogProbs.apply(x, weight, bias, ids, shared, bool(skip_ignored), ignored)
    return LogProbs(logprobs.view(index.shape), *(values.view(shape) for values in rest))


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        index: Tensor,
        shared: Settings,
        skip: bool,
        ignore_index: int,
    ) -> tuple[Tensor, ...]:
        ctx.shared, ctx.skip = shared, skip
        found = logprobs_forward(x, weight, bias, *shared, skip, traced(), index, ignore_index)
        save_for_backward(ctx, shared[2], x, weight, bias, *found[4:])
        ctx.mark_non_differentiable(found[3])
        return tuple(found[:4])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, *saved = saved_tensors(ctx, "linear_logprobs", WAY_OUT, *upstream)
        gradients = logprobs_backward(
            x,
            weight,
            bias,
            *arguments.backward_settings(ctx),
            ctx.skip,
            is_last_backward(),
            list(upstream[:3]),
            saved,
        )
        return *spread(gradients, ctx.shared[3]), *[None] * 4


def logprobs_work(
    head: Head, kernels: bool, wanted: list[bool], budget: int | None, K: int
) -> Work:
    needs = scoring_needs(head, kernels, EXTRAS, K, smooth=False)
    return work_of(head, kernels, wanted, budget, needs)


def _fake_forward(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    temperature, softcap, kernels, wanted, budget, skip, _, index, _ = rest
    N, K = index.shape
    work = logprobs_work(Head(x, weight, bias, temperature, softcap), kernels, wanted, budget, K)
    work = selection.planned(work, selection.EVERY_TOKEN, skip, traced=True)

    def empty(*shape: int, dtype: torch.dtype = acc_dtype(x.dtype)) -> Tensor:  # noqa: B008
        return x.new_empty(shape, dtype=dtype)

    results = [empty(N, K), empty(N), empty(N), empty(N, dtype=torch.int64)]
    plan = choose_plan(work, False, 0)
    if plan is Plan.EVALUATE:
        return results
    saved = [empty(N, dtype=torch.int64), empty(N, K, dtype=torch.int64), empty(N, K), empty(5, N)]
    return [*results, *saved, *(empty_store(work, N) if plan is Plan.KEEP else [])]


def _logprobs(head: Head, logits: Tensor, shift: Tensor, log_total: Tensor) -> Tensor:
    """Sums and products alone, whose bits cannot depend on a token's place in the batch."""
    return ((logits - shift[:, None]) * head.logit_scale - log_total[:, None]).clamp_(max=0)


@opaque(_fake_forward)
def logprobs_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    skip: bool,
    traced: bool,
    index: Tensor,
    ignore_index: int,
) -> list[Tensor]:
    """The four results. Then, for backward: the list of tokens, the ids, their logits, five
    numbers for each token, and any logs."""
    head, (N, K) = (
        Head(x, weight, bias, temperature, softcap, batch_invariant=True, no_budget=budget is None),
        index.shape,
    )
    work = logprobs_work(head, kernels, wanted, budget, K)
    ids = selection.labels_of("index", index, ignore_index, work.V)
    named = ids >= 0
    # A token's first id is left out of its sums, and so keeps a log-probability close to 0.
    if K > 1:
        lead = ids.gather(1, named.to(torch.uint8).argmax(1, keepdim=True))[:, 0]
    else:
        lead = ids[:, 0] if K else ids.new_full((N,), -1)
    counted = lead >= 0
    tokens = selection.select(counted, work, skip)
    planned = selection.planned(work, tokens, skip, traced)
    plan = choose_plan(planned, False, 0)
    if plan is Plan.RECOMPUTE:
        sweep_blocks(tokens.narrow(work))  # a budget too small for backward is refused now

    logits = x.new_zeros((N, K), dtype=acc_dtype(x.dtype))
    if K > 1 and work.V:
        for span in spans(tokens.narrow(work).N, forward_rows(tokens.narrow(work))):
            rows = tokens.at(span)
            logits[rows] = launchers(kernels).target_logits(head.tokens(rows), ids[rows])
    store = empty_store(work, planned.N) if plan is Plan.KEEP else []
    scored = score_all(head, work, tokens, lead, EXTRAS, store)
    logits = torch.where(ids == lead[:, None], scored.own[:, None], logits)

    assert scored.entropy is not None and scored.argmax is not None
    each = (scored.entropy, scored.logsumexp(head), scored.argmax.clamp(0, max(work.V - 1, 0)))
    results = [_logprobs(head, logits, scored.shift, scored.log_total).where(named, 0)]
    results += [values.where(counted, 0) for values in each]
    if plan is Plan.EVALUATE:
        return results
    packed = [scored.shift, scored.others, scored.total, scored.log_total, scored.entropy]
    return [
        *results,
        selection.save(tokens, work, traced),
        ids,
        logits,
        torch.stack(packed),
        *store,
    ]


def _summed_by_id(ids: Tensor, values: Tensor) -> Tensor:
    """For each entry, the sum of its row's `values` at the same id. A scan needs no atomics."""
    if ids.shape[1] < 2:
        return values
    ranked, order = ids.sort(dim=1, stable=True)
    sums, step = values.gather(1, order), 1
    while step < ids.shape[1]:
        sums[:, step:] += sums[:, :-step].where(ranked[:, step:] == ranked[:, :-step], 0)
        step *= 2
    return sums.gather(1, torch.searchsorted(ranked, ids, right=True) - 1)


@opaque(gradients_like)
def logprobs_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    skip: bool,
    inplace: bool,
    upstream: list[Tensor],
    saved: list[Tensor],
) -> list[Tensor]:
    """With g, e and l the upstream gradients of the log-probabilities, H and the log-sum-exp,

    d / d logit = g at the ids + p (l - Σ g - e (log p + H))
    """
    order, ids, logits, (shift, others, total, log_total, entropy), *store = saved
    head = Head(
        x, weight, bias, temperature, softcap, batch_invariant=True, no_budget=budget is None
    )
    work, named = logprobs_work(head, kernels, wanted, budget, ids.shape[1]), ids >= 0
    g, to_entropy, to_sum = upstream[0].where(named, 0), *upstream[1:]
    active = named.any(1) & ((g != 0).any(1) | (to_entropy != 0) | (to_sum != 0))
    all_ids, same_id = g.sum(1), _summed_by_id(ids, g)

    logprobs = _logprobs(head, logits, shift, log_total).clamp_(min=MIN_LOG)
    rest = to_sum[:, None] - (all_ids[:, None] - same_id)
    rest -= to_entropy[:, None] * (logprobs + entropy[:, None])
    values = (logprobs.exp() * rest - same_id * logprobs.expm1()) * slope_at(head, logits)
    unit = 1 / (total * temperature)
    scale = (to_sum - all_ids - to_entropy * (entropy - log_total)) * unit
    dlogits = DLogits(
        active.to(scale.dtype), shift, others, scale, -to_entropy * unit, None,
        ids, values.where(active[:, None], 0).contiguous(),
    )  # fmt: skip
    return pull_back(head, work, selection.restore(order, work, skip), dlogits, store, inplace)
