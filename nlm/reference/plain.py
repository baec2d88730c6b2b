"""Each op as people write it in PyTorch. Its error, in the same dtype, is our yardstick."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div, linear, pad


def logits(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    z = linear(input, linear_weight, linear_bias)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z if temperature == 1 else z / temperature


def linear_softmax(input: Tensor, linear_weight: Tensor, **head: Any) -> Tensor:
    return logits(input, linear_weight, **head).softmax(-1)


def linear_log_softmax(input: Tensor, linear_weight: Tensor, **head: Any) -> Tensor:
    return logits(input, linear_weight, **head).log_softmax(-1)


def _wide_logits(*args: Any, **head: Any) -> Tensor:
    z = logits(*args, **head)
    return z.to(torch.promote_types(z.dtype, torch.float32))


def _reduce(values: Tensor, divisor: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return values
    return values.sum() / divisor.sum() if reduction == "mean" else values.sum()


def _entropy(log_p: Tensor) -> Tensor:
    return -(log_p.exp() * log_p.clamp(min=torch.finfo(log_p.dtype).min)).sum(-1)


def _argmax(z: Tensor) -> Tensor:
    return z.argmax(-1) if z.shape[-1] else z.sum(-1).long()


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
    z = _wide_logits(input, linear_weight, **head)
    weight = None if weight is None else weight.to(z.dtype)
    basic = not (z_loss or return_stats or token_weight is not None or reduction == "none")
    losses = cross_entropy(
        z.reshape(target.numel(), z.shape[-1]),
        target.flatten(),
        weight,
        reduction=reduction if basic else "none",
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    if basic:
        return losses
    shares = (target != ignore_index).to(z.dtype) * (1 if token_weight is None else token_weight)
    divisor = shares if weight is None else shares * pad(weight, (0, 1))[target.clamp(min=0)]
    loss = _reduce(shares * losses.view(target.shape), divisor, reduction)
    if z_loss:
        loss = loss + z_loss * _reduce(shares * z.logsumexp(-1) ** 2, shares, reduction)
    if not return_stats:
        return loss
    counted, z = (shares != 0).to(z.dtype), z.detach()
    stats = (_entropy(z.log_softmax(-1)), _argmax(z) == target)
    return loss, *(_reduce(values * counted, counted, reduction) for values in stats)


def linear_logprobs(
    input: Tensor, linear_weight: Tensor, index: Tensor, ignore_index: int = -100, **head: Any
) -> tuple[Tensor, ...]:
    z = _wide_logits(input, linear_weight, **head)
    ids = index if index.dim() == input.dim() else index[..., None]
    named, log_p = ids != ignore_index, z.log_softmax(-1)
    chosen = log_p.gather(-1, ids.where(named, 0)) if z.shape[-1] else z.sum(-1, keepdim=True)
    logprobs = chosen.where(named, 0).view(index.shape)
    each = (_entropy(log_p), z.logsumexp(-1), _argmax(z))
    return logprobs, *(values.where(named.any(-1), 0) for values in each)


def linear_topk(input: Tensor, linear_weight: Tensor, k: int, **head: Any) -> tuple[Tensor, ...]:
    return tuple(_wide_logits(input, linear_weight, **head).log_softmax(-1).topk(k))


def linear_sample(
    input: Tensor,
    linear_weight: Tensor,
    top_k: int | None = None,
    top_p: float | None = None,
    temperature: float = 1.0,
    **head: Any,
) -> tuple[Tensor, ...]:
    """The race of exponentials is `multinomial` without its checks, which wait for the device."""
    log_p = _wide_logits(input, linear_weight, temperature=temperature or 1, **head).log_softmax(-1)
    if temperature == 0:
        return tuple(reversed(log_p.max(-1)))
    kept, ids = log_p, None
    if top_k is not None or top_p is not None:
        kept, ids = log_p.sort(descending=True) if top_k is None else log_p.topk(top_k)
    p = kept.softmax(-1)
    if top_p is not None:
        p = p.where(p.cumsum(-1) - p < top_p, 0)
    drawn = (p / torch.empty_like(p).exponential_()).argmax(-1, keepdim=True)
    return (drawn if ids is None else ids.gather(-1, drawn))[..., 0], kept.gather(-1, drawn)[..., 0]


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
    log_p = _wide_logits(input, linear_weight, temperature=temperature, **head).log_softmax(-1)
    z = _wide_logits(teacher_input, teacher_weight, teacher_bias, temperature, teacher_softcap)
    log_q = z.log_softmax(-1).detach()

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return kl_div(log_b, log_a, reduction="none", log_target=True).sum(-1)

    if divergence == "jensen-shannon":
        log_m = torch.logaddexp(log_q + math.log(beta), log_p + math.log1p(-beta))
        values = beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)
    else:
        values = kl(log_q, log_p) if divergence == "forward" else kl(log_p, log_q)
    shares = torch.ones_like(values) if token_weight is None else token_weight.to(values.dtype)
    return _reduce(shares * values, shares, reduction)


def _after(resets: Tensor | None, state: Tensor) -> Tensor:
    return state if resets is None else state.masked_fill(resets[..., None], 0)


def rnn_step(
    input: Tensor,
    hx: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    nonlinearity: str = "tanh",
    resets: Tensor | None = None,
) -> Tensor:
    z = linear(input, weight_ih, bias_ih) + linear(_after(resets, hx), weight_hh, bias_hh)
    return getattr(z, nonlinearity)()


def _in_order(weights: dict[str, Tensor]) -> list[Any]:
    return [weights.get(name) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]


def gru_step(input: Tensor, hx: Tensor, resets: Tensor | None = None, **weights: Tensor) -> Tensor:
    return torch.gru_cell(input, _after(resets, hx), *_in_order(weights))


def lstm_step(
    input: Tensor, hx: tuple[Tensor, Tensor], resets: Tensor | None = None, **weights: Tensor
) -> tuple[Tensor, Tensor]:
    return torch.lstm_cell(input, [_after(resets, part) for part in hx], *_in_order(weights))
