"""Inputs that broke other libraries. Each docstring names the report."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import nlm
from nlm import functional as F
from nlm.functional.head.memory import Blocks
from nlm.reference import exact
from nlm.reference.error import relative_error
from tests.contract.checks import assert_same_bits, check, leaves, run
from tests.contract.ops import (
    CHUNKED,
    FUNCTIONS,
    HEADS,
    LOSS,
    LOSSES,
    RECOMPUTE,
    each,
    is_head,
    planned,
)


def test_loss_at_the_last_word_of_a_weight_past_32_bits(kernels):
    """ml-cross-entropy 37: V = 256,000, D = 12,288 and a target of V - 1.

    The interpreter cannot multiply that much, so there the rows keep their stride and few features.
    """
    V, D = 256_000, 12_288
    if kernels.device == "cuda":
        weight = torch.zeros(V, D, dtype=torch.bfloat16, device="cuda")
    else:
        weight = torch.empty(V, D, dtype=torch.bfloat16)[::100, :16].zero_()
    assert (len(weight) - 1) * weight.stride(0) > 2**31
    weight[-1, :16] = 0.5
    x = torch.ones(1, weight.shape[1], dtype=torch.bfloat16, device=kernels.device)
    x.requires_grad_()
    loss = F.linear_cross_entropy(x, weight, torch.tensor([len(weight) - 1], device=x.device))
    loss.backward()
    others = (len(weight) - 1) * torch.tensor(-8.0, dtype=torch.float64).exp()
    assert loss.item() == pytest.approx(others.log1p().item(), rel=1e-5)
    assert x.grad[0, 0].item() == pytest.approx(-0.5 * (others / (1 + others)).item(), rel=2**-6)


@each(LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_target_ignored(op, route, reduction):
    """Liger 177."""
    tensors = op.tensors(route)
    tensors["target"][:] = -100
    results = check(op.given(reduction=reduction), route, tensors)
    loss = results.pop("output")
    assert loss.isnan() if reduction == "mean" else loss == 0
    assert not any(gradient.any() for gradient in results.values())


def test_loss_by_token_follows_its_upstream(route):
    """Liger 968."""
    op, upstream = LOSS.given(reduction="none"), lambda out: torch.tensor([0, 1]).to(out)
    tensors = op.tensors(route, size=(2, 8, 20))
    gradient = check(op, route, tensors, upstream=upstream)["input"]
    assert not gradient[0].any() and gradient[1].all()


@each(HEADS)
def test_padding_columns_add_nothing(op, route):
    """verl 2899: V = 257, and every logit near -20."""
    tensors = op.tensors(route, size=(5, 16, 257), spread=0.1)
    del tensors["linear_bias"]
    tensors["input"][:, 0], tensors["linear_weight"][:, 0] = 4.0, -5.0
    check(op, route, tensors)


@each({name: op for name, op in FUNCTIONS.items() if is_head(op)})
def test_leading_axes_swapped(op, route):
    """TransformerEngine 2734."""
    tensors = op.tensors(route, size=(8, 8, 20))
    for name in {"input", "target", "index", "teacher_input", "token_weight"} & set(tensors):
        tensors[name] = tensors[name].unflatten(0, (4, 2)).transpose(0, 1)
    copies = {name: tensor.contiguous() for name, tensor in tensors.items()}
    assert_same_bits(check(op, route, tensors), check(op, route, copies))


def test_loss_with_float32_parameters_under_autocast(route):
    """Liger 501."""
    head = nlm.LinearSoftmax(16, 50, device=route.device)
    x = torch.randn(4, 16, dtype=torch.bfloat16, device=route.device, requires_grad=True)
    with torch.autocast(route.device, torch.bfloat16):
        head(x, torch.arange(4, device=route.device)).backward()
    assert head.weight.grad.dtype == head.bias.grad.dtype == torch.float32
    assert x.grad.dtype == torch.bfloat16


def test_compiled_loss_with_a_quarter_ignored(route):
    """Liger 1338."""
    torch.compiler.reset()
    tensors = LOSS.tensors(route, size=(16, 8, 20))
    tensors["target"] = torch.arange(16, device=route.device)
    tensors["target"][::4] = -100
    compiled = torch.compile(LOSS.formula(), backend="aot_eager", fullgraph=True)
    assert_same_bits(run(compiled, leaves(tensors)), check(LOSS, route, tensors))


@pytest.mark.parametrize("plan", [CHUNKED, RECOMPUTE], ids=["chunks", "recompute"])
def test_loss_error_does_not_grow_with_the_chunk_count(route, plan):
    """Liger 512: N = 8,192, D = 128, V = 32. The interpreter takes fewer tokens, as many chunks."""
    N = 256 if route.kernels and route.device == "cpu" else 8192
    tensors = LOSS.tensors(route, torch.bfloat16, (N, 128, 32))
    del tensors["linear_bias"]
    wanted = run(LOSS.formula(exact), leaves(tensors, dtype=torch.float64))["linear_weight"]
    errors = []
    for chunks in (1, 64):
        with planned(plan, Blocks(N // chunks, 32)):
            gradient = run(LOSS.formula(), leaves(tensors, {"input"}))["linear_weight"]
        errors.append(relative_error(gradient, wanted))
    assert errors[1] < 1.1 * errors[0] < 2**-7


def test_loss_over_micro_batches_equals_the_whole_batch(route):
    """Liger 802: one and three counted tokens."""
    tensors = leaves(LOSS.tensors(route, size=(6, 8, 20)))
    tensors["target"] = torch.tensor([3, -100, -100, 4, 5, 6], device=route.device)

    def accumulated(input, target, **head):
        halves = zip(input.chunk(2), target.chunk(2), strict=True)
        return (
            sum(F.linear_cross_entropy(x, target=y, reduction="sum", **head) for x, y in halves) / 4
        )

    torch.testing.assert_close(run(accumulated, tensors), run(LOSS.formula(), tensors))


class LowRank(nn.Module):
    def __init__(self, V, D):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(2, D)), nn.Parameter(torch.zeros(V, 2))

    def forward(self, weight):
        return weight + self.up @ self.down


def test_a_low_rank_adapter_lowers_the_loss(route):
    """trl 4612."""
    head, adapter = nlm.LinearSoftmax(8, 20).requires_grad_(False), LowRank(20, 8)
    parametrize.register_parametrization(head, "weight", adapter).to(route.device)
    x, target = torch.randn(4, 8, device=route.device), torch.arange(4, device=route.device)
    optimizer, before = torch.optim.SGD(adapter.parameters(), lr=0.2), head(x, target).item()
    for _ in range(3):
        optimizer.zero_grad()
        head(x, target).backward()
        optimizer.step()
    assert head(x, target) < before - 0.2
