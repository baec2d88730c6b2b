"""Which of its two routes the loss takes. The contract suite checks the results of both."""

import json
from dataclasses import replace

import pytest
import torch

from nlm.bench import doctor, tune
from nlm.bench.case import BY_CUBLAS, BY_FUSED_GEMM, EAGER, OURS, Case
from nlm.bench.cases import GPU_CASES
from nlm.bench.dry_run import events_of
from nlm.bench.measure import measure, ran
from nlm.bench.ops import OPS
from nlm.bench.ops.head import DECODING, KL, LOGPROBS, LOSS
from nlm.bench.standing import Row, best_peer
from nlm.kernels.head import tiling
from nlm.kernels.head.tiling import AFTER_CUBLAS
from nlm.kernels.runtime import tiles
from nlm.kernels.runtime.events import listening
from nlm.kernels.runtime.gpus import TARGETS, simulate
from tests.contract import ops
from tests.contract.checks import check

WIDE = Case("", LOSS, 4096, 2048, 20_000)
KEY = "loss/bfloat16/rows=any/depth=2048"
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it simulates another GPU")


def tiles_taken(case, arch):
    return {e.tile for e in events_of(case, TARGETS[arch]) if isinstance(e, tiles.Choice)}


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    def save(table):
        (tmp_path / "tiles.json").write_text(json.dumps(tiles.table_as_json(table)))
        monkeypatch.setenv("NLM_TILES", str(tmp_path / "tiles.json"))
        tiles.forget_tables()

    yield save
    tiles.forget_tables()


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("rows", [3, 4096])
@pytest.mark.parametrize("D", [2047, 2048])
def test_the_rule(arch, rows, D):
    taken = tiles_taken(replace(WIDE, rows=rows, features=D), arch)
    assert len(taken) == 1
    assert (AFTER_CUBLAS in taken) == (arch == "sm_75" or (arch != "sm_90" and D == 2048))


def test_backward_recomputes_on_the_route_of_forward():
    assert tiles_taken(replace(WIDE, memory_budget=2**24), "sm_80") == {AFTER_CUBLAS}


@pytest.mark.parametrize("op", [LOGPROBS, KL, *DECODING])
def test_scoring_and_decoding_stay_fused(op):
    case = replace(WIDE, op=op, backward=op not in DECODING, top_k=5 if "topk" in op else None)
    assert tiles_taken(case, "sm_80") == {tiling.WIDE_ONCE}


def test_float16_sums_keep_the_fused_route(monkeypatch):
    """cuBLAS refuses float32 results under that setting."""
    half = replace(WIDE, dtype="float16")
    assert tiles_taken(half, "sm_80") == {AFTER_CUBLAS}
    monkeypatch.setattr(
        type(torch.backends.cuda.matmul), "allow_fp16_accumulation", True, raising=False
    )
    assert tiles_taken(half, "sm_80") == {tiling.WIDE_ONCE}
    assert tiles_taken(half, "sm_75") == tiles_taken(WIDE, "sm_80") == {AFTER_CUBLAS}


def test_a_tuned_table_chooses_either_way_and_for_the_loss_alone(tuned):
    tuned({"H100": {KEY: AFTER_CUBLAS}, "A100": {KEY: tiling.SQUARE}})
    assert tiles_taken(WIDE, "sm_90") == {AFTER_CUBLAS}
    assert tiles_taken(WIDE, "sm_80") == {tiling.SQUARE}
    assert tiles_taken(replace(WIDE, op=LOGPROBS), "sm_90") == {tiling.WIDE}


def test_the_other_ops_entry_chooses_a_fused_tile_and_never_the_route(tuned):
    entry = {KEY.replace("loss", "head"): tiling.SQUARE}
    tuned({"H100": entry, "A100": entry})
    assert tiles_taken(WIDE, "sm_90") == {tiling.SQUARE}
    assert tiles_taken(WIDE, "sm_80") == {AFTER_CUBLAS}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_tuner_times_both(arch):
    [search] = tune.searches_for([WIDE], TARGETS[arch])
    assert search.problem.key() == KEY and {AFTER_CUBLAS, tiling.SQUARE} < set(search.tiles)


def test_the_benchmark_checks_both_and_neither_is_a_peer(kernels):
    case, names = Case("", LOSS, 66, 16, 136), (EAGER, BY_FUSED_GEMM, BY_CUBLAS)
    everyone, device = OPS[LOSS].contenders(case, gpu=True), torch.device(kernels.device)
    with listening() as events:
        rows = measure(case, {name: everyone[name] for name in names}, device, None)
    assert all(ran(row) and row.error < 0.01 for row in rows)
    assert [e.tile == AFTER_CUBLAS for e in events if isinstance(e, tiles.Choice)] == [False, True]
    assert best_peer([Row(OURS, 2.0), Row(BY_CUBLAS, 1.0), Row(EAGER, 3.0)]).contender == EAGER


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_the_doctor_runs_every_tile_of_the_benchmarks_losses(arch):
    def of_losses(cases):
        return set().union(*(tiles_taken(case, arch) for case in cases if case.op == LOSS))

    assert of_losses(GPU_CASES) <= of_losses(doctor.CASES) | {AFTER_CUBLAS}


def test_the_doctor_runs_both_kernels_of_the_cublas_route(kernels):
    with listening() as events:
        found = doctor._check(
            "triton", torch.empty(0, device=kernels.device).device, doctor.CUBLAS_LOSS
        )
    assert found.failure is None and "nlm_dlogits_recompute" in found.kernels
    assert {e.tile for e in events if isinstance(e, tiles.Choice)} == {AFTER_CUBLAS}


@without_gpu
@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}, {"sampled_backward": 0.999}], ids=str)
def test_a_t4_takes_it_unasked(kernels, monkeypatch, options):
    """The vocabulary ends one class into cuBLAS's third GEMM."""
    monkeypatch.setattr("nlm.kernels.head.operands.CUBLAS_CLASSES", 128)
    gemms, plain = [], tiling.gemm
    monkeypatch.setattr(tiling, "gemm", lambda *a, **k: gemms.append(a[2].shape) or plain(*a, **k))
    op = ops.WEIGHTED.given(skip_ignored=False, **options)
    with simulate(TARGETS["sm_75"]):
        check(op, kernels, op.tensors(kernels, torch.float16, (35, 72, 257)))
    assert gemms == [(35, 128), (35, 128), (35, 1)]
