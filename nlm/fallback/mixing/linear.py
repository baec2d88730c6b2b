"""Activated matmuls on PyTorch's own differentiable ops."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from nlm.kernels.mixing.operands import GATED

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda z: z,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "swish": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def activated_matmul(
    x: Tensor, ids: Tensor | None, weight: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    rows = x if ids is None else functional.embedding(ids, x).flatten(1)
    z = functional.linear(rows.to(weight.dtype), weight, bias if bias is None else bias.to(weight))
    if activation not in GATED:
        return FUNCTIONS[activation](z)
    value, gate = z.unflatten(1, (2, z.shape[1] // 2)).unbind(1)
    return value * FUNCTIONS[GATED[activation]](gate)
