"""`nlm train`."""

import json
import math

import pytest
import tokenizers
import torch

from nlm.cli.main import main
from nlm.kernels.runtime.events import RouteChoice, listening
from nlm.models.language import COMPOSITIONS
from nlm.text.reading import python_manual
from nlm.training.checkpoint import load_checkpoint
from nlm.training.recipe import PRESETS, Recipe, settings_from
from nlm.training.trainer import rate_at

TEXT = "the students opened their books\nthe naïve cat sat on a mat\n" * 60
SMALL = ("--hidden", "48", "--batch", "8", "--dropout", "0")
OPTIONS = {"mamba": SMALL, "transformer": SMALL, "sum": ("--dropout", "0", "--lr", "0.02")}


@pytest.fixture
def train(tmp_path, capsys):
    def train(content, *options):
        path = tmp_path / "text.txt"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return main(["train", str(path), "--device", "cpu", *options]), *capsys.readouterr()

    return train


@pytest.mark.parametrize("model", [*COMPOSITIONS])
def test_it_learns_a_text(train, model):
    status, out, err = train(
        TEXT, "--model", model, "--steps", "60", "--json", *OPTIONS.get(model, ())
    )
    report = json.loads(out)
    assert status == 0 and "[" + "#" * 30 + "] 60/60" in err
    assert report["perplexity"] == pytest.approx(math.exp(report["loss"]))
    assert report["perplexity"] < 1.3 and report["unigram_perplexity"] > 10
    assert (report["tokens"], report["vocabulary"], report["backend"]) == (84, 13, "torch")
    assert "students opened their books" in report["sample"]


def test_it_learns_from_a_sampled_backward(train):
    with listening() as events:
        out = train(TEXT, "--steps", "60", "--json", "--sampled-backward", "0.5")[1]
    routes = [event.route for event in events if isinstance(event, RouteChoice)]
    assert sum(route.problem.sampled == 0.5 for route in routes) == 60
    assert json.loads(out)["perplexity"] < 1.3


def test_with_no_file_it_reads_pythons_manual(capsys):
    assert main(["train", "--steps", "2"]) == 0
    out = capsys.readouterr().out
    assert "backend: " in out and "Held-out perplexity: " in out and "Sample:\n" in out
    lines = python_manual().splitlines()
    assert len(lines) == len(set(lines)) > 500
    for mark in ("| |", "---", "===", ">>> ", "::="):
        assert mark in python_manual(prose_only=False) and mark not in python_manual()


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
        (TEXT.replace("ï", "i").encode("utf-16-le"), "is not UTF-8: it is full of NULs"),
        (bytes(4096), "it is full of NULs"),
    ],
    ids=["missing", "empty", "blank", "short", "no repeats", "utf-16", "unmarked utf-16", "zeros"],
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


def test_a_stray_nul_is_a_character(train):
    assert train("\0\n" + TEXT + "\0", "--model", "ngram")[0] == 0


def test_a_sigmoid_rnn_learns_and_follows_its_formula(report, text, tmp_path):
    line = ["train", text, "--activation", "sigmoid", *SMALL, "--lr", 0.03, "--steps", 100]
    assert report(*line, "--out", tmp_path / "run")["perplexity"] < 1.3
    model = load_checkpoint(tmp_path / "run").model(torch.device("cpu"))
    x, layers = model.embedding.weight[None, :2], model.composition.layers
    h = torch.zeros(48)
    for token in x[0]:
        z = layers.weight_ih_l0 @ token + layers.weight_hh_l0 @ h
        h = torch.sigmoid(z + layers.bias_ih_l0 + layers.bias_hh_l0)
    torch.testing.assert_close(model.compose(torch.tensor([[0, 1]]), [])[0][0, -1], h)


