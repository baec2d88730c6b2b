"""Saving, resuming, and what `nlm eval` and `nlm generate` make of a checkpoint."""

import json
import math
import os
import shutil
import unicodedata
from pathlib import Path

import pytest
import tokenizers
import torch
from torch.testing import assert_close

from nlm.text.vocabulary import SUBWORDS, Vocabulary
from nlm.training import checkpoint as checkpoints
from nlm.training.checkpoint import load_checkpoint
from nlm.training.generation import streamed
from nlm.training.trainer import Trainer
from tests.distributed.launch import torchrun

FORMAT_1 = Path(__file__).parent / "format_1"
SMALL = ["--hidden", 16, "--batch", 5, "--length", 16]
PLOT = "nlm.training.run.save_loss_plot"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(PLOT, lambda path, *_: path.touch())  # drawing takes longer than training
    return tmp_path / "run"


@pytest.mark.parametrize(
    "options",
    [
        "--model lstm --layers 2",
        "--model window --precision float16 --multi-token 1",
        "--model transformer --no-carry",
        "--model mamba --optimizer sgd --lr 0.5 --schedule halving",
    ],
)
def test_a_resumed_run_has_the_same_bits(report, command, text, run, monkeypatch, options):
    line = ["train", text, *SMALL, *options.split(), "--steps", 14, "--save-every", 4, "--out"]
    whole = report(*line, run.with_name("whole"))
    with monkeypatch.context() as patch:
        step = Trainer.step

        def interrupted(self):
            if self.done == 6:
                raise KeyboardInterrupt
            step(self)

        patch.setattr(Trainer, "step", interrupted)
        assert command(*line, run, "--device", "cpu")[0] == 130
    assert len(load_checkpoint(run).tensors["losses"]) == 4
    resumed = report("train", text, "--out", run, "--resume")
    assert (resumed["loss"], resumed["sample"]) == (whole["loss"], whole["sample"])
    ends = [load_checkpoint(folder) for folder in (run, run.with_name("whole"))]
    assert_close(ends[0].tensors, ends[1].tensors, rtol=0, atol=0)
    assert ends[0].validation == ends[1].validation
    assert report(*line, run, "--resume")["loss"] == whole["loss"]
    assert report("train", text, "--out", run, "--resume", "--epochs", 2)["steps"] == 20


def test_torchrun_gives_one_processs_run_and_a_plot(report, text, tmp_path):
    line = [
        "train",
        text,
        *SMALL,
        "--model",
        "gru",
        "--dropout",
        0,
        "--steps",
        12,
        "--device",
        "cpu",
    ]
    several = json.loads(torchrun(2, "-m", "nlm", *line, "--json", "--out", tmp_path / "two"))
    assert several["loss"] == pytest.approx(report(*line)["loss"], rel=1e-5)
    assert (tmp_path / "two/loss.png").read_bytes().startswith(b"\x89PNG")
    assert {"state.2.0.0", "state.2.1.0"} <= set(load_checkpoint(tmp_path / "two").tensors)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's list of threads")
def test_no_thread_of_gloo_is_left_to_abort_the_exit(text, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "from pathlib import Path\nfrom nlm.cli.main import main\nassert main() == 0\n"
        "print('threads:', [path.read_text() for path in Path('/proc/self/task').glob('*/comm')])"
    )
    printed = torchrun(2, script, "train", text, *SMALL, "--steps", 2, "--device", "cpu")
    assert printed.count("threads:") == 2 and "gloo" not in printed.partition("threads:")[2]


def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint(report, text, run, monkeypatch):
    """The folder is copied, as a kill would leave it, before each thing that changes it."""
    report("train", text, *SMALL, "--steps", 1, "--out", run)
    later, copies = load_checkpoint(run), []
    later.tensors["losses"] = torch.zeros(2)

    def watched(plain):
        def change(*args, **kwargs):
            copies.append(shutil.copytree(run, run.with_name(f"copy{len(copies)}")))
            return plain(*args, **kwargs)

        return change

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        checkpoints.save_checkpoint(run, later)
    steps = [len(load_checkpoint(folder).tensors["losses"]) for folder in (*copies, run)]
    assert len(steps) > 5 and steps == sorted(steps) and set(steps) == {1, 2}
    checkpoints.save_checkpoint(copies[1], later)
    assert not list(copies[1].glob("*.part")) and len(list(copies[1].glob("*.safetensors"))) == 1


