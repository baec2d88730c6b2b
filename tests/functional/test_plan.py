"""The planner's choices, and what the kernels' route allocates at full size (on meta tensors)."""

import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nlm.bench.cases import GPU_CASES, LOSS
from nlm.bench.ops import OPS
from nlm.bench.ops.head_check import options_of
from nlm.functional.head import driver, memory
from nlm.functional.head.arguments import budget_in_bytes
from nlm.functional.head.backend import backend_of
from nlm.functional.head.head_op import route_for
from nlm.functional.head.memory import Blocks, HeadProblem
from nlm.functional.head.options import Inputs, Options, Wanted
from nlm.functional.head.route import Plan
from nlm.kernels.runtime.gpus import TARGETS, simulate
from tests.conftest import Route
from tests.contract import ops
from tests.contract.checks import check, leaves, run
from tests.contract.ops import CHUNKED, KEEP, RECOMPUTE

MIB, GIB = 2**20, 2**30
META = torch.device("meta")
CASES = {case.name: case for case in GPU_CASES}
LOSSES = {name: case for name, case in CASES.items() if case.op == LOSS and not case.every_option}


def llama(N=4096, budget=None, dtype=torch.bfloat16, wanted=(True, True, False)):
    return HeadProblem(N, 4096, 128_256, dtype, META, True, Wanted(*wanted), budget)


def plan_for(
    op="cross_entropy", N=4096, D=4096, V=128_256, dtype=torch.bfloat16, wanted="dx dw", **options
):
    """By default, for Llama 3's head."""
    x, weight = (torch.empty(rows, D, dtype=dtype, device=META) for rows in (N, V))
    options = {"reduction": "mean"} | options | {f"needs_{name}": True for name in wanted.split()}
    inputs = Inputs(x, weight, weight[:, 0], teacher_x=x, teacher_weight=weight)
    return route_for(inputs, Options(op, kernels=True, **options), traced=False).plan


