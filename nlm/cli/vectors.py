"""Query, score, plot or export word vectors, from a checkpoint or straight from a text."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nlm.bench.report.text import figure, markdown
from nlm.cli.arguments import (
    UsageError,
    check_output,
    count,
    open_checkpoint,
    printable,
    require_library,
    whole,
)
from nlm.models.ngram import NGramModel
from nlm.text.corpus import make_corpus
from nlm.text.reading import read_pieces
from nlm.text.vocabulary import Vocabulary
from nlm.vectors import factors, scores
from nlm.vectors.space import Space

PICTURES = (".png", ".svg", ".pdf")
PLOTTED = 150  # words
DIMENSION, WINDOW = 200, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="the --out of `nlm train`, or a UTF-8 text")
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
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a " + ", ".join(PICTURES))
    parser.add_argument("--words", nargs="+", help=f"to plot (default: the commonest {PLOTTED})")
    parser.add_argument("--export", type=Path, metavar="FILE", help="in word2vec's text format")
    parser.add_argument("--json", action="store_true", help="print JSON alone on standard output")


def _spaces(options: argparse.Namespace) -> Iterator[Space]:
    """One for each dimension. <eos> and <unk> are no words."""
    source = options.source
    for flag in ("method", "dimension", "window") if source.is_dir() else ("side",):
        if getattr(options, flag) is not None:
            kind = "a checkpoint" if source.is_dir() else "a text"
            raise UsageError(f"--{flag} does not apply to {source}, which is {kind}")
    if source.is_dir():
        checkpoint, model = open_checkpoint(source, "cpu")
        if isinstance(model, NGramModel):
            raise UsageError(f"{source} holds n-grams, which have no vectors")
        weight = (model.head if options.side == "output" else model.embedding).weight
        yield Space(checkpoint.vocabulary.tokens[2:], weight.detach()[2:])
        return
    corpus = make_corpus(
        read_pieces(source), str(source), Vocabulary(lowercase=True), hold_out=False
    )
    words, window = corpus.vocabulary.tokens, WINDOW if options.window is None else options.window
    matrix = factors.associations(corpus.train, len(words), window)
    most = min(len(words) - 2, matrix.shape[1])
    if max(options.dimension or [0]) > most:
        raise UsageError(f"--dimension is {max(options.dimension)}, and {source} allows {most}")
    for dimension in options.dimension or [min(DIMENSION, most)]:
        yield Space(words[2:], factors.factor(matrix, dimension, options.method or "lsa")[2:])


def _check(options: argparse.Namespace) -> None:
    inputs = [p.resolve() for p in (options.source, options.analogies, options.similarity) if p]
    for flag in ("plot", "export"):
        path = getattr(options, flag)
        check_output(f"--{flag}", path)
        if path and path.resolve() in inputs:
            raise UsageError(f"--{flag} would overwrite {path}, which is read")
        if path and len(options.dimension or ()) > 1:
            raise UsageError(f"--{flag} needs one --dimension")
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
    if options.plot:
        usual = torch.arange(min(PLOTTED, len(space.words)))
        space.plot(options.plot, space.ids(options.words) if options.words else usual)
    if options.export:
        space.export(options.export)
    return report


def _show(options: argparse.Namespace, reports: list[dict[str, Any]]) -> None:
    cells = [
        ["Words", "Dimension", "Analogies right", "Analogies known", "Spearman", "Pairs known"]
    ]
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
        for name, key, form in (
            ("analogies", "accuracy", "{:.1%}"),
            ("similarity", "spearman", "{:.3f}"),
        ):
            score = report.get(name)
            known = "{covered:,} of {total:,}".format(**score) if score else ""
            cells[-1] += [figure(score and score[key], form), known]
    print(markdown(cells))


def run(options: argparse.Namespace) -> int:
    _check(options)
    questions = options.analogies and scores.read_analogies(options.analogies)
    pairs = options.similarity and scores.read_pairs(options.similarity)
    reports = []
    for space in _spaces(options):
        reports.append(_answers(options, space))
        if options.analogies:
            reports[-1]["analogies"] = scores.analogy_score(space, questions)
        if options.similarity:
            reports[-1]["similarity"] = scores.similarity_score(space, pairs)
    if options.json:
        print(json.dumps({"sweep": reports} if len(reports) > 1 else reports[0]))
    else:
        _show(options, reports)
    return 0
