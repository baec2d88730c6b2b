"""Softmax and log-softmax of a linear layer's logits."""

from typing import Any

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype, gemm, spans
from nlm.functional.head.arguments import (
    WAY_OUT,
    Settings,
    backward_settings,
    launchers,
    operands,
    settings,
)
from nlm.functional.head.gradients import block_maker, gradients_like, take_gradients
from nlm.functional.head.plan import Needs, Work, forward_rows, sweep_blocks, work_of
from nlm.functional.wiring import opaque, save_for_backward, saved_tensors, spread
from nlm.kernels.head.operands import Head


def linear_softmax(
    input: Tensor,
    linear_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | str | None = None,
) -> Tensor:
    """Probabilities over the vocabulary: softmax(logits), where

        logits = softcap * tanh((input @ linear_weight.T + linear_bias) / softcap) / temperature

    and a `softcap` of None leaves the tanh out. `input` is (..., D), `linear_weight` (V, D) and
    `linear_bias` (V,). The result is (..., V), in the operands' dtype or autocast's.
    `memory_budget` bounds the working memory, in bytes or as a size such as "512MiB".

    >>> linear_softmax(torch.ones(2), torch.ones(4, 2))
    tensor([0.2500, 0.2500, 0.2500, 0.2500])
    """
    return _apply(input, linear_weight, linear_bias, temperature, softcap, memory_budget, False)


def linear_log_softmax(
    input: Tensor,
    linear_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | str | None = None,
) -> Tensor:
    """The logarithm of `linear_softmax`, with the same arguments, shapes and dtypes.

    >>> linear_log_softmax(torch.ones(2), torch.ones(2, 2))
    tensor([-0.6931, -0.6931])
    """
    return _apply(input, linear_weight, linear_bias, temperature, softcap, memory_budget, True)


def _apply(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    memory_budget: int | str | None,
    log: bool,
) -> Tensor:
    name = "linear_log_softmax" if log else "linear_softmax"
    x, weight, bias = operands(name, input, linear_weight, linear_bias)
    shared = settings(x, weight, bias, temperature, softcap, memory_budget)
    output = _Softmax.apply(x, weight, bias, shared, log)
    return output.view(*input.shape[:-1], weight.shape[0])


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shared: Settings, log: bool
    ) -> Tensor:
        ctx.shared, ctx.log = shared, log
        output = softmax_forward(x, weight, bias, *shared, log)
        save_for_backward(ctx, shared[2], x, weight, bias, output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        name = "linear_log_softmax" if ctx.log else "linear_softmax"
        x, weight, bias, output = saved_tensors(ctx, name, WAY_OUT, upstream)
        gradients = softmax_backward(
            x, weight, bias, *backward_settings(ctx), ctx.log, output, upstream
        )
        return *spread(gradients, ctx.shared[3]), None, None


def _work(head: Head, kernels: bool, wanted: list[bool], budget: int | None) -> Work:
    # The matmuls under a cap, and in the fallback the slope and a wide copy.
    capped, narrow = head.softcap is not None, head.x.dtype != acc_dtype(head.x.dtype)
    spares = capped if kernels else 2 * capped + narrow
    return work_of(head, kernels, wanted, budget, Needs(spares=spares, unstored=2 * (not kernels)))


@opaque(lambda x, weight, *rest: x.new_empty(x.shape[0], weight.shape[0]))
def softmax_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    log: bool,
) -> Tensor:
    head = Head(x, weight, bias, temperature, softcap, no_budget=budget is None)
    work = _work(head, kernels, wanted, budget)
    if any(wanted):
        sweep_blocks(work)  # a budget too small for backward is refused now, not then
    output = torch.empty((work.N, work.V), dtype=x.dtype, device=x.device)
    for rows in spans(work.N if work.V else 0, forward_rows(work)):
        launchers(kernels).softmax(head.tokens(rows), output[rows], log)
    return output


@opaque(gradients_like)
def softmax_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    log: bool,
    output: Tensor,
    upstream: Tensor,
) -> list[Tensor]:
    head = Head(x, weight, bias, temperature, softcap, no_budget=budget is None)
    work, run = _work(head, kernels, wanted, budget), launchers(kernels)
    totals = torch.empty(work.N, dtype=acc_dtype(x.dtype), device=x.device)
    for rows in spans(work.N, forward_rows(work)):
        totals[rows] = run.upstream_totals(output[rows], upstream[rows], log)
    blocks = sweep_blocks(work)
    block, ones = block_maker(work, blocks), torch.ones_like(totals)

    def source(rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
        out, part = block(rows, columns), head.tokens(rows).vocab_slice(columns)
        y, g, products = output[rows, columns], upstream[rows, columns], None
        if softcap is not None:  # the rounded output says too little about the cap's slope
            products = torch.empty(y.shape, dtype=totals.dtype, device=x.device)
            gemm(part.x, part.weight.T, products)
        run.softmax_gradient(part, y, g, totals[rows], products, out, log)
        return out, ones[rows]

    return take_gradients(head, work, blocks, source)
