"""The ops under contract. A new op joins the whole suite with one entry in OPS."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch

from nlm import functional
from nlm.functional.head import decoding, kl_ops, logprobs, loss_ops, plan, scoring, softmax, tokens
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


def weighted_tensors(N, D, V, spread):
    """Some classes and some tokens weigh nothing, and some tokens weigh less."""
    weight, token_weight = torch.rand(V) + 0.5, torch.rand(N) + 0.5
    weight[2::7], token_weight[4::9], token_weight[5::6] = 0, 0, -0.5
    return loss_tensors(N, D, V, spread) | {"weight": weight, "token_weight": token_weight}


def index_tensors(N, D, V, spread):
    tensors = loss_tensors(N, D, V, spread)
    tensors["index"] = tensors.pop("target")
    return tensors


def several_index_tensors(N, D, V, spread):
    """Ids are repeated, and ignored in any place."""
    tensors = index_tensors(N, D, V, spread)
    first = tensors["index"]
    index = torch.stack([first, first.roll(1), first, first.roll(2)], 1)
    index[3::10] = -100
    return tensors | {"index": index}


def teacher_tensors(N, D, V, spread):
    teacher = head_tensors(N, D + 8, V, spread)
    names = ("teacher_input", "teacher_weight", "teacher_bias")
    token_weight = torch.rand(N) + 0.5
    token_weight[3::5] = 0
    teacher = dict(zip(names, teacher.values(), strict=True))
    return head_tensors(N, D, V, spread) | teacher | {"token_weight": token_weight}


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
def planned(chosen, blocks=Blocks(2**20, 2**20)):  # noqa: B008
    """Take a plan in `blocks`, and drop tokens, at sizes far too small to ask for either."""

    def choose_plan(work, scalar, held):
        possible = scalar and work.dtype != torch.float16 if chosen is Plan.CHUNKS else chosen
        if chosen is Plan.KEEP and work.dtype == torch.float16:
            possible = False
        return chosen if possible and any(work.wanted) else plan.choose_plan(work, scalar, held)

    patches = {
        "choose_plan": choose_plan,
        "chunk_rows": lambda *_: blocks.rows,
        "forward_rows": lambda _: blocks.rows,
        "sweep_blocks": lambda work: blocks._replace(
            rows=min(blocks.rows, work.N + 1), columns=min(blocks.columns, work.V + 1)
        ),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(tokens, "WORTH_A_WAIT", 0))
        for module in (decoding, kl_ops, logprobs, loss_ops, scoring, softmax):
            for name in patches.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, patches[name]))
        yield


@dataclass(frozen=True)
class Op:
    function: str  # its name in nlm.functional, nlm.reference.exact and nlm.reference.plain
    make: Callable  # (rows, features, width, spread of the logits) -> float32 CPU tensors by name
    kernel: str  # one that every call with work to do launches
    options: dict = field(default_factory=dict)
    plan: tuple | None = None
    result: int | None = None  # the only one of its results that is used

    def tensors(self, route, dtype=torch.float32, size=(11, 24, 75), spread=3.0):
        return {
            name: tensor.to(route.device, dtype if tensor.is_floating_point() else None)
            for name, tensor in self.make(*size, spread).items()
        }

    def formula(self, module=functional):
        function, options = getattr(module, self.function), dict(self.options)
        if module is not functional:
            options.pop("memory_budget", None)
            options.pop("skip_ignored", None)
        if self.result is not None:
            return lambda **tensors: function(**tensors, **options)[self.result]
        return lambda **tensors: function(**tensors, **options)

    def planning(self):
        return contextlib.nullcontext() if self.plan is None else planned(*self.plan)

    def given(self, **options):
        return replace(self, options=self.options | options)

    def under(self, *plan):
        return replace(self, plan=plan)


LOSS = Op("linear_cross_entropy", loss_tensors, "_exponentials")
WEIGHTED = replace(LOSS, make=weighted_tensors).given(z_loss=0.01, return_stats=True)
SMOOTH = WEIGHTED.given(label_smoothing=0.1)
LOGPROBS = Op("linear_logprobs", index_tensors, "_statistics")
SEVERAL = replace(LOGPROBS, make=several_index_tensors)
TOPK = Op("linear_topk", head_tensors, "_top_words", {"k": 5})
KL = Op("linear_kl_div", teacher_tensors, "_divergences")
SOFTMAX = Op("linear_softmax", head_tensors, "_exponentials")
LOG_SOFTMAX = Op("linear_log_softmax", head_tensors, "_exponentials")
STEP = Op("rnn_step", step_tensors, "_elman_step")

SMALL = Blocks(70, 64)
LOSSES = {
    "loss-keep": LOSS.under(Plan.KEEP),
    "loss-chunks": LOSS.under(Plan.CHUNKS, Blocks(7, 1024)),
    "loss-recompute": LOSS.given(skip_ignored=False).under(Plan.RECOMPUTE, SMALL),
    "loss-two-sweeps": LOSS.under(Plan.RECOMPUTE, Blocks(70, 64, together=False)),
}
# One softmax each. tests/functional/test_loss_options.py has the other combinations of options.
HEADS = LOSSES | {
    "loss-weighted": WEIGHTED.given(reduction="none", skip_ignored=False),
    "loss-smooth": SMOOTH.under(Plan.CHUNKS, Blocks(70, 1024)),
    "logprobs": LOGPROBS,
    "logprobs-several": SEVERAL.under(Plan.RECOMPUTE, Blocks(70, 128)),
    "softmax": SOFTMAX,
    "log-softmax": LOG_SOFTMAX.under(None, SMALL),
}
KLS = {
    "kl-forward": KL.under(Plan.CHUNKS, Blocks(70, 1024)),
    "kl-reverse": KL.given(divergence="reverse", reduction="none").under(None, Blocks(70, 128)),
    "kl-jensen-shannon": KL.given(divergence="jensen-shannon", beta=0.3, skip_ignored=False),
}
STEPS = {f"step-{f}": STEP.given(nonlinearity=f) for f in ("tanh", "relu", "sigmoid")}
OPS = HEADS | KLS | {"topk": TOPK} | STEPS
# One of each function, for checks that do not depend on the plan or the options.
FUNCTIONS = {
    "loss": LOSS,
    "logprobs": LOGPROBS,
    "topk": TOPK,
    "kl": KL,
    "softmax": SOFTMAX,
    "log-softmax": LOG_SOFTMAX,
    "step": STEP,
}


def each(ops):
    return pytest.mark.parametrize("op", ops.values(), ids=ops)


def each_dtype(*names):
    names = names or ("float32", "bfloat16", "float16")
    return pytest.mark.parametrize("dtype", [getattr(torch, name) for name in names], ids=names)
