"""Logits of any magnitude or offset, banned words, and NaNs."""

from dataclasses import replace

import pytest
import torch

from nlm.reference import exact
from tests.contract.checks import check, leaves, outputs_of, run, upstream_for
from tests.contract.ops import GRU, HEADS, KL, KLS, LOSS, LOSSES, OPS, TOPK, each, each_dtype

SIZE = (11, 24, 300)  # several vocabulary tiles
EVERY_HEAD = HEADS | KLS | {"topk": TOPK}


def ban_most_words(tensors, value):
    """Whole tiles and part of one, but no target."""
    for name in {"linear_bias", "teacher_bias"} & set(tensors):
        tensors[name][:260] = value
    for name in {"target", "index"} & set(tensors):
        tensors[name] = 260 + tensors[name] % 40
    if "weight" in tensors:  # so that an infinite loss is not multiplied by 0, or by -1
        tensors["weight"], tensors["token_weight"] = (
            tensors["weight"] + 1,
            tensors["token_weight"].abs(),
        )


@each(EVERY_HEAD)
@each_dtype("float32", "bfloat16")
@pytest.mark.parametrize("offset", [-1000.0, 200.0])
def test_a_common_offset(op, route, dtype, offset):
    tensors = op.tensors(route, dtype, SIZE)
    tensors["linear_bias"] += offset
    check(op, route, tensors)


@each(EVERY_HEAD)
@each_dtype()
def test_targets_far_below_the_maximum(op, route, dtype):
    """Gaps on both sides of the headroom, and past where a float32 exponential overflows."""
    tensors = op.tensors(route, dtype, SIZE, spread=1.0)
    tensors["input"] *= torch.linspace(1, 60, SIZE[0]).to(tensors["input"])[:, None]
    check(op, route, tensors)


@each(EVERY_HEAD)
def test_huge_logits_give_one_hot_probabilities(op, route):
    tensors = op.tensors(route, size=SIZE, spread=1e15)
    with op.planning():
        results = run(op.given(temperature=0.7).formula(), leaves(tensors))
    wanted = outputs_of(op.given(temperature=0.7).formula(exact)(**tensors))["output"]
    assert (results["output"] - wanted).norm() <= 1e-5 * wanted.norm()
    assert all(result.isfinite().all() for result in results.values())


@each(LOSSES)
@each_dtype("float32", "bfloat16")
def test_confident_tokens_keep_their_small_loss(op, route, dtype):
    """PyTorch's loss here is exactly 0, so its error allows anything. Ours is held to 1%."""
    tensors = op.tensors(route, dtype, SIZE, spread=1.0)
    tensors["target"][:] = 260
    tensors["linear_bias"][260] = 40
    results = check(op, route, tensors)
    for name, wanted in run(op.formula(exact), leaves(tensors, dtype=torch.float64)).items():
        assert 0 < wanted.norm() < 1e-10
        assert (results[name] - wanted).norm() < 0.01 * wanted.norm()


@each(EVERY_HEAD)
@pytest.mark.parametrize(
    "dtype, softcap", [(torch.float32, 5.0), (torch.bfloat16, None), (torch.float16, None)], ids=str
)
def test_banned_words(op, route, dtype, softcap):
    tensors = op.tensors(route, dtype, SIZE)
    ban_most_words(tensors, -torch.inf)
    check(op.given(softcap=softcap), route, tensors)


@each(HEADS)
def test_words_banned_by_the_lowest_float(op, route):
    tensors = op.tensors(route, size=SIZE)
    ban_most_words(tensors, torch.finfo(torch.float32).min)
    with op.planning():
        lowest = run(op.formula(), leaves(tensors))
    tensors["linear_bias"][:260] = -torch.inf
    for name, wanted in check(op, route, tensors).items():
        torch.testing.assert_close(lowest[name][wanted.isfinite()], wanted[wanted.isfinite()])


@each(LOSSES)
def test_a_banned_target_has_infinite_loss_and_finite_gradients(op, route):
    tensors = op.tensors(route, size=SIZE)
    tensors["linear_bias"][tensors["target"][0]] = -torch.inf
    results = check(op, route, tensors)
    assert results.pop("output") == torch.inf
    assert all(gradient.isfinite().all() for gradient in results.values())


