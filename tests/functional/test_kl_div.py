"""What `linear_kl_div` owes beyond the contract."""

import pytest
import torch

from nlm import functional as F
from nlm.functional.head.memory import Blocks
from nlm.reference import exact
from tests.contract.checks import check, leaves, run
from tests.contract.ops import CHUNKED, KL, KLS, RECOMPUTE, each


@each(KLS)
def test_a_student_close_to_its_teacher(op, route):
    """The divergence is about 1e-5, far below the rounding of a 16-bit logit."""
    tensors = op.tensors(route, torch.bfloat16)
    tensors["teacher_input"], tensors["teacher_weight"] = tensors["input"], tensors["linear_weight"]
    tensors["teacher_bias"] = tensors["linear_bias"] + 0.004 * torch.randn_like(
        tensors["linear_bias"]
    )
    wanted = op.formula(exact)(**tensors)
    assert 0 < wanted.max() < 1e-4
    assert (check(op, route, tensors)["output"] - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize(
    "divergence, banned",
    [
        ("forward", "teacher_bias"),
        ("reverse", "linear_bias"),
        ("jensen-shannon", "teacher_bias"),
        ("jensen-shannon", "linear_bias"),
    ],
)
def test_kl_with_words_that_one_side_bans(route, divergence, banned):
    op = KL.given(divergence=divergence)
    tensors = op.tensors(route)
    tensors[banned][::2] = -torch.inf
    assert all(result.isfinite().all() for result in check(op, route, tensors).values())
    if divergence != "jensen-shannon":
        other = {"forward": "reverse", "reverse": "forward"}[divergence]
        assert F.linear_kl_div(**tensors, divergence=other) == torch.inf


@pytest.mark.parametrize("plan", [(CHUNKED, Blocks(4, 0)), (RECOMPUTE, Blocks(4, 2112, False))])
def test_kl_over_many_words_without_token_weights(route, plan):
    op = KL.given(reduction="sum").under(*plan)
    tensors = op.tensors(route, torch.bfloat16, (5, 8, 2200))
    del tensors["token_weight"]
    check(op, route, tensors)


def test_a_kl_teacher_may_be_narrower_and_gets_no_gradient(route):
    tensors = KL.tensors(route)
    for name in ("teacher_input", "teacher_weight", "teacher_bias"):
        tensors[name] = tensors[name].bfloat16()
    tensors["input"].requires_grad_(), tensors["teacher_weight"].requires_grad_()
    result = F.linear_kl_div(**tensors)
    result.backward()
    torch.testing.assert_close(result, exact.linear_kl_div(**tensors).float())
    assert tensors["input"].grad.any() and tensors["teacher_weight"].grad is None


def test_a_kl_teacher_with_another_vocabulary_or_other_tokens(fallback):
    tensors = KL.tensors(fallback)
    del tensors["teacher_bias"]
    for name, words in (("teacher_weight", "vocabulary"), ("teacher_input", "tokens")):
        with pytest.raises(ValueError, match=f"^{name} has shape .* to match .*{words}"):
            F.linear_kl_div(**tensors | {name: tensors[name][1:]})


@pytest.mark.parametrize("divergence", ["forward", "reverse", "jensen-shannon"])
def test_a_rounded_normaliser_leaves_no_offset_in_the_gradient(route, divergence):
    """One token's db is its row of the logits' gradient, which sums to zero."""
    op = KL.given(divergence=divergence)
    for _ in range(4):
        db = run(op.formula(), leaves(op.tensors(route, size=(1, 8, 4000), spread=0.01)))[
            "linear_bias"
        ]
        assert db.double().sum().abs() < 1e-6 * db.abs().sum()
