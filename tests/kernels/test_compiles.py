"""The kernels compile for real chips, within their limits, on the oldest Triton and the newest."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nlm.kernels.runtime.chips import TARGETS

ROOT = Path(__file__).parents[2]
PRODUCTS = {"_exponentials", "_loss_gradient", "_target_scores", "_elman_step", "_elman_gradients"}
OTHERS = {"_combine", "_normalise", "_upstream_totals", "_softmax_gradient", "_scale_rows"}
TENSOR_CORES = {"wgmma", "mma.sync", "tcgen05.mma", "v_mfma"}


def python(triton, *arguments, interpret):
    paths = [str(ROOT)]
    if triton == "oldest":
        if "NLM_OLDEST_TRITON" not in os.environ:
            pytest.skip("NLM_OLDEST_TRITON names no folder with Triton 3.6; `make test` sets it")
        paths.append(os.environ["NLM_OLDEST_TRITON"])
    settings = {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(params=["installed", "oldest"])
def compile_with(request):
    def compile_with(*arguments):
        module = "tests.kernels.compile_targets"
        report = json.loads(python(request.param, "-m", module, *arguments, interpret=False))
        assert request.param == "installed" or report["triton"].startswith("3.6.")
        return report["kernels"]

    return compile_with


def assert_fits(kernel, arch):
    assert kernel["shared_memory"] <= TARGETS[arch].shared_memory, f"too much memory: {kernel}"


def assert_no_spills(kernel):
    assert kernel["spilled"] == 0, f"spills: {kernel}"


@pytest.mark.parametrize("arch", TARGETS)
def test_every_tile_fits_its_chip(compile_with, arch):
    kernels = compile_with("every_tile", arch)
    assert {kernel["kernel"] for kernel in kernels} == PRODUCTS | OTHERS
    for kernel in kernels:
        assert_fits(kernel, arch)
        instructions = set(kernel["instructions"])
        assert not instructions & {"atom.", "red."}, kernel
        if kernel["kernel"] in PRODUCTS and "bfloat16" in kernel["dtype"]:
            assert instructions & TENSOR_CORES, kernel
        if not TARGETS[arch].is_amd:  # the interpreter ignores TF32, so only this can see it
            assert ("tf32" in instructions) == (kernel["precision"] == "tf32"), kernel


def test_benchmark_shapes_on_an_h100(compile_with):
    kernels = compile_with("benchmark_shapes")
    large = [k for k in kernels if k["kernel"] == "_exponentials" and "decode" not in k["case"]]
    assert len(large) == 6
    for kernel in kernels:
        assert_fits(kernel, "sm_90")
        assert_no_spills(kernel)
    for kernel in large:
        assert {"wgmma", "cp.async.bulk"} <= set(kernel["instructions"]), kernel


def test_sizes_of_0_and_1(compile_with):
    assert {kernel["kernel"] for kernel in compile_with("special_values")} == PRODUCTS | OTHERS


@pytest.mark.skipif(torch.cuda.is_available(), reason="the suite runs on the GPU")
def test_the_oldest_interpreter_runs_every_kernel():
    test = "tests/contract/test_accuracy.py::test_matches_float64"
    output = python("oldest", "-m", "pytest", test, "-k", "kernels-peaked-bfloat16", interpret=True)
    assert "10 passed" in output


def test_rows_of_200_are_loaded_16_bytes_at_a_time(compile_with):
    step, head = compile_with("rows_of_200")
    assert "cp.async.cg" in step["instructions"] and "cp.async.cg" in head["instructions"]


@pytest.mark.parametrize("compile_with", ["installed"], indirect=True)
def test_a_broken_tile_size_is_caught(compile_with):
    with pytest.raises(AssertionError, match="too much memory"):
        assert_fits(*compile_with("oversized_tile"), "sm_86")
    with pytest.raises(AssertionError, match="spills"):
        assert_no_spills(*compile_with("unsplit_tile"))
