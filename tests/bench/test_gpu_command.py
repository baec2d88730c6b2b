"""`make gpu`, rehearsed, so that no minute on a GPU is lost to a typo."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nlm.bench.gpu import __main__ as visit
from nlm.bench.gpu import tests
from nlm.bench.measure import Row, ran
from nlm.bench.results_file import load_results
from nlm.bench.standing import row_of
from nlm.kernels.runtime.tiles import load_table
from nlm.system.files import save_json
from tests.bench.samples import CASE, results_of

ROOT = Path(__file__).parents[2]


def make_gpu(folder, *arguments):
    inherited = ("TRITON_INTERPRET", "MAKEFLAGS", "ARGS")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    command = ["make", "gpu", f"GPU_PYTHON={sys.executable}", f"RESULTS={folder}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_rehearsal_of_every_stage(tmp_path):
    folder = tmp_path / "with space"
    done = make_gpu(folder, "ARGS=--tiny", "OP=gru_step")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {path.name for path in folder.iterdir()} == {*visit.FILES, "report.html", "trace.json"}
    summary = (folder / "summary.md").read_text()
    assert re.findall("^## (.*)", summary, re.MULTILINE) == list(visit.SHARES)
    assert "1 of 1 cases compiled" in summary and "not run" not in summary
    assert "passed" in json.loads((folder / "tests.json").read_text())["tests"].values()
    [entries] = load_table(folder / "tiles.json").values()
    assert list(entries) == ["gru/bfloat16/rows=16/depth=32"] or torch.cuda.is_available()
    [rows] = load_results(folder / "results.json").cases.values()
    assert ran(row_of(rows)) and row_of(rows).error < 0.01
    assert (row_of(rows).seconds is None) != torch.cuda.is_available()
    assert "already holds" in make_gpu(folder, "ARGS=--tiny").stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so(tmp_path):
    assert "finds no GPU" in make_gpu(tmp_path).stderr


def test_the_profile_is_of_the_worst_ratio(tmp_path):
    results = results_of(nlm=1.0, PyTorch=2.0)
    worst = dataclasses.replace(CASE, name="worst")
    results.cases[worst] = [Row("nlm", 1.0), Row("PyTorch", 3.0), Row("Liger", 0.5)]
    results.cases[dataclasses.replace(CASE, name="untimed")] = [Row("nlm", note="wrong")]
    assert visit.worst_case(tmp_path / "results.json") is None
    save_json(tmp_path / "results.json", results.as_json())
    assert visit.worst_case(tmp_path / "results.json") == worst


def test_narrowing_to_one_op():
    ids = ["f::t[gpu-fallback-step]", "f::t[kernels-loss]", "f::t[fallback-step]", "f::t[step]"]
    assert tests.tests_for("rnn_step", ids) == ["f::t[step]", "f::t[gpu-fallback-step]"]
    assert len(tests.tests_for(None, ids)) == 3
    assert tests.tests_for("linear_kl_div", ["f::t[kl-reverse]", *ids]) == ["f::t[kl-reverse]"]
