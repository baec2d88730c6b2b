"""Every op behaves as PyTorch's own do under autocast, compilation and autograd's odd uses."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nlm
from nlm.reference import exact
from tests.conftest import ROUTES, Route
from tests.contract.checks import (
    assert_same_bits,
    check,
    compare,
    leaves,
    outputs_of,
    run,
    upstream_for,
    upstreams,
)
from tests.contract.ops import (
    FULL_LSTM,
    FUNCTIONS,
    LOSS,
    LSTM,
    OPS,
    SOFTMAX,
    STEPS,
    TOPK,
    WINDOW,
    each,
    each_dtype,
    is_head,
    is_native,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PLANS = FUNCTIONS | {
    name: OPS[name]
    for name in ("loss-chunks", "loss-recompute", "loss-weighted", "loss-smooth", "kl-reverse")
}
PLANS["loss-cublas"] = OPS["loss-cublas"]


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@each(FUNCTIONS)
@each_dtype("bfloat16", "float16")
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(op, route, dtype, backward_inside):
    narrow = op.tensors(route, dtype)
    tensors = leaves(narrow, dtype=torch.float32)
    with torch.autocast(route.device, dtype, enabled=backward_inside):
        results = run(torch.autocast(route.device, dtype)(op.formula()), tensors)
    assert results["output"].dtype == (
        dtype if not is_head(op) or "softmax" in op.function else torch.float32
    )
    assert {results[name].dtype for name in results if name in tensors} == {torch.float32}
    assert (op.kernel in route.launched) == route.kernels
    compare(op, narrow, results)


def test_loss_scaling_saves_small_float16_gradients(route):
    tensors = leaves(LOSS.tensors(route, torch.float16), dtype=torch.float32)
    weight = tensors["linear_weight"]
    wanted = run(LOSS.formula(exact), leaves(tensors, dtype=torch.float64), torch.ones_like)
    optimizer, scaler = torch.optim.SGD([weight], lr=0.0), torch.amp.GradScaler(route.device)
    with torch.autocast(route.device, torch.float16):
        loss = LOSS.formula()(**tensors) * 1e-6
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    truth = wanted["linear_weight"]
    assert (weight.grad * 1e6 - truth).norm() < 2e-3 * truth.norm()


@each(PLANS)
def test_compiles_whole_and_serves_new_batch_sizes(op, route, compiler):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(op.formula(), backend=counter, fullgraph=True, dynamic=True)
    graphs = set()
    for rows in (11, 13, 20):
        tensors = op.tensors(route, size=(rows, 24, 75))
        with op.planning():
            results = run(compiled, leaves(tensors))
        assert (op.kernel in route.launched) == route.kernels
        assert_same_bits(results, check(op, route, tensors))
        route.launched.clear()
        graphs.add(counter.frame_count)
    assert len(graphs) == 1


def test_inductor_compiles_a_step_into_a_loss(route, compiler):
    if route.device == "cpu" and route.kernels:
        pytest.skip("Inductor is slow to start, and the op is the same to it on both routes")
    cell, head = nlm.RNNCell(8, 16).to(route.device), nlm.LinearSoftmax(16, 50).to(route.device)
    x, target = torch.randn(6, 8, device=route.device), torch.arange(6, device=route.device)
    parameters = [*cell.parameters(), *head.parameters()]

    def model():
        return head(cell(x), target)

    results = [
        (loss := step(), *torch.autograd.grad(loss, parameters))
        for step in (model, torch.compile(model, fullgraph=True))
    ]
    torch.testing.assert_close(*results)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "nlm":
            detach = lambda t: t.detach()  # noqa: E731
            self.ours.append(
                (function, torch.utils._pytree.tree_map_only(torch.Tensor, detach, args))
            )
        return function(*args, **(kwargs or {}))


@each(PLANS)
def test_registered_ops_pass_opcheck(op, route, compiler):
    with op.planning():
        with Calls() as calls:
            run(op.formula(), leaves(op.tensors(route, torch.bfloat16, (5, 16, 70))))
        expected = 0 if is_native(op) and not route.kernels else 2
        assert len(calls.ours) == expected + (op in (FULL_LSTM, WINDOW))  # and `lengths` or `ids`
        for function, args in calls.ours:
            torch.library.opcheck(function, args)


@each(OPS)
def test_backward_twice_leaves_everything_as_it_was(op, route):
    """Upstream 2 and then 3 (quack 209). The second is the graph's last, and may work in place."""
    tensors = leaves(op.tensors(route))
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    with op.planning():
        outputs = outputs_of(op.formula()(**tensors))
        pulls = {f: lambda output, f=f: f * upstream_for(output) for f in (2, 3)}
        given = {factor: upstreams(outputs, pull) for factor, pull in pulls.items()}
        gradients = {
            factor: torch.autograd.grad(live, trained.values(), upstream, retain_graph=factor == 2)
            for factor, (live, upstream) in given.items()
        }
    assert_same_bits(tensors, before)
    for factor, pull in pulls.items():
        torch.testing.assert_close(given[factor][1], upstreams(outputs, pull)[1], rtol=0, atol=0)
        results = outputs | dict(zip(trained, gradients[factor], strict=True))
        compare(op, before, results, upstream=pull)


