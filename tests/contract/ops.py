"""The ops under contract. A new op joins the whole suite with one entry in OPS."""

import contextlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from unittest import mock

import pytest
import torch

import nlm
from nlm import functional
from nlm.functional.backends import HAS_TRITON
from nlm.functional.head import memory, route
from nlm.functional.head.memory import Blocks
from nlm.functional.head.route import Plan
from nlm.functional.recurrent.sequences import read_sequences
from nlm.functional.recurrent.stack import Stack, run_stack
from nlm.kernels.runtime.tiles import force
from nlm.reference import exact, mixing, sequences
from tests.layers import cells

KEEP = (Plan.KEEP_EXPONENTIALS, Plan.KEEP_LOGITS)
CHUNKED, RECOMPUTE = (Plan.CHUNKED,), (Plan.RECOMPUTE,)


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


def step_tensors(B, D, H, spread, gates=1):
    scale = spread / max(D + H, 1) ** 0.5
    return {
        "input": torch.randn(B, D),
        "hx": torch.randn(B, H),
        "weight_ih": torch.randn(gates * H, D) * scale,
        "weight_hh": torch.randn(gates * H, H) * scale,
        "bias_ih": torch.randn(gates * H) * spread / 4,
        "bias_hh": torch.randn(gates * H) * spread / 4,
    }


def gru_tensors(B, D, H, spread):
    return step_tensors(B, D, H, spread, gates=3) | {"resets": torch.arange(B) % 4 == 3}


def lstm_tensors(B, D, H, spread):
    tensors = step_tensors(B, D, H, spread, gates=4)
    return tensors | {"cx": torch.randn(B, H), "resets": torch.arange(B) % 4 == 3}


def forget_routes():
    """For a test that patches what a cached decision reads."""
    for name in (
        "functional.head.route",
        "kernels.recurrent.strategies",
        "kernels.recurrent.tiling",
    ):
        if module := sys.modules.get(f"nlm.{name}"):
            module.choose.cache_clear()


@contextlib.contextmanager
def deciding_afresh():
    forget_routes()
    try:
        yield
    finally:
        forget_routes()


@contextlib.contextmanager
def planned(chosen, blocks=Blocks(2**20, 2**20)):  # noqa: B008
    """Take a plan in `blocks`, and drop tokens, at sizes far too small to ask for either."""

    usual = route._fastest_that_fits

    def forced(plans, *rest):
        return next((plan for plan in plans if plan in (chosen or ())), None) or usual(plans, *rest)

    patches = {
        "chunk_rows": lambda *_: blocks.rows,
        "forward_rows": lambda _: blocks.rows,
        "sweep_blocks": lambda work: blocks._replace(
            rows=min(blocks.rows, work.N + 1), columns=min(blocks.columns, work.V + 1)
        ),
    }
    with (
        mock.patch.multiple(route, MIN_WORK_FOR_SYNC=0, _fastest_that_fits=forced),
        mock.patch.multiple(memory, **patches),
        deciding_afresh(),
    ):
        yield


@contextlib.contextmanager
def by_cublas():
    """The loss takes that route, in several GEMMs even for a small vocabulary."""
    if not HAS_TRITON:
        yield
        return
    from nlm.kernels.head import operands, tiling

    with force(tiling.AFTER_CUBLAS), mock.patch.object(operands, "CUBLAS_CLASSES", 256):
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
            options.pop("sampled_backward", None)
        if self.function == "lstm_step":
            return lambda hx, cx, **tensors: function(hx=(hx, cx), **tensors, **options)
        if self.result is not None:
            return lambda **tensors: function(**tensors, **options)[self.result]
        return lambda **tensors: function(**tensors, **options)

    def planning(self):
        return contextlib.nullcontext() if self.plan is None else planned(*self.plan)

    def given(self, **options):
        return replace(self, options=self.options | options)

    def under(self, *plan):
        return replace(self, plan=plan)


@dataclass(frozen=True)
class CublasLoss(Op):
    @contextlib.contextmanager
    def planning(self):
        with super().planning(), by_cublas():
            yield


