"""Other libraries' fused heads. Each is imported only when it is measured."""

import functools
from typing import Any

import torch
from torch import Tensor

from nlm.bench.case import Case, Forward, Tensors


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


def trl_logprobs(case: Case, tensors: Tensors, words: int) -> Forward:
    from trl.kernels import ChunkedLogProbFunction

    head = (tensors["input"], tensors["linear_weight"], tensors.get("linear_bias"))
    options = (tensors["index"], 1.0, words, case.softcap, 1.0, ("entropy",))
    return lambda: ChunkedLogProbFunction.apply(*head, *options)[:2]


def trl_divergence(case: Case, tensors: Tensors) -> Forward:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    student = (tensors["input"], tensors["linear_weight"], tensors.get("linear_bias"))
    teacher = (tensors["teacher_input"], tensors["teacher_weight"], None)
    options = (0.0, 1.0, 1.0, case.softcap)
    return lambda: ChunkedDivergenceFunction.apply(*student, *teacher, *options)[0].mean()
