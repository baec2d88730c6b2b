"""The kernels compile for real GPUs, within their limits, on the oldest Triton and the newest."""

import json

import pytest
import torch

from nlm.bench.cases import GPU_CASES
from nlm.kernels.runtime.gpus import TARGETS
from tests.contract.ops import OPS
from tests.kernels.names import KERNELS
from tests.kernels.versions import TRITONS, python

LARGE = {"nlm_exponentials", "nlm_dlogits_recompute", "nlm_lse_partials"}
MATMULS = LARGE | {"nlm_target_logits", "nlm_step", "nlm_grouped_gemm"}
MATMULS |= {"nlm_gated_linear", "nlm_window_linear"}
TIME_LOOPS = {"nlm_recurrent_forward", "nlm_recurrent_backward"}
TRAINING = {case.name for case in GPU_CASES if case.op.startswith("linear_") and case.rows > 64}
TENSOR_CORES = {"wgmma", "mma.sync", "tcgen05.mma", "v_mfma"}


@pytest.fixture(params=TRITONS)
def compile_with(request):
    def compile_with(*arguments):
        module = "tests.kernels.compile_targets"
        report = json.loads(python(request.param, "-m", module, *arguments))
        assert request.param == "installed" or report["triton"].startswith("3.6.")
        return report["kernels"]

    return compile_with


def assert_can_run(kernel, arch):
    assert kernel["shared_memory"] <= TARGETS[arch].shared_memory, f"too much memory: {kernel}"
    assert_no_hazards(kernel)


def assert_no_spills(kernel):
    assert kernel["spilled"] == 0, f"spills: {kernel}"


def assert_no_hazards(kernel):
    assert not kernel["hazards"], f"miscompiled: {kernel}"


def assert_only_an_epilogue(kernel):
    assert kernel["products"] == 0, kernel
    assert_no_spills(kernel)


def test_every_kernel_of_the_loss_fits_a_t4(compile_with):
    kernels = compile_with("every_tile", "sm_75", "head", "0", "1")
    names = {kernel["kernel"] for kernel in kernels}
    assert names >= LARGE - {"nlm_lse_partials"} | {
        "nlm_combine",
        "nlm_statistics",
        "nlm_marginals",
    }
    for kernel in kernels:
        assert_can_run(kernel, "sm_75")
        assert_only_an_epilogue(kernel)


@pytest.mark.parametrize("part, turns", [("head", 2), ("recurrent", 6), ("mixing", 6)])
@pytest.mark.parametrize("arch", [arch for arch, gpu in TARGETS.items() if gpu.has_fast_dot])
def test_every_tile_fits_its_gpu(compile_with, request, arch, part, turns):
    """Without --all-compiles, the GPUs and versions share the tiles out between them."""
    turn = list(TARGETS).index(arch) + ("oldest" in request.node.name) * (turns // 2)
    turns = 1 if request.config.getoption("--all-compiles") else turns
    kernels = compile_with("every_tile", arch, part, str(turn), str(turns))
    assert kernels
    for kernel in kernels:
        assert_can_run(kernel, arch)
        instructions = set(kernel["instructions"])
        assert not instructions & {"atom.", "red."}, kernel
        if kernel["cublas"]:
            assert_only_an_epilogue(kernel)
        # A layer's launch for the cell alone has no matmul.
        elif kernel["kernel"] in MATMULS | TIME_LOOPS and (kernel["products"] or part == "head"):
            assert instructions & TENSOR_CORES or "bfloat16" not in kernel["dtype"], kernel
            # The interpreter ignores TF32, so only this can see it.
            if not TARGETS[arch].is_amd:
                assert ("tf32" in instructions) == (kernel["precision"] == "tf32"), kernel


def test_a_multi_sm_layer_acquires_what_its_group_wrote(compile_with):
    kernels = compile_with("multi_sm_layer")
    assert {kernel["kernel"] for kernel in kernels} == TIME_LOOPS
    for kernel in kernels:
        assert_can_run(kernel, "sm_90")
        assert_no_spills(kernel)
        assert 0 < kernel["barriers"] <= 12, kernel
        assert any(name.endswith(".acquire") for name in kernel["instructions"]), kernel


TRACED = [(name, 1) for name in ("ligru", "coupled", "peephole", "slstm", "spiking", "dreamer")]


@pytest.mark.slow
@pytest.mark.parametrize("name, heads", [*TRACED, ("slstm", 4)])
def test_a_traced_cell_does_not_spill_on_an_h100(compile_with, name, heads):
    kernels = compile_with("traced_cell", name, str(heads))
    assert len(kernels) == 4 and {kernel["kernel"] for kernel in kernels} == TIME_LOOPS
    for kernel in kernels:
        assert_can_run(kernel, "sm_90")
        assert_no_spills(kernel)


@pytest.mark.slow
def test_a_traced_lstm_has_the_instructions_of_the_written_one(compile_with):
    counts = {}
    for kernel in compile_with("traced_and_written_lstm"):
        counts.setdefault((kernel["kernel"], kernel["H"]), {})[kernel["traced"]] = kernel["sass"]
    assert len(counts) == 4
    assert all(0 < count[True] <= 1.05 * count[False] for count in counts.values()), counts


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "gfx942"])  # which have the least shared memory
def test_a_traced_cells_step_fits_its_gpu(compile_with, arch):
    kernels = compile_with("traced_steps", arch)
    assert [kernel["kernel"] for kernel in kernels].count("nlm_step") == 4
    for kernel in kernels:
        assert_can_run(kernel, arch)


