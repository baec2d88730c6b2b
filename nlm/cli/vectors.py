"""Query, score, plot or export word vectors, from a checkpoint, a vector file or a text."""

import argparse
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nlm.bench.report.text import figure, markdown
from nlm.cli.arguments import (
    UsageError,
    check_outputs,
    count,
    open_checkpoint,
    printable,
    require_library,
    whole,
)
from nlm.models.ngram import NGramModel
from nlm.text.corpus import make_corpus
from nlm.text.reading import decoded, lines_of, opened
from nlm.text.vocabulary import Vocabulary
from nlm.vectors import factors, score_files, scores, word2vec
from nlm.vectors.space import Space

PICTURES = (".png", ".svg", ".pdf")
PLOTTED = 150  # words
DIMENSION, WINDOW = 200, 4
OWN_FLAGS = {"a checkpoint": ("side",), "a text": ("method", "dimension", "window")}


class Score(NamedTuple):
    read: Callable[[Path], list]
    score: Callable[[Space, Any], dict[str, Any]]
    figure: str  # its key in the result
    form: str
    columns: tuple[str, str]


SCORES = {
    "analogies": Score(
        score_files.read_analogies, scores.analogy_score,
        "accuracy", "{:.1%}", ("Analogies right", "Analogies known"),
    ),
    "similarity": Score(
        score_files.read_pairs, scores.similarity_score,
        "spearman", "{:.3f}", ("Spearman", "Pairs known"),
    ),
    "synonyms": Score(
        score_files.read_synonyms, scores.synonym_score,
        "accuracy", "{:.1%}", ("Synonyms right", "Synonyms known"),
    ),
}  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, help="the --out of `nlm train`, a file of vectors, or a text"
    )
    parser.add_argument("--side", choices=("input", "output"), help="a checkpoint's embeddings")
    parser.add_argument("--method", choices=factors.METHODS, help="for a text (default: lsa)")
    parser.add_argument("--dimension", type=count, nargs="+", help=f"(default: {DIMENSION})")
    parser.add_argument("--window", type=whole, help=f"0 takes lines (default: {WINDOW})")
    parser.add_argument("--nearest", nargs="+", metavar="WORD", help="the words nearest to each")
    parser.add_argument("--analogy", nargs=3, metavar=("A", "B", "C"), help="A is to B as C is to?")
    parser.add_argument("--synonym", nargs="+", metavar="WORD", help="a word, then the choices")
    parser.add_argument("--top", type=count, default=10, help="words to list (default: 10)")
    parser.add_argument("--analogies", type=Path, metavar="FILE", help="score four words a line")
    parser.add_argument("--similarity", type=Path, metavar="FILE", help="score rated pairs")
    parser.add_argument(
        "--synonyms", type=Path, metavar="FILE", help="score a word, its synonym and other choices"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a " + ", ".join(PICTURES))
    parser.add_argument("--words", nargs="+", help=f"to plot (default: the commonest {PLOTTED})")
    parser.add_argument("--export", type=Path, metavar="FILE", help="in word2vec's text format")
    parser.add_argument("--json", action="store_true", help="print JSON alone on standard output")


def _check_flags(options: argparse.Namespace, kind: str) -> None:
    for flag in (flag for other, flags in OWN_FLAGS.items() if other != kind for flag in flags):
        if getattr(options, flag) is not None:
            raise UsageError(f"--{flag} does not apply to {options.source}, which is {kind}")


def _spaces(options: argparse.Namespace) -> Iterator[Space]:
    """One for each dimension. <eos> and <unk> are no words."""
    source = options.source
    if source.is_dir():
        _check_flags(options, "a checkpoint")
        checkpoint, model = open_checkpoint(source, "cpu")
        if isinstance(model, NGramModel):
            raise UsageError(f"{source} holds n-grams, which have no vectors")
        weight = (model.head if options.side == "output" else model.embedding).weight
        yield Space(checkpoint.vocabulary.tokens[2:], weight.detach()[2:])
        return
    with opened(source) as file:
        if word2vec.is_binary(file.peek(), source):
            _check_flags(options, "a file of vectors")
            yield word2vec.read_binary(file, source)
            return
        pieces = decoded(file, source)
        first = list(itertools.islice(pieces, word2vec.LOOK_AHEAD))
        text = itertools.chain(first, pieces)  # a pipe can be read only once
        if D := word2vec.dimension_of(list(lines_of(first))):
            _check_flags(options, "a file of vectors")
            yield word2vec.read_vectors(lines_of(text), D, source)
            return
        _check_flags(options, "a text")
        corpus = make_corpus(text, str(source), Vocabulary(lowercase=True), hold_out=False)
    words, window = corpus.vocabulary.tokens, WINDOW if options.window is None else options.window
    matrix = factors.associations(corpus.train, len(words), window)
    most = min(len(words) - 2, matrix.shape[1])
    if max(options.dimension or [0]) > most:
        raise UsageError(f"--dimension is {max(options.dimension)}, and {source} allows {most}")
    for dimension in options.dimension or [min(DIMENSION, most)]:
        yield Space(words[2:], factors.factor(matrix, dimension, options.method or "lsa")[2:])


def _sweeps(options: argparse.Namespace) -> bool:
    return len(options.dimension or ()) > 1


def _check(options: argparse.Namespace) -> None:
    files = [getattr(options, name) for name in SCORES]
    check_outputs({"--plot": options.plot, "--export": options.export}, [options.source, *files])
    if _sweeps(options) and options.export:
        raise UsageError("--export needs one --dimension")
    if _sweeps(options) and options.plot and (options.words or not any(files)):
        raise UsageError("--plot needs one --dimension to draw words, or a file to score")
    if options.plot:
        require_library("matplotlib", "--plot")
        if options.plot.suffix.lower() not in PICTURES:
            raise UsageError(f"--plot is {options.plot}, and must end in one of {PICTURES}")
    if options.synonym and len(options.synonym) < 3:
        raise UsageError("--synonym needs a word and at least two choices")


def _answers(options: argparse.Namespace, space: Space) -> dict[str, Any]:
    report: dict[str, Any] = {"words": len(space.words), "dimension": space.vectors.shape[1]}
    if options.nearest:
        report["nearest"] = {word: space.nearest(word, options.top) for word in options.nearest}
    if options.analogy:
        report["analogy"] = space.analogy(options.analogy, options.top)
    if options.synonym:
        report["synonym"] = space.synonym(options.synonym[0], options.synonym[1:])
    if options.plot and not _sweeps(options):
        usual = torch.arange(min(PLOTTED, len(space.words)))
        space.plot(options.plot, space.ids(options.words) if options.words else usual)
    if options.export:
        word2vec.export(space, options.export)
    return report


def _show(options: argparse.Namespace, reports: list[dict[str, Any]]) -> None:
    shown = {name: kind for name, kind in SCORES.items() if name in reports[0]}
    cells = [["Words", "Dimension", *(name for kind in shown.values() for name in kind.columns)]]
    for report in reports:
        lists = {f"Nearest to {word}": found for word, found in report.get("nearest", {}).items()}
        if options.analogy:
            lists["{} is to {} as {} is to".format(*options.analogy)] = report["analogy"]
        if options.synonym:
            lists[f"Closest to {options.synonym[0]}"] = report["synonym"]
        for title, found in lists.items():
            words = ", ".join(f"{word} {cosine:.2f}" for word, cosine in found)
            print(printable(f"[{report['dimension']}] " * (len(reports) > 1) + f"{title}: {words}"))
        cells.append([f"{report['words']:,}", report["dimension"]])
        for name, kind in shown.items():
            known = "{covered:,} of {total:,}".format(**report[name])
            cells[-1] += [figure(report[name][kind.figure], kind.form), known]
    print(markdown(cells))


def run(options: argparse.Namespace) -> int:
    _check(options)
    paths = {name: path for name in SCORES if (path := getattr(options, name))}
    rows = {name: SCORES[name].read(path) for name, path in paths.items()}
    reports = [
        _answers(options, space) | {name: SCORES[name].score(space, rows[name]) for name in rows}
        for space in _spaces(options)
    ]
    for name in (name for name in rows if not reports[0][name]["covered"]):
        cause = f"every line has a word that {options.source} lacks; the first is {rows[name][0]}"
        print(printable(f"{paths[name]} gives no score: {cause}"), file=sys.stderr)
    if options.plot and _sweeps(options):
        curves = {
            SCORES[name].columns[0]: [report[name][SCORES[name].figure] for report in reports]
            for name in rows
        }
        scores.plot_sweep(options.plot, options.dimension, curves)
    if options.json:
        print(json.dumps({"sweep": reports} if len(reports) > 1 else reports[0]))
    else:
        _show(options, reports)
    return 0
