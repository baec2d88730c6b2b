"""`make gpu`, rehearsed, so that no minute on a GPU is lost to a typo."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from nlm.bench.cases import GPU_CASES
from nlm.bench.gpu import jobs, stages
from nlm.bench.gpu.pool import NOT_RUN, Outcome, run_jobs
from nlm.bench.measure import Row, ran
from nlm.bench.results_file import load_results
from nlm.kernels.runtime.tiles import load_table
from tests.bench.faulty import misbehave

ROOT = Path(__file__).parents[2]


def make_gpu(folder, *arguments):
    inherited = ("TRITON_INTERPRET", "MAKEFLAGS", "ARGS")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    command = ["make", "gpu", f"GPU_PYTHON={sys.executable}", f"RESULTS={folder}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_rehearsal_of_every_stage(tmp_path):
    folder = tmp_path / "with space"
    done = make_gpu(folder, "ARGS=--tiny")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {path.name for path in folder.iterdir()} == set(stages.FILES)
    assert "Compiled 8 of 8 cases and tiles" in done.stdout
    assert "passed" in json.loads((folder / "tests.json").read_text())["tests"].values()
    [entries] = load_table(folder / "tiles.json").values()
    assert len(entries) == 3
    results = load_results(folder / "results.json")
    ours = [row for rows in results.cases.values() for row in rows if row.contender == "nlm"]
    assert len(ours) == 4 and all(ran(row) and row.error < 0.01 for row in ours)
    assert all((row.seconds is None) != torch.cuda.is_available() for row in ours)
    assert "already holds" in make_gpu(folder, "ARGS=--tiny").stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so(tmp_path):
    assert "finds no GPU" in make_gpu(tmp_path).stderr


def test_the_run_survives_crashes_and_hangs(tmp_path):
    work = ["a", "crash", "raise", "hang", "b"]
    outcomes = run_jobs(
        misbehave, work, tmp_path / "log", deadline=time.monotonic() + 300, patience=3
    )
    assert list(outcomes) == [
        Outcome("a", "A"),
        Outcome("crash", failure="crashed with status -9"),
        Outcome("raise", failure="ValueError: as asked"),
        Outcome("hang", failure="hung, and was killed"),
        Outcome("b", "B"),
    ]
    assert "as asked" in (tmp_path / "log").read_text()


def test_jobs_past_the_deadline_are_reported(tmp_path):
    soon = time.monotonic() + 0.2
    outcomes = run_jobs(misbehave, ["hang", "a"], tmp_path / "log", deadline=soon, patience=600)
    assert list(outcomes) == [Outcome("hang", failure=NOT_RUN), Outcome("a", failure=NOT_RUN)]


def test_a_peer_that_crashes_costs_only_its_own_row():
    def timed(work):
        for job in work:
            fine = "bad" not in job.names
            rows = [Row(name, seconds=len(job.names)) for name in job.names]
            yield Outcome(job, rows) if fine else Outcome(job, failure="crashed")

    job = jobs.Bench(GPU_CASES[0], torch.device("cpu"), 9, ("PyTorch", "bad", "nlm"))
    rows = stages.without_culprits(job, timed)
    assert rows == [Row("PyTorch", 2), Row("nlm", 2), Row("bad", note="crashed")]


def test_the_search_rejects_wrong_tiles_and_ignores_noise():
    def best(*rows):
        return stages.best_tile(("rule", "other"), rows)

    usual, wrong = Row("", 1.0, 0.05), Row("", note="wrong: off by 1")
    assert best(usual, Row("", 0.9, 0.01)) == best(wrong, usual) == "other"
    assert best(usual, Row("", 0.97, 0.01)) == best(usual, wrong) == "rule"
    assert best(wrong, wrong) is None


def test_narrowing_to_one_op():
    ids = ["f::t[gpu-fallback-step]", "f::t[kernels-loss]", "f::t[fallback-step]", "f::t[step]"]
    assert stages.tests_for("rnn_step", ids) == ["f::t[step]", "f::t[gpu-fallback-step]"]
    assert len(stages.tests_for(None, ids)) == 3
    assert stages.tests_for("linear_kl_div", ["f::t[kl-reverse]", *ids]) == ["f::t[kl-reverse]"]
