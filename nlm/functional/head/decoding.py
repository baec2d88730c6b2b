"""The likeliest classes, and sampling. Both read the weight once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.fallback.head.decoding import FEW_TOKENS
from nlm.fallback.head.logits import TILE
from nlm.functional.checks import (
    ArgumentError,
    ArgumentTypeError,
    check_values,
)
from nlm.functional.head import arguments, driver, sharded_decoding
from nlm.functional.head.head_op import OPS, HeadOp
from nlm.functional.head.memory import Needs
from nlm.functional.head.options import Inputs, Options
from nlm.functional.head.shards import Local, localise
from nlm.kernels.head.operands import (
    Randomness,
    Rows,
    aligned,
)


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
    inputs = Inputs(x, weight, bias)
    options = arguments.options_for("topk", temperature, softcap, memory_budget, k=k)
    if shard is None:
        results = driver.run(inputs, options)
    else:
        results = sharded_decoding.topk(Local(shard, inputs, options))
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
    options = arguments.options_for("sample", temperature or 1.0, softcap, memory_budget)
    if greedy:
        uniform = torch.full((N, 3), -1.0, dtype=acc_dtype(x.dtype), device=x.device)
    elif generator is None:  # the compiler takes no `generator`, not even None
        uniform = torch.rand((N, 3), dtype=acc_dtype(x.dtype), device=x.device)
    else:
        uniform = torch.rand((N, 3), dtype=acc_dtype(x.dtype), device=x.device, generator=generator)
    if not greedy:
        top_k, top_p = None if top_k == V else top_k, None if top_p == 1 else top_p
        options = options._replace(top_k=top_k, top_p=top_p, min_p=min_p or None)
    inputs = Inputs(x, weight, bias, uniform=uniform, temperatures=temperatures)
    if shard is None:
        results = driver.run(inputs, options)
    else:
        results = sharded_decoding.sample(Local(shard, inputs, options), _randomness(inputs))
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


def _randomness(inputs: Inputs) -> Randomness:
    uniform, temperatures = inputs.uniform, inputs.temperatures
    assert uniform is not None
    if temperatures is None:
        return Randomness(uniform, None)
    temperatures = temperatures.to(uniform.dtype)
    valid = (temperatures >= 0) & (temperatures < math.inf)
    check_values("temperature", temperatures, valid, "must be finite and at least 0")
    greedy = temperatures == 0
    return Randomness(uniform.masked_fill(greedy[:, None], -1), temperatures.masked_fill(greedy, 1))


class _Decoding(HeadOp):
    @classmethod
    def count_results(cls, options: Options) -> int:
        return 2

    def needs_for(self, k: int, copies: int) -> Needs:
        """For k chosen classes a token, and that many `copies` of its logits."""
        N, V = self.head.x.shape[0], self.head.weight.shape[0]
        subtiles = 0 if self.options.kernels else 4 * min(FEW_TOKENS * TILE, N * V)
        return Needs(per_row=24 * k, partials=5, tiles=5, unstored=copies, fixed=subtiles)

    def prepare(self) -> None:
        self.chunks: list[tuple[Tensor, Tensor]] = []

    def results(self) -> list[Tensor]:
        if len(self.chunks) == 1:
            return list(self.chunks[0])
        return list(map(torch.cat, zip(*self.chunks, strict=True))) or self.empty_results()


class TopKOp(_Decoding, name="topk"):
    saved_result = 1

    def needs(self) -> Needs:
        k = self.options.k
        return self.needs_for(k, copies=1)._replace(per_token=16 + 3 * k)  # results, until joined

    def forward(self, rows: Rows, store: list[Tensor]) -> None:
        if self.options.k:
            head, V = self.head.tokens(rows), self.work.V
            logits = self.empty(len(head.x), aligned(V))
            stats = self.launch.lse_forward(head, None, logits)
            self.chunks.append(self.launch.topk(logits[:, :V], stats, self.options.k))

    def empty_results(self) -> list[Tensor]:
        shape = (self.work.N, self.options.k)
        return [self.empty(*shape), self.empty(*shape, dtype=torch.int64)]

    def differentiable_form(self, saved_result: Tensor | None) -> HeadOp:
        options = self.options._replace(op="logprobs")
        return OPS[options.op](self.inputs._replace(ids=saved_result), options)


class SampleOp(_Decoding, name="sample"):
    """A pure function of `inputs.uniform`, so PyTorch's generators serve seeds and CUDA graphs."""

    @property
    def filters(self) -> bool:
        return (self.options.top_k, self.options.top_p, self.options.min_p) != (None, None, None)

    def needs(self) -> Needs:
        top_k = self.options.top_k
        copies = self.filters * (1 if self.options.kernels or top_k else 12)  # the fallback sorts
        return self.needs_for(top_k or 0, copies)

    def prepare(self) -> None:
        super().prepare()
        self.randomness = _randomness(self.inputs)

    def forward(self, rows: Rows, store: list[Tensor]) -> None:
        head, randomness, options = (
            self.head.tokens(rows),
            self.randomness.tokens(rows),
            self.options,
        )
        padded = self.empty(len(head.x), aligned(self.work.V)) if self.filters else None
        stats = self.launch.lse_forward(head, randomness, padded)
        if padded is not None:
            logits, ids = padded[:, : self.work.V], None
            if options.top_k:
                _, ids = self.launch.topk(logits, stats, options.top_k)
            self.launch.rejection_sample(
                logits, stats, randomness, ids, options.top_p, options.min_p
            )
        self.chunks.append((stats.tokens, stats.logprobs))

    def empty_results(self) -> list[Tensor]:
        return [self.empty(self.work.N, dtype=torch.int64), self.empty(self.work.N)]
