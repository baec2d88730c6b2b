"""The check that comes before any timing."""

import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nlm.bench import cases, memory, timer
from nlm.bench.case import Case, is_yardstick
from nlm.bench.measure import measure, ran
from nlm.bench.ops import OPS, head_check
from nlm.bench.scripts.manual import HEADLINES
from nlm.system import memory as machine
from tests.bench.samples import CASE

CPU = torch.device("cpu")
LOSS = OPS[CASE.op]


def scaled(entrant, factor):
    def spoilt(case, tensors):
        step = entrant(case, tensors)
        return lambda: [each * factor if each.is_floating_point() else each for each in step()]

    return spoilt


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_missing_failing_and_wrong_contenders_get_a_note_and_no_time(fallback):
    eager, ours = LOSS.entrant(LOSS.eager), LOSS.entrant(LOSS.ours)
    contenders = {
        "PyTorch": eager,
        "nlm": ours,
        "nlm spoilt": scaled(ours, 1.001),
        "coarse": scaled(eager, 1.001),
        "wrong": scaled(eager, 2),
        "nan": scaled(eager, torch.nan),
        "missing": lambda *_: __import__("no_such_peer"),
        "greedy": failing(torch.OutOfMemoryError("tried 9 GiB\nand more")),
    }
    rows = {row.contender: row for row in measure(CASE, contenders, CPU, seconds=0)}
    assert {name for name, row in rows.items() if row.seconds} == {"PyTorch", "nlm", "coarse"}
    assert rows["nlm"].error < 1e-6 and rows["coarse"].error == pytest.approx(1e-3, rel=0.01)
    assert rows["wrong"].note == "wrong: off by 1" and rows["nan"].note == "wrong: off by inf"
    assert rows["missing"].note == "missing: No module named 'no_such_peer'"
    assert rows["greedy"].note == "out of memory: tried 9 GiB"


def kind_of(case):
    plain = dict(name="", dtype="float32", autocast=False, graph=False)
    return dataclasses.replace(cases.shrink(case), **plain)


KINDS = {kind_of(case): case.name for case in (*cases.GPU_CASES, *cases.CPU_CASES)}


def with_its_marks(case):
    takes_inductor = case.compiled and case.op == "nanogpt"
    return pytest.param(case, marks=[pytest.mark.slow] * takes_inductor)


@pytest.mark.parametrize("case", [*map(with_its_marks, KINDS)], ids=KINDS.values())
def test_every_kind_of_case_is_checked(fallback, monkeypatch, case):
    monkeypatch.setattr(head_check, "PIECE", 24)
    everyone = OPS[case.op].contenders(case, gpu=False)
    contenders = {n: e for n, e in everyone.items() if n in ("PyTorch", "nlm") or is_yardstick(n)}
    contenders["nlm spoilt"] = scaled(everyone["nlm"], 1.001)
    *rows, last = measure(case, contenders, CPU, seconds=None)
    assert all(ran(row) and (row.error or 0) < 1e-5 for row in rows), rows
    assert last.note.startswith("wrong") and last.error == pytest.approx(1e-3, rel=0.01)


def test_a_topk_of_the_wrong_words_is_wrong():
    case, op = Case("", "linear_topk", 3, 8, 50, "float32", False, top_k=4), OPS["linear_topk"]
    tensors = op.tensors(case, CPU)
    judge, (logprobs, ids) = op.judge(case, tensors), op.eager(case, tensors)()
    assert judge([logprobs, ids]) < 1e-6 < 0.1 < judge([logprobs, ids.flip(1)])


MATMULS = ["llama3-8b", "scoring", "distil", "decode-16", "gru-step-64x256", "agent-lstm"]


@pytest.mark.parametrize("name", MATMULS)
def test_declared_operations_are_those_that_pytorch_counts(name):
    case = kind_of(next(case for case in cases.GPU_CASES if case.name == name))
    op = OPS[case.op]
    step = op.entrant(op.eager)(case, op.tensors(case, CPU))
    with FlopCounterMode(display=False) as counter:
        step()
    assert counter.get_total_flops() == op.work(case).flops


def test_names_are_unique_and_every_op_has_cases_for_both_devices():
    for listed in (cases.GPU_CASES, cases.CPU_CASES):
        assert len(listed) == len({case.name for case in listed})
    names = {case.name for case in (*cases.GPU_CASES, *cases.CPU_CASES)}
    assert names >= cases.QUICK | cases.COMPILED_BY_DEFAULT | set(HEADLINES)
    assert {c.op for c in cases.GPU_DEFAULT} == {c.op for c in cases.CPU_DEFAULT} == set(OPS)
    assert max(map(memory.needed_bytes, cases.GPU_CASES)) < 78 * 2**30


@pytest.mark.parametrize("name", ["cpu", "cpu-distil", "cpu-ptb-small-lstm", "zaremba-small"])
def test_the_estimate_of_memory_is_near_the_peak(fallback, name):
    case = next(case for case in cases.CPU_CASES if case.name == name)
    case = dataclasses.replace(case, rows=min(case.rows, 300), width=min(case.width, 2000))
    ours = {"nlm": OPS[case.op].contenders(case, gpu=False)["nlm"]}
    peak = timer.peak_bytes(lambda: measure(case, ours, CPU, None), CPU)
    assert peak <= memory.needed_bytes(case) <= 3 * peak


def test_a_containers_limit_counts_and_a_peer_that_would_swap_is_not_tried(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CONTAINER_LIMIT", tmp_path / "memory.max")
    machine.CONTAINER_LIMIT.write_text("400000\n")
    everyone = LOSS.contenders(CASE, gpu=False)
    eager, ours = measure(CASE, {n: everyone[n] for n in ("PyTorch", "nlm")}, CPU, None)
    assert eager.note.startswith("out of memory: not tried") and ran(ours)
