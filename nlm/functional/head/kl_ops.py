"""The registered ops behind `linear_kl_div`.

Both heads' logits are stored wide, a block at a time: a close student differs from its teacher by
less than 16 bits can hold.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import UPCAST_BYTES, acc_dtype, spans
from nlm.fallback.head.decoding import FEW_TOKENS
from nlm.fallback.head.logits import TILE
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
from nlm.functional.head.loss_terms import Shares
from nlm.functional.head.plan import (
    Blocks,
    Needs,
    Plan,
    Work,
    choose_plan,
    chunk_rows,
    forward_rows,
    sweep_blocks,
    work_of,
)
from nlm.functional.wiring import opaque
from nlm.kernels.head.operands import Head, KLOperand, Rows
from nlm.kernels.runtime.events import listeners, tell


def _work(
    student: Head, teacher_x: Tensor, kernels: bool, wanted: list[bool], budget: int | None
) -> Work:
    fixed = 0
    if not kernels:
        fixed = min(FEW_TOKENS * TILE, student.x.shape[0] * student.weight.shape[0])
        fixed += UPCAST_BYTES // 4 * (teacher_x.dtype != student.x.dtype)
    needs = Needs(24, teacher_x.shape[1], partials=4, tiles=4, spares=2, unstored=2, fixed=fixed)
    return work_of(student, kernels, wanted, budget, needs)


def _plan(work: Work, scalar: bool, held: int) -> tuple[Plan, bool]:
    """The plan, and whether one chunk holds all. There is nothing as small as G to keep."""
    plan = choose_plan(work, scalar, held)
    if plan is not Plan.KEEP:
        return plan, False
    whole = bool(scalar and work.kept_bytes() + held <= work.limit())
    plan = Plan.CHUNKS if whole else Plan.RECOMPUTE
    if listeners:
        tell(plan)
    return plan, whole


def _fake_forward(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    temperature, softcap, kernels, wanted, budget, teacher_x = rest[:6]
    skip, reduction = rest[-4:-2]
    head = Head(x, weight, bias, temperature, softcap)
    work = _work(head, teacher_x, kernels, wanted, budget)
    work = selection.planned(work, selection.EVERY_TOKEN, skip and rest[-1] is not None, True)
    plan, _ = _plan(work, reduction != "none", held_bytes(head, wanted, traced=True))
    result = x.new_empty((work.N,) if reduction == "none" else (), dtype=acc_dtype(x.dtype))
    if plan is Plan.RECOMPUTE:
        return [result, x.new_empty(work.N, dtype=torch.int64), result.new_empty(6, work.N)]
    return [result, *empty_gradients(head, wanted)]


def _scorer(
    heads: list[Head], work: Work, blocks: Blocks
) -> Callable[[slice, Rows, slice], list[KLOperand]]:
    """Scores a block of both heads into buffers that it reuses. The normalisers are the block's."""
    buffers = [block_maker(work, blocks, acc_dtype(work.dtype)) for _ in heads]

    def sides(span: slice, rows: Rows, columns: slice) -> list[KLOperand]:
        found = []
        for head, buffer in zip(heads, buffers, strict=True):
            part, logits = head.tokens(rows).vocab_slice(columns), buffer(span, columns)
            lse_forward = launchers(work.kernels).lse_forward(part, None, logits)
            logits = logits[:, : len(part.weight)]
            found.append(
                KLOperand(logits, head.logit_scale, lse_forward.shift, lse_forward.log_total)
            )
        return found

    return sides


