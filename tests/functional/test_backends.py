"""Which backend runs."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import nlm
from nlm.functional import backends


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "hip, gpu, dtype, loss, others",
    [
        (None, {"major": 7, "minor": 0}, torch.float16, False, False),
        (None, {"major": 7, "minor": 5}, torch.float16, True, False),
        (None, {"major": 8}, torch.float16, True, True),
        (None, {"major": 12}, torch.float32, True, True),
        (None, {"major": 9}, torch.float64, False, False),
        ("7.0", {"gcnArchName": "gfx942:sramecc+:xnack-"}, torch.bfloat16, True, True),
        ("7.0", {"gcnArchName": "gfx1030"}, torch.bfloat16, False, False),
    ],
)
def test_auto_on_gpus(monkeypatch, hip, gpu, dtype, loss, others):
    monkeypatch.setattr(backends, "HAS_TRITON", True)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**gpu))
    with nlm.backend("auto"):
        input = SimpleNamespace(is_cuda=True, device=0)
        assert backends.takes_kernels(input, dtype, loss=True) is loss
        assert backends.takes_kernels(input, dtype) is others


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_auto_elsewhere_is_the_fallback(device):
    with nlm.backend("auto"):
        assert not backends.takes_kernels(torch.empty(0, device=device), torch.float32)


def test_triton_never_falls_back(kernels, monkeypatch):
    with pytest.raises(TypeError, match="got torch.float64"):
        nlm.RNNCell(2, 2).double()(torch.ones(2, dtype=torch.float64))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="got tensors on cpu.*TRITON_INTERPRET=1"):
        nlm.RNNCell(2, 2)(torch.ones(2))


def test_the_setting_is_checked_and_restored(fallback):
    with pytest.raises(ValueError, match="backend is 'cuda'"), nlm.backend("cuda"):
        pass
    with pytest.raises(KeyError), nlm.backend("triton"):
        raise KeyError
    assert backends.describe(torch.device("cpu"), torch.float32) == "torch"


@pytest.mark.parametrize("leaving", list(itertools.permutations(range(3))), ids=str)
def test_blocks_may_end_in_any_order_as_those_of_threads_do(fallback, leaving):
    def setting():
        return backends.explain(torch.device("meta"), torch.float32)

    before, names = setting(), dict(enumerate(["triton", "torch", "triton"]))
    blocks = [nlm.backend(name) for name in names.values()]
    for block in blocks:
        block.__enter__()
    for place in leaving:
        assert setting().endswith(names[max(names)])
        blocks[place].__exit__(None, None, None)
        del names[place]
    assert setting() == before


def test_a_block_compiles_and_a_compiled_call_follows_the_setting(fallback):
    def inside(x):
        with nlm.backend("auto"):
            return x + backends.takes_kernels(x, x.dtype)

    def outside(x):
        return x + backends.takes_kernels(x.to("meta"), x.dtype)

    inside, outside = (torch.compile(f, backend="eager", fullgraph=True) for f in (inside, outside))
    assert inside(torch.zeros(())) == outside(torch.zeros(())) == 0
    with nlm.backend("triton"):
        assert (inside(torch.zeros(())), outside(torch.zeros(()))) == (0, 1)


def test_the_environment_alone_runs_the_kernels_on_a_cpu(kernels):
    code = "import sys, torch, nlm; nlm.RNNCell(2, 2)(torch.ones(2)); print(*sys.modules)"
    done = python(code, NLM_BACKEND="triton", TRITON_INTERPRET="1")
    assert "nlm.kernels.recurrent.step" in done.stdout.split()
    assert "NLM_BACKEND is 'fast'" in python(code, NLM_BACKEND="fast").stderr


def test_without_triton_everything_runs_on_the_fallback():
    done = python(
        """
import sys
sys.modules["triton"] = None
import torch, nlm, nlm.cli.main
nlm.LinearSoftmax(3, 4)(nlm.RNNCell(2, 3)(torch.ones(1, 2)), torch.tensor([1])).backward()
print("trained")
with nlm.backend("triton"):
    nlm.RNNCell(2, 3)(torch.ones(2))
"""
    )
    assert done.stdout == "trained\n"
    assert "needs Triton, which is not installed" in done.stderr