@contextlib.contextmanager
def with_strategy(strategy):
    """Run in one strategy, at sizes that would choose another."""
    if not HAS_TRITON:
        yield
        return
    from nlm.kernels.recurrent import strategies

    plain = strategies.tiles_for

    def tiles_for(*args):
        return [tile for tile in plain(*args) if strategies.strategy_of(tile) == strategy]

    with mock.patch.object(strategies, "tiles_for", tiles_for), deciding_afresh():
        yield


@dataclass(frozen=True)
class Layers(Op):
    """A stack of layers of the cell `function`, batch first, in evaluation mode."""

    marks: tuple = ()
    T: int = 3
    most: tuple = (10**6,) * 2 if torch.cuda.is_available() else (17, 21)  # B and H, interpreted

    def stack(self, D, H):
        has = self.options.get
        P = H - H // 3 if has("proj_size") else H
        shape = (has("num_layers", 1), 1 + has("bidirectional", False), D, H, P)
        return Stack(
            self.function,
            *shape,
            True,
            has("layer_norm", False),
            False,
            0,
            0,
            has("zoneout", (0, 0)),
        )

    def cell_states(self, *shape):
        return {"cx": torch.randn(shape)} if self.function == "lstm" else {}

    def tensors(self, route, dtype=torch.float32, size=(11, 24, 75), spread=3.0):
        B, D, H = min(size[0], self.most[0]), max(size[1], 1), min(max(size[2], 1), self.most[1])
        stack = self.stack(D, H)
        states = stack.layers * stack.directions
        tensors = {"input": torch.randn(B, self.T, D), "hx": torch.randn(states, B, stack.P)}
        tensors |= self.cell_states(states, B, H)
        for name, shape in stack.shapes().items():
            # Normalised gates do not feel the weights' scale, and a steep recurrence is chaotic.
            scale = min(spread, 2) / sum(shape[1:], D) ** 0.5 if len(shape) == 2 else spread / 16
            scale *= spread if name.startswith("weight_ih") else 1
            tensors[name] = torch.randn(shape) * scale + name.startswith("gain")
        tensors = {name: t.to(route.device, dtype) for name, t in tensors.items()}
        marks = {
            "lengths": (self.T + 2 - torch.arange(B)) % (self.T + 1)
            if B > 2
            else torch.full((B,), self.T),
            "resets": (torch.rand(B, self.T) < 0.3) & (torch.arange(B) > 2)[:, None],
        }
        return tensors | {name: marks[name].to(route.device) for name in self.marks}

    def formula(self, module=functional):
        cells = self.options.get("return_cells", False)
        if module is not functional:
            zoneout = self.options.get("zoneout", (0, 0))
            return partial(
                sequences.layers,
                self.function,
                batch_first=True,
                zoneout=zoneout,
                return_cells=cells,
            )

        def layers(input, hx, cx=None, lengths=None, resets=None, **parameters):
            D, H = input.shape[-1], (hx if cx is None else cx).shape[-1]
            stack = self.stack(D, H)._replace(bias="bias_ih_l0" in parameters)
            given = read_sequences(input, D, True, lengths, resets)
            output, state, *more = run_stack(
                stack, given, hx if cx is None else (hx, cx), parameters, cells
            )
            return output, *([state] if cx is None else state), *more

        return layers

    def planning(self):
        return contextlib.nullcontext() if self.plan is None else with_strategy(*self.plan)


@cache
def traced_layers(name, D, H, **options):
    """Without biases and with. They are made before any test poisons `torch.empty`."""
    options |= {"batch_first": True, "device": "meta"}
    return [nlm.Recurrent(cells.cell(name), D, H, bias=bias, **options) for bias in (False, True)]


