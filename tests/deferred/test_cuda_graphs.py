"""A CUDA graph's deferred logits are those of its latest replay, as `nn.Linear`'s are.

Without a GPU, `Recorded` stands in for the graph.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import nlm
from nlm.deferred.storage import Wrapper
from tests.deferred.watch import no_logits, not_built

pytestmark = [pytest.mark.hardware, pytest.mark.filterwarnings("ignore::nlm.LogitsBuiltWarning")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
N, D, V = 8, 16, 50
WAITS = {"_local_scalar_dense", "equal", "nonzero"}


class Recorded(TorchDispatchMode):
    """Refuses to wait, and replays its ops into the same memory, without a change of version."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented
        results = op(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if not (op.is_view or op.namespace == "profiler" or any(each.is_meta for each in tensors)):
            assert op.overloadpacket.__name__ not in WAITS, f"{op} waits during capture"
            self.ops.append((op, args, kwargs or {}, results))
        return results

    @torch.inference_mode()
    def spoil(self):
        """A real capture computes nothing."""
        for op, _, _, results in self.ops:
            if not op._schema.is_mutable:
                tree_map_only(torch.Tensor, lambda result: result.data.fill_(3), results)

    @torch.inference_mode()
    def replay(self):
        for op, args, kwargs, results in self.ops:
            again = op(*tree_map_only(torch.Tensor, lambda each: each.data, args), **kwargs)
            for old, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                if old is not None:
                    old.data.copy_(new)


def capture(step):
    """The graph of `step`, and its static result."""
    if DEVICE == "cuda":
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            return graph, step()
    step()
    with contextlib.ExitStack() as stack:
        for module in ("call", "fused", "operands"):
            stack.enter_context(mock.patch(f"nlm.deferred.{module}.is_capturing", lambda _: True))
        stack.enter_context(mock.patch("nlm.functional.head.head_op.is_capturing", lambda _: True))
        graph, result = stack.enter_context(Recorded()), step()
    graph.spoil()
    return graph, result


@pytest.fixture
def head():
    torch.manual_seed(0)
    return nlm.DeferredLinear(D, V, device=DEVICE)


@pytest.fixture
def x():
    return torch.randn(N, D, device=DEVICE)


def replays(graph, head, x):
    """The right logits of each replay, on a new batch."""
    for _ in range(3):
        wanted = nn.Linear.forward(head, x.normal_()).detach()
        graph.replay()
        yield wanted


READS = {
    "values": lambda z: z.softmax(-1),
    "a row": lambda z: z[-1].exp(),
    "argmax": lambda z: z.argmax(-1),
    "logsumexp": lambda z: z.logsumexp(-1),
    "gather": lambda z: z.gather(1, torch.arange(N, device=DEVICE)[:, None]),
    "entropy": lambda z: (z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "a column": lambda z: z.log_softmax(-1)[:, 3] + z[:, 4],
    "top-k": lambda z: (z * z.mean(-1, keepdim=True)).topk(3).values,
    "scaled": lambda z: z.float() / 2,
    "clone": lambda z: z.clone(),
    "in place": lambda z: z.detach().div_(2).clone(),
    "a row in place": lambda z: z.detach()[0].zero_() + z,
}
MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.__name__)
def test_each_read_is_of_the_latest_replay_and_stays_so(head, x, read, mode):
    with mode():
        graph, logits = capture(lambda: head(x))
        pairs = [(READS[read](logits), READS[read](wanted)) for wanted in replays(graph, head, x)]
        assert isinstance(logits, Wrapper)
        assert_close(*zip(*pairs, strict=True), allow_subclasses=True)


@pytest.mark.parametrize("read", [name for name in READS if "in place" not in name])
def test_any_use_of_the_logits_can_be_captured(head, x, read):
    with torch.no_grad():
        graph, (logits, result) = capture(lambda: (z := head(x), READS[read](z)))
        for wanted in replays(graph, head, x):
            assert_close((result + 0, logits + 0), (READS[read](wanted), wanted))


def test_a_training_step_stays_fused_after_another_heads_backward(head, x):
    other, target = nlm.DeferredLinear(D, V, device=DEVICE), torch.arange(N, device=DEVICE)

    def step():
        logits = head(x)
        torch.autograd.grad(F.cross_entropy(other(x), target), other.weight)
        loss = F.cross_entropy(logits, target)
        return logits, loss, torch.autograd.grad(loss, head.weight)

    with no_logits():
        graph, (logits, *results) = capture(step)
        for wanted in replays(graph, head, x):
            loss = F.cross_entropy(nn.Linear.forward(head, x), target)
            assert_close(results, [loss, torch.autograd.grad(loss, head.weight)])
            assert torch.equal(logits.argmax(-1), wanted.argmax(-1))


def test_a_row_wise_training_step_can_be_captured(head, x):
    target, scale = (
        torch.arange(N, device=DEVICE),
        torch.ones((), device=DEVICE, requires_grad=True),
    )

    def step(forward=nlm.DeferredLinear.forward):
        z = forward(head, x)
        loss = F.cross_entropy(z, target) + (z[1:] * scale).softmax(-1).square().sum()
        return loss, torch.autograd.grad(loss, [head.weight, scale])

    with not_built():
        graph, results = capture(step)
    for _ in replays(graph, head, x):
        assert_close(results, step(nn.Linear.forward))


def test_the_logits_can_be_touched_before_the_first_replay(head, x):
    """As `make_graphed_callables` does, to make room for their gradient."""
    graph, logits = capture(lambda: head(x))
    assert torch.empty_like(logits).shape == (N, V)
    for wanted in replays(graph, head, x):
        assert_close(logits + 0, wanted)


def test_a_step_of_the_optimiser_between_replays(head, x):
    graph, logits = capture(lambda: head(x))
    for wanted in replays(graph, head, x):
        assert_close(logits.detach() + 0, wanted)
        head.weight.detach().mul_(1.5)


@pytest.mark.parametrize("detached", [False, True])
def test_a_captured_optimiser_leaves_only_logits_that_were_detached(head, x, detached):
    def step():
        logits = head(x).detach() if detached else head(x)
        head.weight.data.mul_(1.5)
        return logits

    graph, logits = capture(step)
    for wanted in replays(graph, head, x):
        with contextlib.nullcontext() if detached else pytest.raises(RuntimeError, match="changed"):
            assert_close(logits + 0, wanted)


def test_the_logits_outlast_a_captured_torch_optimiser(head, x):
    optimiser, head.weight.grad = torch.optim.SGD([head.weight], 0.5), torch.ones_like(head.weight)

    def step():
        logits = head(x)
        optimiser.step()
        return logits

    graph, logits = capture(step)
    for wanted in replays(graph, head, x):
        assert_close(logits + 0, wanted)


def test_a_second_graph_reads_the_logits_of_the_first(head, x):
    with torch.no_grad():
        first, logits = capture(lambda: head(x))
        second, probabilities = capture(lambda: logits.softmax(-1))
        for wanted in replays(first, head, x):
            second.replay()
            assert_close(probabilities, wanted.softmax(-1))


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion would end the CUDA context")
def test_a_weight_that_changed_within_the_graph_is_asserted_on(head, x):
    factor = torch.ones(())

    def step():
        logits = head(x)
        head.weight.detach().mul_(factor)
        return logits.softmax(-1).amax(-1)

    graph, _ = capture(step)
    graph.replay()
    factor.fill_(1.5)
    with pytest.raises(RuntimeError, match="weights have changed"):
        graph.replay()
