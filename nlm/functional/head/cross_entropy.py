"""Cross-entropy of a linear layer's logits, without the logits."""

from typing import Any

import torch
from torch import Tensor

from nlm.fallback.product import spans, wide
from nlm.functional.backends import takes_kernels
from nlm.functional.checks import check_device, check_shape, check_tensor
from nlm.functional.head.arguments import WAY_OUT, budget_in_bytes, launchers, operands, positive
from nlm.functional.head.gradients import block_maker, empty_gradients, take_gradients
from nlm.functional.head.plan import (
    Blocks,
    Plan,
    Work,
    choose_plan,
    chunk_rows,
    forward_rows,
    sweep_blocks,
    work_of,
)
from nlm.functional.wiring import (
    graph_is_spent,
    opaque,
    refuse_double_backward,
    spread,
    wants_gradient,
)
from nlm.kernels.head.operands import Head, Totals, aligned

REDUCTIONS = ("mean", "sum", "none")
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | str | None = None,
) -> Tensor:
    """`cross_entropy(logits, target)`, where the logits are as in `linear_softmax`.

    `input` is (..., D), `linear_weight` (V, D), `linear_bias` (V,), and `target` holds an integer
    id for each token, shaped (...). Tokens whose target is `ignore_index` (None means -100) have
    no loss and no gradient. The result is a scalar, or shaped like `target` for "none", in
    float32 (float64 for float64 operands).

    >>> x, weight, target = torch.zeros(3, 8), torch.ones(100, 8), torch.tensor([7, -100, 42])
    >>> linear_cross_entropy(x, weight, target, reduction="none").exp().round()
    tensor([100.,   1., 100.])
    """
    x, weight, bias = operands("linear_cross_entropy", input, linear_weight, linear_bias)
    check_tensor("target", target)
    check_device("target", target, x.device)
    if target.dtype not in INTEGERS:
        raise TypeError(f"target has dtype {target.dtype}, and needs integer ids, such as int64")
    check_shape("target", target, input.shape[:-1], "input without its last axis")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, and must be one of {REDUCTIONS}")
    if ignore_index is not None and not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index is {ignore_index!r}, and must be an integer or None")
    loss = _CrossEntropy.apply(
        x,
        weight,
        bias,
        target.reshape(-1),
        positive("temperature", temperature),
        None if softcap is None else positive("softcap", softcap),
        -100 if ignore_index is None else ignore_index,
        reduction,
        takes_kernels(x, x.dtype),
        [wants_gradient(x), wants_gradient(weight), wants_gradient(bias)],
        budget_in_bytes(memory_budget),
    )
    return loss.view(target.shape) if reduction == "none" else loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        temperature: float,
        softcap: float | None,
        ignore_index: int,
        reduction: str,
        kernels: bool,
        wanted: list[bool],
        budget: int | None,
    ) -> Tensor:
        ctx.options = (temperature, softcap, reduction, kernels, wanted, budget)
        loss, *saved = cross_entropy_forward(
            x, weight, bias, *ctx.options, torch.compiler.is_compiling(), target, ignore_index
        )
        ctx.save_for_backward(x, weight, bias, *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear_cross_entropy", WAY_OUT)
        x, weight, bias, *saved = ctx.saved_tensors
        gradients = cross_entropy_backward(
            x, weight, bias, *ctx.options, graph_is_spent(), upstream, saved
        )
        return *spread(gradients, ctx.options[4]), *[None] * 8


def _held_bytes(head: Head, wanted: list[bool], compiled: bool) -> int:
    """A compiled backward may not scale saved gradients in place, so it holds them twice."""
    tensors = zip((head.x, head.weight, head.bias), wanted, strict=True)
    return sum(t.numel() * t.itemsize for t, want in tensors if compiled and want and t is not None)


def _labels(target: Tensor, ignore_index: int, V: int) -> Tensor:
    """The targets in int64, with -1 for ignored tokens."""
    target = target.long()
    ignored = target == ignore_index
    valid = ((target >= 0) & (target < V)) | ignored
    needs = f"needs ids from 0 to {V - 1}, or ignore_index ({ignore_index})"
    if target.is_cuda:
        torch._assert_async(valid.all(), f"target {needs}")
    elif not target.is_meta and not valid.all():
        raise IndexError(f"target holds {target[~valid][0].item()}, and {needs}")
    return target.masked_fill(ignored, -1)


def _token_weights(labels: Tensor, upstream: Tensor, reduction: str, temperature: float) -> Tensor:
    """d result / d token's loss, over the temperature. Exactly 0 for an ignored token."""
    counted = labels >= 0
    if reduction == "mean":
        upstream = upstream / counted.sum()
    return torch.where(counted, upstream if temperature == 1 else upstream / temperature, 0)


def _row_scale(weights: Tensor, totals: Totals) -> Tensor:
    return torch.where(weights == 0, 0, weights / totals.total)


def _empty_exponentials(work: Work) -> Tensor:
    return torch.empty((work.N, aligned(work.V)), dtype=work.block_dtype, device=work.device)


def _fake_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    reduction: str,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    compiled: bool,
    target: Tensor,
    ignore_index: int,
) -> list[Tensor]:
    head = Head(x, weight, bias, temperature, softcap)
    work = work_of(head, kernels, wanted, budget)
    plan = choose_plan(work, reduction != "none", _held_bytes(head, wanted, compiled))
    loss = x.new_empty((work.N,) if reduction == "none" else (), dtype=wide(x.dtype))
    if plan is Plan.CHUNKS:
        return [loss, *empty_gradients(head, wanted)]
    kept = [_empty_exponentials(work)] if plan is Plan.KEEP else []
    return [loss, x.new_empty(work.N, dtype=torch.int64), loss.new_empty(3, work.N), *kept]


