"""`nlm bench`, and the same cases under pytest-benchmark."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from nlm.bench import suite
from nlm.bench.case import SAMPLED
from nlm.bench.ceilings import Ceilings
from nlm.bench.results_file import load_results
from nlm.cli import selection
from nlm.cli.main import make_parser
from nlm.system.files import save_json
from tests.bench.samples import CASE, results_of

OWN = ["bench", "--quick", "--device", "cpu", "--shape", "N=40,D=16,V=300"]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setitem(suite.SECONDS, suite.QUICK, (0, 0))
    monkeypatch.setitem(suite.SECONDS, suite.DEFAULT, (0, 0))


def test_a_shape_of_ones_own(command, tmp_path):
    files = ["--out", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    status, out, err = command(*OWN, "--dtype", "bfloat16", "--json", *files)
    printed = json.loads(out)
    assert status == 0 and "[" + "#" * 30 + "] 1/1" in err
    assert printed == load_results(tmp_path / "r.json").as_json()
    assert {"device", "commit", "versions"} <= set(printed["environment"])
    assert printed["ceilings"]["bandwidth"] > 0 and printed["ceilings"]["flops"]["bfloat16"] > 0
    [(case, (eager, ours, floor))] = (each.values() for each in printed["cases"])
    assert [case[key] for key in ("rows", "features", "width")] == [40, 16, 300]
    paired = [theirs / mine for theirs, mine in zip(eager["rounds"], ours["rounds"], strict=True)]
    assert ours["speed"] == pytest.approx(statistics.median(paired), rel=0.05)
    assert ours["share_of_floor"] == floor["seconds"] / ours["seconds"]
    assert ours["tokens_per_second"] == 40 / ours["seconds"] and 1e-4 < ours["error"] < 1e-2
    assert "N=40,D=16,V=300" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_sampled_backward_is_listed_apart_with_its_error(command, tmp_path):
    status, out, _ = command(*OWN, "--sampled-backward", "0.25", "--out", tmp_path / "r.json")
    [case] = load_results(tmp_path / "r.json").as_json()["cases"]
    errors = {row["contender"]: row["error"] for row in case["rows"]}
    assert status == 0 and errors["nlm"] < 1e-5 and 1e-3 < errors[SAMPLED] < 1
    assert out.index("floor ") < out.index("nlm with sampled_backward")


def test_what_is_left_out_is_a_row_that_says_so(command, monkeypatch):
    monkeypatch.setattr(suite, "measure_ceilings", lambda *_, **__: Ceilings(1, {"float32": 1}))
    status, out, _ = command("bench", "--device", "cpu", "--op", "linear_topk")
    assert status == 0 and "torch.compile" in out and "not run: it needs --full" in out
    status, out, _ = command("bench", "--device", "cpu", "--minutes", "1e-9")
    assert status == 0 and "not run: out of time" in out


@pytest.mark.parametrize("name", ["bench", "profile", "tune", "doctor"])
def test_an_op_is_given_by_position_or_by_flag(name, capsys):
    def op_of(line):
        return make_parser().parse_args([name, *line.split()]).op

    lines = ("lstm", "--op lstm", "--json lstm", "lstm --json", "--op lstm --json", "--json")
    assert [op_of(line) for line in lines] == ["lstm"] * 5 + [None]
    for line, cause in (("lstm --op gru", "not allowed with"), ("lsmt", "invalid choice")):
        with pytest.raises(SystemExit):
            op_of(line)
        assert cause in capsys.readouterr().err


def test_launch_bound_shapes_are_timed_both_ways_on_a_gpu():
    def chosen(line):
        return selection.select(make_parser().parse_args(line.split()), gpu=True)

    step = chosen("bench --op lstm_step --shape b=2,H=50")
    assert [(case.graph, case.features) for case in step] == [(False, 50), (True, 50)]
    [head] = chosen("bench --case gemma2-2b --shape N=1_024 --forward-only")
    assert (head.rows, head.width, head.softcap, head.backward) == (1024, 256_000, 30, False)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--shape N=9000000,D=4096,V=9000000", "needs about 2,"),
        ("--op lstm --shape T=999999999999,B=999999999999", "GiB of memory, and cpu has"),
        ("--shape Q=3", "--shape has 'Q=3', and linear_cross_entropy takes"),
        ("--shape N=0", "--shape has 'N=0'"),
        ("--case lama3", "the nearest are llama3-8b"),
        ("--case cpu --op gru", "cpu is a case of linear_cross_entropy"),
        ("--out absent/r.json", "a folder that exists"),
        ("--compare absent.json", "cannot read absent.json"),
        ("--compare a.json --out a.json", "--out would overwrite a.json, which is an input"),
    ],
)
def test_it_refuses_up_front(command, arguments, cause):
    status, out, err = command("bench", "--device", "cpu", *arguments.split())
    assert (status, out) == (2, "") and cause in err and "[" not in err


@pytest.mark.parametrize(
    "seconds, spread, status, word",
    [
        (1.02, 0.01, 0, "level"),
        (1.2, 0.01, 1, "slower"),
        (1.2, 0.3, 0, "unclear"),
        (0.5, 0.01, 0, "faster"),
        (None, None, 1, "failed"),
    ],
)
def test_comparing_two_files(command, tmp_path, seconds, spread, status, word):
    new = results_of(spread, nlm=seconds)
    new.cases[CASE][0].note = "" if seconds else "wrong: off by 1"
    save_json(tmp_path / "old", results_of(nlm=1.0).as_json())
    save_json(tmp_path / "new", new.as_json())
    line = ["bench", "--load", tmp_path / "new", "--compare", tmp_path / "old"]
    done, out, _ = command(*line, "--json")
    assert (done, json.loads(out)["changes"][0]["verdict"]) == (status, word)
    assert f"{status} of 1 cases failed, or are slower" in command(*line)[1]


def test_comparing_measures_the_old_files_cases(command, tmp_path):
    old = tmp_path / "old.json"
    saved = json.loads(
        command("bench", "--quick", "--device", "cpu", "--op", "rnn_step", "--json")[1]
    )
    for seconds, status in ((1e3, 0), (1e-12, 1)):
        saved["cases"][0]["rows"][1] |= {"seconds": seconds, "spread": 0.0}
        save_json(old, saved)
        done, out, _ = command("bench", "--device", "cpu", "--compare", old)
        assert done == status and f"{status} of 1 cases" in out
    assert "none of this run's cases" in command(*OWN, "--compare", old)[2]
    save_json(old, results_of(nlm=1.0).as_json())
    assert "its device is 'H100'" in command(*OWN, "--compare", old)[2]


def test_pytest_benchmark_saves_and_compares(tmp_path):
    line = [sys.executable, "-m", "pytest", "bench", "-k", "gru-step-64x256 and ours"]
    line += ["--benchmark-max-time=0.01", f"--benchmark-storage={tmp_path}", "-p", "no:xdist"]
    for flag, words in (("--benchmark-save=a", "Saved"), ("--benchmark-compare", "(0001_a)")):
        done = subprocess.run(
            [*line, flag], cwd=Path(__file__).parents[2], capture_output=True, text=True,
            env={k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")},
        )  # fmt: skip
        assert done.returncode == 0 and words in done.stdout + done.stderr
