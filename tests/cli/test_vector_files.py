"""Files of vectors, and of questions to score them on."""

import csv
import gzip
import io
import os
import random
import struct
import threading

import pytest
import torch
from torch.testing import assert_close

from nlm.text.reading import TextError
from nlm.vectors import score_files, scores, word2vec
from nlm.vectors.score_files import Question
from nlm.vectors.space import Space

ODD = ["1999", "3.5", "...", "東京", ". . .", "\xa0", "a\u2028b", "\x85", "#", '"', "nan", "<unk>"]


def published(header, end="\n", words=ODD):
    vectors = torch.arange(len(words) * 3.0).view(-1, 3) / 8 - 1
    lines = [" ".join([w, *map(str, v)]) for w, v in zip(words, vectors.tolist(), strict=True)]
    return end.join([f"{len(words)} 3"] * header + lines), vectors


@pytest.mark.parametrize(
    "header, end, mark",
    [(True, "\n", ""), (False, "\n", ""), (True, " \n", ""), (False, "\r\n", "\ufeff")],
    ids=["word2vec", "glove", "fasttext", "windows"],
)
def test_published_vectors_keep_their_odd_tokens_through_an_export(
    report, tmp_path, header, end, mark
):
    content, vectors = published(header, end)
    (source := tmp_path / "vectors").write_bytes((mark + content).encode())
    found = report("vectors", source, "--export", tmp_path / "again")
    assert found == {"words": len(ODD), "dimension": 3}
    space = word2vec.read_vectors((tmp_path / "again").read_text("utf-8").split("\n")[:-1], 3, "")
    assert space.words == ODD
    assert_close(space.vectors, vectors)


def test_an_export_gives_the_answers_of_its_source(report, text, tmp_path):
    question = ["--nearest", "cat", "--top", 1]
    for D in (1, 6):
        first = report("vectors", text, "--dimension", D, "--export", tmp_path / "v", *question)
        again = report("vectors", tmp_path / "v", *question)
        assert again["nearest"]["cat"][0][1] == pytest.approx(first["nearest"]["cat"][0][1])
        assert (again["words"], again["dimension"]) == (first["words"], D)


