"""A converted step takes no more memory than the plain one, and work in proportion to its steps."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nlm
from nlm.bench.timer import peak_bytes
from tests.deferred.test_row_wise import POST_TRAINING, Step

CPU = torch.device("cpu")


def peaks(step, D, V, **options):
    """Of `step(head)` and its backward: converted, and plain."""
    heads = (
        nlm.DeferredLinear(D, V, bias=False, strict=True, **options),
        nn.Linear(D, V, bias=False),
    )
    return [peak_bytes(lambda head=head: step(head).backward(), CPU) for head in heads]


def batch(*size, V):
    torch.manual_seed(0)
    return torch.randn(size, requires_grad=True), torch.randint(V, size[:-1])


def in_pieces(z, y, rows, reduction):
    pieces = zip(z.split(rows), y.split(rows), strict=True)
    return sum(F.cross_entropy(*each, reduction=reduction).sum() for each in pieces)


@pytest.mark.parametrize("rows", [16, 512])
def test_a_loss_in_pieces_under_autocast(rows):
    x, y = batch(1024, 24, V=2048)
    step = torch.autocast("cpu", torch.bfloat16)(lambda head: in_pieces(head(x), y, rows, "none"))
    ours, plain = peaks(step, 24, 2048)
    assert ours <= 1.1 * plain


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("rows", [128, 256])
def test_the_pieces_of_a_call_share_its_budget(rows, reduction):
    x, y = batch(2048, 16, V=4096)
    ours, _ = peaks(
        lambda head: in_pieces(head(x), y, rows, reduction), 16, 4096, memory_budget="8MiB"
    )
    assert ours <= 9 * 2**20


@pytest.mark.parametrize("rows", [4, 32], ids=["real", "deferred"])
def test_a_decoder_casts_its_weight_once(rows):
    x, y = batch(rows, 30, 64, V=1000)

    @torch.autocast("cpu", torch.bfloat16)
    def step(head):
        return sum(F.cross_entropy(head(x[:, t]), y[:, t]) for t in range(30))

    ours, plain = peaks(step, 64, 1000)
    assert ours <= 1.1 * plain


def test_linear_softmax_casts_its_weight_once():
    (x, y), layer = batch(4, 30, 128, V=1000), nlm.LinearSoftmax(128, 1000)
    found = []

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            losses = [F.nll_loss(layer(x[:, t]).log(), y[:, t]) for t in range(30)]
        found.append(torch.autograd.grad(sum(losses), layer.weight))

    assert peak_bytes(step, CPU) < 10 * layer.weight.nbytes / 2
    with torch.autocast("cpu", torch.bfloat16):
        loss = 30 * F.cross_entropy(F.linear(x, layer.weight, layer.bias).mT, y)
    assert_close(found[0], torch.autograd.grad(loss, layer.weight), rtol=0.05, atol=0.02)


def test_a_decoder_that_detaches_its_logits_shares_one_copy_of_the_weight():
    x, y = batch(32, 40, 64, V=2000)

    def step(head):
        loss = 0
        for t in range(40):
            z = head(x[:, t])
            loss = loss + F.cross_entropy(z, y[:, t]) + 0 * z.detach().argmax(-1).sum()
        return loss

    ours, plain = peaks(step, 64, 2000)
    assert ours - plain < 4 * (2000 * 64 * 4)  # and not forty of them


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda z, y: F.cross_entropy(z.sigmoid(), y)])
def test_checkpointing_frees_what_each_chunk_saves(loss):
    x, y = batch(2048, 16, V=4096)

    def step(head):
        chunks = zip(x.split(128), y.split(128), strict=True)
        return sum(
            checkpoint(lambda x, y: loss(head(x), y), *each, use_reentrant=False) for each in chunks
        )

    ours, plain = peaks(step, 16, 4096)
    assert ours <= 1.1 * plain


def python_calls(function):
    """Counts host work too, such as a walk over every earlier step."""
    calls = [0]

    def count(*_):
        calls[0] += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls[0]


READS = {
    "gather": lambda z, y: z.gather(1, y[:, None]).sum(),
    "loss": F.cross_entropy,
    "logsumexp": lambda z, y: z.logsumexp(1).sum(),
    "policy": lambda z, y: (
        (p := z.log_softmax(1)).gather(1, y[:, None]).sum() + (p.exp() * p).sum()
    ),
}


@pytest.mark.parametrize("read", READS)
def test_a_loops_work_is_in_proportion_to_its_steps(read):
    def run(T):
        head, (x, y) = nlm.DeferredLinear(8, 50, strict=True), batch(4, T, 8, V=50)
        z = 2 * head(x)
        sum(READS[read](z[:, t], y[:, t]) for t in range(T)).backward()

    run(5)
    short, long = (python_calls(lambda T=T: run(T)) for T in (20, 80))
    assert long < 4.1 * short


@pytest.mark.filterwarnings("ignore::nlm.LogitsBuiltWarning")
@pytest.mark.parametrize("whole", [False, True], ids=["each step", "the whole, each time"])
def test_a_long_loop_with_a_hook_does_not_recurse(whole):
    T = sys.getrecursionlimit() // 2
    head, (x, y), gradients = (
        nlm.DeferredLinear(4, 9).double(),
        batch(2, 3 if whole else T, 4, V=9),
        [],
    )
    for z in (head(x.double()), nn.Linear.forward(head, x.double())):
        z.register_hook(lambda g: g.clamp(-0.1, 0.1))
        losses = [z.sum() / T if whole else F.cross_entropy(z[:, t], y[:, t]) for t in range(T)]
        gradients.append(torch.autograd.grad(sum(losses), head.weight))
    assert_close(*gradients)


@pytest.mark.parametrize("name", POST_TRAINING)
def test_a_row_wise_loss_stays_within_twice_the_budget(name):
    budget, D, V = 8 * 2**20, 8, 8192
    for N in (128, 640):
        step = Step((4, N // 4, D, V), memory_budget=budget, strict=True)
        gradients_and_copies = 4 * (N * D + 3 * V * D)
        peak = peak_bytes(lambda step=step: step.run(POST_TRAINING[name]), CPU)
        assert peak <= 2 * budget + gradients_and_copies


@pytest.mark.slow
@pytest.mark.parametrize("name", ["entropy bonus", "KL", "reweighted", "transducer"])
def test_a_row_wise_loss_takes_a_third_of_pytorchs_memory(name):
    step, found = Step((4, 512, 8, 32_000), strict=True), []
    ours, plain = (
        peak_bytes(lambda each=each: found.append(step.run(POST_TRAINING[name], each)), CPU)
        for each in (False, True)
    )
    assert ours < plain / 3
    for mine, theirs in zip((found[0][0], *found[0][1]), (found[1][0], *found[1][1]), strict=True):
        assert (mine - theirs).norm() <= 1e-5 * theirs.norm()