@pytest.mark.slow
def test_every_rule_of_the_tracer_compiles(compile_with):
    names = [kernel["kernel"] for kernel in compile_with("every_rule")]
    assert names.count("nlm_step") == names.count("nlm_step_gradients") == 5


def test_benchmark_shapes_on_an_h100(compile_with):
    heads = [case.name for case in GPU_CASES if case.op.startswith("linear_") and not case.graph]
    kernels = compile_with("benchmark_shapes", *heads)
    large = [k for k in kernels if k["kernel"] in LARGE and k["case"] in TRAINING]
    assert {kernel["case"] for kernel in large} == TRAINING
    for kernel in kernels:
        assert_can_run(kernel, "sm_90")
        assert_no_spills(kernel)
    for kernel in large:
        assert {"wgmma", "cp.async.bulk"} <= set(kernel["instructions"]), kernel
    # Scoring owes the same bits from every build, so the compiler may not choose what to fuse.
    fused = {kernel["case"]: "fma.rn.f32" in kernel["instructions"] for kernel in large}
    assert fused["llama3-8b-options"] and not fused["scoring"]


def test_mixing_shapes_on_an_h100(compile_with):
    kernels = compile_with("benchmark_shapes", "swiglu", "window", "scan")
    assert len({kernel["kernel"] for kernel in kernels}) == 5
    for kernel in kernels:
        assert_can_run(kernel, "sm_90")
        assert_no_spills(kernel)
        assert ("wgmma" in kernel["instructions"]) == (kernel["kernel"] in MATMULS)


def test_sizes_of_0_and_1(compile_with):
    assert {kernel["kernel"] for kernel in compile_with("special_values")} == KERNELS > TIME_LOOPS


@pytest.mark.skipif(torch.cuda.is_available(), reason="the suite runs on the GPU")
def test_the_oldest_interpreter_runs_every_kernel():
    tests = [
        "tests/contract/test_accuracy.py::test_matches_float64",
        "tests/functional/test_decoding.py::test_a_seeded_sample_repeats",
    ]
    chosen = "kernels-peaked-bfloat16 or kernels-filtered"
    output = python("oldest", "-m", "pytest", *tests, "-k", chosen, TRITON_INTERPRET="1")
    assert f"{len(OPS) + 1} passed" in output


@pytest.mark.parametrize("target", ["casts_before_a_matmul", "gates_that_share_a_result"])
@pytest.mark.parametrize("compile_with", ["oldest"], indirect=True)
def test_the_shapes_that_triton_3_6_is_apt_to_miscompile(compile_with, target):
    kernels = compile_with(target)
    assert len(kernels) >= 6
    for kernel in kernels:
        assert_no_hazards(kernel)


@pytest.mark.parametrize(
    "target, symptom", [("pipelined_cast", "running wgmma"), ("chained_dots", "MMA still writes")]
)
@pytest.mark.parametrize("compile_with", ["oldest"], indirect=True)
def test_a_miscompiled_kernel_is_caught(compile_with, target, symptom):
    with pytest.raises(AssertionError, match=symptom):
        assert_no_hazards(compile_with(target)[0])


def test_rows_of_200_are_loaded_16_bytes_at_a_time(compile_with):
    step, head = compile_with("rows_of_200")
    assert "cp.async.cg" in step["instructions"] and "cp.async.cg" in head["instructions"]


@pytest.mark.parametrize("compile_with", ["installed"], indirect=True)
def test_a_broken_tile_size_is_caught(compile_with):
    with pytest.raises(AssertionError, match="too much memory"):
        assert_can_run(*compile_with("oversized_tile"), "sm_86")
    with pytest.raises(AssertionError, match="spills"):
        assert_no_spills(*compile_with("unsplit_tile"))
