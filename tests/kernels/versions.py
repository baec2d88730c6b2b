"""Python in a process of its own, on the installed Triton or the oldest that nlm supports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRITONS = ("installed", "oldest")


def python(triton, *arguments, **environment):
    """Gives its output. Kernels compile, unless the environment sets TRITON_INTERPRET."""
    paths = [str(ROOT)]
    if triton == "oldest":
        if "NLM_OLDEST_TRITON" not in os.environ:
            pytest.skip("NLM_OLDEST_TRITON names no folder with Triton 3.6; `make test` sets it")
        paths.append(os.environ["NLM_OLDEST_TRITON"])
    settings = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    settings["TRITON_DISABLE_LINE_INFO"] = "1"  # it compiles sooner, to the same instructions
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | settings | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-3000:]
    return done.stdout