def test_a_second_run_in_one_folder_is_refused(command, report, text, run, monkeypatch):
    line, step, others = ["train", text, *SMALL, "--steps", 2, "--out", run], Trainer.step, []

    def step_beside_another_run(self):
        monkeypatch.setattr(Trainer, "step", step)
        others.extend(command(*line, *flag) for flag in ([], ["--resume"], ["--overwrite"]))
        step(self)

    monkeypatch.setattr(Trainer, "step", step_beside_another_run)
    loss = report(*line)["loss"]
    assert [(status, "another run is writing" in err) for status, _, err in others] == [
        (2, True)
    ] * 3
    assert report(*line, "--resume")["loss"] == loss


def test_a_checkpoint_can_be_read_while_it_is_replaced(run, monkeypatch):
    later, read, saves = (
        load_checkpoint(shutil.copytree(FORMAT_1 / "lstm", run)),
        Path.read_bytes,
        [],
    )

    def after_a_save(path):
        if len(saves) < 2:
            saves.append(path)
            later.tensors["losses"] = torch.zeros(7 + len(saves))
            checkpoints.save_checkpoint(run, later)
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", after_a_save)
    assert len(load_checkpoint(run).tensors["losses"]) == 9


def test_resuming_nothing_says_so_and_keeps_weights_that_lost_their_record(command, text, run):
    line = ["train", text, *SMALL, "--steps", 1, "--out", run, "--resume"]
    status, _, err = command(*line)
    assert status == 0 and "holds no run to resume, so one starts afresh" in err
    assert "afresh" not in command(*line)[2]
    for name in ("checkpoint.json", "loss.png"):
        (run / name).unlink()
    [weights] = run.glob("*.safetensors")
    status, _, err = command(*line)
    assert status == 2 and "holds weights, and no checkpoint.json" in err and weights.exists()


def test_no_output_overwrites_an_input(command, text, run, monkeypatch):
    [weights] = shutil.copytree(FORMAT_1 / "lstm", run).glob("*.safetensors")
    index, link = run / "checkpoint.json", run.with_name("link.png")
    link.symlink_to(index)
    monkeypatch.setenv("NLM_TILES", str(text))
    before = {path: path.read_bytes() for path in (text, weights, index)}
    for line in (
        ["vectors", run, "--export", index],
        ["vectors", run, "--export", run / ".." / "run" / weights.name],
        ["vectors", run, "--plot", link],
        ["train", index, "--out", run, "--overwrite"],
        ["train", text, "--valid", link, "--out", run, "--overwrite"],
        ["train", text, "--tokens", index, "--out", run, "--overwrite"],
        ["train", text, "--fine-tune", run, "--out", run, "--overwrite"],
        ["bench", "--compare", index, "--html", link],
        ["bench", "--quick", "--out", text],
        ["profile", "--trace", text],
    ):
        status, _, err = command(*line)
        assert status == 2 and "would overwrite" in err, line
    assert {path: path.read_bytes() for path in before} == before
    assert command("vectors", run, "--export", run / "vectors.txt")[0] == 0


@pytest.mark.parametrize("flags", ["--resume --steps 2", "--overwrite --model ngram"])
def test_training_in_a_folder_of_links_leaves_the_run_that_they_lead_to(
    report, text, tmp_path, flags
):
    run, linked = tmp_path / "run", tmp_path / "linked"
    report("train", text, *SMALL, "--steps", 1, "--out", run)
    (run / checkpoints.LOCK).touch()
    shutil.copytree(run, linked, copy_function=os.symlink)
    before = {path: path.read_bytes() for path in run.iterdir()}
    trained = report("train", text, "--out", linked, *flags.split())
    assert {path: path.read_bytes() for path in run.iterdir()} == before
    assert load_checkpoint(linked).validation[-1][1] == trained["loss"]
    assert not any(path.is_symlink() for path in linked.iterdir())


@pytest.mark.parametrize("unit", ["words", "characters"])
def test_accents_may_be_composed_or_not(report, text, run, unit):
    other = text.with_name("decomposed.txt")
    other.write_text(unicodedata.normalize("NFD", text.read_text("utf-8")), "utf-8")
    line = ["--model", "ngram", "--tokens", unit]
    assert (
        report("train", other, *line, "--out", run)["loss"] == report("train", text, *line)["loss"]
    )
    found = report("eval", run, other)
    assert found == report("eval", run, text) and found["unknown"] == 0