@pytest.mark.parametrize(
    "call, expected",
    [
        ({"wanted": ""}, Plan.FORWARD_ONLY),
        ({}, Plan.KEEP_EXPONENTIALS),
        ({"reduction": "none"}, Plan.KEEP_EXPONENTIALS),
        (
            {"reduction": "none", "budget": 3 * GIB // 2, "wanted": "dx dw db"},
            Plan.KEEP_EXPONENTIALS,
        ),
        ({"label_smoothing": 0.1}, Plan.KEEP_LOGITS),
        ({"N": 100_000}, Plan.CHUNKED),
        ({"N": 100_000, "reduction": "none"}, Plan.RECOMPUTE),
        ({"budget": GIB // 2}, Plan.RECOMPUTE),
        ({"budget": GIB // 2, "wanted": "dx"}, Plan.CHUNKED),
        ({"dtype": torch.float16}, Plan.KEEP_LOGITS),
        ({"dtype": torch.float16, "N": 100_000}, Plan.RECOMPUTE),
        ({"op": "logprobs", "k": 1, "reduction": "none"}, Plan.KEEP_LOGITS),
        ({"op": "kl_div"}, Plan.CHUNKED),
        ({"op": "kl_div", "reduction": "none"}, Plan.RECOMPUTE),
        ({"op": "softmax"}, Plan.RECOMPUTE),
        ({"op": "topk", "k": 5}, Plan.FORWARD_ONLY),
    ],
)
def test_the_plan(kernels, call, expected):
    assert plan_for(**call) is expected


@pytest.mark.parametrize("case", LOSSES.values(), ids=LOSSES)
def test_benchmark_shapes_keep_their_exponentials_by_default(kernels, case):
    wanted = "dx" + " dw" * (not case.frozen) + " db" * case.bias
    found = plan_for(N=case.rows, D=case.features, V=case.width, wanted=wanted)
    assert found is Plan.KEEP_EXPONENTIALS


@pytest.mark.parametrize("plan", [KEEP, CHUNKED, RECOMPUTE])
def test_the_loss_can_give_each_counted_rows_logsumexp(route, plan):
    x, weight, bias, target = leaves(ops.LOSS.tensors(route)).values()
    options = Options("cross_entropy", 0.5, reduction="mean", skip_ignored=True, return_rows=True)
    with ops.planned(plan, Blocks(4, 64)):
        loss, logsumexp = driver.run(Inputs(x, weight, bias, ids=target), options)
    logits = torch.nn.functional.linear(x, weight, bias) / 0.5
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, target))
    torch.testing.assert_close(logsumexp[target >= 0], logits.logsumexp(1)[target >= 0])
    assert loss.requires_grad and not logsumexp.requires_grad


@pytest.mark.parametrize("name", ["scoring", "llama3-8b-options"])
@pytest.mark.parametrize("bias", [False, True])
def test_benchmark_shapes_keep_their_logs_by_default(kernels, monkeypatch, name, bias):
    launchers, made = backend_of(kernels=True), []
    monkeypatch.setattr(launchers, "dlogits_from_stored", lambda *_: made.append("stored"))
    monkeypatch.setattr(launchers, "dlogits_recompute", lambda *_: made.append("recomputed"))
    monkeypatch.setattr("nlm.functional.head.gradients.gemm", lambda *_: None)
    case = replace(CASES[name], bias=bias)
    run(
        replace(ops.LOSS, function=case.op).given(**options_of(case)).formula(),
        OPS[case.op].tensors(case, META),
    )
    assert made == ["stored"]


def test_a_fifth_matmul_only_when_the_sum_of_dx_does_not_fit():
    assert memory.sweep_blocks(llama(budget=256 * MIB)).together
    assert not memory.sweep_blocks(llama(budget=64 * MIB)).together


@pytest.mark.parametrize("budget", [64 * MIB, 300 * MIB, 3 * GIB, None])
@pytest.mark.parametrize(
    "name", ["gemma2-2b", "word-lm", "finetune-frozen", "llama3-8b-options", "scoring", "distil"]
)
@pytest.mark.parametrize("bias, arch", [(False, "sm_90"), (True, "sm_90"), (True, "sm_80")])
def test_full_size_allocations_on_the_kernels_route(kernels, monkeypatch, name, bias, arch, budget):
    """Every block that the kernels' route makes comes from `torch.empty`, so count those.

    On sm_80 the wide losses also hold cuBLAS's float32 logits.
    """
    case, plain_empty, held = replace(CASES[name], bias=bias), torch.empty, {"now": 0, "peak": 0}

    def change(size):
        held["now"] += size
        held["peak"] = max(held.values())

    def empty(*args, **options):
        tensor = plain_empty(*args, **options)
        change(tensor.nbytes)
        weakref.finalize(tensor.untyped_storage(), change, -tensor.nbytes)
        return tensor

    tensors = OPS[case.op].tensors(case, META)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr("nlm.functional.head.gradients.gemm", lambda *_: None)
    op = replace(ops.LOSS, function=case.op).given(memory_budget=budget, **options_of(case))
    with simulate(TARGETS[arch]):
        results = run(op.formula(), tensors)
    working = held["peak"] - sum(result.nbytes for result in results.values())
    assert 4 * MIB < working <= (budget or memory.GPU_CAP)


@pytest.mark.parametrize(
    "name, frozen, products",
    [
        ("loss-keep", (), 3),
        ("loss-chunks", (), 3),
        ("loss-recompute", (), 4),
        ("loss-two-sweeps", (), 5),
        ("loss-keep", ("linear_weight",), 2),
        ("loss-chunks", ("input",), 2),
        ("loss-two-sweeps", ("linear_weight",), 3),
        ("loss-two-sweeps", ("input",), 3),
        ("loss-keep", ("input", "linear_weight"), 1),
    ],
)
def test_the_number_of_matmuls(fallback, monkeypatch, name, frozen, products):
    op, plain_addmm, multiplications = ops.LOSSES[name], torch.Tensor.addmm_, []

    def addmm_(out, a, b, **options):
        multiplications.append(a.numel() * b.shape[1])
        return plain_addmm(out, a, b, **options)

    monkeypatch.setattr(torch.Tensor, "addmm_", addmm_)
    with op.planning():
        run(
            op.formula(), leaves(op.tensors(fallback, size=(100, 8, 100)), ("linear_bias", *frozen))
        )
    assert (
        sum(multiplications)
        == products * (80 if op.options.get("skip_ignored", True) else 100) * 8 * 100
    )


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    size=st.tuples(st.integers(1, 400), st.integers(1, 40), st.integers(2, 3000)),
    budget=st.integers(800_000, 4_000_000),
    op=st.sampled_from(
        [
            ops.LOSS,
            ops.LOSS.given(reduction="none"),
            ops.LOG_SOFTMAX,
            ops.SMOOTH,
            ops.SEVERAL,
            ops.KL,
        ]
    ),
)
def test_any_budget_gives_the_same_result(size, budget, op):
    route = Route(kernels=False, device="cpu")
    torch.manual_seed(0)
    check(op.given(memory_budget=budget), route, op.tensors(route, size=size))


@ops.each(
    {name: op for name, op in ops.FUNCTIONS.items() if ops.is_head(op)}
    | {"topk-many": ops.TOPK.given(k=42), "several": ops.SEVERAL, "smooth": ops.SMOOTH}
)
@pytest.mark.parametrize("size", [(65, 64, 64), (9, 8, 1500)], ids=["square", "wide"])
def test_a_budget_too_small_is_refused_in_forward_and_says_what_would_do(fallback, op, size):
    tensors = leaves(op.tensors(fallback, size=size))
    with pytest.raises(ValueError, match="memory_budget is 100 bytes, and needs at least") as error:
        op.given(memory_budget=100).formula()(**tensors)
    needed = int(str(error.value).split("at least ")[1].split()[0].replace(",", ""))
    check(op.given(memory_budget=needed), fallback, tensors)


@pytest.mark.parametrize("op", [ops.LOSS, ops.LOGPROBS, ops.KL], ids=["loss", "logprobs", "kl"])
@pytest.mark.parametrize("trained", [False, True])
def test_the_recommended_budget_is_usable(fallback, op, trained):
    """The least that is accepted takes a token at a time, in a hundred times the GEMMs."""
    tensors = op.tensors(fallback, size=(512, 64, 20_000))
    tensors = leaves(tensors, () if trained else set(tensors))

    def gemms(budget):
        with mock.patch.object(torch.Tensor, "addmm_", autospec=True) as counted:
            run(op.given(memory_budget=budget).formula(), tensors)
        return counted.call_count

    with pytest.raises(ValueError, match="usable speed") as error:
        gemms(100)
    needed = int(str(error.value).split("at least ")[1].split()[0].replace(",", ""))
    assert 0 < gemms(needed) <= 3 * gemms(2 * needed) and needed <= 32 * MIB


@pytest.mark.parametrize(
    "text, size",
    [("512MiB", 2**29), ("1.5 GiB", 3 * 2**29), ("2gb", 2 * 10**9), ("4096", 4096), (1e9, 10**9)],
)
def test_sizes(text, size):
    assert budget_in_bytes(text) == size
