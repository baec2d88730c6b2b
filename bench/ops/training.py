"""A whole training step of an LSTM language model: forward, backward, clipping and SGD."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

import nlm
from nlm.bench.case import Case, Forward, Op, Step, Tensors, Values, Work
from nlm.bench.check import in_float64
from nlm.bench.ops.recurrent import filled, weights_for
from nlm.reference import exact, plain, sequences

TRAIN = "train_step"


def _lstm(library: Any, case: Case) -> nn.Module:
    return library.LSTM(case.features, case.features, case.layers, device="meta")


def inputs(case: Case, values: Values) -> Tensors:
    H, V = case.features, case.width
    ids, target = values.ids(V, 2, case.steps, case.rows)
    head = {"weight": values.normal(V, H, scale=3 / H**0.5), "bias": values.normal(V)}
    tokens = {"ids": ids, "target": target, "table": values.normal(V, H)}
    return tokens | head | weights_for(_lstm(nn, case), values)


def _model(layer: Any, head: Any, t: Tensors) -> Forward:
    def loss() -> Tensor:
        h = layer(embedding(t["ids"], t["table"]))[0]
        return head.linear_cross_entropy(h, t["weight"], t["target"], linear_bias=t["bias"])

    return loss


def ours(case: Case, tensors: Tensors) -> Forward:
    return _model(filled(_lstm(nlm, case), tensors), nlm.functional, tensors)


def eager(case: Case, tensors: Tensors) -> Forward:
    return _model(filled(_lstm(nn, case), tensors), plain, tensors)


def formula(case: Case, tensors: Tensors) -> Forward:
    zeros = tensors["table"].new_zeros(case.layers, case.rows, case.features)
    weights: dict[str, Any] = {name: t for name, t in tensors.items() if "_l" in name}
    return _model(lambda x: sequences.layers("lstm", x, zeros, zeros, **weights), exact, tensors)


def updater(forward: Forward, tensors: Tensors) -> Step:
    """The rate is zero, which costs the same and leaves every contender the same weights."""
    trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
    if not trained:
        return lambda: [forward()]
    optimizer = torch.optim.SGD(trained, lr=0.0)

    def step() -> list[Tensor]:
        loss = forward()
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 0.25)
        optimizer.step()
        gradients = [tensor.grad for tensor in trained if tensor.grad is not None]
        optimizer.zero_grad()
        return [loss.detach(), *gradients]

    return step


def work(case: Case) -> Work:
    N, H, V, passes = case.rows * case.steps, case.features, case.width, 1 + 2 * case.backward
    weights = 8 * H * H * case.layers + V * H
    # Clipping and the update read or write each parameter's worth six times.
    values = weights * passes + 6 * case.backward * (weights + V * H)
    held = 6 * N * V + 30 * N * H * case.layers
    return Work(2 * N * weights * passes, values * case.torch_dtype.itemsize, N, held)


SIZES = {"T": "steps", "B": "rows", "H": "features", "V": "width", "layers": "layers"}
OPS = (
    Op(
        TRAIN, "whole training steps", "layers", SIZES, inputs, ours, eager,
        in_float64(formula, updater), work, stepper=updater, tf32=torch.backends.cudnn.rnn,
    ),
)  # fmt: skip
