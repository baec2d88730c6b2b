"""Train a recurrent language model, then print its held-out perplexity and a sample."""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import torch

from nlm.cli.arguments import UsageError, add_common, count, open_device
from nlm.cli.progress import Progress
from nlm.models.recurrent import LAYERS, RecurrentModel
from nlm.text import corpus as texts
from nlm.training import loop

HIDDEN, DROPOUT = 192, 0.4
STEPS, EPOCHS = 900, 12  # by default, whichever is less
SAMPLE_TOKENS = {"words": 60, "characters": 300}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, nargs="?", help="UTF-8 text (default: Python's language reference)"
    )
    parser.add_argument("--model", choices=LAYERS, default="rnn", help="(default: rnn)")
    parser.add_argument("--tokens", choices=texts.UNITS, default="words", help="(default: words)")
    parser.add_argument(
        "--steps", type=count, help=f"(default: {STEPS}, or {EPOCHS} passes if that is fewer)"
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    add_common(parser)


def printable(text: str) -> str:
    """Users' text must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def run(options: argparse.Namespace) -> int:
    device, backend = open_device(options.device)
    name = "Python's language reference" if options.file is None else printable(str(options.file))
    try:
        text = texts.python_manual() if options.file is None else texts.read_text(options.file)
        corpus = texts.make_corpus(text, name, options.tokens)
    except texts.TextError as error:
        raise UsageError(str(error)) from error
    V = len(corpus.vocabulary)
    print(f"{name}: {len(corpus.train):,} training tokens, vocabulary of {V:,}", file=sys.stderr)

    torch.manual_seed(options.seed % 2**64)
    unigram = loop.unigram_log_probabilities(corpus.train, V)
    model = RecurrentModel(options.model, V, HIDDEN, DROPOUT)
    # Starting from the tokens' frequencies saves the steps that would only learn those.
    model.head.load_state_dict({"bias": unigram}, strict=False)
    model.to(device)
    batches = loop.windows(corpus.train.to(device))
    steps = options.steps or min(STEPS, EPOCHS * len(batches))
    progress, start = Progress(steps), time.monotonic()
    for done, step_loss in enumerate(loop.train(model, batches, steps), start=1):
        progress.show(done, f"loss {step_loss:.2f}")
    seconds = time.monotonic() - start

    loss = loop.mean_loss(model, corpus.held_out.to(device))
    baseline = math.exp(-unigram[corpus.held_out].mean())
    unknown = (corpus.held_out == texts.UNKNOWN_ID).float().mean().item()
    drawn = model.sample(texts.END_ID, SAMPLE_TOKENS[corpus.unit], 0.8, banned=texts.UNKNOWN_ID)
    sample = corpus.decode(drawn)
    if options.json:
        report = {"perplexity": math.exp(loss), "loss": loss, "tokens": len(corpus.held_out)}
        report |= {"unigram_perplexity": baseline, "unknown_share": unknown, "vocabulary": V}
        run_facts = {"steps": steps, "seconds": seconds, "device": str(device), "backend": backend}
        print(json.dumps({**report, **run_facts, "sample": sample}))
    else:
        print(f"Trained {steps:,} steps in {seconds:.0f} s on {device}; backend: {backend}")
        print(
            f"Held-out perplexity: {math.exp(loss):.1f} (frequencies alone: {baseline:.1f}) "
            f"on {len(corpus.held_out):,} tokens, {unknown:.0%} of them unknown"
        )
        print(f"Sample:\n{printable(sample)}")
    return 0
