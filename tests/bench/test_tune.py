"""`nlm tune`, and the cache that later runs load."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nlm.bench import tune
from nlm.bench.case import Case
from nlm.bench.cases import GPU_CASES
from nlm.bench.dry_run import events_of
from nlm.bench.measure import ran
from nlm.bench.standing import Row
from nlm.cli.main import main
from nlm.kernels.head import tiling
from nlm.kernels.recurrent import step, strategies
from nlm.kernels.runtime import tiles
from nlm.kernels.runtime.gpus import TARGETS, gpu_of

H100 = TARGETS["sm_90"]
STEP = Case("", "rnn_step", 3, 16, 40, backward=False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NLM_CACHE", str(tmp_path / "a [b]"))
    tiles.cache_folder().mkdir(parents=True)
    tiles.forget_tables()
    yield tiles.cache_folder()
    tiles.forget_tables()


def named(*names):
    return [case for case in GPU_CASES if case.name in names]


def test_each_problem_is_searched_once_and_both_directions_are():
    searches = tune.searches_for(named("llama3-8b", "finetune", "step-1x256", "wide-gru"), H100)
    assert [(s.problem.kernel, s.case.graph) for s in searches] == [
        ("loss", False), ("elman", True), ("gru-layer-forward", False),
        ("gru-layer-backward", False),
    ]  # fmt: skip
    assert {strategies.strategy_of(tile) for tile in searches[2].tiles} == {"multi-SM", "per-step"}


def test_the_search_rejects_wrong_tiles_and_ignores_noise():
    def best(*rows):
        return tune.best_tile(("rule", "other"), rows)

    usual, wrong = Row("", 1.0, 0.05), Row("", note="wrong: off by 1")
    assert best(usual, Row("", 0.9, 0.01)) == best(wrong, usual) == "other"
    assert best(usual, Row("", 0.97, 0.01)) == best(usual, wrong) == "rule"
    assert best(wrong, wrong) is None


@pytest.mark.parametrize("fault, note", [(0.5, "wrong: off by"), (None, "different bits")])
def test_a_tile_with_a_wrong_or_unsteady_result_is_rejected(kernels, monkeypatch, fault, note):
    device = torch.empty(0, device=kernels.device).device
    [search] = tune.searches_for([STEP], gpu_of(device))
    step_forward = step.step_forward

    def faulty(operands, cell, state, *rest):
        step_forward(operands, cell, state, *rest)
        if tiles.preferred(H100, search.problem) == search.tiles[0]:
            state[0][0] += fault or len(kernels.launched) / 64

    monkeypatch.setattr(step, "step_forward", faulty)
    rows = tune.time_tiles(device, None, search._replace(case=STEP))
    assert note in rows[0].note and ran(rows[1])
    assert tune.best_tile(search.tiles, rows) == search.tiles[1]


def test_later_runs_load_the_cache_and_no_writer_loses_anothers_entry(cache):
    key = "head/bfloat16/rows=any/depth={}".format

    def write(number):
        tune.save_entry(cache, "H100", key(4096 + number % 16), tiling.SQUARE)
        return all(tiles.load_table(path) for path in tiles.table_paths())

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(write, range(64)))
    assert len(list(cache.iterdir())) == len(tiles.tuned_for(H100)) == 16
    (cache / "damaged.json").write_bytes(b"\xff{")
    tiles.forget_tables()
    with pytest.warns(UserWarning, match="damaged.json"):
        events = events_of(*named("llama3-8b"), H100)
    assert {e.tile for e in events if isinstance(e, tiles.Choice)} == {tiling.SQUARE}


def test_a_home_that_cannot_be_written_stops_no_kernel(tmp_path):
    (tmp_path / "file").touch()
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("TRITON_", "NLM_", "XDG_"))}
    line = ["-m", "nlm", "profile", "rnn_step", "--forward-only", "--target", "sm_90"]
    done = subprocess.run(
        [sys.executable, *line], env=kept | {"HOME": str(tmp_path / "file/home")},
        capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0 and "nlm_step" in done.stdout, done.stderr


def test_the_command_adds_to_a_table_and_keeps_a_damaged_one(kernels, cache, tmp_path, capsys):
    table = tmp_path / "tiles.json"
    line = ["tune", "--op", "rnn_step", "--shape", "B=3,H=16", "--out", str(table), "--json"]
    table.write_text("{")
    assert main(line) == 2 and table.read_text() == "{"
    table.write_text(json.dumps(tiles.table_as_json({"other": {"head/key": tiling.WIDE}})))
    assert main(line) == 0
    report, saved = json.loads(capsys.readouterr().out), tiles.load_table(table)
    assert saved["other"] == {"head/key": tiling.WIDE} and not list(cache.iterdir())
    assert list(saved[report["chip"]]) == ["elman/bfloat16/rows=16/depth=16"]
    assert (report["chip"] == "interpreter") != torch.cuda.is_available()


def test_the_fallback_has_nothing_to_tune(capsys):
    assert main(["tune", "--device", "cpu"]) == 2
    assert "runs no kernel to tune" in capsys.readouterr().err
