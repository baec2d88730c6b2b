"""The timer, the check before it, the report and `nlm bench`."""

import json
from pathlib import Path

import pytest
import torch

from nlm.bench import cases, check, report, timer
from nlm.bench.contenders import contenders_for, eager, ours
from nlm.bench.measure import Row, measure
from nlm.bench.results_file import Results, load_results
from nlm.cli.main import main

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
SMALL = cases.Case("small", cases.LOSS, 300, 8, 50, "float32", bias=True, softcap=9.0, ignored=0.3)
FORMAT_1 = """{"format": 1, "environment": {"device": "H100"}, "cases": [{"case": {"name": "a",
"op": "rnn_step", "rows": 1, "features": 2, "width": 3, "dtype": "bfloat16", "backward": true,
"bias": false, "softcap": null, "ignored": 0.0, "frozen": false, "graph": false,
"every_option": false, "top_k": null, "top_p": null}, "rows": [{"contender": "nlm", "seconds": 0.5,
"spread": 0.1, "peak_bytes": 7, "error": 0.01, "note": ""}]}]}"""


def test_the_timer_interleaves_and_takes_medians():
    now, order = [0.0], []

    def call(name, costs):
        def spend():
            order.append(name)
            now[0] += costs.pop(0)

        return spend

    calls = {"a": call("a", [9, 1, 50, 3]), "b": call("b", [2, 2, 2, 2])}
    timings = timer.time_interleaved(calls, CPU, rounds=3, clock=lambda: now[0])
    assert "".join(order) == "ab" + "ab" + "ba" + "ab"
    assert timings["a"].seconds == 3 and timings["a"].spread > 1 and timings["b"] == (2, 0)


def test_missing_failing_and_wrong_contenders_get_a_note_and_no_time(fallback):
    def scaled(factor):
        return lambda case, tensors: lambda: eager(case, tensors)() * factor

    contenders = {
        "PyTorch": eager,
        "nlm": ours,
        "nlm, spoilt": scaled(1.001),
        "coarse": scaled(1.001),
        "wrong": scaled(2),
        "nan": scaled(torch.nan),
        "missing": lambda *_: __import__("no_such_peer"),
    }
    rows = {row.contender: row for row in measure(SMALL, contenders, CPU, rounds=2)}
    assert {name for name, row in rows.items() if row.seconds} == {"PyTorch", "nlm", "coarse"}
    assert rows["nlm"].error < 1e-6 and rows["coarse"].error == pytest.approx(1e-3, rel=0.01)
    assert rows["wrong"].note == "wrong: off by 1" and rows["nan"].note == "wrong: off by inf"
    assert "No module named 'no_such_peer'" in rows["missing"].note


def spoilt(case, tensors):
    forward = ours(case, tensors)

    def spoil():
        result = forward()
        if isinstance(result, torch.Tensor):
            return result * 1.001
        return [value * 1.001 if value.is_floating_point() else value for value in result]

    return spoil


@pytest.mark.parametrize("case", cases.CPU_CASES, ids=lambda case: case.name)
def test_every_kind_of_case_is_checked(fallback, monkeypatch, case):
    monkeypatch.setattr(check, "PIECE", 25)
    contenders = contenders_for(case, others=False, gpu=False) | {"nlm, spoilt": spoilt}
    *rows, last = measure(cases.shrink(case), contenders, CPU, rounds=2)
    assert all(row.seconds and (row.error or 0) < 1e-5 for row in rows), rows
    assert last.note.startswith("wrong") and last.error == pytest.approx(1e-3, rel=0.01)


def test_a_topk_of_the_wrong_words_is_wrong():
    case = cases.Case("", cases.TOPK, 3, 8, 50, "float32", backward=False, top_k=4)
    tensors = cases.make_tensors(case, CPU)
    judge, (logprobs, ids) = check.judge_for(case, tensors), eager(case, tensors)()
    assert judge([logprobs, ids]) < 1e-6 < 0.1 < judge([logprobs, ids.flip(1)])


def test_slow_contenders_stop_after_three_rounds():
    now = [0.0]
    timer.time_interleaved({"a": lambda: now.append(now[-1] + 40)}, CPU, 9, lambda: now[-1])
    assert len(now) == 1 + 1 + 3


def test_names_stay_text_in_the_table():
    rows = [Row("nlm", 2e-3), Row("a|b <i>\x1b", 3e-3, note="[x](y)\nz")]
    cells = report.table(Results({}, {SMALL: rows})).splitlines()[3].split(" | ")
    assert [cell.strip() for cell in cells[1:5]] == [r"a\|b \<i\>", "3.00 ms", "", "1.50"]
    assert cells[-1] == r"\[x\](y) z |"


def test_format_1_opens_whole_and_a_later_one_is_refused(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(FORMAT_1)
    assert load_results(path).as_json() == json.loads(FORMAT_1)
    path.write_text(FORMAT_1.replace('"format": 1', '"format": 2'))
    with pytest.raises(ValueError, match="has format 2"):
        load_results(path)


def test_the_manuals_tables_are_the_committed_results():
    files = list((ROOT / "bench/results").glob("*.json"))
    assert files
    for path in files:
        assert report.table(load_results(path)) in (ROOT / "docs/benchmarks.md").read_text()


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cases, "CPU_CASES", tuple(cases.shrink(case) for case in cases.CPU_CASES))
    command = ["bench", "--quick", "--device", "cpu", "--op", "linear_softmax"]
    assert main([*command, "--json", "--out", str(tmp_path / "r.json")]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == load_results(tmp_path / "r.json").as_json()
    assert printed["environment"]["backend"] == "torch"
    assert [row["contender"] for row in printed["cases"][0]["rows"]] == ["PyTorch", "nlm", "floor"]
    assert main([*command, "--out", str(tmp_path / "absent/r.json")]) == 2
    assert "a folder that exists" in capsys.readouterr().err
