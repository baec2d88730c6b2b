"""What the contract's suite leaves out of `gated_linear`, `window_linear` and `selective_scan`."""

import copy
import functools
import math
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

import nlm
from nlm import functional as F
from nlm.bench.timer import peak_bytes
from nlm.kernels.mixing.operands import ACTIVATIONS, CHUNK, projections
from tests.contract import ops
from tests.contract.checks import check, leaves, run
from tests.contract.ops import GATED, SCAN, WINDOW, each, each_dtype

TIMED = ("input", "delta", "B", "C", "resets")


def scan_of(T):
    return replace(SCAN, make=functools.partial(ops.scan_tensors, T=T))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@each_dtype("float32", "bfloat16")
def test_every_gated_activation(route, activation, dtype):
    make = functools.partial(ops.gated_tensors, projections=projections(activation))
    op = replace(GATED, make=make).given(activation=activation)
    check(op, route, op.tensors(route, dtype))


def test_a_gated_window_with_leading_axes_and_narrow_ids(route):
    op, tensors = WINDOW.given(activation="geglu"), WINDOW.tensors(route, size=(12, 8, 10))
    wanted = check(op, route, tensors)["output"]
    ids = tensors["ids"].to(torch.uint8).view(3, 4, 3)
    assert torch.equal(op.formula()(**tensors | {"ids": ids}), wanted.view(3, 4, 5))


@each_dtype("float32", "bfloat16")
@pytest.mark.parametrize("T", [1, 5, CHUNK, 2 * CHUNK + 1])
def test_a_scan_over_several_chunks(route, T, dtype):
    check(scan_of(T), route, scan_of(T).tensors(route, dtype, (2, 5, 7)))


def test_a_scan_without_its_optional_tensors(route):
    tensors = SCAN.tensors(route)
    check(SCAN, route, {n: t for n, t in tensors.items() if n not in ("D", "state", "resets")})


@pytest.mark.parametrize("cuts", [[2], [0, 4], [1, 2, 3]], ids=["halves", "empty", "steps"])
def test_a_scan_of_four_steps_in_parts_is_the_same(route, cuts):
    """mamba 258."""

    def in_parts(state, **tensors):
        outputs = []
        for part in zip(*(tensors[name].tensor_split(cuts, 1) for name in TIMED), strict=True):
            step = len(cuts) == 3
            given = {n: t[:, 0] if step else t for n, t in zip(TIMED, part, strict=True)}
            y, state = F.selective_scan(**tensors | given, state=state)
            outputs.append(y[:, None] if step else y)
        return torch.cat(outputs, 1), state

    tensors = scan_of(4).tensors(route, size=(2, 5, 7))
    torch.testing.assert_close(run(in_parts, leaves(tensors)), run(SCAN.formula(), leaves(tensors)))


def test_nothing_crosses_a_reset_not_even_a_nan(route):
    tensors = scan_of(4).tensors(route, size=(2, 5, 7))
    tensors["resets"].fill_(False)[:, 2] = True
    tensors["state"][0] = math.nan
    tensors = leaves(tensors)
    y, final = F.selective_scan(**tensors)
    later = {n: t[:, 2:] if n in TIMED else t for n, t in tensors.items() if n != "state"}
    torch.testing.assert_close((y[:, 2:], final), F.selective_scan(**later))
    assert y[0, :2].isnan().all() and y[1].isfinite().all()
    y[:, 2:].sum().backward()
    assert not tensors["state"].grad.any() and not tensors["input"].grad[:, :2].any()


def test_a_16_bit_scan_takes_float32_parameters_and_carries_float32(route):
    narrow = SCAN.tensors(route, torch.bfloat16)
    mixed = narrow | {name: narrow[name].float() for name in ("A", "D", "state")}
    results = run(SCAN.formula(), leaves(mixed))
    assert torch.equal(results["output"], SCAN.formula()(**narrow)[0])
    assert {results[name].dtype for name in ("output 1", "A", "D", "state")} == {torch.float32}