def test_format_1_keeps_its_spelling_and_says_why_a_word_is_unknown(command, report, text, run):
    shutil.copytree(FORMAT_1 / "lstm", run)
    other = text.with_name("decomposed.txt")
    other.write_text(unicodedata.normalize("NFD", text.read_text("utf-8")), "utf-8")
    for steps in (2, 3):  # the second time, from the new format
        assert report("eval", run, other)["unknown"] == 60
        assert "NFC or NFD" in command("eval", run, other)[2]
        assert "NFC" not in command("eval", run, text)[2]
        report("train", text, "--valid", text, "--out", run, "--resume", "--steps", steps + 1)


def test_fine_tuning_starts_from_the_weights_and_leaves_them(report, command, text, run):
    report("train", text, *SMALL, "--model", "gru", "--steps", 30, "--lr", 0.02, "--out", run)
    before, tuned = {path: path.read_bytes() for path in run.iterdir()}, run.with_name("tuned")
    text.write_text("the cat opened their books\na dog sat\n" * 60)
    old = report("eval", run, text)["loss"]
    line = ["train", text, "--valid", text, "--fine-tune", run]
    assert report(*line, "--steps", 1, "--lr", 1e-9)["loss"] == pytest.approx(old)
    assert "which lacks 10% of them" in command(*line, "--steps", 1)[2]

    line += ["--dropout", 0, "--out", tuned, "--resume", "--steps"]
    first = report(*line, 30)
    assert first["loss"] < old / 3 and (first["steps"], first["unknown"]) == (30, 60)
    assert report("eval", tuned, text)["loss"] == first["loss"]
    assert report(*line, 32)["steps"] == 32
    saved = load_checkpoint(tuned)
    assert (saved.vocabulary, saved.recipe.lr) == (load_checkpoint(run).vocabulary, 0.02)
    assert {path: path.read_bytes() for path in run.iterdir()} == before
    for more, cause in (
        ([run, "--hidden", 9], "--hidden is 9, and the run in"),
        ([run, "--lowercase"], "--lowercase is True"),
        ([FORMAT_1 / "ngram"], "holds n-grams"),
        ([text], "is no checkpoint"),
    ):
        assert cause in command("train", text, "--fine-tune", *more)[2]


def test_an_existing_out_is_never_overwritten_unasked(command, report, text, run):
    line = ["train", text, *SMALL, "--steps", 1, "--out", run]
    report(*line, "--resume")
    (run / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in run.iterdir()}
    for more, cause in (
        ([], "not empty; give --resume, --overwrite"),
        (["--resume", "--hidden", 8], "--hidden is 8, and the run in"),
        (["--resume", "--valid", text], "had another training or validation text"),
        (["--overwrite", "--lr", 1e30, "--steps", 3], "diverged"),
        (["--out", text], "which is a file"),
    ):
        status, _, err = command(*line, *more)
        assert status == 2 and cause in err
    assert {path: path.read_bytes() for path in run.iterdir()} == before
    report(*line, "--overwrite", "--model", "ngram")
    assert load_checkpoint(run).architecture.model == "ngram" and (run / "notes.txt").exists()


@pytest.mark.parametrize(
    "pattern, spoil, cause",
    [
        ("*.json", None, "is no checkpoint"),
        ("*.json", lambda data: data[:99], "checkpoint.json is damaged"),
        ("*.json", lambda data: data.replace(b'"format": 1', b'"format": 7'), "has format 7"),
        ("*.json", lambda data: data.replace(b'"hidden": 4', b'"hidden": 5'), "match its hash"),
        ("*.safetensors", None, "safetensors is missing"),
        ("*.safetensors", lambda data: data[:-1] + b"!", "safetensors does not match its hash"),
    ],
)
def test_a_damaged_checkpoint_gets_its_cause(command, text, run, pattern, spoil, cause):
    [path] = shutil.copytree(FORMAT_1 / "lstm", run).glob(pattern)
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    for line in (["eval", run, text], ["generate", run], ["vectors", run]):
        status, out, err = command(*line)
        assert (status, out) == (2, "") and cause in err


@pytest.mark.parametrize("name", sorted(path.name for path in FORMAT_1.iterdir()))
def test_format_1_gives_the_loss_that_it_was_saved_with(report, text, run, name):
    index = shutil.copytree(FORMAT_1 / name, run) / "checkpoint.json"
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    [(_, saved)] = load_checkpoint(run).validation
    assert report("eval", run, text)["loss"] == pytest.approx(saved, rel=1e-5)
    more = report("train", text, "--valid", text, "--out", run, "--resume", "--steps", 3)
    assert more["steps"] == 3 * (name != "ngram")


