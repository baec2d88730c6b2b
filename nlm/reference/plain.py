"""Each op as people write it in PyTorch. Its error, in the same dtype, is our yardstick."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear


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


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    reduction: str = "mean",
    ignore_index: int = -100,
    **head: Any,
) -> Tensor:
    z = logits(input, linear_weight, **head)
    z = z.to(torch.promote_types(z.dtype, torch.float32)).reshape(target.numel(), z.shape[-1])
    loss = cross_entropy(z, target.flatten(), reduction=reduction, ignore_index=ignore_index)
    return loss.view(target.shape) if reduction == "none" else loss


def rnn_step(
    input: Tensor,
    hx: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    nonlinearity: str = "tanh",
) -> Tensor:
    z = linear(input, weight_ih, bias_ih) + linear(hx, weight_hh, bias_hh)
    return getattr(z, nonlinearity)()
