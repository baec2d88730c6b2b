"""Each op's formula, to be evaluated in float64."""

from typing import Any

import torch
from torch import Tensor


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


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    reduction: str = "mean",
    ignore_index: int = -100,
    **head: Any,
) -> Tensor:
    """softplus(logsumexp(others) - target). The usual form cancels on confident tokens."""
    counted = target != ignore_index
    z = logits(input[counted], linear_weight, **head)
    ids = target[counted][:, None]
    others = z.scatter(1, ids, torch.finfo(z.dtype).min).logsumexp(1)
    losses = torch.logaddexp(others - z.gather(1, ids)[:, 0], z.new_zeros(()))
    if reduction == "none":
        return z.new_zeros(target.shape).masked_scatter(counted, losses)
    return losses.mean() if reduction == "mean" else losses.sum()


def rnn_step(
    input: Tensor,
    hx: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    nonlinearity: str = "tanh",
) -> Tensor:
    z = logits(input, weight_ih, bias_ih) + logits(hx, weight_hh, bias_hh)
    return getattr(z, nonlinearity)()