def test_a_text_with_numbers_is_a_text_and_either_may_be_a_pipe(report, text, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for content, D in (
        ("7 2\nchapter 1 2 3\n" + text.read_text("utf-8"), 12),
        (published(0)[0], 3),
    ):
        writer = threading.Thread(target=pipe.write_text, args=(content, "utf-8"))
        writer.start()
        assert report("vectors", pipe)["dimension"] == D
        writer.join()


@pytest.mark.parametrize(
    "last, options, status, said",
    [
        ("cut 0.5", [], 2, "the line 'cut 0.5' needs a word and 3 numbers"),
        ("long 0.5 0.5 0.5 0.5", [], 2, "needs a word and 3 numbers"),
        ("bad 0.5 nan 0.5", [], 2, "the vector of 'bad' is not finite"),
        ("more 0.5 0.5 0.5", [], 0, "announces 12 words, and holds 13"),
        ("", ["--dimension", 2], 2, "which is a file of vectors"),
    ],
)
def test_a_damaged_file_of_vectors_gets_its_cause(command, tmp_path, last, options, status, said):
    (path := tmp_path / "v").write_text(f"{published(True)[0]}\n{last}", "utf-8")
    found, _, err = command("vectors", path, *options)
    assert found == status and said in err


def test_whole_numbers_without_a_header_are_vectors_and_lines_of_ids_are_a_text(report, tmp_path):
    (path := tmp_path / "v").write_text("cat 1 0 -2\ndog 2 0 -4\n1999 0 3 0\nsun 0 1 1\n")
    found = report("vectors", path, "--nearest", "cat", "--top", 1)
    assert found == {"words": 4, "dimension": 3, "nearest": {"cat": [["dog", pytest.approx(1)]]}}
    for start in ("{}", "move"):
        path.write_text("".join(f"{start.format(n % 9)} {n % 5} {n % 7}\n" for n in range(60)))
        assert report("vectors", path, "--dimension", 4)["dimension"] == 4


def binary(end=b"\n"):
    """word2vec's format. The first number's bytes are white space, and one word is cut short."""
    words = [b"cat", "東京".encode(), "東京".encode()[:-1], b"7"]
    vectors = torch.arange(12.0).view(4, 3) / 7
    vectors[0, 0] = struct.unpack("<f", b"\n \n?")[0]
    rows = (b"%s %s" % (w, struct.pack("<3f", *v)) for w, v in zip(words, vectors, strict=True))
    return b"4 3\n" + b"".join(row + end for row in rows), vectors


@pytest.mark.parametrize("end", [b"\n", b""], ids=["word2vec", "gensim"])
def test_binary_vectors_are_read_also_from_a_pipe(report, tmp_path, end):
    content, vectors = binary(end)
    os.mkfifo(pipe := tmp_path / "pipe")
    (writer := threading.Thread(target=pipe.write_bytes, args=(content,))).start()
    assert report("vectors", pipe, "--export", tmp_path / "v") == {"words": 4, "dimension": 3}
    writer.join()
    space = word2vec.read_vectors((tmp_path / "v").read_text("utf-8").splitlines(), 3, "")
    assert space.words == ["cat", "東京", r"東\xe4\xba", "7"]
    assert_close(space.vectors, vectors)


@pytest.mark.parametrize(
    "content, status, said",
    [
        (binary()[0][:-3], 2, "ends within the vector of '7'"),
        (binary()[0][:-15], 0, "announces 4 words, and holds 3"),
        (binary()[0][:-5] + struct.pack("<f", torch.nan), 2, "the vector of '7' is not finite"),
        (gzip.compress(binary()[0], mtime=0), 2, "is compressed; unpack it"),
        (struct.pack("<2i", 793712314, 12), 2, "fastText model; give its .vec file"),
        (published(True, words=["café", "thé"])[0].encode("latin-1"), 2, "save it as UTF-8"),
    ],
    ids=["cut", "short", "nan", "gzip", "fasttext", "latin-1"],
)
def test_other_bytes_get_the_right_advice(command, tmp_path, content, status, said):
    (path := tmp_path / "v").write_bytes(content)
    found, _, err = command("vectors", path)
    assert found == status and said in err


def test_a_word_is_found_with_its_accents_composed_or_not():
    space = Space(["caf\u00e9", "the\u0301", "the"], torch.eye(3))
    assert [space.find(word) for word in ("Cafe\u0301", "th\u00e9", "cafe")] == [0, 1, None]


PAIRS = [("cat", "dog", 7.5), ("big", "small", 4.0), ("left", "right", 0.25), ("7", "seven", 9.0)]
ANALOGIES = [list("wxyz"), ["man", "woman", "king", "queen"], ["big", "bigger", "l'eau", "é"]]
KINDS = {
    "pairs": (score_files.read_pairs, ["Word 1", "Word 2", "Human (mean)"], PAIRS, PAIRS),
    "analogies": (
        score_files.read_analogies, ["word1", "word2", "word3", "target"],
        ANALOGIES[::-1], ANALOGIES[::-1],
    ),
    "synonyms": (
        score_files.read_synonyms, ["word", "answer", "choice 2", "choice 3"],
        ANALOGIES[::-1], [Question(a, b, rest) for a, b, *rest in ANALOGIES[::-1]],
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_a_score_file_as_people_save_it_reads_as_the_clean_one(tmp_path, kind):
    read, names, rows, wanted = KINDS[kind]
    chance, path = random.Random(0), tmp_path / "scores"

    def maybe():
        return chance.random() < 0.5

    for _ in range(300):
        mark, header, table = chance.choice("\t;,| "), list(names), [list(row) for row in rows]
        if mark != "," and maybe():
            table = [[str(cell).replace(".", ",") for cell in row] for row in table]
        if kind != "synonyms" and maybe():  # an extra column
            place = chance.choice([2, 3]) if kind == "pairs" else 4
            for row, cell in zip([header, *table], ["POS", *"NVAN"], strict=False):
                row.insert(place, cell)
        if maybe():  # R's and pandas's row numbers
            header, table = ["", *header], [[n, *row] for n, row in enumerate(table)]
        if maybe():
            title = ["My questions", *[""] * (len(header) - 1) * maybe()]
            table = [title] * (mark != " " and maybe()) + [header, *table]
        out, quoting = io.StringIO(), chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        csv.writer(out, delimiter=mark, quoting=quoting).writerows([*table, [""] * 3])
        content = out.getvalue().replace(mark, mark + " " * maybe())
        path.write_bytes(("\ufeff" * maybe() + "# a comment\n" * maybe() + content).encode())
        assert read(path) == wanted, content


@pytest.mark.parametrize(
    "kind, content, cause",
    [
        ("pairs", "", "is empty"),
        ("analogies", "# nothing\n: here\n", "is empty"),
        ("pairs", "Ratings\nword1,word2,score\n", "no line of data"),
        ("pairs", "cat,dog,seven\nbig,small,4\n", "line 1: it needs two words and a rating"),
        ("pairs", "cat,dog\nbig,small,4\n", "line 1: it needs"),
        ("pairs", "cat,dog,x\nbig,small,4\n", "line 1: it needs"),
        ("pairs", "cat\tdog\tNA\nbig\tsmall\t4\n", "line 1: it needs"),
        ("pairs", "big,small,4\nword1,word2,score\n", "line 2: it needs"),
        ("pairs", "big,small,4\ncat,dog,inf\n", "line 2: it needs"),
        ("analogies", "man woman king\nhe she his her\n", "line 1: an analogy is four words"),
        ("analogies", "he she his her\nnew york usa paris france\n", "line 2: an analogy"),
        ("synonyms", "big large small\nbig large\n", "line 2: it needs a word and at least two"),
    ],
)
def test_a_bad_score_file_gets_its_cause(tmp_path, kind, content, cause):
    (path := tmp_path / "scores").write_text(content)
    with pytest.raises(TextError, match=cause):
        KINDS[kind][0](path)


def test_punctuation_may_be_a_word(tmp_path):
    rows = [["1,000", "2,000", "3,000", "4,000"], ['"', "'", ",", ";"], *ANALOGIES * 2]
    (path := tmp_path / "scores").write_text("\n".join(map(" ".join, rows)), "utf-8")
    assert score_files.read_analogies(path) == rows


def test_a_file_of_unknown_words_says_why_it_has_no_score(command, text, tmp_path):
    (path := tmp_path / "scores").write_text("chat,chien,7\n")
    status, _, err = command("vectors", text, "--similarity", path)
    assert status == 0 and "gives no score: every line has a word that" in err and "chien" in err


def test_a_synonym_is_right_only_if_it_is_closer_than_every_other_choice(tmp_path):
    space = Space(["big", "large", "huge", "red"], torch.tensor([[1, 0], [2, 1], [2, 1], [0, 1.0]]))
    (path := tmp_path / "scores").write_text(
        "big large red\nbig red large large\nbig red large\nbig large huge\nbig large tiny\n"
    )
    found = scores.synonym_score(space, score_files.read_synonyms(path))
    assert found == {"accuracy": 0.5, "covered": 4, "total": 5}
