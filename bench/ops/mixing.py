"""Activated matmuls and the selective scan."""

import functools
from typing import Any

from torch import Tensor

from nlm import functional
from nlm.bench.case import COMPILED, Case, Forward, Op, Peer, Tensors, Values, Work, compiled
from nlm.bench.check import in_float64
from nlm.reference import mixing

GATED, WINDOW, SCAN = "gated_linear", "window_linear", "selective_scan"
WORDS = 33_278  # in a window's table, at the most


def _call(module: object, case: Case, tensors: Tensors) -> Forward:
    function = getattr(module, case.op)
    return (lambda: function(**tensors)[0]) if case.op == SCAN else lambda: function(**tensors)


ours, eager = (functools.partial(_call, module) for module in (functional, mixing))


def linear_inputs(case: Case, values: Values) -> Tensors:
    N, D, K, rows = case.rows, case.features, case.steps, case.width * (1 + (case.op == GATED))
    layer = {"weight": values.normal(rows, K * D, scale=(K * D) ** -0.5)}
    layer |= {"bias": values.normal(rows)} if case.bias else {}
    if case.op == GATED:
        return {"input": values.normal(N, D)} | layer
    V = min(WORDS, 4 * N)
    ids = (V ** values.uniform(N + K - 1)).long() - 1  # as skewed as words are
    return {"ids": ids.unfold(0, K, 1), "embedding": values.normal(V, D)} | layer


def linear_work(case: Case) -> Work:
    N, depth, rows = case.rows, case.steps * case.features, case.width * (1 + (case.op == GATED))
    passes = 1 + 2 * case.backward
    values = (N * (case.features + case.width) + rows * depth) * passes
    held = N * (4 * rows + 2 * depth)
    return Work(2 * N * depth * rows * passes, values * case.torch_dtype.itemsize, N, held)


def scan_inputs(case: Case, values: Values) -> Tensors:
    B, T, H, S = case.rows, case.steps, case.width, case.features
    return {
        "input": values.normal(B, T, H),
        "delta": values.leaf(0.01 * 10 ** values.uniform(B, T, H)),
        "A": values.leaf(-1 - S * values.uniform(H, S)),
        "B": values.normal(B, T, S),
        "C": values.normal(B, T, S),
        "D": values.normal(H),
    }


def scan_work(case: Case) -> Work:
    N, H, S, passes = case.rows * case.steps, case.width, case.features, 1 + 2 * case.backward
    values = N * (3 * H + 2 * S) * passes
    return Work(7 * N * H * S * passes, values * case.torch_dtype.itemsize, N, 3 * N * H * S)


def mambapy(case: Case, tensors: Tensors) -> Forward:
    from mambapy.mamba import MambaBlock

    return functools.partial(MambaBlock.selective_scan, None, *tensors.values())


def mamba_ssm(case: Case, tensors: Tensors) -> Forward:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    def scan() -> Tensor:
        x, delta, A, B, C, D = tensors.values()
        return selective_scan_fn(x.mT, delta.mT, A.float(), B.mT, C.mT, D.float()).mT

    return scan


_LINEAR: Any = (linear_inputs, ours, eager, in_float64(eager), linear_work)
_LINEAR += ((Peer(COMPILED, compiled(eager), plain=True),),)
_SIZES = {"N": "rows", "D": "features", "H": "width"}
_SCAN_SIZES = {"B": "rows", "T": "steps", "H": "width", "S": "features"}
OPS = (
    Op(GATED, "matmuls with an activation", "gated", _SIZES, *_LINEAR),
    Op(WINDOW, "matmuls with an activation", "window", _SIZES | {"K": "steps"}, *_LINEAR),
    Op(
        SCAN, "the selective scan", "scan", _SCAN_SIZES,
        scan_inputs, ours, eager, in_float64(eager), scan_work,
        (Peer("mambapy", mambapy, plain=True), Peer("mamba-ssm", mamba_ssm, gpu_only=True)),
    ),
)  # fmt: skip
