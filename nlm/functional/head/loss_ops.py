"""The registered ops behind `linear_cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.functional.head import tokens as selection
from nlm.functional.head.arguments import launchers
from nlm.functional.head.gradients import (
    block_maker,
    empty_gradients,
    gradients_like,
    held_bytes,
    scale_gradients,
    take_gradients,
)
from nlm.functional.head.loss_terms import Factors, Shares, Terms
from nlm.functional.head.plan import (
    Blocks,
    Plan,
    Work,
    choose_plan,
    chunk_rows,
    sweep_blocks,
    work_of,
)
from nlm.functional.head.scoring import (
    Ledger,
    Scored,
    empty_store,
    logit,
    pull_back,
    pull_block,
    score_all,
    scoring_needs,
)
from nlm.functional.head.tokens import Tokens
from nlm.functional.wiring import opaque
from nlm.kernels.head.operands import DLogits, Epilogue, Head, StoredLogits

ALL = slice(None)


def _work(
    head: Head, kernels: bool, wanted: list[bool], budget: int | None, smooth: bool, stats: bool
) -> tuple[Work, Epilogue]:
    """Smoothing is no scaling of a token's exponentials, and float16 has too little range for
    those. Both store logs."""
    epilogue = Epilogue(smooth or head.x.dtype == torch.float16, stats)
    needs = scoring_needs(head, kernels, epilogue, 1, smooth)
    return work_of(head, kernels, wanted, budget, needs), epilogue


def _fake_forward(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    temperature, softcap, kernels, wanted, budget, smoothing, stats, skip, reduction = rest[:9]
    head = Head(x, weight, bias, temperature, softcap)
    work, _ = _work(head, kernels, wanted, budget, smoothing > 0, stats)
    work = selection.planned(work, selection.EVERY_TOKEN, skip, traced=True)
    plan = choose_plan(work, reduction != "none", held_bytes(head, wanted, traced=True))

    def empty(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=acc_dtype(x.dtype))

    shape = (work.N,) if reduction == "none" else ()
    results = [empty(*shape) for _ in range(3 if stats else 1)]
    if plan in (Plan.EVALUATE, Plan.CHUNKS):
        return [*results, *empty_gradients(head, wanted)]
    order, labels = (x.new_empty(work.N, dtype=torch.int64) for _ in range(2))
    store = empty_store(work, work.N) if plan is Plan.KEEP else []
    if len(store) == 1:
        return [*results, order, empty(work.N), *store]
    return [*results, order, empty(5, work.N), labels, empty(work.V if smoothing else 0), *store]


@opaque(_fake_forward)
def cross_entropy_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    smoothing: float,
    stats: bool,
    skip: bool,
    reduction: str,
    traced: bool,
    z_loss: float,
    ignore_index: int,
    target: Tensor,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
) -> list[Tensor]:
    """The loss, with `stats` the entropy and the accuracy, and then what backward needs.

    For Plan.CHUNKS that is the gradients for an upstream of 1. For the others it is the list of
    tokens, and then either r and the exponentials, or the makings of a `DLogits` and any logs.
    """
    head = Head(x, weight, bias, temperature, softcap, no_budget=budget is None)
    work, epilogue = _work(head, kernels, wanted, budget, smoothing > 0, stats)
    labels = selection.labels_of("target", target, ignore_index, work.V)
    if token_weight is not None:
        labels.masked_fill_(token_weight == 0, -1)
    counted = labels >= 0
    weights = counted if token_weight is None else token_weight.where(counted, 0)
    terms = Terms(
        head, labels, weights.to(acc_dtype(x.dtype)), class_weight, smoothing, z_loss, reduction
    )
    epilogue = epilogue._replace(smoothing_weight=terms.smoothing_weight)
    tokens = selection.select(counted, work, skip)
    planned, held = selection.planned(work, tokens, skip, traced), held_bytes(head, wanted, traced)
    plan = choose_plan(planned, reduction != "none", held)

    if plan is Plan.CHUNKS:
        rows = chunk_rows(tokens.narrow(work), held)
        scored, saved = _in_chunks(head, work, tokens, labels, epilogue, terms, rows)
    else:
        if plan is Plan.RECOMPUTE:
            sweep_blocks(tokens.narrow(work))  # a budget too small for backward is refused now
        store = empty_store(work, planned.N) if plan is Plan.KEEP else []
        scored = score_all(head, work, tokens, labels, epilogue, store)
        saved = []
        if plan is not Plan.EVALUATE:
            saved = [selection.save(tokens, work, traced)]
            saved += _for_backward(head, work, tokens, labels, terms, scored, store)

    results = [terms.loss(scored)]
    if scored.entropy is not None and scored.argmax is not None:
        each = Shares.of(counted.to(scored.entropy.dtype), reduction)
        results += [each.reduce(v, reduction) for v in (scored.entropy, scored.argmax == labels)]
    return [*results, *saved]


def _settle_targets(
    head: Head, work: Work, labels: Tensor, factors: Factors, stored: Tensor
) -> None:
    """z-loss changes the target's entry of the exponentials, which `combine` wrote without it."""
    if factors.value is not None and work.V:
        entry = torch.where(factors.scale == 0, 0, factors.value / factors.scale)
        launchers(work.kernels).scatter_ids(head, labels[:, None], entry[:, None], stored)


