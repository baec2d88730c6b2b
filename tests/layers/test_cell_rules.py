"""Every op that a cell may use gives PyTorch's values and gradients in the kernels."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import nlm
from nlm.functional.recurrent.traced import lowering, rules

# Kinks, ties, both signs, and values near zero and far from it.
VALUES = [0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -3.0, 3.0, 1e-4, -1e-4, 21.0, -21.0]


def in_place(a, b):
    total = a.clone()
    total[b > 1] = 0.5
    total.mul_(b).addcmul_(a, b, value=2).clamp_(min=-4)
    return F.leaky_relu(total + 1, inplace=True) + torch.empty_like(a).fill_(2).copy_(b)


def without_gradient(a, b):
    with torch.no_grad():
        scale = b.abs() + 1
    return a / scale + (b > 0).float() + (b.sigmoid() - b.sigmoid().detach())


def stacked(a, b):
    both = torch.stack([a, b], 1)
    first, second = both.softmax(1).unbind(1)
    return first * both[:, 1] + second * both.sum(1) + both.permute(1, 0, 2).amax(0)


def side_by_side(a, b):
    H = a.shape[-1]
    both = torch.cat([a, b], -1).repeat(1, 2)
    parts = both.split([H, 3 * H], 1)
    return parts[0] * both[:, H : 2 * H] + parts[1].reshape(len(a), 3, H).transpose(0, 1)[2]


FAMILIES = {
    "arithmetic": [
        lambda a, b: torch.add(a, b, alpha=3) * torch.sub(a, b, alpha=0.5) - torch.rsub(a, 2),
        lambda a, b: torch.addcdiv(a, a, b.abs() + 1, value=-2) + (a.abs() + 1).reciprocal(),
        lambda a, b: torch.lerp(a, b, b.sigmoid()) + torch.lerp(a, b, 0.75),
        lambda a, b: a**3 + (b.abs() + 1) ** -2 + (a * a + 1) ** 0.5 + (b * b + 1) ** -0.5,
        lambda a, b: (a.abs() + 1) ** 1.7 + (b / 9) ** 11 + a**0,
        lambda a, b: (a.abs() + 0.5) ** b.tanh() + 2 ** (b / 4),
        lambda a, b: a.sign() + a.sgn() * b + a.floor() + b.ceil() + a.trunc() + a.round(),
        lambda a, b: a * b.long() + torch.where(b > 0, 2, 3) * torch.tensor(0.5),
    ],
    "functions": [
        lambda a, b: a.expm1(),
        lambda a, b: a.abs().log1p(),
        lambda a, b: a.exp() + b.exp2(),
        lambda a, b: (a.abs() + 1).log() + (b.abs() + 1).log2(),
        lambda a, b: (a.abs() + 1).sqrt() + (b.abs() + 1).rsqrt(),
        lambda a, b: a.sin() + b.cos() + a.erf(),
        lambda a, b: a.sinh() * b.cosh(),
        torch.logaddexp,
    ],
    "choices": [
        lambda a, b: torch.maximum(a, b) + 2 * torch.minimum(a, b),
        lambda a, b: a.clamp(-1, 1) + a.clamp(min=b) + b.clamp_min(0) + b.clamp_max(0.5),
        lambda a, b: torch.where((a >= b) & ~(a == 1) | (b <= -1) ^ (a != 0), a, -b),
        lambda a, b: a.masked_fill(a.logical_xor(b).logical_or(a.isnan()), 7.0),
        lambda a, b: a * ((a > 0) + (b < 0)) + a.logical_not() + a.bool() * b,
        lambda a, b: a * torch.heaviside(a.detach(), b.detach()),
        lambda a, b: a * torch.ones_like(a) + torch.zeros_like(b) + b.new_full(b.shape, 0.25),
        in_place,
        without_gradient,
    ],
    "activations": [
        lambda a, b: a.relu() + F.threshold(b, 0.5, -2.0) + F.leaky_relu(a, 0.2) + F.relu6(b),
        lambda a, b: F.hardtanh(a) + F.hardsigmoid(b) + F.hardswish(a * 1.01) + F.softsign(b),
        lambda a, b: F.logsigmoid(a),
        lambda a, b: F.softplus(a) + F.softplus(b, beta=2, threshold=4),
        lambda a, b: F.silu(a) + F.mish(b),
        lambda a, b: F.gelu(a) + F.gelu(b, approximate="tanh"),
        lambda a, b: F.elu(a, 0.5) + F.selu(b) + F.celu(a, 2.0) + F.elu_(b + 0),
    ],
    "units": [
        lambda a, b: a * b.sum(-1).unsqueeze(1) + a.mean(1, keepdim=True).expand_as(a),
        lambda a, b: a.amax(-1, keepdim=True) * b - b.amin(-1)[:, None],
        lambda a, b: a / b.std(-1, keepdim=True) + torch.var(a, -1, correction=0, keepdim=True),
        lambda a, b: a * sum(torch.var_mean(b, -1, keepdim=True)).squeeze(1)[:, None],
        lambda a, b: F.normalize(a, dim=-1) + F.normalize(b, p=1, dim=-1),
        lambda a, b: F.layer_norm(a, a.shape[1:]) + F.rms_norm(b, b.shape[1:], eps=1e-6),
        lambda a, b: a.softmax(-1) * b,
        stacked,
        side_by_side,
    ],
}


def by_pairs(functions):
    """A cell in which each function has two states of its own, so that no fault is hidden."""

    def cell(z, state):
        pairs = zip(functions, state[1::2], state[2::2], strict=True)
        return z[0], *(part for function, a, b in pairs for part in (function(a, b), b))

    return cell


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(kernels, family):
    functions, H = FAMILIES[family], len(VALUES)
    cell = by_pairs(functions)
    layer = nlm.Recurrent(nlm.Cell(cell, 1, 1 + 2 * len(functions)), 1, H, device=kernels.device)
    a = torch.tensor(VALUES, device=kernels.device).expand(H, H)
    b = torch.stack([a[0].roll(shift) for shift in range(H)])  # so every pair of values meets
    state = [part[None].clone().requires_grad_() for part in (a, *(a, b) * len(functions))]
    exact = [part.detach()[0].double().requires_grad_() for part in state]
    ours, wanted = layer(torch.ones(1, H, 1, device=a.device), state)[1], cell([exact[0]], exact)
    upstream = torch.rand(H, H, device=a.device) + 0.5
    gradients = torch.autograd.grad(
        [part[0] for part in ours[1::2]], state, [upstream] * len(functions)
    )
    assert kernels.launched[:2] == ["nlm_step", "nlm_step_gradients"]
    for i in range(1, len(state), 2):
        truth = torch.autograd.grad(
            wanted[i], exact[i : i + 2], upstream.double(), materialize_grads=True
        )
        for result, right in zip(
            (ours[i], *gradients[i : i + 2]), (wanted[i], *truth), strict=True
        ):
            # A function of one operand owes its relative accuracy near zero.
            floor = 0 if family == "functions" and i < 4 and result is ours[i] else 1e-5
            assert_close(
                result[0].double(),
                right,
                rtol=1e-5,
                atol=floor,
                msg=lambda text, i=i: f"function {i // 2}: {text}",
            )


@pytest.mark.slow
def test_the_functions_above_use_every_rule(monkeypatch):
    used, plain = set(), lowering.name_of

    def name_of(op):
        used.add(rules.RULES.get(plain(op).removesuffix("_")))
        return plain(op)

    monkeypatch.setattr(lowering, "name_of", name_of)
    functions = [function for family in FAMILIES.values() for function in family]
    nlm.Cell(by_pairs(functions), 1, 1 + 2 * len(functions))
    assert [name for name, rule in rules.RULES.items() if rule not in used] == []


def test_a_nan_is_not_lost(kernels):
    functions = [
        lambda a, b: a.relu(),
        lambda a, b: a.clamp(0, 1),
        torch.maximum,
        lambda a, b: b * a.amax(-1, keepdim=True),
    ]
    cell = by_pairs(functions)
    layer = nlm.Recurrent(nlm.Cell(cell, 1, 9), 1, 3, device=kernels.device)
    a = torch.tensor([[[math.nan, 1.0, -1.0], [0.0, 2.0, 1.0]]], device=kernels.device)
    state = [torch.ones_like(a), *(a, torch.ones_like(a)) * 4]
    ours = layer(a.new_ones(1, 2, 1), state)[1]
    assert_close(ours[1:], cell([a], state)[1:], equal_nan=True)
    assert kernels.launched == ["nlm_step"]
