"""The likeliest classes, from one read of the weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from nlm.fallback.head.decoding import FEW_TOKENS
from nlm.fallback.head.logits import TILE
from nlm.functional.checks import (
    ArgumentError,
)
from nlm.functional.head import arguments, driver, sharded_decoding
from nlm.functional.head.head_op import OPS, HeadOp
from nlm.functional.head.memory import Needs
from nlm.functional.head.options import Inputs, Options
from nlm.functional.head.shards import Local, localise
from nlm.kernels.head.operands import (
    Rows,
    aligned,
)


class TopK(NamedTuple):
    logprobs: Tensor
    indices: Tensor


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

    For an `input` of (..., D), `.logprobs` and `.indices` are (..., k), the likeliest class first.
    `.logprobs` is differentiable, and in float32 (float64 for float64 operands).

    >>> linear_topk(torch.ones(1), torch.tensor([[0.0], [2.0], [1.0]]), 2)
    TopK(logprobs=tensor([-0.4076, -1.4076]), indices=tensor([1, 2]))
    """
    shard, (input, linear_weight, linear_bias) = localise(input, linear_weight, linear_bias)
    x, weight, bias = arguments.operands("linear_topk", input, linear_weight, linear_bias)
    k = count_of_classes("k", k, 0, shard.V if shard else weight.shape[0])
    inputs = Inputs(x, weight, bias)
    options = arguments.options_for("topk", temperature, softcap, memory_budget, k=k)
    if shard is None:
        results = driver.run(inputs, options)
    else:
        results = sharded_decoding.topk(Local(shard, inputs, options))
    return TopK(*(values.view(*input.shape[:-1], k) for values in results))


def count_of_classes(name: str, value: int, least: int, V: int) -> int:
    value = arguments.integer(name, value)
    if not least <= value <= V:
        raise ArgumentError(f"{name} is {value}, and must be from {least} to the vocabulary's {V}")
    return value


class DecodingOp(HeadOp):
    @classmethod
    def count_results(cls, options: Options) -> int:
        return 2

    def exact_top(self) -> int | None:
        if any(self.options.wanted) or self.inputs.top_ks is not None:
            return None
        return max(self.options.k, self.options.top_k or 0, 16)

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


class TopKOp(DecodingOp, name="topk"):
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
        options = self.options._replace(op="logprobs", batch_invariant=True)
        return OPS[options.op](self.inputs._replace(ids=saved_result), options)
