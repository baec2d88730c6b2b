"""Who is measured. A contender makes, from a case and its tensors, a closure that runs forward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm import RNNCell, functional
from nlm.bench.cases import LOSS, SOFTMAX, STEP, Case, Tensors
from nlm.reference import plain

Forward = Callable[[], Tensor]
Contender = Callable[[Case, Tensors], Forward]

OURS, EAGER, COMPILED, FLOOR = "nlm", "PyTorch", "torch.compile", "floor"


def ours(case: Case, tensors: Tensors) -> Forward:
    if case.op == STEP:
        return _cell(RNNCell, case, tensors)
    return functools.partial(getattr(functional, case.op), **tensors, **case.options)


def eager(case: Case, tensors: Tensors) -> Forward:
    if case.op == STEP:
        return _cell(torch.nn.RNNCell, case, tensors)
    return functools.partial(getattr(plain, case.op), **tensors, **case.options)


def _cell(kind: Callable[..., torch.nn.Module], case: Case, tensors: Tensors) -> Forward:
    cell = kind(case.features, case.width, case.bias, device="meta")
    for name in list(cell.state_dict()):
        cell._parameters[name] = tensors[name]  # type: ignore[assignment]
    return functools.partial(cell, tensors["input"], tensors["hx"])


def compiled(case: Case, tensors: Tensors) -> Forward:
    torch.compiler.reset()  # or later cases would pass the recompile limit, and run eagerly
    function = torch.compile(getattr(plain, case.op), dynamic=False, fullgraph=True)
    return functools.partial(function, **tensors, **case.options)


def _loss_arguments(case: Case, tensors: Tensors, bias: bool, softcap: bool) -> list[Tensor]:
    if case.bias and not bias:
        raise NotImplementedError("it takes no bias")
    if case.softcap is not None and not softcap:
        raise NotImplementedError("it takes no softcap")
    return [tensors["input"], tensors["linear_weight"], tensors["target"]]


def torch_chunked(case: Case, tensors: Tensors) -> Forward:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise NotImplementedError("it needs torch 2.13")
    return functools.partial(
        torch.nn.functional.linear_cross_entropy,
        *_loss_arguments(case, tensors, bias=True, softcap=False),
        linear_bias=tensors.get("linear_bias"),
        options=torch.nn.LinearCrossEntropyOptions(),
    )


def liger(case: Case, tensors: Tensors, **settings: Any) -> Forward:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return functools.partial(
        liger_fused_linear_cross_entropy,
        *_loss_arguments(case, tensors, bias=True, softcap=True),
        bias=tensors.get("linear_bias"),
        softcap=case.softcap,
        **settings,
    )


def cce(case: Case, tensors: Tensors, **settings: Any) -> Forward:
    from cut_cross_entropy import linear_cross_entropy

    arguments = _loss_arguments(case, tensors, bias=False, softcap=True)
    return functools.partial(linear_cross_entropy, *arguments, softcap=case.softcap, **settings)


def fla(case: Case, tensors: Tensors, **settings: Any) -> Forward:
    from fla.modules import FusedLinearCrossEntropyLoss

    x, weight, target = _loss_arguments(case, tensors, bias=True, softcap=True)
    loss = FusedLinearCrossEntropyLoss(logit_softcapping=case.softcap, **settings)
    return functools.partial(loss, x, target, weight, tensors.get("linear_bias"))


def quack(case: Case, tensors: Tensors) -> Forward:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    arguments = _loss_arguments(case, tensors, bias=False, softcap=False)
    return functools.partial(chunked_linear_cross_entropy, *arguments)


def bare_products(case: Case, tensors: Tensors) -> Forward:
    """The products of a training step alone, on a vocabulary trimmed to an aligned size."""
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


FLOORS: dict[str, Contender] = {LOSS: bare_products, SOFTMAX: one_read}
GPU_LOSSES: dict[str, Contender] = {
    "Liger": liger,
    "Liger, large chunks": functools.partial(liger, chunk_mem_const=16),
    "Liger, large chunks, float32 sums": functools.partial(
        liger, chunk_mem_const=16, accum_dtype=torch.float32
    ),
    "CCE, exact": functools.partial(cce, filter_eps=None),
    "CCE, approximate": cce,
    "FLA": fla,
    "FLA, 16-bit sums": functools.partial(fla, accumulate_grad_in_fp32=False),
    "quack": quack,
}


def contenders_for(case: Case, peers: bool, gpu: bool) -> dict[str, Contender]:
    """Eager PyTorch comes first, because its error is the yardstick for the rest."""
    chosen: dict[str, Contender] = {EAGER: eager, OURS: ours}
    if peers and case.op != STEP:
        chosen[COMPILED] = compiled
    if peers and case.op == LOSS:
        chosen |= {"PyTorch, chunked": torch_chunked, **(GPU_LOSSES if gpu else {})}
    if case.op in FLOORS:
        chosen[FLOOR] = FLOORS[case.op]
    return chosen
