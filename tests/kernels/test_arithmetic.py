"""Shared device functions, and the interpreter's repairs."""

import pytest
import torch
import triton
import triton.language as tl

from nlm.kernels.arithmetic import fast_tanh, log1p, tanh
from nlm.kernels.runtime.launch import launch


@triton.jit
def _apply(x, out, FUNCTION: tl.constexpr):
    lane = tl.arange(0, 4096)
    value = tl.load(x + lane)
    if FUNCTION == "tanh":
        value = tanh(value)
    elif FUNCTION == "fast_tanh":
        value = fast_tanh(value)
    elif FUNCTION == "log1p":
        value = log1p(value)
    tl.store(out + lane, value)


def apply(function, x, dtype=torch.float32):
    out = torch.empty_like(x, dtype=dtype)
    launch(_apply, (1,), x.device, x, out, function)
    return out


def both_signs(device):
    sizes = torch.cat([torch.logspace(-20, 30, 1024), torch.linspace(0.01, 4, 1024)])
    return torch.cat([sizes, -sizes]).to(device)


def test_tanh_is_accurate_relative_to_its_value(kernels):
    x = both_signs(kernels.device)
    torch.testing.assert_close(apply("tanh", x).double(), x.double().tanh(), rtol=5e-7, atol=0)


def test_quick_tanh_is_accurate_absolutely(kernels):
    x = both_signs(kernels.device)
    torch.testing.assert_close(apply("fast_tanh", x).double(), x.double().tanh(), rtol=0, atol=1e-6)


def test_log1p_keeps_tiny_arguments(kernels):
    x = both_signs(kernels.device).abs()
    torch.testing.assert_close(apply("log1p", x).double(), x.double().log1p(), rtol=5e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrowing_rounds_to_nearest_even(kernels, dtype):
    ties = 1 + torch.arange(2048) * torch.finfo(dtype).eps / 2
    x = torch.cat([ties, torch.randn(2048)]).to(kernels.device)
    assert torch.equal(apply("", x, dtype), x.to(dtype))
    assert torch.equal(apply("", x.to(dtype)), x.to(dtype).float())


@triton.jit
def _users_product(a, b, out):
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    product = tl.dot(tl.load(a + square), tl.load(b + square), out_dtype=tl.float64)
    tl.store(out + square, product)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the interpreter")
def test_the_repairs_leave_a_users_kernel_alone(kernels):
    apply("tanh", both_signs("cpu"))
    with pytest.raises(Exception, match="tanh|NoneType"):  # a launch that fails undoes them too
        launch(_apply, (1,), torch.device("cpu"), None, None, "tanh")
    a, b, out = torch.randn(3, 16, 16, dtype=torch.float64)
    _users_product[(1,)](a, b, out)
    torch.testing.assert_close(out, a @ b, rtol=1e-13, atol=1e-13)
