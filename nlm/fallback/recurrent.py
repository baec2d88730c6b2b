"""The Elman step in PyTorch's own differentiable ops.

A step is too small for a hand-written backward to win on a CPU, so this twin is not run under the
kernels' autograd code, and it supports double backward and `torch.func`.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

ACTIVATIONS = {"tanh": torch.tanh_, "relu": torch.relu_, "sigmoid": torch.sigmoid_}


def elman_step(
    x: Tensor,
    h: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    nonlinearity: str,
    dtype: torch.dtype,
) -> Tensor:
    """`dtype` is the operands' own, or autocast's, which `linear` applies by itself."""
    return ACTIVATIONS[nonlinearity](linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh))
