"""`nlm vectors`."""

import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nlm.training.checkpoint import load_checkpoint
from nlm.vectors import factors, scores, word2vec
from nlm.vectors.space import Space

PEOPLE = {"king": "he crown", "queen": "she crown", "man": "he plain", "woman": "she plain"}
PEOPLE |= {"monarch": "he crown", "boy": "he young", "girl": "she young"}


@pytest.fixture
def people(tmp_path):
    lines = [f"{word} {trait}\n" for word, traits in PEOPLE.items() for trait in traits.split()]
    (tmp_path / "people.txt").write_text("".join(lines * 5))
    (tmp_path / "analogies").write_text(
        ": title\nMan Woman King Queen\nboy girl man king\na b c d\n"
    )
    pairs = "\ufeffWord 1,Word 2,Mean\r\nking,monarch,9\r\nking,queen,6\r\nking,girl,1\r\nx,y,2"
    (tmp_path / "pairs").write_bytes(pairs.encode())
    return tmp_path / "people.txt"


@pytest.mark.parametrize("method", factors.METHODS)
def test_vectors_from_text_answer_every_question(report, command, people, method):
    line = ["vectors", people, "--method", method, "--nearest", "King", "--top", 2]
    line += ["--analogy", "man", "woman", "boy", "--synonym", "king", "girl", "monarch", "queen"]
    line += [
        "--analogies",
        people.with_name("analogies"),
        "--similarity",
        people.with_name("pairs"),
    ]
    small, found = report(*line, "--dimension", 2, 10)["sweep"]
    assert (small["dimension"], found["dimension"], found["words"]) == (2, 10, 12)
    assert found["nearest"]["King"][0] == ["monarch", pytest.approx(1, abs=0.05)]
    assert found["analogy"][0][0] == "girl"
    assert [word for word, _ in found["synonym"]] == ["monarch", "queen", "girl"]
    if method == "lsa":  # with this many dimensions to spare, non-negative parts are not unique
        assert found["analogies"] == {"accuracy": 0.5, "covered": 2, "total": 3}
    assert found["similarity"] == {"spearman": pytest.approx(1), "covered": 3, "total": 4}
    assert "man is to woman as boy is to: girl" in command(*line, "--dimension", 10)[1]


def test_synonym_accuracy_is_plotted_against_dimension(report, people):
    questions, plot = people.with_name("synonyms"), people.with_name("sweep.svg")
    questions.write_text("king monarch girl queen\nking boy monarch\n")
    line = ["vectors", people, "--synonyms", questions, "--dimension", 10, 6, "--plot", plot]
    found = [each["synonyms"] for each in report(*line)["sweep"]]
    assert found == [{"accuracy": 0.5, "covered": 2, "total": 2}] * 2
    assert "Synonyms right" in plot.read_text("utf-8")


@pytest.mark.parametrize("window", [0, 2])
def test_the_matrix_and_its_factors(window):
    ids = torch.randint(30, (900,), generator=torch.Generator().manual_seed(0))
    lines = [
        list(line) for ends, line in itertools.groupby(ids.tolist(), lambda id: id == 0) if not ends
    ]
    counts = torch.zeros(30, 30 if window else len(lines))
    for number, line in enumerate(lines):
        for t, word in enumerate(line):
            near = [c for c in (*line[max(t - 2, 0) : t], *line[t + 1 : t + 3]) if c > 1]
            for context in (near if window else [number]) * (word > 1):
                counts[word, context] += 1
    contexts = counts.sum(0) ** 0.75
    wanted = (
        (counts * contexts.sum() / counts.sum(1)[:, None] / contexts).log().nan_to_num().clamp(0)
    )
    matrix = factors.associations(ids, 30, window)
    assert_close(matrix.to_dense() @ matrix.to_dense().T, wanted @ wanted.T)
    u, s, _ = torch.linalg.svd(wanted, full_matrices=False)
    found = factors.factor(matrix, 8, "lsa")
    assert_close(found @ found.T, u[:, :8] * s[:8] @ u[:, :8].T, atol=1e-3, rtol=0)
    parts = factors.factor(matrix, 8, "nmf")
    left_over = wanted - parts @ torch.linalg.lstsq(parts, wanted).solution
    assert parts.min() >= 0 and left_over.norm() < 1.2 * s[8:].norm()


def test_ties_share_a_rank():
    assert scores._ranks(torch.tensor([5, 1, 5, 9])).tolist() == [2.5, 1, 2.5, 4]


def test_either_side_of_a_checkpoint_is_exported(report, text, tmp_path):
    run, file = tmp_path / "run", tmp_path / "vectors.txt"
    report("train", text, "--preset", "word-vectors", "--steps", 2, "--out", run)
    saved = load_checkpoint(run)
    for side, name in (("input", "embedding"), ("output", "head")):
        report("vectors", run, "--side", side, "--export", file)
        header, *rows = (line.split(" ") for line in file.read_text("utf-8").splitlines())
        assert header == ["11", "64"] and [row[0] for row in rows] == saved.vocabulary.tokens[2:]
        values = torch.from_numpy(np.array([row[1:] for row in rows], dtype=np.float32))
        assert_close(values, saved.tensors[f"model.{name}.weight"][2:])


def test_words_stay_text_in_a_plot_and_an_export(tmp_path):
    space = Space(["$a^$", "<b>", " ", "\x00"], torch.eye(4))
    space.plot(tmp_path / "p.svg", torch.arange(4))
    drawn = (tmp_path / "p.svg").read_text("utf-8")
    assert ">$a^$<" in drawn and ">&lt;b&gt;<" in drawn and "\x00" not in drawn
    word2vec.export(space, tmp_path / "v")
    assert "\n<U+0020> 0 0 1 0\n" in (tmp_path / "v").read_text("utf-8")


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--nearest kinq", "'kinq' is not in the vocabulary; it has king"),
        ("--dimension 99", "allows 12"),
        ("--side output", "--side does not apply"),
        ("--synonym king man", "at least two choices"),
        ("--plot p.txt", "must end in one of"),
        ("--export people.txt", "would overwrite"),
        ("--export v --dimension 2 3", "needs one --dimension"),
        ("--plot p.png --dimension 2 3", "or a file to score"),
        ("--plot p.png --export p.png", "which --plot writes"),
        ("--synonyms pairs --export pairs", "would overwrite"),
        ("--analogies pairs", "pairs, line 2: an analogy is four words"),
        ("--similarity analogies", "analogies, line 2: it needs two words and a rating"),
    ],
)
def test_a_wrong_request_gets_its_cause(command, people, monkeypatch, options, cause):
    monkeypatch.chdir(people.parent)
    status, out, err = command("vectors", people, *options.split())
    assert (status, out) == (2, "") and cause in err
