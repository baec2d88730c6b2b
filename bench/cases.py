"""The shapes that are measured, and their inputs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

LOSS, SOFTMAX, STEP = OPS = ("linear_cross_entropy", "linear_softmax", "rnn_step")
SPREAD = 3.0  # of the logits. On flat ones, approximate peers skip most of their backward pass.

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    rows: int  # N tokens, or B sequences
    features: int  # D
    width: int  # V words, or H hidden units
    dtype: str = "bfloat16"
    backward: bool = True
    bias: bool = False
    softcap: float | None = None
    ignored: float = 0.0  # the share of targets
    frozen: bool = False  # the weight takes no gradient
    graph: bool = False  # time replays of a CUDA graph, which leaves the host's work out

    @property
    def options(self) -> dict[str, Any]:
        return {} if self.softcap is None else {"softcap": self.softcap}


def _step(B: int, H: int, dtype: str, backward: bool, graph: bool = False) -> Case:
    name = f"step-{B}x{H}" + "-train" * backward + "-graph" * graph
    return Case(name, STEP, B, H, H, dtype, backward, bias=True, graph=graph)


GPU_CASES = (
    Case("llama3-8b", LOSS, 4096, 4096, 128_256),
    Case("gemma2-2b", LOSS, 8192, 2304, 256_000, softcap=30.0),
    Case("gpt2", LOSS, 16_384, 768, 50_257),
    Case("word-lm", LOSS, 8192, 256, 33_278, bias=True),
    *(Case(f"decode-{N}", SOFTMAX, N, 2048, 151_936, backward=False) for N in (1, 16, 64)),
    *(
        _step(B, H, "bfloat16", backward, graph)
        for backward in (False, True)
        for B in (1, 64)
        for H in (256, 1024)
        for graph in (True, False)
    ),
    Case("finetune", LOSS, 8192, 4096, 128_256, ignored=0.6),
    Case("finetune-frozen", LOSS, 8192, 4096, 128_256, ignored=0.6, frozen=True),
)

CPU_CASES = (
    Case("cpu", LOSS, 2048, 256, 32_000, "float32"),
    Case("cpu-decode-16", SOFTMAX, 16, 256, 32_000, "float32", backward=False),
    _step(64, 256, "float32", backward=False),
    _step(64, 256, "float32", backward=True),
)


def select(cases: tuple[Case, ...], op: str | None) -> list[Case]:
    return [case for case in cases if op in (None, case.op)]


def shrink(case: Case) -> Case:
    """The same options and the same class of tile, at a size that the interpreter can run."""
    return replace(case, rows=min(case.rows, 66), features=32, width=32 if case.op == STEP else 136)


def make_tensors(case: Case, device: torch.device) -> Tensors:
    """The op's arguments by name. The same case always gives the same values."""
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    N, D, V = case.rows, case.features, case.width

    def normal(*shape: int, scale: float = 1.0, trained: bool = True) -> Tensor:
        values = torch.randn(shape, generator=generator, device=device).mul_(scale)
        return values.to(getattr(torch, case.dtype)).requires_grad_(trained and case.backward)

    tensors = {"input": normal(N, D)}
    if case.op == STEP:
        scale = (D + V) ** -0.5
        tensors |= {"hx": normal(N, V), "weight_ih": normal(V, D, scale=scale)}
        tensors["weight_hh"] = normal(V, V, scale=scale)
        return tensors | {
            name: normal(V, scale=0.1) for name in ("bias_ih", "bias_hh") if case.bias
        }
    tensors["linear_weight"] = normal(V, D, scale=SPREAD / D**0.5, trained=not case.frozen)
    if case.bias:
        tensors["linear_bias"] = normal(V)
    if case.op == LOSS:
        dropped = torch.rand(N, generator=generator, device=device) < case.ignored
        target = torch.randint(V, (N,), generator=generator, device=device)
        tensors["target"] = target.masked_fill(dropped, -100)
    return tensors
