"""Every op gives the right output and gradients, at any size and stride."""

import pytest
import torch

from tests.contract.checks import CONSTANTS, assert_same_bits, check, upstream_for
from tests.contract.ops import FUNCTIONS, HEADS, LOSSES, OPS, each, each_dtype, is_head


@each(OPS)
@each_dtype()
@pytest.mark.parametrize("spread", [0.1, 8.0], ids=["flat", "peaked"])
def test_matches_float64(op, route, dtype, spread):
    check(op, route, op.tensors(route, dtype, spread=spread))


@each(OPS)
def test_float64_runs_on_the_fallback(op, fallback):
    assert check(op, fallback, op.tensors(fallback, torch.float64))["output"].dtype == torch.float64


@each(OPS)
@each_dtype("float32", "bfloat16")
def test_one_past_the_largest_tile(op, route, dtype):
    check(op, route, op.tensors(route, dtype, (129, 72, 257) if is_head(op) else (65, 72, 65)))


@each(OPS)
@pytest.mark.parametrize(
    "size", [(0, 8, 5), (3, 0, 5), (3, 8, 0), (1, 1, 1), (1, 8, 2), (17, 67, 131)], ids=str
)
def test_empty_tiny_and_prime_sizes(op, route, size):
    op = op.given(k=min(size[2], 5)) if "k" in op.options else op
    check(op, route, op.tensors(route, torch.bfloat16, size))


@each(HEADS)
def test_so_many_tokens_that_the_bias_shares_the_weights_matmul(op, route):
    check(op, route, op.tensors(route, torch.bfloat16, (50, 8, 75)))


@each(OPS)
def test_without_biases(op, route):
    tensors = op.tensors(route, torch.bfloat16)
    check(op, route, {name: tensor for name, tensor in tensors.items() if "bias" not in name})


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(tensor):
    wider = tensor.new_full([2 * size for size in tensor.shape], -7777)
    return wider[(slice(None, None, 2),) * tensor.dim()].copy_(tensor)


def expanded(tensor):
    return tensor[:1].expand(tensor.shape) if tensor.dim() else tensor


def misaligned(tensor):
    return tensor.new_full((tensor.numel() + 1,), -7777)[1:].view(tensor.shape).copy_(tensor)


OTHER_LOSSES = {name: LOSSES[name] for name in ("loss-recompute", "loss-cublas")}


@each(FUNCTIONS | OTHER_LOSSES)
@pytest.mark.parametrize("layout", [transposed, sliced, expanded, misaligned])
def test_any_stride(op, route, layout):
    tensors = op.tensors(route, torch.bfloat16, (66, 24, 75))
    # Equal rows of the head's weight make dX zero, and no relative error is defined for that.
    # Nor is it for the gains of gates that are all equal.
    keep = (
        {"linear_weight", *(name for name in tensors if "_l0" in name and "weight" in name)}
        if layout is expanded
        else set()
    )
    tensors = {name: t if name in keep else layout(t) for name, t in tensors.items()}
    check(op, route, tensors, upstream=lambda output: layout(upstream_for(output)))


def far_apart(tensor):
    """The same values, with the last row past 2³¹ elements. The gaps are never touched."""
    stride = 2**31 // (len(tensor) - 1) + 64
    room = torch.empty(stride * len(tensor), dtype=tensor.dtype, device=tensor.device)
    return room.as_strided(tensor.shape, (stride, 1)).copy_(tensor)


# Layers and scans take contiguous tensors. tests/kernels/test_strategies.py has the layers'
# offsets.
@each({n: op for n, op in FUNCTIONS.items() if n not in ("layers-full", "scan")} | OTHER_LOSSES)
@pytest.mark.parametrize("axis", ["rows", "columns"])
@pytest.mark.parametrize("operand", [0, 1], ids=["input", "weight"])
def test_offsets_past_32_bits(op, kernels, axis, operand):
    tensors = op.tensors(kernels, torch.bfloat16, (9, 17, 33))
    name = ("input", "weight_hh" if "hx" in tensors else "linear_weight")[operand]
    tensors[name] = far_apart(tensors[name]) if axis == "rows" else far_apart(tensors[name].T).T
    for ids in {"target", "index"} & set(tensors):
        tensors[ids][-1] = 32
    check(op, kernels, tensors)


@each(OPS)
def test_the_same_inputs_give_the_same_bits(op, route):
    tensors = op.tensors(route, torch.bfloat16)
    assert_same_bits(check(op, route, tensors), check(op, route, tensors))


@each(OPS)
def test_any_one_gradient_alone_and_none(op, route):
    tensors = op.tensors(route, torch.bfloat16, (9, 16, 70))
    names = {name for name, tensor in tensors.items() if tensor.is_floating_point()} - CONSTANTS
    for trained in [None, *sorted(names)]:
        check(op, route, tensors, frozen=names - {trained})