@dataclass(frozen=True)
class TracedLayers(Layers):
    """`nlm.Recurrent` of a cell in tests/layers/cells.py, with as many `heads` as divide H."""

    def layer(self, D, H, bias=True):
        heads = math.gcd(H, self.options.get("heads", 1))
        return traced_layers(self.function, D, H, **self.options | {"heads": heads})[bias]

    def stack(self, D, H):
        return self.layer(D, H)._stack()

    def cell_states(self, count, B, H):
        """Side by side. They are positive, since some cells divide by one."""
        parts = cells.DEFINITIONS[self.function].get("states", 1) - 1
        return {"cx": torch.rand(count, B, parts * H) + 0.5} if parts else {}

    def formula(self, module=functional):
        if module is not functional:
            has = cells.DEFINITIONS[self.function].get
            initial = has("initial", (0,) * has("states", 1))
            cell = sequences.Formula(
                has("function"), initial, has("separate_gates", 0), has("parameters", ())
            )
            cell = sequences.SLSTM if self.function == "slstm" else cell
            return partial(sequences.layers, cell, batch_first=True)

        def layers(input, hx, cx=None, lengths=None, resets=None, **parameters):
            layer = self.layer(input.shape[-1], hx.shape[-1], "bias_ih_l0" in parameters)
            state = hx if cx is None else (hx, *cx.split(hx.shape[-1], -1))
            output, state = torch.func.functional_call(
                layer, parameters, (input, state, lengths, resets)
            )
            return output, *([state] if cx is None else state)

        return layers


def traced(name, heads=1, **changes):
    op = TracedLayers(name, None, "nlm_recurrent_forward", {"heads": heads})
    return replace(op, **{"marks": ("lengths", "resets")} | changes)


@dataclass(frozen=True)
class Mixing(Op):
    """The suite's `input` is a window's table, and its `linear_weight` the op's weight."""

    def formula(self, module=functional):
        function = getattr(functional if module is functional else mixing, self.function)
        names = {"linear_weight": "weight"}
        names |= {"input": "embedding"} if self.function == "window_linear" else {}
        return lambda **given: function(
            **{names.get(n, n): t for n, t in given.items()}, **self.options
        )


def gated_tensors(N, D, H, spread, projections=2):
    tensors = head_tensors(N, D, projections * H, min(spread, 3))
    tensors["bias"] = tensors.pop("linear_bias")
    return tensors