@each(PLANS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(op, route, reentrant):
    tensors = leaves(op.tensors(route))
    with op.planning():
        output = checkpoint(
            lambda *values: op.formula()(**dict(zip(tensors, values, strict=True))),
            *tensors.values(),
            use_reentrant=reentrant,
        )
        torch.autograd.backward(*upstreams(outputs_of(output), upstream_for))
    gradients = {name: t.grad for name, t in tensors.items() if t.requires_grad}
    compare(op, tensors, outputs_of(output) | gradients)


@each(FUNCTIONS)
@pytest.mark.parametrize("first, then", [("torch", "triton"), ("triton", "torch")])
@pytest.mark.parametrize("size", [(16, 16, 16), (4, 16, 70)], ids=["square", "wide"])
def test_recomputing_on_another_backend_is_right_or_refused(op, first, then, size):
    """Square operands give the two backends the most chances to save the same shapes."""
    pytest.importorskip("triton")
    tensors = leaves(op.tensors(Route(True, ROUTES["kernels"][1]), size=size))

    def function(*values):
        return op.formula()(**dict(zip(tensors, values, strict=True)))

    with nlm.backend(first):
        outputs = outputs_of(checkpoint(function, *tensors.values(), use_reentrant=False))
    # The fallback of these is PyTorch's ops, whose saved tensors are not like ours.
    refusal = pytest.raises(CheckpointError) if is_native(op) else contextlib.nullcontext()
    with nlm.backend(then), refusal:
        torch.autograd.backward(*upstreams(outputs, upstream_for))
        compare(op, tensors, outputs | {n: t.grad for n, t in tensors.items() if t.requires_grad})


def batched(function, tensors):
    output = function(**tensors)
    upstream = torch.stack([upstream_for(output), torch.ones_like(output)])
    return torch.autograd.grad(output, tensors["input"], upstream, is_grads_batched=True)


def mapped_backward(function, tensors):
    output = function(**tensors)
    pull = torch.vmap(lambda upstream: torch.autograd.grad(output, tensors["input"], upstream))
    return pull(upstream_for(output)[None])


def penalty(function, tensors):
    output = function(**tensors)
    x = tensors["input"]
    (gradient,) = torch.autograd.grad(output, x, upstream_for(output), create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


def functional_gradient(function, tensors):
    return torch.func.grad(lambda x: function(**tensors | {"input": x}).sum())(tensors["input"])


def mapped(function, tensors):
    return torch.vmap(lambda x: function(**tensors | {"input": x}))(tensors["input"][None])


def tangent(function, tensors):
    with torch.no_grad(), forward_ad.dual_level():
        x = forward_ad.make_dual(tensors["input"], torch.ones_like(tensors["input"]))
        return forward_ad.unpack_dual(function(**tensors | {"input": x})).tangent


@each(FUNCTIONS)
@pytest.mark.parametrize(
    "use", [batched, mapped_backward, penalty, functional_gradient, mapped, tangent]
)
def test_higher_derivatives_and_transforms_are_right_or_refused(op, route, use):
    tensors = leaves(op.tensors(route))

    def first(module):
        return lambda **tensors: outputs_of(op.formula(module)(**tensors))["output"]

    if is_native(op) and not route.kernels:
        tensors = leaves(tensors, dtype=torch.float64)
        torch.testing.assert_close(use(first(nlm.functional), tensors), use(first(exact), tensors))
    else:
        name = "a recurrent layer" if op is FULL_LSTM else op.function
        with pytest.raises(RuntimeError, match=f"{name}.* does not support .*; (write|run)"):
            use(first(nlm.functional), tensors)


@each({name: op for name, op in FUNCTIONS.items() if name != "scan"} | {"layers-full": LSTM})
@pytest.mark.parametrize("frozen", [(), ("input",)], ids=["trained", "frozen-input"])
def test_flops_are_counted_as_for_the_plain_formula(op, route, frozen):
    if is_native(op) and not route.kernels:
        pytest.skip("the fallback is PyTorch's own ops")
    tensors, counts = op.tensors(route, size=(3, 8, 16)), []
    for module in (nlm.functional, exact):
        with FlopCounterMode(display=False) as counter:
            run(op.formula(module), leaves(tensors, frozen))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_the_first_flop_counter_of_a_process_counts():
    code = """
import torch, nlm
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    nlm.functional.linear_softmax(torch.ones(3, 5), torch.ones(7, 5))
assert counter.get_total_flops() == 2 * 3 * 5 * 7
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@each(FUNCTIONS)
def test_meta_tensors(op, route):
    tensors = op.tensors(route)
    on_meta = run(op.formula(), leaves({n: t.to("meta") for n, t in tensors.items()}))
    for name, result in run(op.formula(), leaves(tensors)).items():
        assert on_meta[name].is_meta and on_meta[name].shape == result.shape


@each(FUNCTIONS)
def test_inference_mode(op, route):
    with torch.inference_mode():
        tensors = op.tensors(route)
        compare(op, tensors, outputs_of(op.formula()(**tensors)), frozen=set(tensors))


@each(FUNCTIONS)
def test_backward_keeps_the_backend_of_its_forward(op, kernels):
    output = outputs_of(op.formula()(**leaves(op.tensors(kernels))))["output"]
    kernels.launched.clear()
    with nlm.backend("torch"):
        output.sum().backward()
    assert kernels.launched


@each(STEPS)
def test_a_step_is_one_launch_forward_and_two_backward(op, kernels):
    run(torch.autocast(kernels.device, torch.bfloat16)(op.formula()), leaves(op.tensors(kernels)))
    assert kernels.launched == ["nlm_step", "nlm_step_gradients", "nlm_grouped_gemm"]


@each({"step": STEPS["step-gru"]})
def test_a_step_does_no_matmul_for_a_frozen_operand(op, kernels):
    from nlm.kernels.recurrent import step

    frozen = {"weight_ih", "weight_hh", "bias_ih", "bias_hh"}
    with mock.patch.object(step, "grouped_gemm", wraps=step.grouped_gemm) as products:
        check(op, kernels, op.tensors(kernels), frozen)
    assert len(products.call_args.args[0]) == 2


@pytest.mark.hardware
@needs_gpu
@each(PLANS)
def test_cuda_graph_on_a_side_stream(op, kernels):
    """Capture fails if the op waits for the device, and a launch on another stream is missed."""
    tensors, fresh = (
        leaves(op.tensors(kernels, torch.bfloat16)),
        op.tensors(kernels, torch.bfloat16),
    )
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with op.planning():
        made = {}  # outside the graph, since each is copied from the host

        def upstream(output):
            if output.shape not in made:
                made[output.shape] = upstream_for(output)
            return made[output.shape]

        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run(op.formula(), tensors, upstream)
        with torch.cuda.graph(graph, stream=stream):
            results = run(op.formula(), tensors, upstream)
    for name, tensor in tensors.items():
        tensor.detach().copy_(fresh[name])
    graph.replay()
    compare(op, fresh, results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each(FUNCTIONS)
def test_a_gpu_that_is_not_the_current_one(op, kernels):
    kernels.device = "cuda:1"
    check(op, kernels, op.tensors(kernels, torch.bfloat16))


@pytest.mark.hardware
@needs_gpu
@each({name: op for name, op in FUNCTIONS.items() if name != "scan"})
def test_tf32_only_when_allowed(op, kernels, request):
    tensors = op.tensors(kernels, size=(130, 256, 300))
    strict = check(op, kernels, tensors)
    setting = torch.backends.cudnn.rnn if op is FULL_LSTM else torch.backends.cuda.matmul
    # monkeypatch would undo this by deleting the attribute, which raises.
    request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
    setting.fp32_precision = "tf32"
    loose, rows = run(op.formula(), leaves(tensors)), slice(None)
    if op is TOPK:  # TF32 may swap two close words, and then that row has another gradient
        rows = (loose["output 1"] == strict["output 1"]).all(1)
        assert rows.float().mean() > 0.8
    loose, strict = loose["input"][rows], strict["input"][rows]
    assert 1e-5 < (loose - strict).norm() / strict.norm() < 2e-2


@pytest.mark.hardware
@needs_gpu
def test_softmax_in_a_thread_that_has_made_no_cuda_call(kernels):
    """Its first launch has TMA descriptors, and its memory comes from PyTorch's cache."""
    tensors = SOFTMAX.tensors(kernels, torch.bfloat16, (130, 64, 256))
    wanted = [SOFTMAX.formula()(**tensors) for _ in range(2)][0]
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(SOFTMAX.formula(), **tensors).result(), wanted)
