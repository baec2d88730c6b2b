"""Who is measured. A contender makes, from a case and its tensors, a closure that runs forward."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from nlm import RNNCell, functional
from nlm.bench import peers
from nlm.bench.cases import (
    DECODING,
    KL,
    LOGPROBS,
    LOSS,
    STEP,
    Case,
    Forward,
    Tensors,
    formula,
    stepper,
)
from nlm.reference import plain

Contender = Callable[[Case, Tensors], Forward]

OURS, EAGER, COMPILED = "nlm", "PyTorch", "torch.compile"
# These do other work than the case's, backward included, so their results are not checked.
FLOOR, NO_OPTIONS, NONE_IGNORED = YARDSTICKS = ("floor", "nlm, no options", "nlm, none ignored")
CPU_LOGITS = 2**30  # bytes. PyTorch holds several copies, and a CPU swaps where a GPU would raise.


def ours(case: Case, tensors: Tensors) -> Forward:
    if case.op == STEP:
        return _cell(RNNCell, case, tensors)
    return functools.partial(formula(functional, case), **tensors)


def eager(case: Case, tensors: Tensors) -> Forward:
    if case.op == STEP:
        return _cell(torch.nn.RNNCell, case, tensors)
    _refuse_large_logits(case, tensors)
    return functools.partial(formula(plain, case), **tensors)


def _cell(kind: Callable[..., torch.nn.Module], case: Case, tensors: Tensors) -> Forward:
    cell = kind(case.features, case.width, case.bias, device="meta")
    for name in list(cell.state_dict()):
        cell._parameters[name] = tensors[name]  # type: ignore[assignment]
    return functools.partial(cell, tensors["input"], tensors["hx"])


def _refuse_large_logits(case: Case, tensors: Tensors) -> None:
    size = case.rows * case.width * tensors["input"].itemsize
    if tensors["input"].is_cpu and size > CPU_LOGITS:
        raise MemoryError(f"not tried, with {size / 2**30:.1f} GiB of logits")


def compiled(case: Case, tensors: Tensors) -> Forward:
    _refuse_large_logits(case, tensors)
    torch.compiler.reset()  # or later cases would pass the recompile limit, and run eagerly
    function = torch.compile(formula(plain, case), dynamic=False, fullgraph=True)
    return functools.partial(function, **tensors)


def bare_products(case: Case, tensors: Tensors) -> Forward:
    """The products of a training step alone, on a vocabulary trimmed to an aligned size."""
    _refuse_large_logits(case, tensors)
    x, weight = tensors["input"].detach(), tensors["linear_weight"].detach()
    weight = weight[: case.width // 64 * 64]
    logits, dx, dw = x.new_empty(len(x), len(weight)), torch.empty_like(x), torch.empty_like(weight)

    def products() -> Tensor:
        torch.mm(x, weight.T, out=logits)
        if not case.frozen:
            torch.mm(logits.T, x, out=dw)
        return torch.mm(logits, weight, out=dx)

    return products


def one_read(case: Case, tensors: Tensors) -> Forward:
    """As many bytes as one read of the weight: a copy of one half of it."""
    half = tensors["linear_weight"].detach()[: case.width // 2]
    return functools.partial(torch.empty_like(half).copy_, half)


def no_options(case: Case, tensors: Tensors) -> Forward:
    bare = {name: t for name, t in tensors.items() if name not in ("weight", "token_weight")}
    return stepper(ours(replace(case, every_option=False), bare), bare)


def none_ignored(case: Case, tensors: Tensors) -> Forward:
    full = tensors | {"target": tensors["target"].clamp(min=0)}
    return stepper(ours(case, full), full)


GPU_PEERS: dict[str, dict[str, Contender]] = {
    LOSS: {
        "Liger": peers.liger,
        "Liger, large chunks": functools.partial(peers.liger, chunk_mem_const=16),
        "Liger, large chunks, float32 sums": functools.partial(
            peers.liger, chunk_mem_const=16, accum_dtype=torch.float32
        ),
        "CCE, exact": functools.partial(peers.cce, filter_eps=None),
        "CCE, approximate": peers.cce,
        "FLA": peers.fla,
        "FLA, 16-bit sums": functools.partial(peers.fla, accumulate_grad_in_fp32=False),
        "quack": peers.quack,
    },
    LOGPROBS: {
        "TRL": functools.partial(peers.trl_logprobs, words=32_768),
        "TRL, small chunks": functools.partial(peers.trl_logprobs, words=8192),
    },
    KL: {"TRL": peers.trl_divergence},
}


def contenders_for(case: Case, others: bool, gpu: bool) -> dict[str, Contender]:
    """Eager PyTorch comes first, because its error sets the bound on ours."""
    chosen: dict[str, Contender] = {EAGER: eager, OURS: ours}
    if others and case.op != STEP:
        chosen[COMPILED] = compiled
    if others and not case.every_option:  # no peer has them all
        if case.op == LOSS:
            chosen["PyTorch, chunked"] = peers.torch_chunked
        chosen |= GPU_PEERS.get(case.op, {}) if gpu else {}
    if case.every_option:
        chosen[NO_OPTIONS] = no_options
    if case.ignored:
        chosen[NONE_IGNORED] = none_ignored
    if case.op in (LOSS, LOGPROBS, *DECODING):
        chosen[FLOOR] = one_read if case.op in DECODING else bare_products
    return chosen
