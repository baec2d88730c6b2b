"""The contract's suite can fail: break one line in a copy of the kernels, and a test catches it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ACCURACY = "tests/contract/test_accuracy.py::"

# file, text, its replacement, the test that must notice, and what it must say
MUTANTS = {
    "load mask": (
        "head/logits.py",
        'tl.load(bias + v * step, inside, -float("inf"))',
        "tl.load(bias + v * step, inside, 0.0)",
        ACCURACY + "test_matches_float64[kernels-flat-float32-loss-keep]",
        "is off by",
    ),
    "store mask": (
        "head/targets.py",
        "tl.where(here, logit, 0.0), n < N)",
        "tl.where(here, logit, 0.0), n <= N)",
        ACCURACY + "test_matches_float64[kernels-flat-float32-loss-keep]",
        "a write fell outside",
    ),
    "offset width": (
        "arithmetic.py",
        "(start + tl.arange(0, COUNT)).to(tl.int64)",
        "(start + tl.arange(0, COUNT)).to(tl.int32)",
        ACCURACY + "test_offsets_past_32_bits[weight-columns-softmax]",
        "is off by|Segmentation fault|illegal memory",
    ),
    "tile size": (
        "recurrent/step.py",
        "cdiv(head_size, tile.block_n)",
        "cdiv(head_size, 2 * tile.block_n)",
        ACCURACY + "test_matches_float64[kernels-flat-float32-step-tanh]",
        "is off by",
    ),
}


@pytest.mark.parametrize("file, text, broken, test, symptom", MUTANTS.values(), ids=MUTANTS)
def test_the_suite_catches(tmp_path, file, text, broken, test, symptom):
    for folder in ("nlm", "tests"):  # the links become folders, so the copy stands alone
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__py*"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    path = tmp_path / "nlm/kernels" / file
    assert path.read_text().count(text) == 1
    path.write_text(path.read_text().replace(text, broken))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", test]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert any(words in done.stdout + done.stderr for words in symptom.split("|")), done.stdout
