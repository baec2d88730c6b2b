"""Tuned tables, and the launchers' fallbacks."""

import inspect
import json

import pytest
import torch

from nlm.fallback.head import launchers as head_fallbacks
from nlm.kernels.head import launchers, tiling
from nlm.kernels.head.operands import Epilogue, Head, Partials
from nlm.kernels.runtime import tiles
from nlm.kernels.runtime.gpus import TARGETS
from nlm.reference import exact
from tests.conftest import LAUNCHERS
from tests.contract.ops import LOSS

H100 = TARGETS["sm_90"]
PROBLEM = tiles.Problem("head", torch.bfloat16, 0, 4096)
FORMAT_1 = """{"format": 1, "chips": {"H100": {"head/bfloat16/rows=any/depth=4096":
{"rows": 128, "columns": 128, "depth": 64, "warps": 4, "stages": 3, "parts": 2, "resident": 0}}}}"""


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("NLM_TILES", str(tmp_path / "tiles.json"))
    tiles.forget_tables()
    yield tmp_path / "tiles.json"
    tiles.forget_tables()


def test_a_format_1_table_overrides_the_rule_for_its_gpu_and_problem_alone(table):
    table.write_text(FORMAT_1)
    assert tiles.choose(tiling.candidates, H100, PROBLEM).tile == tiling.SQUARE
    assert tiles.choose(tiling.candidates, H100, PROBLEM._replace(depth=2048)).tile == tiling.WIDE
    assert tiles.choose(tiling.candidates, TARGETS["sm_80"], PROBLEM).tile == tiling.WIDE_ONCE
    assert tiles.table_as_json(tiles.load_table(table)) == json.loads(FORMAT_1)


@pytest.mark.parametrize(
    "text, cause",
    [
        (FORMAT_1[:50], "Unterminated"),
        (FORMAT_1.replace('"format": 1', '"format": 99'), "format 99"),
        (FORMAT_1.replace('"warps"', '"wraps"'), "not a table of tiles"),
        (FORMAT_1.replace('"warps": 4', '"warps": [4]'), "not a whole number"),
        ("[]", "not a table of tiles"),
    ],
)
def test_a_damaged_table_warns_and_leaves_the_rule(table, text, cause):
    table.write_text(text)
    with pytest.warns(UserWarning, match=f"tiles.json.*{cause}"):
        assert tiles.choose(tiling.candidates, H100, PROBLEM).tile == tiling.WIDE


def test_a_tile_that_no_rule_knows_warns_and_leaves_the_rule(table):
    table.write_text(FORMAT_1.replace('"rows": 128', '"rows": 100'))
    with pytest.warns(UserWarning, match="block_m=100.* is no candidate"):
        assert tiles.choose(tiling.candidates, H100, PROBLEM).tile == tiling.WIDE


def test_a_tables_parts_are_subtiles_in_the_head_and_split_k_in_a_cell(table):
    tiles_by_key = {
        PROBLEM.key(): tiling.SQUARE,
        "lstm/float32": tiles.Tile(16, 8, 64, 4, 3, split_k=4),
    }
    saved = tiles.table_as_json({"H100": tiles_by_key})
    table.write_text(json.dumps(saved))
    assert [tile["parts"] for tile in saved["chips"]["H100"].values()] == [2, 4]
    assert tiles.load_table(table) == {"H100": tiles_by_key}


def test_batch_sizes_fall_into_three_classes():
    assert {tiles.row_class(rows) for rows in range(100_000)} == {16, 64, 0}


def test_each_fallback_takes_its_launchers_arguments():
    for name in LAUNCHERS:
        launcher, fallback = getattr(launchers, name), getattr(head_fallbacks, name)
        parameters = inspect.signature(launcher).parameters.values()
        required = [p.name for p in parameters if p.default is p.empty]
        assert required == list(inspect.signature(fallback).parameters)


def test_partials_of_vocabulary_shards_combine_into_the_whole_loss(route):
    run = launchers if route.kernels else head_fallbacks
    tensors = LOSS.tensors(route, size=(9, 16, 200))
    head = Head(tensors["input"], tensors["linear_weight"], tensors["linear_bias"], 1.0, None)
    head = head._replace(tiles=tiling.tiles_for(H100, torch.float32, 16, None, True, False))
    labels = tensors["target"].clamp(min=-1)
    shards = [head.vocab_slice(slice(0, 70)), head.vocab_slice(slice(70, 200))]
    own = sum(run.target_logits(shard, labels[:, None]) for shard in shards)[:, 0]
    left, right = (run.exponentials(shard, labels, own, None, Epilogue()) for shard in shards)
    shifts, sums = (torch.cat(pair, 1) for pair in zip(left[:2], right[:2], strict=True))
    losses = run.combine(head, Partials(shifts, sums, left.width), labels, own, None).loss
    wanted = exact.linear_cross_entropy(**tensors, reduction="none")
    torch.testing.assert_close(losses, wanted.float())
