"""What earlier releases saved still loads, and gives the results that it gave then.

Each folder was written by its release on torch 2.13. The files are never made again.
"""

import functools
import hashlib
import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import nlm
from nlm.bench.results_file import load_results
from nlm.cli.main import main
from nlm.functional.backends import HAS_TRITON

FIRST, SECOND = (Path(__file__).parent / f"release_{name}" for name in ("0_1_0", "e2cf550"))
each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda path: path.name)
PYTHON_MANUAL = "0fadc6ba3353a5fa"  # of Python 3.11.7, which the stored run was trained on
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


def load(path, device="cpu"):
    return torch.load(path, weights_only=False, map_location=device)


@each_release
def test_pickled_layers(route, release):
    stored = load(release / "layers.pt", route.device)
    assert len({type(each["module"]) for each in stored.values()}) == 11
    for name, each in stored.items():
        route.launched.clear()
        with torch.no_grad():
            torch.testing.assert_close(each["module"](*each["inputs"]), each["outputs"], msg=name)
        assert bool(route.launched) == route.kernels


@each_release
def test_a_pickled_converted_model_is_still_fused(route, release):
    stored = load(release / "converted_llama.pt", route.device)
    loss = stored["model"](**stored["inputs"]).loss  # it is strict, so an unfused step would raise
    torch.testing.assert_close(loss, stored["loss"])
    assert ("nlm_exponentials" in route.launched) == route.kernels


def test_a_pickled_deferred_head_keeps_its_settings_and_its_tie(route):
    stored = load(SECOND / "converted_head.pt", route.device)
    embedding, _, head = model = stored["model"]
    loss = torch.nn.functional.cross_entropy(model(stored["ids"]), stored["target"])
    torch.testing.assert_close(loss, stored["loss"])
    assert ("nlm_exponentials" in route.launched) == route.kernels
    assert head.weight is embedding.weight and (head._nlm.strict, head._nlm.budget) == (True, 2**30)


def test_a_result_file_keeps_every_figure():
    path = SECOND / "results.json"
    assert load_results(path).as_json() | {"format": 3} == json.loads(path.read_text("utf-8"))


@each_release
@pytest.mark.skipif(torch.cuda.is_available(), reason="they were exported for CPU tensors")
def test_an_exported_program_of_every_op(route, release):
    name = "every_op_triton.pt2" if route.kernels else "every_op_torch.pt2"
    program, stored = torch.export.load(release / name), load(release / "every_op.pt")
    torch.testing.assert_close(tuple(program.module()(*stored["inputs"])), stored["outputs"])
    assert bool(route.launched) == route.kernels


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_head_that_was_exported_with_its_gradients_on(decomposed, request):
    """Its ops also return what backward would need, and the program names those results."""
    program = torch.export.load(FIRST / "head_with_gradients.pt2")
    rnn = torch.backends.cudnn.rnn  # the exporter refuses the setting that the tests have
    request.addfinalizer(functools.partial(setattr, rnn, "fp32_precision", rnn.fp32_precision))
    rnn.fp32_precision = "tf32"
    program = program.run_decompositions() if decomposed else program
    stored = load(FIRST / "head_with_gradients.pt")
    torch.testing.assert_close(list(program.module()(*stored["inputs"])), stored["outputs"])


@needs_triton
def test_every_entry_of_a_tuned_table_is_taken(monkeypatch):
    from nlm.bench.cases import GPU_CASES
    from nlm.bench.dry_run import events_of
    from nlm.kernels.runtime import tiles
    from nlm.kernels.runtime.gpus import TARGETS

    names = ("llama3-8b", "gemma2-2b", "flashrnn-lstm", "step-64x256", "lstm-step-64x256", "swiglu")
    cases = [case for case in GPU_CASES if case.name in names]

    def chosen():
        tiles.forget_tables()
        events = [event for case in cases for event in events_of(case, TARGETS["sm_90"])]
        choices = (event for event in events if isinstance(event, tiles.Choice))
        # That release had one key for the loss and the other ops of the head.
        return {each.problem.key().replace("loss/", "head/"): each.tile for each in choices}

    with monkeypatch.context() as patch:
        patch.setenv("NLM_TILES", str(FIRST / "tiles.json"))
        tuned = chosen()
    assert not tuned.items() & chosen().items()
    assert tuned == tiles.load_table(FIRST / "tiles.json")["H100"] and len(tuned) == 7


@pytest.mark.skipif(
    not hashlib.sha256(repr(topics).encode()).hexdigest().startswith(PYTHON_MANUAL),
    reason="this Python ships another language reference",
)
def test_a_run_on_the_default_text_resumes(tmp_path, capsys):
    run = shutil.copytree(FIRST / "default_text", tmp_path / "run")
    with nlm.backend("torch"):
        assert main(["train", "--out", str(run), "--resume", "--steps", "3", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["steps"] == 3 and "Resuming after step 2" in err
