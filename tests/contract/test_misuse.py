"""A wrong argument is refused before any launch, by name."""

import subprocess
import sys

import pytest
import torch

from nlm import functional as F
from tests.contract import ops
from tests.contract.checks import guarded_allocations
from tests.contract.ops import KL, LOGPROBS, LOSS, STEP, TOPK, WEIGHTED, each, is_head

HEADS = {name: op for name, op in ops.FUNCTIONS.items() if is_head(op)}
# tests/layers/test_recurrent_misuse.py has the layers, whose sizes come from their constructors.
FUNCTIONS = HEADS | {name: op for name, op in ops.FUNCTIONS.items() if name.startswith("step")}
SPOILERS = {
    "shape": (lambda t: torch.cat([t, t], -1), ValueError, r"has shape \(.*needs \("),
    "axes": (lambda t: t[None, None], ValueError, r"has shape \(.*needs \("),
    "dtype": (lambda t: t.cfloat(), TypeError, "has dtype torch.complex64, and needs"),
    "device": (lambda t: t.to("meta"), ValueError, "is on meta, and must be on"),
    "type": (lambda t: t.tolist(), TypeError, "is a list, and must be a tensor"),
}


@each(FUNCTIONS | {"loss-weighted": WEIGHTED})
@pytest.mark.parametrize("spoil, error, words", SPOILERS.values(), ids=SPOILERS)
def test_a_wrong_tensor(op, route, spoil, error, words):
    tensors = op.tensors(route)
    for name in list(tensors)[1:]:
        # A teacher's width is free, and for the loss a weight may have more axes.
        called = {"hx": r"hx(\[0\])?", "cx": r"hx\[1\]"}.get(name, name)
        cause = rf"^{called} {words}|^\w+ has shape .* to match .*{name}"
        with pytest.raises(error, match=cause):
            op.formula()(**tensors | {name: spoil(tensors[name])})
    assert not route.launched


@each(FUNCTIONS)
def test_a_wrong_input(op, route):
    tensors = op.tensors(route)
    with pytest.raises(TypeError, match="input has dtype torch.int64"):
        op.formula()(**tensors | {"input": tensors["input"].long()})
    with pytest.raises(ValueError, match=r"input has shape \(\)"):
        op.formula()(**tensors | {"input": tensors["input"].sum()})
    with pytest.raises(TypeError, match="input is a NoneType"):
        op.formula()(**tensors | {"input": None})


@each(HEADS)
@pytest.mark.parametrize(
    "name, value",
    [
        *(("temperature", value) for value in (0, -1.0, float("nan"), float("inf"), "1")),
        *(("softcap", value) for value in (0, -30.0, True)),
        *(("memory_budget", value) for value in (0, -5, "lots", "5 parsecs", "", True, 100)),
    ],
)
def test_a_wrong_head_option(op, route, name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} is .*, and (must|needs)"):
        op.given(**{name: value}).formula()(**op.tensors(route))
    assert not route.launched


WRONG_OPTIONS = [
    (LOSS, "reduction", "batchmean"),
    (LOSS, "ignore_index", 1.5),
    (LOSS, "label_smoothing", 1.5),
    (LOSS, "label_smoothing", -0.1),
    (LOSS, "z_loss", -1e-4),
    (LOGPROBS, "ignore_index", None),
    (TOPK, "k", 76),
    (TOPK, "k", -1),
    (TOPK, "k", 2.0),
    (KL, "divergence", "js"),
    (KL, "beta", 0.5),
    (KL.given(divergence="jensen-shannon"), "beta", 1),
    (KL, "teacher_softcap", 0),
    (STEP, "nonlinearity", "gelu"),
]


@each(FUNCTIONS)
def test_operands_of_two_dtypes(op, route):
    tensors = op.tensors(route)
    name = list(tensors)[1]
    with pytest.raises(
        TypeError, match=rf"^{name}\S* has dtype torch.float16, and needs torch.float32"
    ):
        op.formula()(**tensors | {name: tensors[name].half()})


@pytest.mark.parametrize("name", ["weight", "token_weight"])
def test_a_loss_weight_that_wants_a_gradient(route, name):
    tensors = WEIGHTED.tensors(route)
    tensors[name].requires_grad_()
    with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
        WEIGHTED.formula()(**tensors)


@pytest.mark.parametrize(
    "op, name, value", WRONG_OPTIONS, ids=lambda x: getattr(x, "function", None)
)
def test_a_wrong_option(op, route, name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} is {value!r}, and must"):
        op.given(**{name: value}).formula()(**op.tensors(route))


ON_A_GPU = """
import torch
from nlm.functional import linear_cross_entropy
x = torch.ones(1, 8, device="cuda")
linear_cross_entropy(x, x, torch.tensor([{id}], device="cuda")).item()
"""


@pytest.mark.parametrize("id", [75, -1, 2**40])
def test_a_loss_target_outside_the_vocabulary(route, id):
    if route.device == "cuda":  # an assert ends the process's use of the GPU
        command = [sys.executable, "-c", ON_A_GPU.format(id=id)]
        assert (
            "device-side assert" in subprocess.run(command, capture_output=True, text=True).stderr
        )
        return
    tensors = LOSS.tensors(route)
    tensors["target"][4] = id
    with pytest.raises(IndexError, match=f"target holds {id}, and needs ids from 0 to 74"):
        F.linear_cross_entropy(**tensors)
    assert not route.launched


def test_loss_kernels_read_nothing_at_a_wild_target(kernels, monkeypatch):
    """On a GPU the assert is asynchronous, so the kernels must be safe without it."""
    monkeypatch.setattr("nlm.functional.head.cross_entropy.check_range", lambda *_: None)
    monkeypatch.setattr("nlm.kernels.head.targets.WITH_ASSERTIONS", {})
    tensors = LOSS.tensors(kernels)
    tensors["input"].requires_grad_()
    clean = F.linear_cross_entropy(**tensors, reduction="none")
    tensors["target"][0] = 2**50
    assert torch.equal(F.linear_cross_entropy(**tensors, reduction="none")[1:], clean[1:])
    with guarded_allocations():
        F.linear_cross_entropy(**tensors, label_smoothing=0.1, z_loss=0.1).backward()
