"""Deferred logits act as real ones, or raise. NLM_FUZZ sets how many programs run."""

import collections
import os

import pytest
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError

import nlm
from nlm.deferred import gradients, terms
from tests.deferred.programs import DEFERRED, B, Program, T, V, ids_for
from tests.deferred.watch import no_logits

COUNT = int(os.environ.get("NLM_FUZZ", 800))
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


def test_random_programs(monkeypatch):
    counts, settle = collections.Counter(), terms.settle
    monkeypatch.setattr(terms, "settle", lambda *a: counts.update(["fused"]) or settle(*a))
    for seed in range(COUNT):
        try:
            counts[outcome(seed)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {Program(seed, Real).run().trace}")
            raise
    assert counts["same"] > 0.8 * COUNT and counts["ours raised"] < 0.05 * COUNT, counts
    assert counts["fused"] > 0.1 * COUNT, counts


@pytest.mark.parametrize("name", DEFERRED)
def test_each_step_is_fused_forward_and_backward(name):
    program = Program(1, nlm.DeferredLinear)
    with no_logits():
        z = program.head(program.x).view(B, 1, T, V)
        z = DEFERRED[name](z.log_softmax(-1) if name == "neg" else z, program)
        axis = z.shape.index(V)
        z.gather(axis, ids_for(z, axis).unsqueeze(axis)).sum().add(program.bias[0]).backward()
    assert (program.x.grad is None) == (name == "detach")


def test_the_fuzz_finds_a_gradient_that_goes_astray(monkeypatch):
    monkeypatch.setattr(gradients, "follows_values", lambda edge, logits: True)
    with pytest.raises(AssertionError):
        for seed in range(2000):
            outcome(seed)
