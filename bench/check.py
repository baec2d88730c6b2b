"""How far a contender's results are from the float64 formula."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm.bench.cases import (
    KL,
    LOGPROBS,
    LOSS,
    SAMPLE,
    TOPK,
    Case,
    Tensors,
    formula,
    stepper,
)
from nlm.reference import exact

PIECE = 256  # tokens in float64 at a time
PER_TOKEN = ("input", "target", "index", "token_weight", "teacher_input")

Judge = Callable[[list[Tensor]], float]


def judge_for(case: Case, tensors: Tensors) -> Judge:
    """Gives the worst relative error among what `stepper` returns."""
    wide = {
        name: t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for name, t in tensors.items()
    }
    if case.op in (TOPK, SAMPLE):
        log_p = exact.linear_log_softmax(**wide, softcap=case.softcap).float()
        return functools.partial(_judge_words, case, log_p)
    if case.op in (LOSS, LOGPROBS, KL):
        wanted = _in_pieces(case, wide)
    else:
        wanted = stepper(functools.partial(formula(exact, case), **wide), wide)()
    return functools.partial(_worst_error, wanted=[result.float() for result in wanted])


def _judge_words(case: Case, log_p: Tensor, results: list[Tensor]) -> float:
    """Words may differ by chance or by a tie, so each is judged by its log-probability."""
    if case.op == SAMPLE:
        tokens, logprobs = results
        return _worst_error([logprobs], [log_p.gather(1, tokens[:, None].clamp(min=0))[:, 0]])
    logprobs, ids = results
    best = log_p.topk(case.top_k or 0).values
    return _worst_error([logprobs, log_p.gather(1, ids)], [best, best])


def _in_pieces(case: Case, wide: Tensors) -> list[Tensor]:
    """The outputs and gradients. Each piece gives its tokens' parts of them."""
    pieces = []
    for start in range(0, case.rows, PIECE):
        piece = {n: t[start : start + PIECE] if n in PER_TOKEN else t for n, t in wide.items()}
        if case.op == LOSS:
            outputs = _loss_parts(case, wide, piece)
        elif case.op == KL:
            outputs = [formula(exact, case)(**piece, reduction="none") / case.rows]
        else:
            outputs = formula(exact, case)(**piece)
        if case.backward:
            outputs[0].sum().backward()
        pieces.append([output.detach() for output in outputs])
    joined = [torch.cat(parts) for parts in zip(*pieces, strict=True)]
    gradients = [tensor.grad for tensor in wide.values() if tensor.grad is not None]
    return [*(joined if case.op == LOGPROBS else (parts.sum() for parts in joined)), *gradients]


def _loss_parts(case: Case, whole: Tensors, piece: Tensors) -> list[Tensor]:
    """The loss, the z-loss and the statistics are means with a divisor each."""
    counted = whole["target"] != -100

    def losses(**options: Any) -> Any:
        return exact.linear_cross_entropy(**{**piece, **case.options, **options}, reduction="none")

    if not case.every_option:
        return [losses() / counted.sum()]
    shares = whole["token_weight"] * counted
    classes = whole["weight"][whole["target"].clamp(min=0)]
    loss, *stats = losses(z_loss=0.0)
    z_loss = losses()[0] - loss
    loss = loss / (shares * classes).sum() + z_loss / shares.sum()
    return [loss, *(values / counted.sum() for values in stats)]


def _worst_error(results: list[Tensor], wanted: list[Tensor]) -> float:
    def error(result: Tensor, truth: Tensor) -> float:
        distance = (result - truth).norm()
        return (distance / truth.norm()).nan_to_num(math.inf, math.inf).item() if distance else 0.0

    return max(error(result, truth) for result, truth in zip(results, wanted, strict=True))
