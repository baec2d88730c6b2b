"""A plain stack of layers, as the one op that torch.nn calls."""

import warnings
from typing import Any

import torch
from torch import Tensor

from nlm.fallback.modes import without_autocast

OPS: dict[str, Any] = {
    "tanh": torch.rnn_tanh,
    "relu": torch.rnn_relu,
    "gru": torch.gru,
    "lstm": torch.lstm,
}


def run(
    cell: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    state: list[Tensor],
    parameters: list[Tensor],
    bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The output and the final state. `dropout` is 0 unless `training`."""
    hx = state if cell == "lstm" else state[0]
    # cuDNN has no backward for a pass in eval mode.
    training = training or (x.is_cuda and torch.is_grad_enabled())
    options = (parameters, bias, layers, dropout, training, len(state[0]) > layers)
    args = (x, hx, *options, batch_first) if batch_sizes is None else (x, batch_sizes, hx, *options)
    with without_autocast(x):
        if not x.is_cuda:
            return OPS[cell](*args)
        with warnings.catch_warnings():
            # A masked or cast weight is new at every call, so its advice cannot be followed.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")
            return OPS[cell](*args)