@opaque(_fake_forward)
def cross_entropy_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    reduction: str,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    compiled: bool,
    target: Tensor,
    ignore_index: int,
) -> list[Tensor]:
    """The loss, then what backward needs.

    For Plan.CHUNKS that is the gradients for an upstream of 1. For the others it is the labels and
    the totals, and for Plan.KEEP the exponentials too.
    """
    head = Head(x, weight, bias, temperature, softcap)
    work, run = work_of(head, kernels, wanted, budget), launchers(kernels)
    held = _held_bytes(head, wanted, compiled)
    plan = choose_plan(work, reduction != "none", held)
    if plan is Plan.RECOMPUTE:
        sweep_blocks(work)  # a budget too small for backward is refused now, not then
    labels = _labels(target, ignore_index, work.V)
    losses = torch.empty(work.N, dtype=wide(x.dtype), device=x.device)
    packed = torch.empty((3, work.N), dtype=losses.dtype, device=x.device)
    totals = Totals(*packed)

    def score(rows: slice, stored: Tensor | None) -> None:
        tokens, ids = head.tokens(rows), labels[rows]
        own = run.target_scores(tokens, ids)
        partials = run.exponentials(tokens, ids, own, stored)
        run.combine(tokens, partials, ids, own, losses[rows], totals.tokens(rows), stored)

    if plan is Plan.CHUNKS:
        blocks = Blocks(chunk_rows(work, held), work.V)
        block = block_maker(work, blocks)
        weights = _token_weights(labels, losses.new_ones(()), reduction, temperature)

        def source(rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
            stored = block(rows, columns)
            score(rows, stored)
            return stored, _row_scale(weights[rows], totals.tokens(rows))

        saved = take_gradients(head, work, blocks, source)
    else:
        kept = _empty_exponentials(work) if plan is Plan.KEEP else None
        step = forward_rows(work) if kept is None else max(work.N, 1)
        for rows in spans(work.N if work.V else 0, step):
            score(rows, kept)
        saved = [labels, packed] if kept is None else [labels, packed, kept]

    if work.V == 0:  # only ignored targets pass the check
        losses.zero_()
    loss = losses if reduction == "none" else losses.sum()
    return [loss / (labels >= 0).sum() if reduction == "mean" else loss, *saved]


@opaque(
    lambda x, w, b, t, cap, _, __, wanted, *rest: empty_gradients(Head(x, w, b, t, cap), wanted)
)
def cross_entropy_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    reduction: str,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    spent: bool,
    upstream: Tensor,
    saved: list[Tensor],
) -> list[Tensor]:
    """The wanted gradients. Only an eager, last backward is `spent`, and may overwrite `saved`."""
    head = Head(x, weight, bias, temperature, softcap)
    work, run = work_of(head, kernels, wanted, budget), launchers(kernels)
    if saved[0].is_floating_point():  # Plan.CHUNKS
        gradients = saved if spent else empty_gradients(head, wanted)
        for unit, gradient in zip(saved, gradients, strict=True):
            matrix = torch.atleast_2d(unit)
            run.scale_rows(matrix, upstream.expand(len(matrix)), torch.atleast_2d(gradient))
        return gradients

    labels, packed, *kept = saved
    totals = Totals(*packed)
    scale = _row_scale(_token_weights(labels, upstream, reduction, temperature), totals)
    if kept:
        return take_gradients(head, work, Blocks(work.N, work.V), lambda *_: (kept[0], scale))

    blocks = sweep_blocks(work)
    block = block_maker(work, blocks)
    # The scale goes into the block, where float16 has the range for it. What is left for the
    # products is to keep the NaNs of ignored tokens out.
    live = (scale != 0).to(scale.dtype)

    def source(rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        out, part = block(rows, columns), head.tokens(rows).words(columns)
        run.loss_gradient(part, labels[rows], totals.tokens(rows), scale[rows], out)
        return out, live[rows]

    return take_gradients(head, work, blocks, source)
