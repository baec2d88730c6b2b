"""A mixture of two distributions, written as `logsumexp` over their stack."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nlm
from tests.deferred.watch import not_built, warns_once


def hooked(stack, parts):
    stack.register_hook(lambda gradient: 2 * gradient)
    return stack.logsumexp(0)


def with_a_part_changed(stack, parts):
    parts[0].mul_(2)
    return stack.logsumexp(0)


def compare(use, context):
    torch.manual_seed(0)
    head, x = nlm.DeferredLinear(8, 50), torch.randn(2, 3, 5, 8)

    def step(forward):
        parts = [forward(head, each).log_softmax(-1) - 0.7 for each in x]
        loss = use(torch.stack(parts), parts).square().sum()
        return loss, torch.autograd.grad(loss, [*head.parameters()])

    with context:
        found = step(nlm.DeferredLinear.forward)
    assert_close(found, step(nn.Linear.forward), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("use", [lambda z, _: torch.logsumexp(z, dim=0), with_a_part_changed])
def test_it_stays_row_wise(use):
    compare(use, not_built())


@pytest.mark.parametrize(
    "use",
    [
        hooked,
        lambda z, _: z.logsumexp(1),
        lambda z, _: z.logsumexp(0, keepdim=True),
        lambda z, _: z.mul_(2).logsumexp(0),
        lambda z, _: z.transpose(0, 1).logsumexp(0),
        lambda z, parts: z.detach().logsumexp(0) * parts[0],
    ],
)
def test_any_other_use_builds_it(use):
    compare(use, warns_once("applies"))
