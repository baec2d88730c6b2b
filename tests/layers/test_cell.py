"""`nlm.Cell`: what it refuses, and that its two backends are always the same function."""

import ast
import copy
import functools
import pickle
import random
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import nlm
from tests.conftest import ROUTES
from tests.contract.checks import guarded_allocations
from tests.layers import cells

MATRIX, VECTOR = torch.ones(256, 256), torch.ones(256)
TRAINED = torch.nn.Parameter(torch.tensor(1.0))


class ClippedByTheBatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g / g.abs().amax()


class Clipped(ClippedByTheBatch):
    @staticmethod
    def backward(ctx, g):
        return g.clamp(-1, 1)


# A function of z[0], h and a parameter p; the start of its error; and the code that is to blame.
REFUSED = [
    (lambda z, h, p: z if z.sum() > 0 else h, "__bool__ reads a tensor's values", "z.sum() > 0"),
    (lambda z, h, p: z * z[0, 0].item(), "item reads a tensor's values", ".item()"),
    (lambda z, h, p: z * z.tolist()[0][0], "tolist reads a tensor's values", ".tolist()"),
    (lambda z, h, p: z @ MATRIX, "matmul is a second matmul", "z @ MATRIX"),
    (lambda z, h, p: F.linear(z, MATRIX.T), "linear is a second matmul", "F.linear"),
    (lambda z, h, p: z @ z.T @ h, "matmul is a second matmul", "z @ z.T"),
    (lambda z, h, p: F.dropout(z), "bernoulli_ draws random numbers", "F.dropout"),
    (lambda z, h, p: z + torch.randn(()), "randn draws random numbers", "torch.randn"),
    (lambda z, h, p: z.mean(1)[:, None] - z.mean(0), "mean mixes the rows", "z.mean(0)"),
    (lambda z, h, p: z / z.std(), "std mixes the rows", "z.std()"),
    (lambda z, h, p: z.softmax(0), "_softmax mixes the rows", "z.softmax(0)"),
    (lambda z, h, p: z - z[0], "sub mixes the rows", "z - z[0]"),
    (lambda z, h, p: F.batch_norm(z, None, None, training=True), "batch_norm mixes", "batch_norm"),
    (lambda z, h, p: z * z[:, :1], "mul mixes units", "z[:, :1]"),
    (lambda z, h, p: z * z[:, :4].sum(1, keepdim=True), "sum mixes units", "z[:, :4]"),
    (lambda z, h, p: z.cumsum(1), "cumsum has no rule", "z.cumsum"),
    (lambda z, h, p: z.div(h, rounding_mode="floor"), "div has no rule .* rounding_mode", "z.div"),
    (lambda z, h, p: z.half().float(), "_to_copy gives torch.float16", "z.half()"),
    (lambda z, h, p: z * VECTOR, "mul reads a tensor that is no argument", "z * VECTOR"),
    (lambda z, h, p: z * TRAINED, "mul reads a tensor that is no argument", "z * TRAINED"),
    (lambda z, h, p: z + h.detach().mul_(2), "mul_ changes an argument", "mul_(2)"),
    (lambda z, h, p: F.layer_norm(z, (256,)), "with B=2 and H=8 it raises", "(256,)"),
    (lambda z, h, p: ClippedByTheBatch.apply(z), "amax mixes the rows", "g.abs().amax()"),
    (lambda z, h, p: z * Clipped.apply(p), "clamp mixes the rows", "g.clamp(-1, 1)"),
    (
        lambda z, h, p: torch.cat([z[:, 4:], z[:, :4]], 1).detach() + h,
        "add mixes units",
        "z[:, 4:]",
    ),
    (lambda z, h, p: torch.cat([z[:, 4:], z[:, :4]], 1), "a result mixes units", None),
    (lambda z, h, p: z * len(z), "it does something else .* for each batch size", None),
    (lambda z, h, p: z * random.random(), "it does something else at each call", None),
    (lambda z, h, p: (z, h), r"it returns \[\(2, 8\), \(2, 8\)\], and needs 1", None),
    (lambda z, h, p: None, r"it returns \['NoneType'\]", None),
    (lambda z, h, p: (z > 0).float(), "nothing that it returns has a gradient", None),
]


@pytest.mark.parametrize("function, why, code", REFUSED, ids=[each[1] for each in REFUSED])
def test_what_cannot_be_traced_is_refused_by_op_and_line(function, why, code):
    with pytest.raises(ValueError, match=f"^the cell <lambda> cannot be traced: {why}") as caught:
        nlm.Cell(lambda z, state, p: function(z[0], state[0], p), 1, parameters={"p": 0.0})
    if code is not None:
        place, line, *_ = str(caught.value).splitlines()[1:]
        assert __file__ in place and code in line


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"function": "lstm"}, "function is 'lstm', and must be callable"),
        ({"gates": 0}, "gates is 0, and must be a whole number from 1 up"),
        ({"states": 2.0}, "states is 2.0"),
        ({"separate_gates": 5}, "separate_gates is 5, and there are 4 gates"),
        ({"initial": (0.0,)}, "initial is .*, and needs 2 numbers"),
        ({"initial": (0.0, float("nan"))}, r"initial\[1\] is nan"),
        ({"initial": (float("inf"), 0.0)}, "h must be finite"),
        ({"parameters": ["p"]}, "must map names to numbers"),
        ({"parameters": {"p": torch.ones(3)}}, r"parameters\['p'\] is tensor"),
        ({"parameters": {"a.b": 0.0}}, "a parameter is called 'a.b'"),
        ({"parameters": {"bias_ih": 0.0}}, "a parameter is called 'bias_ih'"),
        ({"parameters": {"p": 0.0}}, "unexpected keyword argument 'p'"),
        ({"gates": 3}, "not enough values to unpack"),
    ],
)
def test_a_wrong_definition(changes, words):
    with pytest.raises(ValueError, match=words):
        nlm.Cell(**cells.DEFINITIONS["lstm"] | changes)