@pytest.mark.parametrize("model", ["ngram", "lstm", "transformer --no-carry"])
def test_eval_scores_each_token_once_and_agrees_with_generate(report, command, text, run, model):
    line = ["train", text, "--valid", text, *SMALL, "--steps", 30, "--out", run]
    trained, found = report(*line, "--model", *model.split()), report("eval", run, text)
    assert (found["loss"], found["tokens"], found["unknown"]) == (trained["loss"], 840, 0)
    assert found["perplexity"] == math.exp(found["loss"])

    text.write_text("the cat\nthe dog sat\nthe cat")
    scored = report("eval", run, text, "--sentences")
    first, second, again = scored["sentences"]
    assert first == again and (second["text"], scored["unknown"]) == ("the <unk> sat", 1)
    assert sum(s["log_probability"] for s in scored["sentences"]) == pytest.approx(
        -10 * scored["loss"]
    )
    chain = 1.0
    for prompt, word in (("", "the"), ("the", "cat"), ("the cat", "<eos>")):
        listed = report("generate", run, "--prompt", prompt, "--next", 99)["next"]
        assert sum(each["probability"] for each in listed) == pytest.approx(1, abs=1e-5)
        chain *= next(each["probability"] for each in listed if each["token"] == word)
    assert first["probability"] == pytest.approx(chain, rel=1e-4)
    shown = command("eval", run, text, "--sentences")[1].split()
    assert float(shown[0]) == pytest.approx(chain, rel=0.01) and shown[1:3] == ["the", "cat"]


def test_adapting_learns_only_from_text_that_is_scored(report, command, text, run):
    report("train", text, *SMALL, "--steps", 30, "--out", run)
    text.write_text("books their opened\n" * 5)  # one chunk
    assert report("eval", run, text, "--adapt")["loss"] == pytest.approx(
        report("eval", run, text)["loss"]
    )
    text.write_text("books their opened\n" * 100)
    plain = report("eval", run, text)["loss"]
    assert report("eval", run, text, "--adapt")["loss"] < plain / 2
    assert report("eval", run, text)["loss"] == plain
    assert "lower --adapt-rate" in command("eval", run, text, "--adapt", "--adapt-rate", 1e30)[2]
    assert "holds n-grams" in command("eval", FORMAT_1 / "ngram", text, "--adapt")[2]
    text.write_text("\n")
    assert "is empty" in command("eval", run, text)[2]


def test_generation(report, command):
    line = ["generate", FORMAT_1 / "ngram", "--length", 6]
    status, out, err = command(*line, "--prompt", "\x1b the students", "--top-k", 1)
    assert (status, out) == (0, "\\x1b the students opened their books\nthe naïve\n")
    assert "1 of the prompt's tokens" in err
    line = ["generate", FORMAT_1 / "lstm", "--length", 200]
    one, same, other = (report(*line, "--seed", seed)["text"] for seed in (1, 1, 2))
    assert one == same != other and "<unk>" not in one


@pytest.mark.parametrize("unit", ["words", "characters", "bytes", "sentence pieces"])
def test_streaming_gives_the_whole_text_and_decodes_each_token_a_few_times(unit, monkeypatch):
    line = "naïve  東京 \ufffd cat " * 100 + "sat"
    vocabulary = Vocabulary(unit)
    if unit not in ("words", "characters"):
        kind = "ByteLevel" if unit == "bytes" else "SentencePiece"
        pieces = getattr(tokenizers, f"{kind}BPETokenizer")()
        pieces.train_from_iterator([line], vocab_size=16, show_progress=False)
        vocabulary = Vocabulary(SUBWORDS, tokenizer_json=pieces.to_str())
    ids, vocabulary.tokens = vocabulary.first_seen([(line, True), (line, False)])
    prompt, drawn = ids[:1].tolist(), ids[1:].tolist()
    decode, decoded = vocabulary.decode, []
    monkeypatch.setattr(vocabulary, "decode", lambda ids: decoded.extend(ids) or decode(ids))
    assert decode(prompt) + "".join(streamed(vocabulary, prompt, drawn)) == decode(prompt + drawn)
    assert len(decoded) < 10 * len(ids)