def test_without_smoothing_one_unseen_bigram_makes_the_perplexity_infinite(
    report, command, text, tmp_path
):
    (unseen := tmp_path / "unseen.txt").write_text("the students opened their books\nthe mat\n")
    line = ["train", text, "--model", "ngram", "--order", 2, "--valid"]
    assert 1 < report(*line, unseen)["perplexity"] < 10
    assert report(*line, text, "--smoothing", "none")["loss"] == pytest.approx(math.log(4) / 14)
    line += [unseen, "--smoothing", "none"]
    for found in (
        report(*line, "--out", tmp_path / "run"),
        report("eval", tmp_path / "run", unseen),
    ):
        assert (found["perplexity"], found["loss"], found["impossible"]) == (None, None, 1)
    assert "Infinity" not in (tmp_path / "run/checkpoint.json").read_text("utf-8")
    assert "perplexity: infinite, since 1 tokens have probability 0" in command(*line)[1]
    shown = command("eval", tmp_path / "run", unseen, "--sentences")[1].splitlines()
    assert [each.split()[0] for each in shown] == ["5.00e-1", "0", "Perplexity:"]


def test_a_word_that_only_rare_words_follow_still_has_a_sample(train):
    text = "".join(f"dear {number}\n" for number in range(99))
    assert "dear <unk>\n" in train(text, "--model", "ngram", "--smoothing", "none")[1]


def test_escape_codes_in_the_text_stay_text(train):
    out = train("\x1b[2J \x1b[31mred\n" * 60, "--steps", "2")[1]
    assert "\x1b" not in out and "\\x1b[" in out


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--model lstm --activation relu", "--model lstm takes none"),
        ("--model rnn --activation glu", "takes tanh, relu, sigmoid"),
        ("--model gru --layers 0", "--layers is 0"),
        ("--model transformer --hidden 12", "multiple of twice --heads"),
        ("--model slstm --hidden 12 --heads 5", "multiple of --heads, 5"),
        ("--model slstm --hidden 10000000", "parameters"),
        ("--steps 1 --epochs 1", "not both"),
        ("--tokens word", "neither words, characters nor a file"),
        ("--resume", "need --out"),
        ("--valid absent.txt", "cannot read absent.txt"),
        (
            "--hidden 1000000",
            "a model of 2,000,015,000,013 parameters, on 640 tokens a step, needs",
        ),
        ("--hidden 99999999999999999999", "GiB of memory"),
        ("--model mamba --layers 999999999", "GiB of memory"),
        ("--model ngram --order 999999999", "--order 999999999 on 756 tokens needs about"),
        ("--optimizer sgd --lr 1e6", "training diverged by step 20, with a loss of"),
        ("--lr 1e30", "try an --lr below 1e+30"),
    ],
)
def test_what_cannot_be_trained_gets_its_cause(train, options, cause):
    status, out, err = train(TEXT, *options.split())
    assert (status, out) == (2, "") and cause in err


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_runs_and_flags_override_it(report, text, preset):
    result = report("train", text, "--preset", preset, "--steps", 2, "--hidden", 8, "--layers", 1)
    assert result["steps"] == 2 * (preset != "kneser-ney") and result["perplexity"] > 1


def test_the_published_schedules():
    zaremba, nanogpt = (
        settings_from(PRESETS[name])[1] for name in ("zaremba-small", "nanogpt-cpu")
    )
    assert [rate_at(zaremba, step, 130, 10) for step in (0, 49, 50, 60)] == [20, 20, 10, 5]
    rates = [rate_at(nanogpt, step, 2000, 10) for step in (0, 100, 1050, 2000)]
    assert rates == pytest.approx([1e-3 / 101, 1e-3, 5.5e-4, 1e-4])
    assert (Recipe().total_steps(10), Recipe().total_steps(1000)) == (120, 900)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_float32(report, text, precision):
    line = ["train", text, "--model", "window", "--hidden", 16, "--steps", 20, "--multi-token", 1]
    full, mixed = report(*line)["loss"], report(*line, "--precision", precision)["loss"]
    assert mixed != full == pytest.approx(mixed, abs=0.02)


def test_a_tokenizers_file_travels_with_its_checkpoint(report, command, text, tmp_path):
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train([str(text)], vocab_size=262, show_progress=False)
    pieces.enable_truncation(2)
    pieces.save(str(file := tmp_path / "tokenizer.json"))
    result = report("train", text, "--tokens", file, "--model", "ngram", "--out", tmp_path / "run")
    assert result["vocabulary"] == 264 and result["unknown"] == 0
    file.write_text("{}")
    assert "tokenizers file cannot be read" in command("train", text, "--tokens", file)[2]
    line = ["generate", tmp_path / "run", "--prompt", "the na", "--temperature", 0]
    assert report(*line)["text"].startswith("ïve cat sat on a mat\n")
