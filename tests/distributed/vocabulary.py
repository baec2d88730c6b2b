"""What each rank checks of a head that is sharded by rows."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from nlm import functional as F
from nlm.reference import exact
from tests.contract import ops
from tests.contract.checks import compare, leaves, run

CPU = SimpleNamespace(device="cpu")
SHARDED = ("linear_weight", "linear_bias")


def shard(mesh, tensors, names=SHARDED):
    return {
        name: distribute_tensor(t.detach(), mesh, [Shard(0)], src_data_rank=None).requires_grad_(
            t.requires_grad
        )
        if name in names
        else t
        for name, t in tensors.items()
    }


def check(mesh, op, tensors, names=SHARDED):
    results = run(op.formula(), shard(mesh, leaves(tensors), names))
    whole = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in results.items()}
    compare(op, tensors, whole)


def scores_and_gradients(mesh, kernels):
    """75 words are uneven for 2 ranks, and 4 leave the last of 3 with none."""
    capped = dict(softcap=9.0, temperature=0.7)
    every = [ops.LOSS, ops.SMOOTH.given(**capped), ops.SEVERAL.given(**capped), ops.TOPK.given(k=3)]
    for op in every if kernels else [*every, ops.WEIGHTED.given(reduction="none"), ops.SMOOTH]:
        for V, dtype in ((75, torch.bfloat16 if kernels else torch.float32), (4, torch.float32)):
            check(mesh, op, op.tensors(CPU, dtype, (11, 24, V)))


def sampled_backward(mesh, kernels):
    """With every column kept it is exact. With a quarter, the mean of many draws nears that."""
    for V in (75, 4):
        op = ops.SMOOTH.given(sampled_backward=0.999)
        check(mesh, op, op.tensors(CPU, size=(11, 24, V)))
    tensors = ops.LOSS.tensors(CPU, spread=1.0)

    def dx(share):
        op = ops.LOSS.given(sampled_backward=share)
        return run(op.formula(), shard(mesh, leaves(tensors)))["input"]

    if not kernels:
        errors = torch.stack([dx(0.25) for _ in range(64)]) - dx(None)
        assert 0 < errors.mean(0).norm() < errors.flatten(1).norm(dim=1).mean() / 5


def special_values(mesh, kernels):
    tensors = ops.LOSS.tensors(CPU)
    check(mesh, ops.LOSS, tensors, names=["linear_weight"])  # with a plain bias
    check(mesh, ops.LOSS.given(reduction="sum"), tensors | {"target": torch.full((11,), -100)})
    confident = ops.LOSS.tensors(CPU, spread=60.0)
    confident["target"] = exact.logits(*list(confident.values())[:3]).argmax(1)
    check(mesh, ops.LOSS, confident)
    tensors["linear_bias"][:38] = -math.inf  # the whole of the first shard
    tensors["target"] = tensors["target"].where(tensors["target"] < 0, 40 + torch.arange(11))
    check(mesh, ops.LOSS.given(return_stats=True), tensors)
    del tensors["target"]
    check(mesh, dataclasses.replace(ops.TOPK, options={"k": 30}), tensors)


def sampling(mesh, kernels):
    """Chi-squared, with ranks seeded alike and apart."""
    N, head = 64 if kernels else 4000, ops.head_tensors(1, 8, 13, spread=1.5)
    log_p = exact.linear_log_softmax(**head)[0]
    given = shard(mesh, head | {"input": head["input"].expand(N, -1)})
    every = [{}, {"top_k": 6, "top_p": 0.8}, {"top_p": 0.9}, {"min_p": 0.2}, {"top_p": 0.0}]
    for number, filters in enumerate(every[:2] if kernels else every):
        generator = torch.Generator().manual_seed(number % 2 * dist.get_rank())
        tokens, logprobs = F.linear_sample(**given, **filters, generator=generator)
        expected = N * exact.sampling_probabilities(**head, **filters)[0]
        counts = tokens.bincount(minlength=13)
        assert not counts[expected == 0].any()
        assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < 45, filters
        assert_close(logprobs, log_p[tokens].float())
        dist.broadcast(first := tokens.clone(), 0)
        assert torch.equal(first, tokens)
    by_row = {"top_k": [1, 13, 13, 13], "top_p": [1, 0.0, 1, 1], "min_p": [0, 0, 1.0, 0]}
    by_row = {name: torch.tensor(values * (N // 4)) for name, values in by_row.items()}
    likeliest = F.linear_sample(**given, **by_row, seed=torch.arange(N)).tokens == log_p.argmax()
    assert likeliest.view(-1, 4).all(0).tolist() == [True, True, True, False]
    few = shard(mesh, tensors := ops.head_tensors(5, 8, 4, spread=2.0))
    few["input"][4] = math.nan
    greedy = F.linear_sample(**few, temperature=torch.zeros(5)).tokens
    assert greedy.tolist() == [*exact.logits(**tensors).argmax(1)[:4].tolist(), -1]


def refusals(mesh, kernels):
    tensors = ops.LOSS.tensors(CPU)
    for name, placement in (
        ("linear_weight", Shard(1)),
        ("linear_weight", Replicate()),
        ("input", Shard(0)),
    ):
        wrong = {name: distribute_tensor(tensors[name], mesh, [placement], src_data_rank=None)}
        with pytest.raises(ValueError, match=f"^{name} has placements .* redistribute"):
            F.linear_cross_entropy(**shard(mesh, tensors) | wrong)
    given = shard(mesh, tensors)
    replicated = {
        n: DTensor.from_local(tensors[n], mesh, [Replicate()]) for n in ("input", "target")
    }
    assert F.linear_cross_entropy(**given | replicated) == F.linear_cross_entropy(**given)
    with pytest.raises(ValueError, match="same on every rank"):
        F.linear_cross_entropy(**given | {"target": torch.full((11,), dist.get_rank())})
    with pytest.raises(IndexError, match="from 0 to 74"):
        F.linear_cross_entropy(**given | {"target": torch.full((11,), 75)})
    with pytest.raises(TypeError, match="linear_weight is a DTensor"):
        F.linear_softmax(given["input"], given["linear_weight"])


CHECKS = [sampled_backward, scores_and_gradients, special_values, sampling, refusals]
