"""Reading, splitting and counting text."""

import random
import tracemalloc
import unicodedata

import pytest
import torch

from nlm.text import reading
from nlm.text.corpus import make_corpus
from nlm.text.reading import TextError, pieces_of, read_pieces
from nlm.text.vocabulary import END_ID, UNKNOWN_ID, Vocabulary
from nlm.training.batches import IGNORED, Batches

TEXT = "the students opened their books\nthe naïve cat sat on a mat\n" * 60


@pytest.mark.parametrize("unit", ["words", "characters"])
@pytest.mark.parametrize("verbatim", [False, True])
def test_where_a_long_line_is_cut_changes_nothing(monkeypatch, unit, verbatim):
    chance = random.Random(0)
    monkeypatch.setattr(reading, "PIECE", 6)
    for _ in range(300):
        text = "".join(chance.choices(["a", "bc ", "defg ", " ", "\n"], k=chance.randrange(30)))
        lines = text.splitlines() if verbatim else filter(None, map(str.rstrip, text.splitlines()))
        wanted = [
            t for line in lines for t in (*(line.split() if unit == "words" else line), "<eos>")
        ]
        found = Vocabulary(unit).split(pieces_of(text, verbatim))
        assert [token for tokens in found for token in tokens] == wanted


def test_the_first_bad_byte_is_named(tmp_path):
    (tmp_path / "t").write_bytes(b"word " * 30_000 + "café".encode("latin-1") + b" more")
    with pytest.raises(TextError, match=r"not UTF-8 \(at byte 150003\)"):
        list(read_pieces(tmp_path / "t"))


@pytest.mark.parametrize("end", ["\n", " "], ids=["lines", "one line"])
def test_ten_times_the_text_takes_a_few_more_bytes_a_token(tmp_path, monkeypatch, end):
    monkeypatch.setattr("nlm.text.corpus.BLOCK", 1000)
    peaks = []
    for repeats in (50, 500):
        (tmp_path / "t").write_text(TEXT.replace("\n", end) * repeats, encoding="utf-8")
        tracemalloc.start()
        corpus = make_corpus(read_pieces(tmp_path / "t"), "t", Vocabulary())
        peaks.append((tracemalloc.get_traced_memory()[1], len(corpus.train) + len(corpus.held_out)))
        tracemalloc.stop()
    (small, few), (large, many) = peaks
    assert (large - small) / (many - few) < 6


def test_rare_words_become_unknown_and_are_counted_unless_the_text_marks_its_own():
    corpus = make_corpus(pieces_of("rare\n" + TEXT + "new"), "text", Vocabulary())
    assert corpus.train[:2].tolist() == corpus.held_out[-2:].tolist() == [UNKNOWN_ID, END_ID]
    assert corpus.unknown == 1
    corpus = make_corpus(
        pieces_of("rare <unk>\n" + TEXT), "", Vocabulary(), pieces_of("<unk> new rare")
    )
    assert (
        corpus.unknown == 1
        and corpus.vocabulary.decode(corpus.held_out.tolist()) == "<unk> <unk> rare\n"
    )


@pytest.mark.parametrize("unit", ["words", "characters"])
@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_verbatim_text_keeps_its_accents_and_a_mismatch_is_named(capsys, unit, forms):
    own, other = (unicodedata.normalize(form, TEXT) for form in forms)
    vocabulary = make_corpus(pieces_of(own), "", Vocabulary(unit, verbatim=True)).vocabulary
    assert vocabulary.decode(vocabulary.encode(pieces_of(own))[0].tolist()) == own
    assert vocabulary.encode(pieces_of("qж"))[1] and not capsys.readouterr().err
    assert vocabulary.encode(pieces_of(other))[1] == 60 and "NFD" in capsys.readouterr().err


def test_a_capped_and_folded_vocabulary():
    corpus = make_corpus(pieces_of(TEXT.title()), "", Vocabulary(lowercase=True), most=4)
    assert corpus.vocabulary.tokens == ["<eos>", "<unk>", "the", "students"]


@pytest.mark.parametrize("length", [1, 10, 41, 640, 1001])
def test_an_epoch_predicts_every_token_once_from_the_one_before(length):
    ids = torch.arange(1, length + 1, dtype=torch.int32)
    batches = Batches(ids, 32, 20)
    steps = (batches.at(len(batches) + step) for step in range(len(batches)))
    inputs, targets = (torch.cat(part, 1).flatten() for part in zip(*steps, strict=True))
    assert targets[targets != IGNORED].tolist() == ids.tolist()
    assert inputs[targets != IGNORED].tolist() == (ids - 1).tolist()
    inputs, targets = Batches(ids, 32, 20, carry=False).at(0, seed=5)
    assert torch.equal(inputs + 1, targets)
