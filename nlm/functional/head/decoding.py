"""The likeliest classes, and sampling. Both read the weight once."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype, spans
from nlm.fallback.head.decoding import FEW_TOKENS
from nlm.fallback.head.logits import TILE
from nlm.functional.checks import ArgumentError, ArgumentTypeError, check_values
from nlm.functional.head import arguments, sharded_decoding
from nlm.functional.head.arguments import WAY_OUT, Settings, launchers
from nlm.functional.head.logprobs import logprobs_backward, logprobs_forward, logprobs_work
from nlm.functional.head.plan import Needs, Work, check_budget, forward_rows, work_of
from nlm.functional.head.shards import Local, localise
from nlm.functional.wiring import opaque, save_for_backward, saved_tensors, spread, traced
from nlm.kernels.head.operands import Head, Randomness, aligned


class TopK(NamedTuple):
    logprobs: Tensor
    indices: Tensor


class Sample(NamedTuple):
    tokens: Tensor
    logprobs: Tensor


def linear_topk(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    memory_budget: int | str | None = None,
) -> TopK:
    """`log_softmax(logits).topk(k)`, where the logits are as in `linear_softmax`.

    For an `input` of (..., D), `.logprobs` and `.indices` are (..., k), the likeliest word first.
    `.logprobs` is differentiable, and in float32 (float64 for float64 operands).

    >>> linear_topk(torch.ones(1), torch.tensor([[0.0], [2.0], [1.0]]), 2)
    TopK(logprobs=tensor([-0.4076, -1.4076]), indices=tensor([1, 2]))
    """
    shard, (input, linear_weight, linear_bias) = localise(input, linear_weight, linear_bias)
    x, weight, bias = arguments.operands("linear_topk", input, linear_weight, linear_bias)
    k = _count("k", k, 0, shard.V if shard else weight.shape[0])
    shared = arguments.settings(x, weight, bias, temperature, softcap, memory_budget)
    if shard is not None:
        head = Local(shard, x, weight, bias, temperature, softcap, memory_budget)
        results = sharded_decoding.topk(head, linear_topk, k)
    elif any(shared[3]):
        results = _TopK.apply(x, weight, bias, shared, k)
    else:
        results = topk_forward(x, weight, bias, *shared, k)
    return TopK(*(values.view(*input.shape[:-1], k) for values in results))


def linear_sample(
    input: Tensor,
    linear_weight: Tensor,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    generator: torch.Generator | None = None,
    linear_bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    memory_budget: int | str | None = None,
) -> Sample:
    """Draw one word for each token from `softmax(logits)`, the logits being `linear_softmax`'s.

    For an `input` of (..., D), `temperature` is a number or a tensor of (...), and 0 takes the
    likeliest word. The filters apply in turn: the `top_k` likeliest words, the fewest of those
    that hold `top_p` of their probability, and those at least `min_p` as likely as the first.

    `.tokens` and `.logprobs` are (...), and have no gradient. The log-probabilities are those
    before the filters, and at a temperature of 1 for a greedy token. A token whose logits hold a
    NaN, or whose words are all banned, gives -1 and NaN.

    >>> linear_sample(torch.ones(1), torch.tensor([[0.0], [2.0], [1.0]]), top_p=0.5)
    Sample(tokens=tensor(1), logprobs=tensor(-0.4076))
    """
    shard, (input, linear_weight, linear_bias) = localise(input, linear_weight, linear_bias)
    x, weight, bias = arguments.operands("linear_sample", input, linear_weight, linear_bias)
    x, weight, bias = x.detach(), weight.detach(), None if bias is None else bias.detach()
    (N, _), V, shape = x.shape, shard.V if shard else weight.shape[0], input.shape[:-1]
    if V == 0:
        raise ArgumentError(
            f"linear_weight has shape {tuple(weight.shape)}, and needs a word to draw"
        )
    top_k = None if top_k is None else _count("top_k", top_k, 1, V)
    top_p = None if top_p is None else arguments.number("top_p", top_p, 0, 1)
    min_p = None if min_p is None else arguments.number("min_p", min_p, 0, 1)
    if generator is not None:
        _check_generator(generator, x)
    temperatures = None
    if isinstance(temperature, Tensor):
        each = (
            temperature.detach().expand(shape) if temperature.dim() == 0 else temperature.detach()
        )
        temperatures = arguments.constant("temperature", each, shape, "input's tokens", x)
        temperature = 1.0
    greedy = arguments.number("temperature", temperature, 0) == 0
    shared = arguments.settings(x, weight, bias, temperature or 1.0, softcap, memory_budget)
    if greedy:
        uniform = torch.full((N, 3), -1.0, dtype=acc_dtype(x.dtype), device=x.device)
    elif generator is None:  # the compiler takes no `generator`, not even None
        uniform = torch.rand((N, 3), dtype=acc_dtype(x.dtype), device=x.device)
    else:
        uniform = torch.rand((N, 3), dtype=acc_dtype(x.dtype), device=x.device, generator=generator)
    filters = (None if top_k == V else top_k, None if top_p == 1 else top_p, min_p or None)
    filters = (None, None, None) if greedy else filters
    if shard is not None:
        randomness = _draws(uniform, temperatures)
        results = sharded_decoding.sample(shard, x, weight, bias, shared, randomness, *filters)
    else:
        results = sample_forward(x, weight, bias, *shared, uniform, temperatures, *filters)
    return Sample(*(values.view(shape) for values in results))


def _check_generator(generator: object, x: Tensor) -> None:
    if not isinstance(generator, torch.Generator):
        raise ArgumentTypeError(
            f"generator is a {type(generator).__name__}, and must be a torch.Generator"
        )
    if generator.device.type != x.device.type and not x.is_meta:
        raise ArgumentError(f"generator is on {generator.device}, and needs {x.device} like input")


def _count(name: str, value: int, least: int, V: int) -> int:
    value = arguments.integer(name, value)
    if not least <= value <= V:
        raise ArgumentError(f"{name} is {value}, and must be from {least} to the vocabulary's {V}")
    return value


class _TopK(torch.autograd.Function):
    """Backward logits the chosen classes again, so that a forward that has none pays nothing."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shared: Settings, k: int
    ) -> tuple[Tensor, ...]:
        ctx.shared = shared
        logprobs, indices = topk_forward(x, weight, bias, *shared, k)
        save_for_backward(ctx, shared[2], x, weight, bias, indices)
        ctx.mark_non_differentiable(indices)
        return logprobs, indices

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, indices = saved_tensors(ctx, "linear_topk", WAY_OUT, upstream)
        head = (x, weight, bias, *arguments.backward_settings(ctx))
        saved = logprobs_forward(*head, False, traced(), indices, -100)[4:]
        zeros = upstream.new_zeros(x.shape[0])
        gradients = logprobs_backward(*head, False, not traced(), [upstream, zeros, zeros], saved)
        return *spread(gradients, ctx.shared[3]), None, None


