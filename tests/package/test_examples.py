"""The scripts in examples/ run, and learn."""

import re
import runpy
import sys

import pytest
import tokenizers
import transformers

from nlm.integrations import trl_head
from tests.deferred.watch import no_logits
from tests.distributed.launch import ROOT, torchrun
from tests.integrations.tiny import model_of


@pytest.fixture
def example(monkeypatch, capsys):
    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr("logging.basicConfig", lambda **_: None)
        runpy.run_path(str(ROOT / "examples" / name))
        return losses_in(capsys.readouterr().out)

    return example


def losses_in(text):
    return [float(value) for value in re.findall(r"loss [\w ]+: ([\d.]+)", text)]


def test_converting_an_lstm(example):
    before, first, *_, last = example("convert_lstm.py")
    assert before == pytest.approx(first, abs=2e-3) and last < first - 1


@pytest.mark.slow
def test_a_cell_of_ones_own_keeps_parity_on_longer_strings(capsys):
    path = ROOT / "examples/parity.py"
    runpy.run_path(str(path))
    accuracy = dict(re.findall(r"length (\d+): ([\d.]+)%", capsys.readouterr().out))
    assert float(accuracy["256"]) > 99 and len(path.read_text("utf-8").splitlines()) < 60


def test_converting_a_gpt(example):
    with no_logits():
        ours = example("convert_gpt.py")
    assert ours == pytest.approx(example("convert_gpt.py", "--plain"), abs=2e-3)
    assert ours[-1] < ours[0] - 1


def test_a_sample_of_the_sweep():
    sweep = runpy.run_path(str(ROOT / "examples/sweep_transformers.py"))
    sample = {"opt": "OPTForCausalLM", "mamba": "MambaForCausalLM", "xlnet": "XLNetLMHeadModel"}
    sample |= {"roberta": "RobertaForMaskedLM", "marian": "MarianMTModel"}
    sample |= {"fsmt": "FSMTForConditionalGeneration"}
    found = [
        sweep["verdict"](kind, getattr(transformers, name))[0] for kind, name in sample.items()
    ]
    assert found == ["fused"] * 5 + ["built"]


@pytest.fixture
def saved_model(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 3, "b": 4, "c": 5, "</s>": 1}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.save_pretrained(tmp_path)
    model_of("llama").save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a b c " * 50)


def test_dpo(example, saved_model, tmp_path, monkeypatch):
    utils = pytest.importorskip("trl.trainer.utils")
    monkeypatch.setattr(utils, trl_head.NAME, getattr(utils, trl_head.NAME))  # to restore it
    line = ["dpo.py", tmp_path / "text", "--model", tmp_path, "--steps", 3, "--words", 16]
    plain, ours = example(*line, "--plain"), example(*line)
    assert ours == pytest.approx(plain, abs=2e-5) and ours[2] < ours[0]
    assert not trl_head.is_bypassed()


def test_fine_tuning(example, saved_model, tmp_path):
    line = ["finetune.py", tmp_path / "text", "--model", tmp_path, "--steps", 4, "--length", 9]
    ours = example(*line)
    assert ours == pytest.approx(example(*line, "--plain"), abs=1e-5) and ours[3] < ours[0]


def test_a_torchrun_job():
    first, *_, last = losses_in(torchrun(2, "examples/data_parallel.py"))
    assert last < first - 0.5
