"""The shapes that are measured, their inputs, and the work that is timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

OPS = (
    "linear_cross_entropy",
    "linear_logprobs",
    "linear_kl_div",
    "linear_softmax",
    "linear_topk",
    "linear_sample",
    "rnn_step",
)
LOSS, LOGPROBS, KL, SOFTMAX, TOPK, SAMPLE, STEP = OPS
DECODING = (SOFTMAX, TOPK, SAMPLE)
SPREAD = 3.0  # of the logits. On flat ones, approximate peers skip most of their backward pass.

Tensors = dict[str, Tensor]
Forward = Callable[[], Any]  # gives a tensor, or a tuple of them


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
    every_option: bool = False  # both weights, smoothing, z-loss, a temperature and statistics
    top_k: int | None = None
    top_p: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        k = "k" if self.op == TOPK else "top_k"
        options = {"softcap": self.softcap, k: self.top_k, "top_p": self.top_p}
        if self.every_option:
            options |= dict(label_smoothing=0.1, z_loss=1e-4, temperature=0.9, return_stats=True)
        return {name: value for name, value in options.items() if value is not None}


def _step(B: int, H: int, dtype: str, backward: bool, graph: bool = False) -> Case:
    name = f"step-{B}x{H}" + "-train" * backward + "-graph" * graph
    return Case(name, STEP, B, H, H, dtype, backward, bias=True, graph=graph)


def _decode(name: str, op: str, N: int, graph: bool, **filters: Any) -> Case:
    name = f"{name}-{N}" + "-graph" * graph
    return Case(name, op, N, 2048, 151_936, backward=False, graph=graph, **filters)


# A run that is short of time takes them in this order.
GPU_CASES = (
    Case("llama3-8b", LOSS, 4096, 4096, 128_256),
    Case("gemma2-2b", LOSS, 8192, 2304, 256_000, softcap=30.0),
    Case("gpt2", LOSS, 16_384, 768, 50_257),
    Case("word-lm", LOSS, 8192, 256, 33_278, bias=True),
    Case("scoring", LOGPROBS, 8192, 4096, 151_936),
    Case("finetune", LOSS, 8192, 4096, 128_256, ignored=0.6),
    Case("llama3-8b-options", LOSS, 4096, 4096, 128_256, every_option=True),
    *(_decode("decode", SOFTMAX, N, graph=False) for N in (1, 16, 64)),
    *(_decode("sample", SAMPLE, N, graph=True) for N in (1, 16, 64)),
    *(_decode("topk", TOPK, N, graph=True, top_k=50) for N in (1, 16, 64)),
    *(_decode("nucleus", SAMPLE, N, graph=True, top_p=0.95) for N in (1, 16, 64)),
    _decode("sample", SAMPLE, 1, graph=False),
    *(
        _step(B, H, "bfloat16", backward, graph)
        for backward in (False, True)
        for B in (1, 64)
        for H in (256, 1024)
        for graph in (True, False)
    ),
    Case("finetune-frozen", LOSS, 8192, 4096, 128_256, ignored=0.6, frozen=True),
    Case("distil", KL, 4096, 2048, 128_256),
)

_CPU = Case("cpu", LOSS, 2048, 256, 32_000, "float32")
_CPU_DECODE = replace(_CPU, name="cpu-decode-16", op=SOFTMAX, rows=16, backward=False)
CPU_CASES = (
    _CPU,
    replace(_CPU, name="cpu-ignored", ignored=0.6),
    replace(_CPU, name="cpu-options", every_option=True),
    replace(_CPU, name="cpu-scoring", op=LOGPROBS, rows=16_384, width=50_257),
    replace(_CPU, name="cpu-distil", op=KL),
    _CPU_DECODE,
    replace(_CPU_DECODE, name="cpu-sample-16", op=SAMPLE),
    replace(_CPU_DECODE, name="cpu-topk-16", op=TOPK, top_k=50),
    _step(64, 256, "float32", backward=False),
    _step(64, 256, "float32", backward=True),
)
QUICK = {"cpu", "word-lm", "cpu-decode-16", "decode-1", "step-64x256", "step-64x256-graph"}


def select(cases: tuple[Case, ...], op: str | None, quick: bool = False) -> list[Case]:
    """The cases of `op`, or of all. An op without a quick case gives its first."""
    chosen = [case for case in cases if op in (None, case.op)]
    return ([case for case in chosen if case.name in QUICK] or chosen[:1]) if quick else chosen


def eager_cases(cases: tuple[Case, ...]) -> list[Case]:
    """Each case once, without its CUDA graph."""
    bare = (replace(case, name=case.name.removesuffix("-graph"), graph=False) for case in cases)
    return list(dict.fromkeys(bare))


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

    def uniform(size: int) -> Tensor:
        return torch.rand(size, generator=generator, device=device)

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
    if case.op == KL:  # the teacher is twice as wide
        tensors["teacher_input"] = normal(N, 2 * D, trained=False)
        tensors["teacher_weight"] = normal(V, 2 * D, scale=SPREAD / (2 * D) ** 0.5, trained=False)
    if case.op in (LOSS, LOGPROBS):
        dropped = uniform(N) < case.ignored
        ids = torch.randint(V, (N,), generator=generator, device=device)
        tensors["target" if case.op == LOSS else "index"] = ids.masked_fill(dropped, -100)
    if case.every_option:
        tensors |= {"weight": uniform(V) + 0.5, "token_weight": uniform(N) + 0.5}
    return tensors


def formula(module: object, case: Case) -> Callable[..., Any]:
    """`module`'s function for a case. Scoring uses only the log-probabilities and the entropy."""
    function, options = getattr(module, case.op), case.options
    if case.op == LOGPROBS:
        return lambda **tensors: function(**tensors, **options)[:2]
    return lambda **tensors: function(**tensors, **options)


def stepper(forward: Forward, tensors: Tensors) -> Callable[[], list[Tensor]]:
    """Forward, and backward from its first output. Gives the outputs, and then the gradients."""
    trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
    upstream: list[Tensor] = []

    def step() -> list[Tensor]:
        result = forward()
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if not trained:
            return outputs
        if not upstream:
            upstream.append(torch.ones_like(outputs[0]))
        gradients = torch.autograd.grad(outputs[0], trained, upstream)
        return [*(output.detach() for output in outputs), *gradients]

    return step
