"""The choice of tests for `make test` and for CI."""

import subprocess
from types import SimpleNamespace

from tests import selection

HEAD_TILES = "tests/kernels/test_compiles.py::test_every_tile_fits_its_gpu[installed-sm_90-head-2]"
CELL_TILES = HEAD_TILES.replace("head-2", "recurrent-6")
RANKS = [f"tests/distributed/test_ranks.py::test_it[{n}]" for n in range(3, 7)]
TESTS = [HEAD_TILES, CELL_TILES, *RANKS]


def test_a_change_calls_for_the_tests_of_its_subject():
    assert selection.called_for(TESTS, ["kernels/head/lse.py"]) == [HEAD_TILES]
    assert selection.called_for(TESTS, ["tests/distributed/test_ranks.py"]) == RANKS
    assert selection.called_for(TESTS, ["docs/design.md"]) == []
    assert selection.called_for(TESTS[::-1], ["pyproject.toml"])[:3] == [RANKS[3], *TESTS[1::-1]]


def test_a_sample_stands_in_when_git_cannot_tell(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *arguments], cwd=tmp_path, check=True)

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "base")
    assert selection.changes_since("origin/main", tmp_path) == []
    assert selection.called_for(TESTS, []) == [HEAD_TILES, RANKS[0], RANKS[3]]
    (tmp_path / "new file.py").touch()
    git("add", ".")
    assert selection.changes_since("HEAD", tmp_path) == ["new file.py"]


def test_a_thinned_sweep_keeps_every_value_of_every_axis():
    ops, dtypes = [f"op{n}" for n in range(20)], ("float16", "bfloat16", "float32")
    items = [
        SimpleNamespace(
            nodeid=f"tests/contract/test_accuracy.py::test_it[{route}-{op}-{dtype}]",
            function=print,
            callspec=SimpleNamespace(params={"route": route, "op": op, "dtype": dtype}),
        )
        for route in ("fallback", "kernels")
        for op in ops
        for dtype in dtypes
    ]
    left_out = list(selection.repeats(items))
    kept = [item.callspec.params for item in items[60:] if item not in left_out]
    assert len(kept) <= 22 and len(kept) + len(left_out) == 60
    assert {value for each in kept for value in each.values()} == {"kernels", *ops, *dtypes}
