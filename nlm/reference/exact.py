"""Each op's formula, to be evaluated in float64."""

import math
from typing import Any

import torch
from torch import Tensor

from nlm.reference import sequences


def logits(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    z = input.double() @ linear_weight.double().T
    if linear_bias is not None:
        z = z + linear_bias.double()
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z / temperature


def linear_log_softmax(input: Tensor, linear_weight: Tensor, **head: Any) -> Tensor:
    z = logits(input, linear_weight, **head)
    return z - z.logsumexp(-1, keepdim=True)


def linear_softmax(input: Tensor, linear_weight: Tensor, **head: Any) -> Tensor:
    return linear_log_softmax(input, linear_weight, **head).exp()


def _surprise(z: Tensor, ids: Tensor) -> Tensor:
    """-log p as softplus(logsumexp(others) - own). The usual form cancels on confident tokens."""
    if len(z) == 0:
        return z.sum(1)
    others = z.scatter(1, ids[:, None], torch.finfo(z.dtype).min).logsumexp(1)
    return torch.logaddexp(others - z.gather(1, ids[:, None])[:, 0], z.new_zeros(()))


def _expectation(log_p: Tensor, values: Tensor) -> Tensor:
    """Σ p values, to which a word without probability adds nothing."""
    return (log_p.exp() * values.masked_fill(log_p == -torch.inf, 0)).sum(-1)


def _entropy(z: Tensor) -> Tensor:
    log_p = z - z.logsumexp(-1, keepdim=True)
    return _expectation(log_p, -log_p)


def _argmax(z: Tensor) -> Tensor:
    return z.argmax(1) if z.numel() else z.new_zeros(len(z), dtype=torch.int64)


def _reduce(values: Tensor, counted: Tensor, divisor: Tensor, reduction: str) -> Tensor:
    """`values` are those of the counted tokens alone."""
    if reduction == "none":
        return values.new_zeros(counted.shape).masked_scatter(counted, values)
    return values.sum() / divisor.sum() if reduction == "mean" else values.sum()


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    token_weight: Tensor | None = None,
    return_stats: bool = False,
    **head: Any,
) -> Any:
    shares = torch.ones_like(target) if token_weight is None else token_weight
    counted = (target != ignore_index) & (shares != 0)
    z, ids = logits(input[counted], linear_weight, **head), target[counted]
    shares = shares[counted].double()
    classes = z.new_ones(len(linear_weight)) if weight is None else weight.double()
    losses = classes[ids] * _surprise(z, ids)
    if label_smoothing:
        smooth = (classes * (z.logsumexp(1, keepdim=True) - z)).mean(1)
        losses = (1 - label_smoothing) * losses + label_smoothing * smooth
    loss = _reduce(shares * losses, counted, shares * classes[ids], reduction)
    if z_loss:
        loss = loss + _reduce(z_loss * shares * z.logsumexp(1) ** 2, counted, shares, reduction)
    if not return_stats:
        return loss
    stats = (_entropy(z.detach()), (_argmax(z) == ids).double())
    return loss, *(_reduce(values, counted, counted, reduction) for values in stats)


def linear_logprobs(
    input: Tensor, linear_weight: Tensor, index: Tensor, ignore_index: int = -100, **head: Any
) -> tuple[Tensor, ...]:
    ids = index if index.dim() == input.dim() else index[..., None]
    counted = (ids != ignore_index).any(-1)
    z, ids = logits(input[counted], linear_weight, **head), ids[counted]
    named = ids != ignore_index
    chosen = torch.stack([-_surprise(z, column) for column in ids.where(named, 0).T], 1)
    logprobs = z.new_zeros(*counted.shape, ids.shape[1])
    logprobs = logprobs.masked_scatter(counted[..., None], chosen.where(named, 0))
    each = (_entropy(z), z.logsumexp(1), _argmax(z))
    return logprobs.view(index.shape), *(_reduce(v, counted, counted, "none") for v in each)


def linear_topk(input: Tensor, linear_weight: Tensor, k: int, **head: Any) -> tuple[Tensor, ...]:
    best = linear_log_softmax(input, linear_weight, **head).sort(descending=True, stable=True)
    return best.values[..., :k], best.indices[..., :k]


def sampling_probabilities(
    input: Tensor,
    linear_weight: Tensor,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    **head: Any,
) -> Tensor:
    """The distribution that `linear_sample` draws from."""
    p, order = linear_softmax(input, linear_weight, **head).sort(descending=True, stable=True)
    if top_k is not None:
        p[..., top_k:] = 0
    if top_p is not None:
        p[..., 1:] *= p.cumsum(-1)[..., :-1] < top_p * p.sum(-1, keepdim=True)
    if min_p is not None:
        p *= p >= min_p * p[..., :1]
    return torch.zeros_like(p).scatter(-1, order, p / p.sum(-1, keepdim=True))


def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None = None,
    divergence: str = "forward",
    beta: float = 0.5,
    reduction: str = "mean",
    token_weight: Tensor | None = None,
    temperature: float = 1.0,
    teacher_softcap: float | None = None,
    **head: Any,
) -> Tensor:
    shares = input.new_ones(input.shape[:-1]) if token_weight is None else token_weight
    counted = shares != 0
    log_p = linear_log_softmax(input[counted], linear_weight, temperature=temperature, **head)
    z = logits(teacher_input[counted], teacher_weight, teacher_bias, temperature, teacher_softcap)
    log_q = (z - z.logsumexp(1, keepdim=True)).detach()
    if divergence == "forward":
        values = _expectation(log_q, log_q - log_p)
    elif divergence == "reverse":
        values = _expectation(log_p, log_p - log_q)
    else:
        lowest = torch.finfo(z.dtype).min
        log_m = torch.logaddexp(log_q.clamp(min=lowest) + math.log(beta), log_p + math.log1p(-beta))
        values = beta * _expectation(log_q, log_q - log_m)
        values = values + (1 - beta) * _expectation(log_p, log_p - log_m)
    shares = shares[counted].double()
    return _reduce(shares * values, counted, shares, reduction)


def _step(
    cell: str, input: Tensor, state: list[Tensor], resets: Tensor | None = None, **weights: Tensor
) -> list[Tensor]:
    if resets is not None:
        state = [part.masked_fill(resets[..., None], 0) for part in state]
    weights = {name: tensor.double() for name, tensor in weights.items()}
    return sequences.step(cell, input.double(), [part.double() for part in state], weights)


def rnn_step(input: Tensor, hx: Tensor, nonlinearity: str = "tanh", **rest: Tensor) -> Tensor:
    return _step(nonlinearity, input, [hx], **rest)[0]


def gru_step(input: Tensor, hx: Tensor, **rest: Tensor) -> Tensor:
    return _step("gru", input, [hx], **rest)[0]


def lstm_step(input: Tensor, hx: tuple[Tensor, Tensor], **rest: Tensor) -> list[Tensor]:
    return _step("lstm", input, list(hx), **rest)
