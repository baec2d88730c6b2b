"""Print a trained model's perplexity on a text, scoring every token once."""

import argparse
import json
import math
from pathlib import Path

from torch import Tensor

from nlm.cli import perplexity
from nlm.cli.arguments import UsageError, add_common, open_checkpoint, positive, printable
from nlm.cli.progress import Progress
from nlm.models.ngram import NGramModel
from nlm.text.reading import read_pieces
from nlm.training import evaluation

ADAPT_RATE = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --out of `nlm train`")
    parser.add_argument("file", type=Path, metavar="TEXT", help="UTF-8 text")
    parser.add_argument(
        "--sentences", action="store_true", help="score each line alone, and give its probability"
    )
    parser.add_argument("--adapt", action="store_true", help="learn from text once it is scored")
    parser.add_argument(
        "--adapt-rate", type=positive, default=ADAPT_RATE, help=f"(default: {ADAPT_RATE})"
    )
    add_common(parser)


def _probability(log: float | None) -> str:
    if log is None:
        return "0"
    power, rest = divmod(log / math.log(10), 1)  # a float would underflow
    return f"{10**rest:.2f}e{power:.0f}"


def run(options: argparse.Namespace) -> int:
    checkpoint, model = open_checkpoint(options.folder, options.device)
    if options.adapt and isinstance(model, NGramModel):
        raise UsageError(f"--adapt needs a neural model, and {options.folder} holds n-grams")
    vocabulary = checkpoint.vocabulary
    ids, unknown = vocabulary.encode(read_pieces(options.file, vocabulary.verbatim))
    if not ids.any():
        raise UsageError(f"{options.file} is empty")
    progress, done, rate = Progress(len(ids)), 0, options.adapt * options.adapt_rate

    def score(text: Tensor) -> float:
        nonlocal done
        total = 0.0
        for losses in evaluation.token_losses(model, checkpoint.recipe, text, rate):
            total, done = total - losses.double().sum().item(), done + len(losses)
            if rate and not -total < evaluation.LARGEST_LOSS * len(text):
                raise UsageError(f"the loss diverged at token {done:,}; lower --adapt-rate")
            progress.show(done, "tokens")
        return total

    texts = evaluation.sentences(ids) if options.sentences else [ids]
    logprobs = [score(text) for text in texts]
    loss = -math.fsum(logprobs) / len(ids)
    report = perplexity.figures(loss, model, checkpoint.recipe, texts)
    report["unknown"] = unknown
    if options.sentences:
        report["sentences"] = [
            {"text": vocabulary.decode(text[:-1].tolist()), "tokens": len(text)}
            | {"log_probability": perplexity.finite(logprob), "probability": math.exp(logprob)}
            for text, logprob in zip(texts, logprobs, strict=True)
        ]
    if options.json:
        print(json.dumps(report))
        return 0
    for each in report.get("sentences", ()):
        print(f"{_probability(each['log_probability']):<11} {printable(each['text'])}")
    print(
        f"Perplexity: {perplexity.in_words(report, 2)} (loss {loss:.4f}) on {len(ids):,} tokens, "
        f"{unknown:,} of them not in the vocabulary"
    )
    return 0