def window_tensors(N, D, H, spread):
    """Words are repeated, and the last is in no window."""
    tensors = gated_tensors(N, 3 * D, H, spread, projections=1)
    return tensors | {"input": torch.randn(N // 2 + 2, D), "ids": torch.randint(N // 2 + 1, (N, 3))}


def scan_tensors(B, S, H, spread, T=3):
    if not torch.cuda.is_available():
        B, H = min(B, 2 + B % 3), min(H, 19)
    S = min(S, 17)
    tensors = {"input": torch.randn(B, T, H), "delta": torch.rand(B, T, H) * spread / 4}
    tensors |= {"A": -torch.rand(H, S), "B": torch.randn(B, T, S), "C": torch.randn(B, T, S)}
    resets = torch.arange(B * T).view(B, T) % 5 == 4
    return tensors | {"D": torch.randn(H), "state": torch.randn(B, H, S), "resets": resets}


LOSS = Op("linear_cross_entropy", loss_tensors, "nlm_exponentials")
CUBLAS_LOSS = CublasLoss("linear_cross_entropy", loss_tensors, "nlm_exponentials")
WEIGHTED = replace(LOSS, make=weighted_tensors).given(z_loss=0.01, return_stats=True)
SMOOTH = WEIGHTED.given(label_smoothing=0.1)
LOGPROBS = Op("linear_logprobs", index_tensors, "nlm_statistics")
SEVERAL = replace(LOGPROBS, make=several_index_tensors)
TOPK = Op("linear_topk", head_tensors, "nlm_topk", {"k": 5})
KL = Op("linear_kl_div", teacher_tensors, "nlm_divergences")
SOFTMAX = Op("linear_softmax", head_tensors, "nlm_exponentials")
LOG_SOFTMAX = Op("linear_log_softmax", head_tensors, "nlm_exponentials")
STEP = Op("rnn_step", step_tensors, "nlm_step")
GRU_STEP = Op("gru_step", gru_tensors, "nlm_step")
LSTM_STEP = Op("lstm_step", lstm_tensors, "nlm_step")
RNN = Layers("tanh", None, "nlm_recurrent_forward", {"num_layers": 2})
GRU = Layers(
    "gru", None, "nlm_recurrent_forward", {"bidirectional": True}, marks=("lengths", "resets")
)
LSTM = Layers("lstm", None, "nlm_recurrent_forward")
EVERY_OPTION = dict(layer_norm=True, zoneout=(0.25, 0.125), proj_size=True, return_cells=True)
FULL_LSTM = replace(GRU, function="lstm").given(**EVERY_OPTION)
SLSTM = traced("slstm", heads=3)

GATED = Mixing("gated_linear", gated_tensors, "nlm_gated_linear")
WINDOW = Mixing("window_linear", window_tensors, "nlm_window_linear")
SCAN = Mixing("selective_scan", scan_tensors, "nlm_scan")
# tests/functional/test_mixing.py has each activation, and longer scans.
MIXING = {"gated": GATED, "window": WINDOW, "scan": SCAN}

SMALL = Blocks(70, 64)
LOSSES = {
    "loss-keep": LOSS.under(KEEP),
    "loss-chunks": LOSS.under(CHUNKED, Blocks(7, 1024)),
    "loss-recompute": LOSS.given(skip_ignored=False).under(RECOMPUTE, SMALL),
    "loss-two-sweeps": LOSS.under(RECOMPUTE, Blocks(70, 64, together=False)),
    "loss-cublas": CUBLAS_LOSS.under(KEEP),
}
# One softmax each. tests/functional/test_loss_options.py has the other combinations of options.
HEADS = LOSSES | {
    "loss-weighted": WEIGHTED.given(reduction="none", skip_ignored=False),
    "loss-smooth": SMOOTH.under(CHUNKED, Blocks(70, 1024)),
    "loss-cublas-recompute": CublasLoss(**vars(SMOOTH)).under(RECOMPUTE, Blocks(70, 1024)),
    "logprobs": LOGPROBS,
    "logprobs-several": SEVERAL.under(RECOMPUTE, Blocks(70, 128)),
    "softmax": SOFTMAX,
    "log-softmax": LOG_SOFTMAX.under(None, SMALL),
}
KLS = {
    "kl-forward": KL.under(CHUNKED, Blocks(70, 1024)),
    "kl-reverse": KL.given(divergence="reverse", reduction="none").under(None, Blocks(70, 128)),
    "kl-jensen-shannon": KL.given(divergence="jensen-shannon", beta=0.3, skip_ignored=False),
}
STEPS = {f"step-{f}": STEP.given(nonlinearity=f) for f in ("tanh", "relu", "sigmoid")}
STEPS |= {"step-gru": GRU_STEP, "step-lstm": LSTM_STEP}
# tests/kernels/test_strategies.py has each cell and option in each strategy.
LAYERS = {"layers-rnn": RNN, "layers-gru": GRU, "layers-lstm": LSTM, "layers-slstm": SLSTM}
OPS = HEADS | KLS | {"topk": TOPK} | STEPS | LAYERS | MIXING
# One of each function, for checks that do not depend on the plan or the options.
FUNCTIONS = {
    "loss": LOSS,
    "logprobs": LOGPROBS,
    "topk": TOPK,
    "kl": KL,
    "softmax": SOFTMAX,
    "log-softmax": LOG_SOFTMAX,
    "step": STEP,
    "step-lstm": LSTM_STEP,
    "layers-full": FULL_LSTM,
    **MIXING,
}


def is_head(op):
    return op.function.startswith("linear_")


def is_native(op):
    """Whether its fallback is PyTorch's own differentiable ops."""
    return not is_head(op) and op.function != SCAN.function


def each(ops):
    return pytest.mark.parametrize("op", ops.values(), ids=ops)


def each_dtype(*names):
    names = names or ("float32", "bfloat16", "float16")
    return pytest.mark.parametrize("dtype", [getattr(torch, name) for name in names], ids=names)
