"""`sampled_backward` leaves the loss exact, and the gradients unbiased."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nlm
from nlm import functional as F
from nlm.functional.head import sampled_gradients
from nlm.functional.head.memory import Blocks, HeadProblem
from nlm.kernels.runtime.events import listening, routes_in
from tests.contract.checks import assert_same_bits, check, leaves, run
from tests.contract.ops import CHUNKED, KEEP, LOSS, RECOMPUTE, SMOOTH, WEIGHTED, each, each_dtype
from tests.integrations.tiny import batch, gradients, model_of

SIZE = (12, 8, 61)
KINDS = {
    "plain": LOSS,
    "by token, capped": LOSS.given(reduction="none", softcap=4.0, temperature=0.7),
    "weights and z-loss": WEIGHTED.given(z_loss=0.05),
    "smoothing": SMOOTH,
    "chunks": WEIGHTED.under(CHUNKED, Blocks(5, 61)),
    "blocks": LOSS.given(reduction="none").under(RECOMPUTE, Blocks(7, 64)),
    "two sweeps": SMOOTH.under(RECOMPUTE, Blocks(7, 64, together=False)),
}


def size_for(op):
    """Blocks cut the vocabulary only at multiples of 64."""
    return (12, 8, 150) if op.plan and op.plan[0] is RECOMPUTE else SIZE


def sampled(op, tensors, share=0.25, frozen=(), **options):
    with op.planning():
        formula = op.given(sampled_backward=share, **options).formula()
        return run(formula, leaves(tensors, frozen))


def errors_of_the_mean(op, tensors, counts):
    """Of dX and dW together, after each count of draws."""

    def flat(results):
        return torch.cat([results[name].flatten() for name in ("input", "linear_weight")])

    wanted = flat(sampled(op, tensors, None))
    draws = torch.stack([flat(sampled(op, tensors)) - wanted for _ in range(counts[-1])])
    return [
        draws.view(-1, n, len(wanted)).mean(1).norm(dim=1).square().mean().sqrt() for n in counts
    ]


def assert_converges(op, tensors):
    one, some, many = errors_of_the_mean(op, tensors, (1, 20, 400))
    assert 0.7 < some * 20**0.5 / one < 1.4 and many * 400**0.5 / one < 1.7


@each(KINDS)
def test_the_mean_of_n_draws_converges_as_one_over_root_n(op, fallback):
    assert_converges(op, op.tensors(fallback, torch.float64, size_for(op), spread=1.0))


def test_that_fails_without_the_weights(fallback, monkeypatch):
    def unweighted(*args):
        columns, weights = draw(*args)
        return columns, torch.ones_like(weights)

    draw = sampled_gradients.draw
    monkeypatch.setattr(sampled_gradients, "draw", unweighted)
    with pytest.raises(AssertionError):
        assert_converges(LOSS, LOSS.tensors(fallback, torch.float64, SIZE, spread=1.0))


@each(KINDS)
@each_dtype("float32", "bfloat16", "float16")
def test_with_every_column_kept_it_meets_the_contracts_bound(op, route, dtype, monkeypatch):
    monkeypatch.setattr(HeadProblem, "sampled_piece", 40)
    check(op.given(sampled_backward=0.999), route, op.tensors(route, dtype, size_for(op)))
    assert ("nlm_gather_columns" in route.launched) == route.kernels


@pytest.mark.hardware
@each(KINDS)
def test_the_kernels_draw_what_the_fallback_does(op, kernels, monkeypatch):
    tensors = op.tensors(kernels, size=size_for(op))
    torch.manual_seed(1)
    found = sampled(op, tensors)
    assert {"nlm_marginals", "nlm_gather_columns"} <= set(kernels.launched)
    monkeypatch.undo()
    with nlm.backend("torch"):
        torch.manual_seed(1)
        assert_close(found, sampled(op, tensors), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("frozen", [(), ("linear_weight", "linear_bias"), ("input",)], ids=str)
def test_the_loss_statistics_and_db_stay_exact_and_a_seed_repeats(route, frozen):
    op, tensors = WEIGHTED.given(return_stats=True), WEIGHTED.tensors(route, size=SIZE)
    first, again, other = (
        sampled(op, tensors, frozen=frozen, generator=torch.Generator(route.device).manual_seed(n))
        for n in (1, 1, 2)
    )
    assert_same_bits(first, again)
    for name, wanted in sampled(op, tensors, None, frozen).items():
        noisy = name in ("input", "linear_weight")
        assert torch.allclose(first[name], wanted, atol=1e-6) != noisy
        assert torch.equal(first[name], other[name]) != noisy


def test_a_share_of_one_is_exact_and_draws_nothing(route):
    tensors = LOSS.tensors(route)
    state = torch.get_rng_state()
    assert_same_bits(sampled(LOSS, tensors, 1), sampled(LOSS, tensors, None))
    assert torch.equal(state, torch.get_rng_state())


def test_backward_multiplies_a_quarter(fallback):
    tensors = LOSS.tensors(fallback, size=(10, 8, 1000))
    multiply = sampled_gradients.multiply
    with mock.patch.object(sampled_gradients, "multiply", wraps=multiply) as gemms:
        sampled(LOSS, tensors, skip_ignored=False)
    work = sum(a.numel() * b.shape[1] for _, a, b, _ in (c.args for c in gemms.call_args_list))
    assert work == 2 * 10 * 8 * 256


@pytest.mark.parametrize("skip", [False, True])
def test_a_nan_reaches_the_gradients_unless_its_token_is_ignored(route, skip):
    tensors = LOSS.tensors(route, size=SIZE)
    assert tensors["target"][3] == -100
    tensors["input"][3] = torch.nan
    assert all(each.isfinite().all() for each in sampled(LOSS, tensors, skip_ignored=skip).values())
    tensors["input"][0, 0] = torch.nan
    found = sampled(LOSS, tensors, skip_ignored=skip)
    assert found["input"].isnan().any(1).tolist() == [True] + [False] * 11
    assert found["linear_weight"].isnan().all() and found["linear_bias"].isnan().all()


@pytest.mark.parametrize("size", [(0, 8, 30), (3, 8, 1), (3, 0, 30), (1, 1, 30)])
def test_sizes_of_0_and_1(route, size):
    op = LOSS.given(reduction="sum")
    tensors = op.tensors(route, size=size)
    found, wanted = sampled(op, tensors), sampled(op, tensors, None)
    assert_close(found["linear_bias"], wanted["linear_bias"])
    assert all(each.isfinite().all() for each in found.values())


def step(tensors, wrap=lambda function: function, times=1):
    def loss(x, weight):
        mean = F.linear_cross_entropy(x, weight, tensors["target"], sampled_backward=0.25)
        return mean * torch.rand((), device=x.device)

    torch.manual_seed(0)
    x, weight = (tensors[name].clone().requires_grad_() for name in ("input", "linear_weight"))
    value = wrap(loss)(x, weight)
    for _ in range(times):
        x.grad = weight.grad = None
        value.backward(retain_graph=times > 1)
    return value, x.grad, weight.grad


@pytest.mark.parametrize("plan", [KEEP, CHUNKED, RECOMPUTE])
def test_checkpointing_compiling_and_a_second_backward_keep_the_bits(route, plan):
    tensors = LOSS.tensors(route, size=SIZE)
    wrappers = [
        lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False),
        lambda f: lambda *args: checkpoint(f, *args, use_reentrant=True),
        lambda f: torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True),
    ]
    torch.compiler.reset()
    with LOSS.under(plan).planning():
        wanted = step(tensors)
        for found in (step(tensors, times=2), *(step(tensors, wrap) for wrap in wrappers)):
            assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.hardware
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_graphs_replay_draws_afresh(kernels):
    tensors = leaves(LOSS.tensors(kernels, torch.bfloat16, (64, 64, 1000)), ())

    def gradient():
        loss = F.linear_cross_entropy(**tensors, sampled_backward=0.25)
        return torch.autograd.grad(loss, tensors["input"])[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        gradient()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dx = gradient()
    first, second = (graph.replay() or dx.clone() for _ in range(2))
    assert 0 < (first - second).norm() < first.norm()


@pytest.mark.parametrize("share", [0, -0.1, 1.5, float("nan")])
def test_a_share_outside_its_range(share):
    x = torch.ones(2, 2)
    for call in (
        lambda: F.linear_cross_entropy(x, x, torch.arange(2), sampled_backward=share),
        lambda: nlm.LinearSoftmax(2, 2, sampled_backward=share),
        lambda: nlm.convert(nn.Linear(2, 2), sampled_backward=share),
    ):
        with pytest.raises(ValueError, match="above 0 and at most 1"):
            call()


def test_probability_targets_take_the_exact_backward(fallback):
    tensors = LOSS.tensors(fallback, size=SIZE) | {"target": torch.rand(12, 61).softmax(1)}
    assert_same_bits(sampled(LOSS, tensors), sampled(LOSS, tensors, None))


@contextlib.contextmanager
def samples():
    with listening() as events:
        yield
    assert "a sample of " in routes_in(events)


def test_the_layers_take_it():
    x, target = torch.randn(2, 5, 8), torch.randint(50, (2, 5))
    with samples():
        nlm.LinearSoftmax(8, 50, sampled_backward=0.5)(x, target, generator=torch.Generator())
    with samples():
        nlm.MultiTokenHead(8, 50, sampled_backward=0.5)(x, target, x)
    with samples():
        nn.functional.cross_entropy(
            nlm.DeferredLinear(8, 50, sampled_backward=0.5)(x)[0], target[0]
        )


@pytest.mark.parametrize("compiled", [False, True])
def test_convert_takes_it(compiled):
    plain = model_of()
    ours = nlm.convert(copy.deepcopy(plain), strict=True, sampled_backward=0.25)
    torch.compiler.reset()
    with samples():
        model = torch.compile(ours, backend="eager") if compiled else ours
        loss, found = gradients(ours, model(**batch()).loss)
    wanted_loss, wanted = gradients(plain, plain(**batch()).loss)
    error = (found["lm_head.weight"] - wanted["lm_head.weight"]).norm()
    assert_close(loss, wanted_loss)
    assert 0 < error < wanted["lm_head.weight"].norm() / 2
