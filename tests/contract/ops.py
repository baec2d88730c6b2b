"""The ops under contract. A new op joins the whole suite with one entry in OPS."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch

from nlm import functional
from nlm.functional.head import cross_entropy, softmax
from nlm.functional.head.plan import Blocks, Plan
from nlm.reference import exact


def head_tensors(N, D, V, spread):
    return {
        "input": torch.randn(N, D),
        "linear_weight": torch.randn(V, D) * spread / max(D, 1) ** 0.5,
        "linear_bias": torch.randn(V) * spread / 4,
    }


def loss_tensors(N, D, V, spread):
    """A third of the targets are the likeliest word, and a fifth are ignored."""
    tensors = head_tensors(N, D, V, spread)
    target = torch.full((N,), -100)
    if V:
        target = torch.randint(V, (N,))
        target[1::3] = exact.logits(**tensors).argmax(1)[1::3]
        target[3::5] = -100
    return tensors | {"target": target}


def step_tensors(B, D, H, spread):
    scale = spread / max(D + H, 1) ** 0.5
    return {
        "input": torch.randn(B, D),
        "hx": torch.randn(B, H),
        "weight_ih": torch.randn(H, D) * scale,
        "weight_hh": torch.randn(H, H) * scale,
        "bias_ih": torch.randn(H) * spread / 4,
        "bias_hh": torch.randn(H) * spread / 4,
    }


@contextlib.contextmanager
def planned(plan, blocks=Blocks(2**20, 2**20)):  # noqa: B008
    """Take `plan` in `blocks` at sizes far too small for a budget to ask for that."""

    def choose_plan(work, *_):
        free = any(work.wanted) and work.dtype != torch.float16
        return plan if free else plain_choice(work, *_)

    plain_choice = cross_entropy.choose_plan
    patches = {
        "sweep_blocks": lambda work: blocks._replace(
            rows=min(blocks.rows, work.N + 1), columns=min(blocks.columns, work.V + 1)
        ),
        "forward_rows": lambda _: blocks.rows,
    }
    with (
        mock.patch.multiple(softmax, **patches),
        mock.patch.multiple(
            cross_entropy, choose_plan=choose_plan, chunk_rows=lambda *_: blocks.rows, **patches
        ),
    ):
        yield


@dataclass(frozen=True)
class Op:
    function: str  # its name in nlm.functional, nlm.reference.exact and nlm.reference.plain
    make: Callable  # (rows, features, width, spread of the logits) -> float32 CPU tensors by name
    kernel: str  # one that every call with work to do launches
    options: dict = field(default_factory=dict)
    plan: tuple | None = None

    def tensors(self, route, dtype=torch.float32, size=(11, 24, 75), spread=3.0):
        return {
            name: tensor.to(route.device, dtype if tensor.is_floating_point() else None)
            for name, tensor in self.make(*size, spread).items()
        }

    def formula(self, module=functional):
        function, options = getattr(module, self.function), dict(self.options)
        if module is not functional:
            options.pop("memory_budget", None)
        return lambda **tensors: function(**tensors, **options)

    def planning(self):
        return contextlib.nullcontext() if self.plan is None else planned(*self.plan)

    def given(self, **options):
        return replace(self, options=self.options | options)


LOSS = Op("linear_cross_entropy", loss_tensors, "_exponentials")
SOFTMAX = Op("linear_softmax", head_tensors, "_exponentials")
LOG_SOFTMAX = Op("linear_log_softmax", head_tensors, "_exponentials")
STEP = Op("rnn_step", step_tensors, "_elman_step")

LOSSES = {
    "loss-keep": replace(LOSS, plan=(Plan.KEEP,)),
    "loss-chunks": replace(LOSS, plan=(Plan.CHUNKS, Blocks(7, 1024))),
    "loss-recompute": replace(LOSS, plan=(Plan.RECOMPUTE, Blocks(70, 64))),
    "loss-two-sweeps": replace(LOSS, plan=(Plan.RECOMPUTE, Blocks(70, 64, together=False))),
}
HEADS = LOSSES | {
    "loss-by-token": LOSS.given(reduction="none"),
    "softmax": SOFTMAX,
    "log-softmax": replace(LOG_SOFTMAX, plan=(None, Blocks(70, 64))),
}
STEPS = {f"step-{f}": STEP.given(nonlinearity=f) for f in ("tanh", "relu", "sigmoid")}
OPS = HEADS | STEPS
# One of each function, for checks that do not depend on the plan or the options.
FUNCTIONS = {"loss": LOSS, "softmax": SOFTMAX, "log-softmax": LOG_SOFTMAX, "step": STEP}


def each(ops):
    return pytest.mark.parametrize("op", ops.values(), ids=ops)


def each_dtype(*names):
    names = names or ("float32", "bfloat16", "float16")
    return pytest.mark.parametrize("dtype", [getattr(torch, name) for name in names], ids=names)
