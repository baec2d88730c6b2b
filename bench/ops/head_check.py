"""The head's float64 checks, which never hold all the logits of a large batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm.bench.case import PERIOD, Case, Judge, Tensors, upstream_for
from nlm.bench.check import against, widen, worst_error
from nlm.reference import exact

PIECE = 32 * PERIOD  # tokens at a time
PER_TOKEN = ("input", "target", "index", "token_weight", "teacher_input")

Parts = Callable[[Case, Tensors, Tensors], list[Tensor]]  # of a case, its tensors and a piece


def options_of(case: Case) -> dict[str, Any]:
    k = "k" if case.op == "linear_topk" else "top_k"
    options = {"softcap": case.softcap, k: case.top_k, "top_p": case.top_p}
    if case.every_option:
        options |= dict(label_smoothing=0.1, z_loss=1e-4, temperature=0.9, return_stats=True)
    return {name: value for name, value in options.items() if value is not None}


def words(case: Case, tensors: Tensors) -> Judge:
    """Words may differ by chance or by a tie, so each is judged by its log-probability."""
    log_p = exact.linear_log_softmax(**widen(tensors), softcap=case.softcap).float()

    def drawn(results: list[Tensor]) -> float:
        tokens, logprobs = results
        return worst_error([logprobs], [log_p.gather(1, tokens[:, None].clamp(min=0))[:, 0]])

    def top(results: list[Tensor]) -> float:
        logprobs, ids = results
        best = log_p.topk(case.top_k or 0).values
        return worst_error([logprobs, log_p.gather(1, ids)], [best, best])

    return top if case.op == "linear_topk" else drawn


def in_pieces(parts: Parts, summed: bool) -> Callable[[Case, Tensors], Judge]:
    """Each piece gives its tokens' parts of the outputs, and adds to the gradients."""

    def judge(case: Case, tensors: Tensors) -> Judge:
        wide, pieces = widen(tensors), []
        for start in range(0, case.rows, PIECE):
            piece = {n: t[start : start + PIECE] if n in PER_TOKEN else t for n, t in wide.items()}
            outputs = parts(case, wide, piece)
            if case.backward:
                first = outputs[0].sum() if summed else outputs[0]
                first.backward(upstream_for(first))
            pieces.append([output.detach() for output in outputs])
        joined = [torch.cat(each) for each in zip(*pieces, strict=True)]
        gradients = [tensor.grad for tensor in wide.values() if tensor.grad is not None]
        return against([*(each.sum() if summed else each for each in joined), *gradients])

    return judge


def scores(case: Case, whole: Tensors, piece: Tensors) -> list[Tensor]:
    return list(exact.linear_logprobs(**{**piece, **options_of(case)})[:2])


def divergences(case: Case, whole: Tensors, piece: Tensors) -> list[Tensor]:
    return [exact.linear_kl_div(**{**piece, **options_of(case)}, reduction="none") / case.rows]


def losses(case: Case, whole: Tensors, piece: Tensors) -> list[Tensor]:
    """The loss, the z-loss and the statistics are means with a divisor each."""
    counted = whole["target"] != -100

    def each(**options: Any) -> Any:
        arguments = {**piece, **options_of(case), **options}
        return exact.linear_cross_entropy(**arguments, reduction="none")

    if not case.every_option:
        return [each() / counted.sum()]
    shares = whole["token_weight"] * counted
    classes = whole["weight"][whole["target"].clamp(min=0)]
    loss, *stats = each(z_loss=0.0)
    z_loss = each()[0] - loss
    loss = loss / (shares * classes).sum() + z_loss / shares.sum()
    return [loss, *(values / counted.sum() for values in stats)]
