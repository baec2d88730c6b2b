"""`nlm train`, and the text handling under it."""

import json
import math

import pytest
import torch

from nlm.cli.main import main
from nlm.text.corpus import END_ID, UNKNOWN_ID, make_corpus, python_manual
from nlm.training.loop import IGNORED, windows

TEXT = "the students opened their books\nthe naïve cat sat on a mat\n" * 60


@pytest.fixture
def train(tmp_path, capsys):
    def train(content, *options):
        path = tmp_path / "text.txt"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return main(["train", str(path), "--device", "cpu", *options]), *capsys.readouterr()

    return train


@pytest.mark.parametrize("model", ["rnn", "gru", "lstm"])
def test_it_learns_a_text(train, model):
    status, out, err = train(TEXT, "--model", model, "--steps", "60", "--json")
    report = json.loads(out)
    assert status == 0 and "[" + "#" * 30 + "] 60/60" in err
    assert report["perplexity"] == pytest.approx(math.exp(report["loss"]))
    assert report["perplexity"] < 1.3 and report["unigram_perplexity"] > 10
    assert (report["tokens"], report["vocabulary"], report["backend"]) == (84, 13, "torch")
    assert "students opened their books" in report["sample"]


def test_with_no_file_it_reads_pythons_manual(capsys):
    assert main(["train", "--steps", "2"]) == 0
    out = capsys.readouterr().out
    assert "backend: " in out and "Held-out perplexity: " in out and "Sample:\n" in out
    lines = python_manual().splitlines()
    assert len(lines) == len(set(lines)) > 1000


@pytest.mark.parametrize("unit", ["words", "characters"])
def test_a_file_as_people_save_it_gives_the_same_result(train, unit):
    def result(content):
        report = json.loads(train(content, "--steps", "2", "--json", "--tokens", unit)[1])
        return report["loss"], report["sample"]

    clean = result(TEXT)
    assert result("\ufeff" + TEXT.replace("\n", " \r\n\r\n")) == clean
    assert result(TEXT.rstrip().replace("\n", "\r")) == clean


@pytest.mark.parametrize(
    "content, cause",
    [
        (None, "text.txt: No such file or directory"),
        ("", "text.txt is empty"),
        (" \n\n", "text.txt is empty"),
        ("one two three", "text.txt is too short: it has 4 tokens, and needs 100"),
        (" ".join(map(str, range(200))), "occurs twice"),
        (TEXT.encode("utf-16"), "text.txt is not UTF-8 (at byte 0)"),
    ],
    ids=["missing", "empty", "blank", "short", "no repeats", "utf-16"],
)
def test_a_bad_file_gets_its_cause(train, content, cause):
    status, out, err = train(content)
    assert (status, out) == (2, "") and cause in err


def test_bad_options_get_their_cause(train, tmp_path, capsys):
    assert main(["train", str(tmp_path)]) == 2
    assert "Is a directory" in capsys.readouterr().err
    for device in ("abacus", "xpu"):
        assert f"--device is {device}" in train(TEXT, "--device", device)[2]
    with pytest.raises(SystemExit):
        train(TEXT, "--steps", "0")
    assert "'0' is not a positive whole number" in capsys.readouterr().err


def test_escape_codes_in_the_text_stay_text(train):
    out = train("\x1b[2J \x1b[31mred\n" * 60, "--steps", "2")[1]
    assert "\x1b" not in out and "\\x1b[" in out


def test_rare_words_become_unknown_unless_the_text_marks_its_own():
    corpus = make_corpus("rare\n" + TEXT + "new", "text")
    assert corpus.train[:2].tolist() == corpus.held_out[-2:].tolist() == [UNKNOWN_ID, END_ID]
    assert "rare" in make_corpus("rare <unk>\n" + TEXT, "text").vocabulary


@pytest.mark.parametrize("length", [1, 10, 41, 640, 1001])
def test_windows_predict_every_token_once_from_the_one_before(length):
    ids = torch.arange(1, length + 1)
    inputs, targets = (torch.cat(part).T.flatten() for part in zip(*windows(ids), strict=True))
    assert torch.equal(targets[targets != IGNORED], ids)
    assert torch.equal(inputs[targets != IGNORED], ids - 1)
