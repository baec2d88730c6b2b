"""Whatever changes after the head's call, deferred logits give the old values or raise."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nlm
from nlm.bench.timer import peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore::nlm.LogitsBuiltWarning")
N, D, V = 24, 16, 50


@pytest.fixture
def head():
    torch.manual_seed(0)
    return nlm.DeferredLinear(D, V)


def plain(head, x):
    return nn.Linear.forward(head, x)


def by_optimiser(head, **options):
    for parameter in head.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(head.parameters(), lr=1.0, **options).step()


CHANGES = {
    "optimiser": by_optimiser,
    "fused optimiser": lambda head: by_optimiser(head, fused=True),
    "by hand": lambda head: head.weight.detach().neg_(),
    "swap": lambda head: head.weight.data.copy_(torch.randn(V, D)),
}
RESULTS = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": lambda z: z.sigmoid(),
    "comparison": lambda z: z > 0,
    "a cut": lambda z: z[:, :-2] / 2,
    "detached": lambda z: z.detach(),
}


@pytest.mark.parametrize("rows", [N, D // 2], ids=["weight kept", "values kept"])
@pytest.mark.parametrize("result", RESULTS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_result_outlasts_any_change_of_the_weight_and_the_input(head, rows, result, change):
    x = torch.randn(rows, D)
    ours, wanted = RESULTS[result](head(x)), RESULTS[result](plain(head, x))
    CHANGES[change](head)
    x.numpy()[:] = 0
    assert_close(ours.sum(-1), wanted.sum(-1))
    assert_close(torch.cat([ours]), wanted)


@pytest.mark.parametrize("change", CHANGES)
def test_the_logits_outlast_an_optimiser_and_refuse_other_changes(head, change):
    x, y = torch.randn(N, D), torch.randint(V, (N,))
    z, wanted = head(x), plain(head, x)
    F.cross_entropy(z, y).backward()
    CHANGES[change](head)
    for read in (lambda z: z.argmax(-1), torch.sum, lambda z: F.cross_entropy(z, y), torch.sort):
        stale = pytest.raises(RuntimeError, match="weights have changed")
        with contextlib.nullcontext() if "optimiser" in change else stale:
            assert_close(read(z), read(wanted))


def test_an_optimiser_copies_the_weight_only_for_logits_that_are_alive():
    head = nlm.DeferredLinear(D, 10_000, bias=False)
    x, optimiser = torch.randn(N, D), torch.optim.SGD(head.parameters(), 0.1)
    (loss := F.cross_entropy(head(x), torch.arange(N))).backward()
    assert peak_bytes(optimiser.step, x.device) < head.weight.nbytes / 10 and loss.grad_fn
    alive = [head(x) for _ in range(5)]
    assert head.weight.nbytes <= peak_bytes(optimiser.step, x.device) < 1.2 * head.weight.nbytes
    with torch.autocast("cpu", torch.bfloat16):
        alive = head(x)
    assert peak_bytes(optimiser.step, x.device) < head.weight.nbytes / 10 and alive.requires_grad


def test_calls_share_a_copy_only_of_the_same_values(head):
    x, results = torch.randn(N, D), []
    for _ in range(2):
        results.append((head(x).exp(), plain(head, x).exp()))
        head.weight.data.mul_(2)
    assert_close(*zip(*results, strict=True), allow_subclasses=True)


def test_a_retained_gradient_outlasts_the_optimiser(head):
    x, scale, gradients = torch.randn(N, D), torch.tensor(2.0), []
    for z in (head(x), plain(head, x)):
        z.retain_grad()
        F.cross_entropy(z * scale, torch.arange(N)).backward()
        gradients.append(z.grad)
    by_optimiser(head)
    scale.zero_()
    assert_close(gradients[0] + 0, gradients[1])


@pytest.mark.parametrize("write", [lambda x: x.zero_(), lambda x: x.numpy().fill(0)])
def test_a_changed_input_is_refused_or_was_copied(head, write):
    x = torch.randn(N, D)
    with torch.no_grad():
        wanted, quiet = plain(head, x), head(x)
    trained, kept = head(x), head(x).detach().clone()
    write(x)
    assert torch.equal(quiet, wanted) and torch.equal(kept, wanted)
    for read in (torch.sum, lambda z: z.logsumexp(-1)):
        with pytest.raises(RuntimeError, match="input has changed"):
            read(trained)


@pytest.mark.parametrize("size", [(), (V,), (N, 1), (N, V)])
def test_an_operand_may_change_after_it_has_met_the_logits(head, size):
    x, operand = torch.randn(N, D), torch.randn(size)
    ours, wanted = head(x) - operand, plain(head, x) - operand
    operand.numpy()[...] = 0
    assert_close(ours.sum(-1), wanted.sum(-1))


def test_soft_targets_that_change_before_backward_are_refused(head):
    targets = torch.rand(N, V)
    loss = F.cross_entropy(head(torch.randn(N, D)), targets)
    targets.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("new", [lambda z: z.data.clamp(-0.5, 0.5), lambda z: torch.ones(N, V)])
def test_assigning_data_changes_the_values_and_not_the_graph(head, new):
    x, results = torch.randn(N, D), []
    for z in (head(x), plain(head, x)):
        z.data = new(z)
        loss = F.cross_entropy(z, torch.arange(N))
        results.append((loss, torch.autograd.grad(loss, head.weight)))
    assert_close(*results)
    with pytest.raises(NotImplementedError, match="data of another layout"):
        head(x).data = torch.ones(V, N).T


@pytest.mark.parametrize("step", [lambda z: z * 2, lambda z: z[torch.arange(N).flip(0)]])
def test_a_hook_on_a_node_may_rewire_the_gradient(head, step):
    x, gradients = torch.randn(N, D), []
    for z in (step(head(x)), step(plain(head, x))):
        loss = F.cross_entropy(z, torch.arange(N))
        z.grad_fn.register_hook(lambda inputs, outputs: (outputs[0], *inputs[1:]))
        gradients.append(torch.autograd.grad(loss, head.weight))
    assert_close(*gradients)


def test_a_row_wise_loss_that_is_kept_holds_nothing(head):
    gc.disable()
    try:
        z = head(torch.randn(N, D))
        call = weakref.ref(z.held.content.calls[0])
        loss = z.log_softmax(-1)[:, 0].sum() + z.softmax(-1).topk(2).values.sum()
        loss.backward()
        del z
        assert call() is None and loss.grad_fn is not None
    finally:
        gc.enable()