@opaque(_fake_forward)
def kl_div_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    teacher_softcap: float | None,
    beta: float,
    skip: bool,
    reduction: str,
    traced: bool,
    token_weight: Tensor | None,
) -> list[Tensor]:
    """The result, then what backward needs.

    For Plan.CHUNKS that is the gradients for an upstream of 1. For Plan.RECOMPUTE it is the list
    of tokens and, for each token, both heads' normalisers, the centre and the scale.
    """
    head = Head(x, weight, bias, temperature, softcap, no_budget=budget is None)
    heads = [
        head,
        Head(
            teacher_x,
            teacher_weight,
            teacher_bias,
            temperature,
            teacher_softcap,
            no_budget=budget is None,
        ),
    ]
    batch, run = _work(head, teacher_x, kernels, wanted, budget), launchers(kernels)
    packed = x.new_zeros((6, batch.N), dtype=acc_dtype(x.dtype))
    values = torch.zeros_like(packed[0])
    weights = torch.ones_like(values) if token_weight is None else token_weight.to(values.dtype)
    shares, skip = Shares.of(weights, reduction), skip and token_weight is not None
    packed[5] = (shares.at(slice(None)) / temperature).where(weights != 0, 0)
    tokens, held = selection.select(weights != 0, batch, skip), held_bytes(head, wanted, traced)
    plan, whole = _plan(selection.planned(batch, tokens, skip, traced), reduction != "none", held)
    work = tokens.narrow(batch)
    if plan is Plan.RECOMPUTE:
        sweep_blocks(work)  # a budget too small for backward is refused now, not then
    size = (
        work.N if whole else chunk_rows(work, held) if plan is Plan.CHUNKS else forward_rows(work)
    )
    blocks = Blocks(max(min(size, work.N), 1), work.V)
    scorer = _scorer(heads, work, blocks)

    def compare(span: slice) -> tuple[KLOperand, KLOperand, Tensor]:
        rows = tokens.at(span)
        student, teacher = scorer(span, rows, slice(0, work.V))
        values[rows], centres = run.divergences(student, teacher, beta)
        if plan is Plan.RECOMPUTE:
            packed[:5, rows] = torch.stack([*student[2:], *teacher[2:], centres])
        return student, teacher, centres

    if plan is Plan.CHUNKS:
        block = block_maker(work, blocks)

        def source(span: slice, columns: slice) -> tuple[Tensor, Tensor]:
            student, teacher, centres = compare(span)
            out, scale = block(span, columns), packed[5][tokens.at(span)]
            run.divergence_gradient(student, teacher, beta, softcap, centres, scale, out)
            return out, (scale != 0).to(scale.dtype)

        saved = take_gradients(head, work, blocks, source, tokens)
    else:
        for span in spans(work.N if work.V else 0, blocks.rows):
            compare(span)
        saved = [selection.save(tokens, batch, traced), packed] if any(wanted) else []
    return [shares.reduce(values, reduction), *saved]


@opaque(gradients_like)
def kl_div_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    teacher_softcap: float | None,
    beta: float,
    skip: bool,
    inplace: bool,
    upstream: Tensor,
    saved: list[Tensor],
) -> list[Tensor]:
    if saved[0].is_floating_point():  # Plan.CHUNKS
        return scale_gradients(saved, upstream, kernels, inplace)
    head = Head(x, weight, bias, temperature, softcap, no_budget=budget is None)
    heads = [
        head,
        Head(
            teacher_x,
            teacher_weight,
            teacher_bias,
            temperature,
            teacher_softcap,
            no_budget=budget is None,
        ),
    ]
    (order, packed), batch = saved, _work(head, teacher_x, kernels, wanted, budget)
    tokens = selection.restore(order, batch, skip)
    work, scales = tokens.narrow(batch), torch.where(packed[5] == 0, 0, packed[5] * upstream)
    blocks = sweep_blocks(work)
    scorer, block = _scorer(heads, work, blocks), block_maker(work, blocks)

    def source(span: slice, columns: slice) -> tuple[Tensor, Tensor]:
        rows, out = tokens.at(span), block(span, columns)
        numbers, scale = [each[rows] for each in packed[:5]], scales[rows]
        student, teacher = scorer(span, rows, columns)
        student = student._replace(shift=numbers[0], log_total=numbers[1])
        teacher = teacher._replace(shift=numbers[2], log_total=numbers[3])
        launchers(kernels).divergence_gradient(
            student, teacher, beta, softcap, numbers[4], scale, out
        )
        return out, (scale != 0).to(scale.dtype)

    return take_gradients(head, work, blocks, source, tokens)