def _for_backward(
    head: Head,
    work: Work,
    tokens: Tokens,
    labels: Tensor,
    terms: Terms,
    scored: Scored,
    store: list[Tensor],
) -> list[Tensor]:
    exponentials = len(store) == 1
    factors = terms.factors(ALL, scored, exact_target=not exponentials)
    if exponentials:
        if factors.value is not None:
            rows = tokens.at(ALL)
            some = Factors(factors.scale[rows], None, factors.value[rows])
            _settle_targets(head, work, labels[rows], some, store[0])
        return [factors.scale, *store]
    words = (
        factors.scale.new_empty(0)
        if terms.smoothing_weight is None
        else terms.smoothing_weight.clone()
    )
    return [_pack(scored, factors), labels, words, *store]


def _pack(scored: Scored, factors: Factors) -> Tensor:
    assert factors.value is not None
    smoothing = torch.zeros_like(factors.scale) if factors.smoothing is None else factors.smoothing
    return torch.stack([scored.shift, scored.others, factors.scale, smoothing, factors.value])


def _pull(packed: Tensor, labels: Tensor, words: Tensor | None, upstream: Tensor) -> DLogits:
    active = (labels >= 0) & (upstream != 0)
    scale, smoothing, value = torch.where(active, packed[2:] * upstream, 0)
    return DLogits(
        active.to(scale.dtype), packed[0], packed[1], scale, None,
        None if words is None else smoothing, labels[:, None], value[:, None], words,
    )  # fmt: skip


def _in_chunks(
    head: Head,
    work: Work,
    tokens: Tokens,
    labels: Tensor,
    epilogue: Epilogue,
    terms: Terms,
    size: int,
) -> tuple[Scored, list[Tensor]]:
    ledger, work = Ledger(work, epilogue), tokens.narrow(work)
    blocks = Blocks(size, work.V)
    block = block_maker(work, blocks)

    def source(span: slice, columns: slice) -> tuple[Tensor, Tensor]:
        rows, out = tokens.at(span), block(span, columns)
        store, ids = empty_store(work, len(out), out), labels[rows]
        scored = logit(head.tokens(rows), work, ids, epilogue, store)
        ledger.add(rows, scored)
        factors = terms.factors(rows, scored, exact_target=epilogue.store_logits)
        if not epilogue.store_logits:
            _settle_targets(head, work, ids, factors, out)
            return out, factors.scale
        dlogits = _pull(
            _pack(scored, factors), ids, terms.smoothing_weight, factors.scale.new_ones(())
        )
        return out, pull_block(head, work, dlogits, StoredLogits(*store), out)

    gradients = take_gradients(head, work, blocks, source, tokens)
    return ledger.scored, gradients


@opaque(gradients_like)
def cross_entropy_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    smoothing: float,
    stats: bool,
    skip: bool,
    inplace: bool,
    upstream: Tensor,
    saved: list[Tensor],
) -> list[Tensor]:
    """The wanted gradients. Only an eager, last backward is `inplace`, and may overwrite
    `saved`."""
    if saved[0].is_floating_point():  # Plan.CHUNKS
        return scale_gradients(saved, upstream, kernels, inplace)
    head = Head(x, weight, bias, temperature, softcap, no_budget=budget is None)
    work, _ = _work(head, kernels, wanted, budget, smoothing > 0, stats)
    tokens = selection.restore(saved[0], work, skip)
    if saved[1].dim() == 2:
        packed, labels, words, *store = saved[1:]
        dlogits = _pull(packed, labels, words if smoothing else None, upstream)
        return pull_back(head, work, tokens, dlogits, store, inplace)
    _, scale, exponentials = saved
    r = torch.where((scale == 0) | (upstream == 0), 0, scale * upstream)[tokens.at(ALL)]
    work = tokens.narrow(work)
    blocks = Blocks(work.N, work.V)
    return take_gradients(head, work, blocks, lambda span, _: (exponentials[span], r), tokens)
