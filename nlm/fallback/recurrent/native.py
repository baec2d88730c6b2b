"""A plain stack of layers, as the one op that torch.nn calls."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.fallback.modes import without_autocast

OPS: dict[str, Any] = {
    "tanh": torch.rnn_tanh,
    "relu": torch.rnn_relu,
    "gru": torch.gru,
    "lstm": torch.lstm,
}


class Call(NamedTuple):
    cell: str
    parameters: list[Tensor]
    bias: bool
    layers: int
    dropout: float  # 0 unless `training`
    training: bool
    batch_first: bool


def run(
    call: Call, x: Tensor, state: list[Tensor], batch_sizes: Tensor | None = None
) -> Sequence[Tensor]:
    """The output and the final state."""
    cell, hx = call.cell, state if call.cell == "lstm" else state[0]
    # cuDNN has no backward for a pass in eval mode.
    training = call.training or (x.is_cuda and torch.is_grad_enabled())
    bidirectional = len(state[0]) > call.layers
    options = (call.parameters, call.bias, call.layers, call.dropout, training, bidirectional)
    if batch_sizes is None:
        args: tuple = (x, hx, *options, call.batch_first)
    else:
        args = (x, batch_sizes, hx, *options)
    with without_autocast(x):
        if not x.is_cuda:
            return OPS[cell](*args)
        with warnings.catch_warnings():
            # A masked or cast weight is new at every call, so its advice cannot be followed.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")
            return OPS[cell](*args)


def run_with_lengths(
    call: Call, x: Tensor, state: list[Tensor], lengths: Tensor, padding: Tensor
) -> Sequence[Tensor]:
    """As a packed sequence, on a CPU. `padding` is (B, T), and some row is not empty."""
    steps, order = lengths.sort(descending=True, stable=True)
    rows = order[: int(steps.count_nonzero())]  # an empty row keeps its state
    (B, T), real = padding.shape, ~padding[rows].T
    t, rank = real.nonzero().T
    tokens = rows[rank] * T + t if call.batch_first else t * B + rows[rank]
    initial, sizes = [part.index_select(1, rows) for part in state], real.sum(1)[: steps[0]]
    y, *final = run(call, x.flatten(0, 1).index_select(0, tokens), initial, sizes)
    output = y.new_zeros(B * T, y.shape[1]).index_copy_(0, tokens, y).unflatten(0, x.shape[:2])
    return output, *(old.index_copy(1, rows, new) for old, new in zip(state, final, strict=True))
