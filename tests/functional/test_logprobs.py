"""What `linear_logprobs` owes beyond the contract."""

from dataclasses import replace

import pytest
import torch

from nlm import functional as F
from nlm.functional.head.memory import Blocks, HeadProblem
from tests.contract.checks import assert_same_bits, check, leaves, outputs_of
from tests.contract.ops import KEEP, LOGPROBS, RECOMPUTE, SEVERAL, SMOOTH, each, each_dtype

BOTH = {"logprobs": LOGPROBS, "logprobs-several": SEVERAL}


@each(BOTH)
@each_dtype("float32", "bfloat16")
def test_a_tokens_bits_do_not_depend_on_the_batch(op, kernels, dtype):
    """Nor on its place, on the plan, or on whether a gradient is wanted."""
    op = op.given(temperature=0.8)
    tensors = op.tensors(kernels, dtype, (131 if dtype == torch.bfloat16 else 70, 72, 300))
    whole = outputs_of(op.formula()(**leaves(tensors)))
    for rows, plan in (
        ([6], None),
        ([69, 2, 3, 40, 0], KEEP),
        (range(50, 70), RECOMPUTE),
    ):
        part = tensors | {name: tensors[name][list(rows)] for name in ("input", "index")}
        with op.under(plan, Blocks(9, 128)).planning():
            found = outputs_of(op.formula()(**(leaves(part) if plan else part)))
        assert_same_bits(found, {name: values[list(rows)] for name, values in whole.items()})


def test_logprobs_take_one_tile_at_any_batch_size(kernels, monkeypatch):
    """The interpreter sums alike in every tile, so the test above cannot see this."""
    from nlm.kernels.head import exponentials

    tiles, plain = [], exponentials.tile_for
    monkeypatch.setattr(
        exponentials, "tile_for", lambda head: tiles.append(plain(head)) or tiles[-1]
    )
    for N in (1, 20, 90):
        LOGPROBS.formula()(**LOGPROBS.tensors(kernels, torch.bfloat16, (N, 8, 20)))
    assert len(tiles) == 3 and len(set(tiles)) == 1


@each(BOTH)
@each_dtype("float32", "bfloat16")
@pytest.mark.parametrize("spread", [0.02, 3.0], ids=["flat", "peaked"])
@pytest.mark.parametrize("field", ["logprobs", "entropy", "logsumexp"])
def test_each_results_gradient_alone(op, route, dtype, spread, field):
    place = ["logprobs", "entropy", "logsumexp"].index(field)
    tensors = op.tensors(route, dtype, (6, 16, 75), spread)
    check(replace(op, result=place), route, tensors)


def test_logprobs_and_logsumexp_together_give_the_logits_gradient(route):
    """Their sum is the chosen logit, so the factor of the probabilities is exactly 0."""
    tensors = leaves(LOGPROBS.tensors(route))
    tensors["index"].clamp_(min=0)
    scores = F.linear_logprobs(**tensors)
    (scores.logprobs + scores.logsumexp).sum().backward()
    torch.testing.assert_close(tensors["input"].grad, tensors["linear_weight"][tensors["index"]])


@each({"logprobs": LOGPROBS, "loss-smooth": SMOOTH})
def test_kept_logs_go_back_in_slices_when_a_copy_does_not_fit(op, route, monkeypatch):
    tensors = op.tensors(route, torch.bfloat16, (5, 16, 300 if route.kernels else 20_000))
    monkeypatch.setattr(HeadProblem, "limit", HeadProblem.kept_bytes)
    monkeypatch.setattr("nlm.torch_private.backward_retains_graph", lambda: True)
    check(op.given(softcap=9.0), route, tensors)
    assert not route.kernels or route.launched.count("nlm_dlogits_from_stored") == 5


def test_a_confident_token_keeps_its_logprob_and_entropy(route):
    tensors = LOGPROBS.tensors(route, spread=1.0)
    tensors["index"][:], tensors["linear_bias"][60] = 60, 40
    results = check(LOGPROBS, route, tensors)
    assert ((results["output"] < 0) & (results["output"] > -1e-12)).all()
    assert ((results["output 1"] > 0) & (results["output 1"] < 1e-10)).all()


def test_logprobs_shapes_and_ignored_ids(route):
    x, weight = torch.randn(2, 3, 8, device=route.device), torch.randn(20, 8, device=route.device)
    index = torch.tensor([[7, 1], [1, 7], [7, 7]], device=route.device).expand(2, 3, 2)
    scores = F.linear_logprobs(x, weight, index, ignore_index=7)
    assert torch.equal(scores.logprobs == 0, index == 7)
    assert scores.entropy.shape == scores.logsumexp.shape == scores.argmax.shape == (2, 3)
    assert scores.entropy[:, :2].all() and not any(values[:, 2].any() for values in scores)
    assert F.linear_logprobs(x, weight, index[..., :0]).logprobs.shape == (2, 3, 0)
    assert F.linear_logprobs(x[0, 0], weight, index[0, 0]).logprobs.shape == (2,)
    assert F.linear_logprobs(x[0, 0], weight, index[0, 0, 0]).logprobs.shape == ()
    if route.device == "cpu":
        with pytest.raises(IndexError, match="index holds 21, and needs ids from 0 to 19"):
            F.linear_logprobs(x, weight, 3 * index)
