"""Deferred logits act as real ones, or raise. NLM_FUZZ sets how many programs run."""

import collections
import os
import random
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError

import nlm
from nlm.bench.timer import peak_bytes
from nlm.deferred import call, gradients, terms
from tests.deferred.programs import DEFERRED, REDUCTIONS, ROW_WISE, B, Program, T, V, ids_for
from tests.deferred.watch import no_logits, not_built

COUNT = int(os.environ.get("NLM_FUZZ", 400))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Real(nn.Linear):
    def forward(self, x):
        """No view, as `linear`'s result at times is. A view's hooks are lost to an in-place op."""
        return super().forward(x).clone()


def outcome(seed):
    real = Program(seed, Real).run()
    ours = Program(seed, nlm.DeferredLinear).run()
    for mine, theirs in zip(ours.trace, real.trace, strict=True):
        if mine != theirs and mine == ("unsqueeze_", False):
            return "ours raised"
        if mine != theirs:  # PyTorch refuses more in-place ops after a split than after a slice
            assert not theirs[1]
            return "real raised"
    try:
        real.backward()
    except RuntimeError:  # it changed in place what autograd had saved, and fused ops save less
        assert_close(ours.found, {"results": real.found["results"]}, equal_nan=True)
        return "real raised"
    try:
        ours.backward()
    except RuntimeError as error:
        assert "inplace operation" in str(error) or isinstance(error, CheckpointError)
        return "ours raised"
    assert_close(ours.found, real.found, equal_nan=True)
    return "same"


@pytest.mark.parametrize("in_blocks", [False, True], ids=["stored", "recomputed"])
def test_random_programs(monkeypatch, in_blocks):
    counts = collections.Counter()
    for way, name in (("fused", "settle"), ("row-wise", "visit_rows")):
        function = getattr(terms, name)
        monkeypatch.setattr(terms, name, lambda *a, w=way, f=function: counts.update([w]) or f(*a))
    if in_blocks:  # as if these twelve rows were three blocks, and too many to store
        monkeypatch.setattr(call, "LEAST_ROWS", 4)
        monkeypatch.setattr(call, "default_limit", lambda device: 1)
    for seed in range(in_blocks * COUNT, (1 + in_blocks) * COUNT):
        try:
            counts[outcome(seed)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {Program(seed, Real).run().trace}")
            raise
    assert counts["same"] > 0.8 * COUNT and counts["ours raised"] < 0.05 * COUNT, counts
    assert counts["fused"] > 0.03 * COUNT and counts["row-wise"] > 0.2 * COUNT, counts


@pytest.mark.parametrize("name", DEFERRED)
def test_each_step_is_fused_forward_and_backward(name):
    program = Program(1, nlm.DeferredLinear)
    with no_logits():
        z = program.head(program.x).view(B, 1, T, V)
        z = DEFERRED[name](z.log_softmax(-1) if name == "neg" else z, program)
        if name in ("neg", "log_softmax"):
            found = z.gather(-1, ids_for(z)[..., None])
        else:
            found = z.logsumexp(1 if name == "classes second" else -1)
        found.sum().add(program.bias[0]).backward()
    assert (program.x.grad is None) == (name == "detach")


def large_step(seed, head, x, bias):
    """Views and row-wise ops, and then one or two reductions."""
    torch.manual_seed(seed)
    program, z = types.SimpleNamespace(random=random.Random(seed), bias=bias), head(x)
    views = {name: DEFERRED[name] for name in ("shift", "stride", "swap", "cap", "some classes")}
    for table in program.random.choices([views, ROW_WISE], [1, 2], k=2):
        z = program.random.choice(list(table.values()))(z, program)
    reductions = program.random.sample(list(REDUCTIONS.values()), program.random.randint(1, 2))
    loss = sum(each(z, program).mean() for each in reductions)
    return loss, torch.autograd.grad(loss, [x, head.weight, bias], materialize_grads=True)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, COUNT // 20))]
)
def test_random_programs_on_many_blocks_take_less_memory(seed):
    """20 MiB of logits. They are stored at even seeds, and at odd ones the budget forbids it."""
    torch.manual_seed(seed)
    budget = 2**23 if seed % 2 else None
    ours = nlm.DeferredLinear(8, 4099, dtype=torch.float64, memory_budget=budget, strict=True)
    real = Real(8, 4099, dtype=torch.float64)
    real.load_state_dict(ours.state_dict())
    x, bias = (torch.randn(size).double().requires_grad_() for size in ((40, 16, 8), 4099))
    found = []
    with not_built():
        peaks = [
            peak_bytes(lambda h=head: found.append(large_step(seed, h, x, bias)), x.device)
            for head in (ours, real)
        ]
    assert_close(*found)
    assert peaks[0] <= (2 * budget if budget else peaks[1])


def test_the_fuzz_finds_a_gradient_that_goes_astray(monkeypatch):
    monkeypatch.setattr(gradients, "follows_values", lambda edge, logits: True)
    with pytest.raises(AssertionError):
        for seed in range(2000):
            if {"node hook", "flip"} & dict(Program(seed, Real).run().trace).keys():
                outcome(seed)
