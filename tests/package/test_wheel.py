"""A wheel built from the sdist holds all but the project's scripts, and works on its own."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel(tmp_path, kernels):
    source, site = tmp_path / "source", tmp_path / "site"
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "gpu-results")
    shutil.copytree(ROOT, source, symlinks=True, ignore=junk)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(site)
    assert {name.split("/")[0].split("-")[0] for name in names} == {"nlm"}
    for path in (*ROOT.glob("kernels/**/*.py"), *ROOT.glob("bench/**/*.py")):
        is_script = path.parent.name in ("gpu", "scripts")
        assert (f"nlm/{path.relative_to(ROOT)}" in names) != is_script, path

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site), "NLM_BACKEND": "triton"}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=site.parent, env=environment, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    where = run("-c", "import nlm.kernels.head.launchers as module; print(module.__file__)")
    assert where.startswith(str(site))
    report = json.loads(run("-m", "nlm", "bench", "--quick", "--op", "rnn_step", "--json"))
    assert report["environment"]["backend"].startswith("triton")
