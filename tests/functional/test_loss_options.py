"""The loss's options in every combination, and its agreement with PyTorch's op of the same name."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import nlm
from nlm import functional as F
from nlm.functional.head.memory import Blocks
from nlm.reference import exact
from tests.contract.checks import check, leaves, run
from tests.contract.ops import CHUNKED, KEEP, LOSS, RECOMPUTE, SMOOTH, WEIGHTED, each, each_dtype

OPTIONS = {
    "label_smoothing": 0.2,
    "z_loss": 0.02,
    "softcap": 6.0,
    "temperature": 0.6,
    "return_stats": True,
}
TENSORS = ("weight", "token_weight")
SUBSETS = [
    subset for size in range(8) for subset in itertools.combinations([*OPTIONS, *TENSORS], size)
]
PLANS = {
    "keep": (KEEP,),
    "chunks": (CHUNKED, Blocks(4, 1024)),
    "recompute": (RECOMPUTE, Blocks(6, 64)),
}


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("third", range(3))  # on a GPU each subset compiles kernels of its own
def test_any_combination(route, plan, third):
    """The fallback takes every subset of the options. The kernels take some, and the whole set."""
    choice = random.Random(plan)
    subsets = [*choice.sample(SUBSETS, 9), SUBSETS[-1]] if route.kernels else SUBSETS
    for subset in subsets[third::3]:
        options = {name: OPTIONS[name] for name in subset if name in OPTIONS}
        options["reduction"] = choice.choice(
            ["mean", "sum", "none"][: 2 if plan == "chunks" else 3]
        )
        options["skip_ignored"] = choice.random() < 0.5
        op = replace(WEIGHTED, options=options, plan=PLANS[plan])
        tensors = op.tensors(route, choice.choice([torch.float32, torch.bfloat16]), (9, 16, 70))
        check(op, route, {n: t for n, t in tensors.items() if n in subset or n not in TENSORS})


@each({"loss-weighted": WEIGHTED, "loss-smooth": SMOOTH})
@pytest.mark.parametrize("plan", PLANS)
def test_options_across_the_fallbacks_tiles(op, fallback, plan):
    blocks = {"recompute": (RECOMPUTE, Blocks(6, 2112))}
    op = op.given(softcap=9.0).under(*blocks.get(plan, PLANS[plan]))
    check(op, fallback, op.tensors(fallback, size=(9, 8, 5000)))


@each_dtype("float32", "bfloat16")
@pytest.mark.parametrize("plan", PLANS)
def test_z_loss_that_cancels_the_factor_of_the_probabilities(route, dtype, plan):
    """At a log-sum-exp of -1 / (2 z_loss), only the target's own term is left of the gradient."""
    op = LOSS.given(z_loss=1 / 64).under(*PLANS[plan])
    tensors = op.tensors(route, dtype, (4, 16, 70))
    tensors["linear_weight"][5], tensors["linear_bias"][:] = 0, -60
    tensors["linear_bias"][5], tensors["target"][:] = -32, 9
    assert (exact.logits(*list(tensors.values())[:3]).logsumexp(1).float() == -32).all()
    assert check(op, route, tensors)["input"].norm() > 0.01


def test_loss_accuracy_breaks_ties_as_argmax_does(route):
    x, weight = torch.ones(3, 8, device=route.device), torch.zeros(300, 8, device=route.device)
    target = torch.tensor([0, 1, 299], device=route.device)
    stats = F.linear_cross_entropy(x, weight, target, reduction="none", return_stats=True)
    assert stats.accuracy.tolist() == [1, 0, 0]
    torch.testing.assert_close(stats.entropy, stats.loss)


def test_a_loss_mask_is_the_same_as_ignoring(route):
    tensors = LOSS.tensors(route)
    mask = torch.arange(len(tensors["input"]), device=route.device) % 3 != 0
    masked = run(LOSS.given(token_weight=mask).formula(), leaves(tensors))
    tensors["target"][~mask] = -100
    torch.testing.assert_close(masked, run(LOSS.formula(), leaves(tensors)), rtol=0, atol=0)


def ids(*shape):
    return torch.randint(7, shape)


def probabilities(*shape, axis=1):
    return torch.randn(shape).softmax(axis)


# The shapes of the input and the weight, what makes the target, and options.
TORCHS_CALLS = {
    "batch": ((5, 4), (7, 4), lambda: ids(5), {}),
    "one token": ((4,), (7, 4), ids, {}),
    "bytes": ((5, 4), (7, 4), lambda: ids(5).byte(), {}),
    "ignored id": ((30, 4), (7, 4), lambda: ids(30), {"ignore_index": np.int64(3)}),
    "probabilities": ((5, 4), (7, 4), lambda: probabilities(5, 7), {}),
    "one token's probabilities": ((4,), (7, 4), lambda: probabilities(7, axis=0), {}),
    "three axes": ((5, 4), (7, 3, 4), lambda: ids(5, 3), {"ignore_index": 2}),
    "four axes": ((5, 4), (7, 3, 2, 4), lambda: probabilities(5, 7, 3, 2), {}),
}


@pytest.mark.skipif(
    not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="needs torch 2.13 to compare with"
)
@pytest.mark.parametrize("x, w, target, options", TORCHS_CALLS.values(), ids=TORCHS_CALLS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_whatever_pytorchs_loss_takes(fallback, x, w, target, options, reduction, weighted):
    tensors = {
        "input": torch.randn(x),
        "linear_weight": torch.randn(w),
        "linear_bias": torch.randn(w[:-1]),
    }
    options = options | {"target": target(), "reduction": reduction}
    if weighted:
        options |= {"weight": torch.rand(7), "label_smoothing": np.float32(0.25)}
    chunked = torch.nn.LinearCrossEntropyOptions()
    ours = run(lambda **t: F.linear_cross_entropy(**t, **options, options=chunked), leaves(tensors))
    if options["target"].dtype == torch.uint8:  # which torch's smoothing does not take
        options["target"] = options["target"].long()
    theirs = run(
        lambda **t: torch.nn.functional.linear_cross_entropy(**t, **options), leaves(tensors)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_one_hot_probabilities_equal_ids_with_every_option(fallback, reduction):
    op = SMOOTH.given(softcap=5.0, temperature=0.7, reduction=reduction)
    tensors = op.tensors(fallback, size=(12, 8, 20))
    tensors["target"].clamp_(min=0)
    for name in ("input", "target", "token_weight"):
        tensors[name] = tensors[name].unflatten(0, (3, 4))
    one_hot = tensors | {"target": torch.nn.functional.one_hot(tensors["target"], 20).float()}
    torch.testing.assert_close(
        run(op.formula(), leaves(one_hot, {"target"})), check(op, fallback, tensors)
    )


def test_what_probability_targets_refuse():
    x, w, target = torch.randn(5, 4), torch.randn(7, 4), probabilities(5, 7)
    with pytest.raises(ValueError, match="ignore_index is 3, and must be None"):
        F.linear_cross_entropy(x, w, target, ignore_index=3)
    with pytest.raises(ValueError, match="memory_budget is 100 bytes, and needs at least 1,120"):
        F.linear_cross_entropy(x, w, target, memory_budget=100)
    with pytest.raises(TypeError, match=r"needs integer ids, or the logits' shape \(5, 7\)"):
        F.linear_cross_entropy(x, w, target[:, 0])
    with nlm.backend("triton"), pytest.raises(RuntimeError, match="no kernel for probability"):
        F.linear_cross_entropy(x, w, target)