@each(HEADS)
def test_every_word_banned_is_nan_as_in_pytorch(op, route):
    tensors = op.tensors(route, size=(3, 8, 70))
    tensors["linear_bias"][:] = -torch.inf
    output = outputs_of(op.formula()(**tensors))["output"]
    assert (output.isnan() | (tensors.get("index", 0) == -100)).all()


@each(EVERY_HEAD)
@each_dtype()
@pytest.mark.parametrize(
    "options", [{"temperature": 0.3}, {"softcap": 9.0, "temperature": 1.7}], ids=["cold", "capped"]
)
def test_temperature_and_softcap(op, route, dtype, options):
    if "teacher_input" in op.make(1, 1, 1, 1):
        options = options | {"teacher_softcap": 12.0}
    check(op.given(**options), route, op.tensors(route, dtype, spread=8.0))


@each(HEADS)
@each_dtype("float32", "float16")
def test_a_cap_far_above_the_logits(op, route, dtype):
    check(op.given(softcap=1e6), route, op.tensors(route, dtype, spread=0.1))


# A window's rows are not its table's, and a scan's channels are apart. See test_mixing.py.
@each({name: op for name, op in OPS.items() if name not in ("window", "scan")})
@each_dtype("float32", "bfloat16")
def test_a_nan_stays_in_its_row(op, route, dtype):
    tensors = op.tensors(route, dtype)
    clean = check(op, route, tensors)
    tensors["input"][2, ..., 5] = torch.nan
    with op.planning():
        results = run(op.formula(), leaves(tensors))
    rest = torch.arange(len(tensors["input"])) != 2
    assert torch.equal(results["input"][rest], clean["input"][rest])
    if results["output"].dim():
        assert (results["output"].isnan() | (tensors.get("index", 0) == -100))[2].all()
        assert torch.equal(results["output"][rest], clean["output"][rest])
    else:
        assert results["output"].isnan()


@each({name: op for name, op in (HEADS | KLS).items() if "softmax" not in name})
@each_dtype("bfloat16", "float16")
@pytest.mark.parametrize("skip", [False, True], ids=["zeroed", "dropped"])
def test_an_ignored_token_may_hold_anything(op, route, dtype, skip):
    tensors = op.tensors(route, dtype, (14, 24, 75))
    for name in {"input", "teacher_input"} & set(tensors):
        tensors[name][3], tensors[name][13] = torch.nan, torch.inf
    results = check(op.given(skip_ignored=skip), route, tensors)
    assert all(result.isfinite().all() for result in results.values())


CAPPED = {"loss-capped": LOSS.given(softcap=9.0), "kl-capped": KL.given(softcap=9.0)}
# The reference multiplies padding by the weights, which nlm does not.
UNPADDED = {"layers-gru": replace(GRU, marks=("resets",))}


@each(OPS | CAPPED | UNPADDED)
@pytest.mark.parametrize(
    "dtype, poison", [(torch.float32, torch.nan), (torch.float16, torch.inf)], ids=["nan", "inf"]
)
def test_a_result_that_should_not_be_finite_is_not(op, route, dtype, poison):
    """Or `GradScaler` would take the step. A GPU's minimum and maximum drop a NaN."""
    clean, hidden = op.tensors(route, dtype, (3, 8, 19)), []

    def poisoned(tensor):
        tensor = tensor.clone()
        tensor.view(-1)[0] = poison
        return tensor

    for bad in ("upstream", *(name for name in clean if clean[name].is_floating_point())):
        tensors = {name: poisoned(t) if name == bad else t for name, t in clean.items()}
        upstream = (lambda out: poisoned(upstream_for(out))) if bad == "upstream" else upstream_for
        with op.planning():
            results = run(op.formula(), leaves(tensors), upstream)
        wanted = run(op.formula(exact), leaves(tensors, dtype=torch.float64), upstream)
        for name, result in results.items():
            if result.isfinite().all() and not wanted[name].isfinite().all():
                hidden.append(f"{name} hides a bad {bad}")
    assert not hidden