def _work(head: Head, kernels: bool, budget: int | None, k: int, copies: int) -> Work:
    """For k chosen classes a token, and that many `copies` of its logits."""
    subtiles = 0 if kernels else 4 * min(FEW_TOKENS * TILE, len(head.x) * len(head.weight))
    needs = Needs(per_row=24 * k, partials=5, tiles=5, unstored=copies, fixed=subtiles)
    return work_of(head, kernels, [False] * 3, budget, needs)


def _empty_scores(work: Work, rows: slice) -> Tensor:
    shape = (rows.stop - rows.start, aligned(work.V))
    return torch.empty(shape, dtype=acc_dtype(work.dtype), device=work.device)


def _joined(chunks: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return list(chunks[0]) if len(chunks) == 1 else list(map(torch.cat, zip(*chunks, strict=True)))


def _empty_topk(x: Tensor, *rest: Any) -> list[Tensor]:
    return [
        x.new_empty(x.shape[0], rest[-1], dtype=dtype)
        for dtype in (acc_dtype(x.dtype), torch.int64)
    ]


@opaque(_empty_topk)
def topk_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    k: int,
) -> list[Tensor]:
    head, run = (
        Head(x, weight, bias, temperature, softcap, no_budget=budget is None),
        launchers(kernels),
    )
    work = _work(head, kernels, budget, k, copies=1)
    work = work._replace(needs=work.needs._replace(per_token=16 + 3 * k))  # results, until joined
    if budget is not None and any(wanted):
        check_budget(work, logprobs_work(head, kernels, wanted, budget, k))

    def chunk(rows: slice) -> tuple[Tensor, Tensor]:
        logits = _empty_scores(work, rows)
        found = run.lse_forward(head.tokens(rows), None, logits)
        return run.topk(logits[:, : work.V], found, k)

    if not (work.N and k):
        return _empty_topk(x, k)
    return _joined([chunk(rows) for rows in spans(work.N, forward_rows(work))])


def _empty_sample(x: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape[0], dtype=dtype) for dtype in (torch.int64, acc_dtype(x.dtype))]


def _draws(uniform: Tensor, temperatures: Tensor | None) -> Randomness:
    if temperatures is None:
        return Randomness(uniform, None)
    temperatures = temperatures.to(uniform.dtype)
    valid = (temperatures >= 0) & (temperatures < math.inf)
    check_values("temperature", temperatures, valid, "must be finite and at least 0")
    greedy = temperatures == 0
    return Randomness(uniform.masked_fill(greedy[:, None], -1), temperatures.masked_fill(greedy, 1))


@opaque(_empty_sample)
def sample_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
    kernels: bool,
    wanted: list[bool],
    budget: int | None,
    uniform: Tensor,
    temperatures: Tensor | None,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
) -> list[Tensor]:
    """A pure function of `uniform`, so PyTorch's generators serve seeds and CUDA graphs."""
    head, run = (
        Head(x, weight, bias, temperature, softcap, no_budget=budget is None),
        launchers(kernels),
    )
    filtered = (top_k, top_p, min_p) != (None, None, None)
    copies = filtered * (1 if kernels or top_k else 12)  # the fallback sorts
    work = _work(head, kernels, budget, top_k or 0, copies)
    uniform, temperatures = _draws(uniform, temperatures)

    def chunk(rows: slice) -> tuple[Tensor, Tensor]:
        randomness = Randomness(uniform[rows], None if temperatures is None else temperatures[rows])
        padded = _empty_scores(work, rows) if filtered else None
        found = run.lse_forward(head.tokens(rows), randomness, padded)
        if padded is not None:
            logits = padded[:, : work.V]
            ids = run.topk(logits, found, top_k)[1] if top_k else None
            run.rejection_sample(logits, found, randomness, ids, top_p, min_p)
        return found.tokens, found.logprobs

    if not work.N:
        return _empty_sample(x)
    return _joined([chunk(rows) for rows in spans(work.N, forward_rows(work))])