def test_the_source_holds_no_text_of_the_users():
    def sly(z, state, **own):
        return z[0] * own["wolf"]

    sly.__name__ = sly.__doc__ = "wolf"
    source = nlm.Cell(sly, 1, parameters={"wolf": 1.0}).source()
    functions = [node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    assert "wolf" not in source and functions == ["forward", "backward"]


def test_a_cell_is_the_same_whatever_modes_are_on():
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        source = nlm.Cell(**cells.DEFINITIONS["dreamer"]).source(8)
    assert source == cells.cell("dreamer").source(8)


def results(layer, backend):
    """The output and x's gradient, at sizes that are the same for every layer."""
    if backend == "triton":
        pytest.importorskip("triton")
    x = torch.linspace(-1, 1, 8, device=ROUTES["kernels"][1]).view(2, 2, 2).requires_grad_()
    with nlm.backend(backend):
        output = layer.to(x.device)(x)[0]
    return output, *torch.autograd.grad(output.sum(), x)


def layer_of(cell):
    torch.manual_seed(0)
    return nlm.Recurrent(cell, 2, 3)


SCALE = 2.0
SETTINGS = SimpleNamespace(scale=2.0, table={"scales": [2.0]}, tensor=torch.tensor(2.0))
CONFIG = ModuleType("config")
CONFIG.scale = 2.0


def scale():
    return SCALE


class Steep(torch.autograd.Function):
    slope = 2.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * Steep.slope * SCALE


class Base:
    factor = 2.0

    def __call__(self, z, state):
        return z[0] * self.factor


class Scaled(Base):
    def __init__(self):
        self.own = 2.0

    def __call__(self, z, state):
        return super().__call__(z, state) * self.own


def reads_a_global(z, state):
    return (z[0] * SCALE).tanh()


def test_numbers_from_outside_stay_as_they_were_on_both_backends(monkeypatch):
    closed, inner = 2.0, Scaled()

    def function(z, state, settings):
        factors = (closed, scale(), CONFIG.scale, settings.scale, SETTINGS.table["scales"][0])
        return Steep.apply(inner(z, state) * sum(factors) * SETTINGS.tensor / 99).tanh()

    cell = nlm.Cell(functools.partial(function, settings=SETTINGS), 1)
    wanted = results(layer_of(cell), "torch")
    closed = 3.0
    for owner, name in [
        (sys.modules[__name__], "SCALE"), (SETTINGS, "scale"), (CONFIG, "scale"), (Steep, "slope"),
        (Base, "factor"), (inner, "own"),
    ]:  # fmt: skip
        monkeypatch.setattr(owner, name, 3.0)
    monkeypatch.setattr(SETTINGS, "tensor", SETTINGS.tensor.add_(1))
    SETTINGS.table["scales"][0] += 1
    for backend in ("torch", "triton"):
        assert_close(results(copy.deepcopy(layer_of(cell)), backend), wanted)
    fresh = layer_of(nlm.Cell(functools.partial(function, settings=SETTINGS), 1))
    assert not torch.allclose(results(fresh, "torch")[0], wanted[0])


def test_a_pickle_warns_if_a_number_has_changed_since(monkeypatch):
    saved = pickle.dumps(layer_of(nlm.Cell(reads_a_global, 1)))
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0)
    with pytest.warns(UserWarning, match=r"had the numbers \[2.0\], and now has \[3.0\]"):
        layer = pickle.loads(saved)
    assert_close(results(layer, "triton"), results(layer, "torch"))


def test_a_redefined_cell_never_runs_a_stale_kernel(kernels):
    """One name and one line of code, with another number, and then with another gate."""
    x, layers = torch.randn(2, 3, 4, device=kernels.device), {}
    for gates, factor in ((1, 2.0), (1, 3.0), (2, 3.0)):
        cell = nlm.Cell(lambda z, state, factor=factor: z[0] * z[-1] * factor, gates)
        layers[factor, gates] = nlm.Recurrent(cell, 4, 8, bias=False, device=kernels.device)
        for (made_with, _), layer in layers.items():
            z = x[0] @ layer.weight_ih_l0.T
            for steps in (x[:1], x):
                assert_close(layer(steps)[0][0], z[:, :8] * z[:, -8:] * made_with)
    assert set(kernels.launched) == {"nlm_step", "nlm_recurrent_forward"}


@pytest.mark.parametrize("T", [1, 2])
def test_a_parameter_that_the_cell_ignores_has_a_zero_gradient(kernels, T):
    cell = nlm.Cell(lambda z, state, gain, shift: z[0] + shift, 1, parameters=dict(gain=1, shift=0))
    layer = nlm.Recurrent(cell, 4, 8, device=kernels.device)
    with guarded_allocations():
        layer(torch.randn(T, 2, 4, device=kernels.device))[0].sum().backward()
    assert not layer.gain_l0.grad.any() and layer.shift_l0.grad.all()
    assert_close(layer.shift_l0.grad, layer.bias_ih_l0.grad)
