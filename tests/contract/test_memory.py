"""Working memory, measured at the allocator, stays within the budget under every plan."""

import pytest
import torch

from nlm.bench.timer import peak_bytes
from nlm.functional.head import memory
from tests.contract.checks import leaves, outputs_of
from tests.contract.ops import (
    CUBLAS_LOSS,
    KL,
    LOG_SOFTMAX,
    LOSS,
    SEVERAL,
    SMOOTH,
    SOFTMAX,
    TOPK,
    WEIGHTED,
    Op,
    each,
    each_dtype,
    head_tensors,
)

MIB = 2**20
KINDS = {
    "loss": LOSS,
    "loss-by-token-capped": LOSS.given(reduction="none", softcap=9.0),
    "loss-cublas": CUBLAS_LOSS,
    "softmax-capped": SOFTMAX.given(softcap=9.0),
    "log-softmax": LOG_SOFTMAX,
    "loss-weighted-capped": WEIGHTED.given(softcap=9.0),
    "loss-smooth-capped": SMOOTH.given(softcap=9.0),
    "loss-sampled": LOSS.given(sampled_backward=0.25),
    "loss-sampled-by-token": SMOOTH.given(sampled_backward=0.9, reduction="none"),
    "logprobs-capped": SEVERAL.given(softcap=9.0),
    "topk": TOPK,
    "kl-capped": KL.given(divergence="jensen-shannon", softcap=9.0),
    "kl-by-token": KL.given(reduction="none"),
    "sample": Op("linear_sample", head_tensors, "nlm_lse_partials"),
    "sample-filtered": Op(
        "linear_sample", head_tensors, "nlm_lse_partials", {"top_p": 0.9, "min_p": 0.01}
    ),
}


def working_memory(op, tensors):
    """The peak, less the output and the gradients."""
    trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
    results = []

    def step():
        results.extend(outputs_of(op.formula()(**tensors)).values())
        if results[0].requires_grad:
            upstream = results[0].new_ones(()).expand(results[0].shape)
            results.extend(torch.autograd.grad(results[0], trained, upstream))

    device = tensors["input"].device
    with op.planning():
        if device.type == "cuda":  # cuBLAS takes its workspace once for each thread, and keeps it
            step()
            results.clear()
        peak = peak_bytes(step, device)
    return peak - sum(result.nbytes for result in results)


@pytest.mark.hardware
@each(KINDS)
@pytest.mark.parametrize(
    "dtype, frozen",
    [
        (torch.float32, ()),
        (torch.bfloat16, ()),
        (torch.float16, ("linear_weight", "linear_bias")),
        (torch.bfloat16, "all"),
    ],
    ids=str,
)
def test_within_64_mib(op, route, dtype, frozen):
    if route.kernels and route.device == "cpu":
        pytest.skip("too large to interpret; the next test plans the same launches")
    tensors = op.tensors(route, dtype, (900, 32, 20_011))
    tensors = leaves(tensors, set(tensors) if frozen == "all" else frozen)
    assert working_memory(op.given(memory_budget="64MiB"), tensors) <= 64 * MIB


@each(KINDS)
@each_dtype("float32", "bfloat16")
@pytest.mark.parametrize("size", [(2000, 512, 300), (40, 64, 30_000)], ids=["tall", "wide"])
def test_within_tight_budgets(op, route, dtype, size):
    """Budgets near the least that the planner accepts, where every term of its count matters."""
    if route.kernels and route.device == "cpu":
        pytest.skip(
            "too large to interpret; tests/functional/test_plan.py counts the same launches"
        )
    tensors = leaves(op.tensors(route, dtype, size))
    least = 8 * MIB * (route.device == "cuda") + 4 * MIB * (dtype != torch.float32)
    for budget in (least + 3 * MIB, least + 8 * MIB):
        assert working_memory(op.given(memory_budget=budget), tensors) <= budget


def test_loss_without_a_budget_stays_under_the_cap(fallback):
    tensors = leaves(LOSS.tensors(fallback, size=(10, 8, 32_000)))
    for N in (1000, 4000):
        tensors |= {"input": torch.randn(N, 8).requires_grad_(), "target": torch.arange(N)}
        for reduction in ("mean", "none"):
            assert (
                working_memory(LOSS.given(reduction=reduction), tensors) <= memory.CPU_CAP + 256 * N
            )


def test_the_meter_sees_a_temporary(route):
    device = torch.empty(0, device=route.device).device
    assert 4 * MIB <= peak_bytes(lambda: torch.ones(MIB, device=device).sum(), device) < 5 * MIB
