"""The comparison that every contract test ends in."""

import contextlib
import math
from unittest import mock

import torch

from nlm.reference import exact, plain
from nlm.reference.error import allowed_error, relative_error

GUARD = 512  # bytes on each side, a multiple of every alignment that a kernel is specialised on
CONSTANTS = {"weight", "token_weight", "teacher_input", "teacher_weight", "teacher_bias"}


@contextlib.contextmanager
def guarded_allocations():
    """Fill what `torch.empty` returns with NaN, and check that nothing is written around it."""
    plain_empty, bands = torch.empty, []

    def empty(*size, dtype=torch.float32, device=None, **other):
        if other:  # a call from inside a library
            return plain_empty(*size, dtype=dtype, device=device, **other)
        shape = size[0] if len(size) == 1 and not isinstance(size[0], int) else size
        length = math.prod(shape) * dtype.itemsize
        raw = plain_empty(length + 2 * GUARD, dtype=torch.uint8, device=device).fill_(0xFF)
        bands.extend([raw[:GUARD], raw[-GUARD:]])
        inner = plain_empty(0, dtype=dtype, device=device)
        return inner.set_(raw.untyped_storage(), GUARD // dtype.itemsize, tuple(shape))

    with mock.patch("torch.empty", empty):
        yield
    assert all((band == 0xFF).all() for band in bands), "a write fell outside its tensor"


def leaves(tensors, frozen=(), dtype=None):
    """The same memory with gradients switched on, or a copy in `dtype`."""
    return {
        name: tensor.detach()
        .to(dtype or tensor.dtype)
        .requires_grad_(name not in {*frozen, *CONSTANTS})
        if tensor.is_floating_point()
        else tensor
        for name, tensor in tensors.items()
    }


def upstream_for(output):
    """Random, the same at every call, and exact in both 16-bit dtypes."""
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return ((values * 16).round().clamp(-127, 127) / 16).to(output.device, output.dtype)


def outputs_of(result):
    """An op's results by name: "output", and then "output 1" and so on."""
    values = [result] if isinstance(result, torch.Tensor) else result
    return {f"output {place}" if place else "output": v for place, v in enumerate(values)}


def upstreams(outputs, upstream):
    """The differentiable outputs, and a different gradient for each."""
    live = [output for output in outputs.values() if output.requires_grad]
    return live, [upstream(v) * (-0.5) ** i if i else upstream(v) for i, v in enumerate(live)]


def run(function, tensors, upstream=upstream_for):
    """The outputs and the gradients, by name."""
    outputs = outputs_of(function(**tensors))
    wanted = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    live, pulls = upstreams(outputs, upstream)
    gradients = torch.autograd.grad(live, wanted.values(), pulls) if wanted else ()
    detached = {name: output.detach() for name, output in outputs.items()}
    return detached | dict(zip(wanted, gradients, strict=True))


def largest_logit(op, tensors):
    if op.function in ("window_linear", "selective_scan"):
        return 0.0
    weight = next(t for n, t in tensors.items() if n.startswith(("linear_weight", "weight_ih")))
    temperature = op.options.get("temperature", 1.0)
    z = exact.logits(tensors["input"], weight, tensors.get("linear_bias"), temperature)
    z = z[z.isfinite()]
    return z.abs().max().item() if z.numel() else 0.0


def compare(op, tensors, results, frozen=(), upstream=upstream_for):
    """Hold `results` to the float64 formula, within what PyTorch's own error allows."""
    wanted = run(op.formula(exact), leaves(tensors, frozen, torch.float64), upstream)
    usual = run(op.formula(plain), leaves(tensors, frozen), upstream)
    assert results.keys() == wanted.keys()
    largest = largest_logit(op, tensors)
    for name, result in results.items():
        if not result.is_floating_point():
            assert torch.equal(result, wanted[name]), f"{name} is off by its ids"
            continue
        plain_error = relative_error(usual[name], wanted[name], exact_zeros=False)
        allowed = allowed_error(plain_error, tensors["input"].dtype, largest)
        error = relative_error(result, wanted[name])
        assert error <= allowed, f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"


def check(op, route, tensors, frozen=(), upstream=upstream_for):
    """Run `op` forward and backward on poisoned memory, compare it, and return its results."""
    route.launched.clear()
    with op.planning(), guarded_allocations():
        results = run(op.formula(), leaves(tensors, frozen), upstream)
    if all(tensor.numel() for tensor in tensors.values()):
        assert (op.kernel in route.launched) == route.kernels
    for name, tensor in tensors.items():
        assert name not in results or results[name].dtype == tensor.dtype
    compare(op, tensors, results, frozen, upstream)
    return results


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0, equal_nan=True)