def test_a_scan_never_holds_every_state(route):
    """The kernels' allocations are counted on meta tensors, at the benchmark's shape."""
    B, T, H, S, device = (8, 2048, 1536, 16, "meta") if route.kernels else (2, 1024, 64, 16, "cpu")
    shapes = [(B, T, H), (B, T, H), (H, S), (B, T, S), (B, T, S)]
    tensors = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]
    sizes = []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.nbytes if function is torch.empty else 0)
            return result

    def step():
        F.selective_scan(*tensors)[0].sum().backward()

    with Sizes():
        held = step() or sum(sizes) if route.kernels else peak_bytes(step, tensors[0].device)
    assert 2 * tensors[0].nbytes <= held < 4 * B * T * H * S * 0.7


def test_a_window_builds_no_concatenation(kernels):
    ids = torch.randint(9, (128, 16), device=kernels.device)
    table, weight = (
        torch.randn(s, device=ids.device, requires_grad=True) for s in ((9, 64), (4, 1024))
    )
    peak = peak_bytes(lambda: F.window_linear(ids, table, weight).sum().backward(), ids.device)
    assert peak < ids.numel() * 64 * 4 / 3


@each({"gated": GATED, "window": WINDOW.given(activation="relu")})
def test_a_nan_stays_in_its_row(route, op):
    tensors = op.tensors(route)
    tensors["input"][1, 0] = math.nan
    hit = (tensors["ids"] == 1).any(1) if "ids" in tensors else tensors["input"].isnan().any(1)
    output = op.formula()(**tensors)
    assert hit.any() and output[hit].isnan().all() and output[~hit].isfinite().all()


MISUSES = [
    (
        GATED,
        "linear_weight",
        lambda t: t[1:],
        r"weight has shape \(149, 24\), and needs \(2H, 24\)",
    ),
    (GATED, "bias", lambda t: t[1:], "bias has shape"),
    (GATED, "bias", lambda t: t.half(), "bias has dtype torch.float16"),
    (GATED, "input", lambda t: t.sum(), r"input has shape \(\)"),
    (WINDOW, "ids", lambda t: t[:, :2], r"weight has shape .* needs \(H, 48\)"),
    (WINDOW, "ids", lambda t: t.float(), "ids has dtype"),
    (WINDOW, "ids", lambda t: t.cpu().fill_(7), "ids holds 7, and needs ids from 0 to 6"),
    (WINDOW, "ids", lambda t: t.cpu().fill_(-1), "ids holds -1"),
    (WINDOW, "input", lambda t: t[0], "embedding has shape"),
    *((SCAN, name, lambda t: t[1:], f"{name} has shape") for name in ("delta", "A", "B", "C", "D")),
    (SCAN, "state", lambda t: t.mT, "state has shape"),
    (SCAN, "state", lambda t: t.to("meta"), "state is on meta"),
    (SCAN, "B", lambda t: t.double(), "B has dtype torch.float64"),
    (SCAN, "C", lambda t: None, "C is a NoneType"),
    (SCAN, "resets", lambda t: t.int(), "resets has dtype"),
    (SCAN, "input", lambda t: t[None], "input has shape"),
]


@pytest.mark.parametrize("op, name, spoil, cause", MISUSES, ids=[each[3][:20] for each in MISUSES])
def test_a_wrong_argument_of_gated_window_or_scan(route, op, name, spoil, cause):
    if "holds" in cause and route.device != "cpu":
        pytest.skip("a GPU asserts")
    tensors = op.tensors(route)
    with pytest.raises((ValueError, TypeError, IndexError), match=f"^{cause}"):
        op.formula()(**tensors | {name: spoil(tensors[name])})
    assert not route.launched


def test_the_gated_window_and_scan_modules(route):
    with pytest.raises(ValueError, match="activation is 'selu'"):
        nlm.GatedLinear(2, 3, activation="selu")
    x, ids = torch.randn(2, 3, 6).to(route.device), torch.tensor([[0, 2]], device=route.device)
    linear, gated = nn.Linear(6, 8, device=route.device), nlm.GatedLinear(6, 4, activation="glu")
    gated.to(route.device).load_state_dict(linear.state_dict())
    torch.testing.assert_close(gated(x), nn.functional.glu(linear(x)))
    layers = {gated: [x], nlm.WindowLinear(2, 6, 4): [ids, x[0]], nlm.SelectiveScan(6, 2): [x]}
    for layer, given in layers.items():
        wanted = layer.to(route.device)(*given)
        for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            torch.testing.assert_close(twin(*given), wanted, rtol=0, atol=0)
        layer.to("meta").to_empty(device=route.device).apply(lambda m: m.reset_parameters())
        assert layer(*given)[0].isfinite().all()
