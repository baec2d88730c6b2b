"""Train a language model, then print its held-out perplexity and a sample."""

import argparse
import contextlib
import importlib
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nlm.cli import settings
from nlm.cli.arguments import (
    UsageError,
    add_common,
    check_output,
    count,
    open_device,
    printable,
    require_library,
)
from nlm.cli.progress import Progress
from nlm.models.language import LanguageModel
from nlm.text import reading
from nlm.text.corpus import Corpus, make_corpus
from nlm.text.vocabulary import SUBWORDS, UNITS, UNKNOWN_ID, Vocabulary
from nlm.training import evaluation, generation
from nlm.training import run as runs
from nlm.training.checkpoint import INDEX, PLOT, Checkpoint, load_checkpoint, save_checkpoint
from nlm.training.recipe import Recipe
from nlm.training.trainer import Trainer

SAMPLE_TOKENS = {"words": 60, SUBWORDS: 80, "characters": 300}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, nargs="?", help="UTF-8 text (default: Python's language reference)"
    )
    parser.add_argument("--valid", type=Path, metavar="TEXT", help="(default: the last tenth)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="save a checkpoint and a loss plot")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the run in --out")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    parser.add_argument("--save-every", type=count, default=1000, help="steps (default: 1000)")
    settings.add_settings(parser)
    add_common(parser)


def _earlier_run(options: argparse.Namespace) -> Checkpoint | None:
    out = options.out
    if out is None:
        if options.resume or options.overwrite:
            raise UsageError("--resume and --overwrite need --out")
        return None
    for library in ("safetensors", "matplotlib"):
        require_library(library, "--out")
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out is {out}, which is a file, and needs a folder")
    if options.resume and (out / INDEX).exists():
        return load_checkpoint(out)
    # A run that was killed during its first save leaves only files that the next one clears.
    others = [
        p for p in out.glob("*") if not (options.resume and p.suffix in (".part", ".safetensors"))
    ]
    if others and not options.overwrite:
        way_out = "--resume, --overwrite" if (out / INDEX).exists() else "--overwrite"
        raise UsageError(f"--out is {out}, which is not empty; give {way_out} or another folder")
    return None


def _blank_vocabulary(recipe: Recipe, earlier: Checkpoint | None) -> Vocabulary:
    if earlier is not None:
        return replace(earlier.vocabulary, tokens=Vocabulary().tokens)
    if recipe.tokens in UNITS:
        return Vocabulary(recipe.tokens, recipe.lowercase, recipe.verbatim)
    if not Path(recipe.tokens).is_file():
        raise UsageError(f"--tokens is {recipe.tokens}: neither words, characters nor a file")
    require_library("tokenizers", "--tokens FILE")
    content = "".join(text + "\n" * ends for text, ends in reading.read_pieces(Path(recipe.tokens)))
    return Vocabulary(SUBWORDS, recipe.lowercase, recipe.verbatim, content)


def _corpus(options: argparse.Namespace, recipe: Recipe, earlier: Checkpoint | None) -> Corpus:
    if options.file is None:
        name = "Python's language reference"
        text = reading.pieces_of(reading.python_manual(), recipe.verbatim)
    else:
        name, text = str(options.file), reading.read_pieces(options.file, recipe.verbatim)
    valid = options.valid and reading.read_pieces(options.valid, recipe.verbatim)
    corpus = make_corpus(text, name, _blank_vocabulary(recipe, earlier), valid, recipe.vocab_size)
    if earlier is not None and earlier.text != corpus.digest():
        raise UsageError(f"the run in {options.out} had another training or validation text")
    sizes = (
        f"{len(corpus.train):,} training tokens, vocabulary of {len(corpus.vocabulary.tokens):,}"
    )
    _say(f"{printable(name)}: {sizes}")
    return corpus


def _leads() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def _say(text: str) -> None:
    if _leads():
        print(text, file=sys.stderr)


@contextlib.contextmanager
def _processes(options: argparse.Namespace) -> Iterator[tuple[torch.device, str]]:
    """Under torchrun, each process takes a GPU of its own, and joins the others."""
    device, backend = open_device(options.device)
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device, backend
        return
    if device.type == "cuda":
        device, backend = open_device(f"cuda:{os.environ['LOCAL_RANK']}")
    # DDP imports this, and its default arguments would then keep the group alive. Gloo's threads
    # would outlive `destroy_process_group`, and can abort a process that is exiting.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device, backend
    finally:
        dist.destroy_process_group()


def _fit(
    options: argparse.Namespace, model: LanguageModel, checkpoint: Checkpoint, corpus: Corpus
) -> int:
    trainer = Trainer(model, checkpoint.recipe, corpus.train, len(corpus.vocabulary.tokens))
    if trainer.batches.rows < trainer.ranks:
        rows = trainer.batches.rows
        raise UsageError(
            f"a batch has {rows} sequences, which is too few for {trainer.ranks} ranks"
        )
    if checkpoint.tensors:
        trainer.restore(checkpoint.tensors)
        _say(f"Resuming after step {trainer.done:,}")
    progress, reported = Progress(trainer.steps), len(checkpoint.validation)
    for loss in runs.train(trainer, checkpoint, corpus, options.out, options.save_every):
        if _leads():
            progress.show(trainer.done, f"loss {loss:.2f}")
        for step, valid in checkpoint.validation[reported:] if trainer.done < trainer.steps else ():
            epoch = step // len(trainer.batches)
            _say(
                f"Epoch {epoch}: held-out perplexity {math.exp(valid):.1f}".ljust(
                    79 * progress.live
                )
            )
        reported = len(checkpoint.validation)
    return trainer.done


def _report(model: evaluation.Model, checkpoint: Checkpoint, corpus: Corpus, steps: int) -> dict:
    vocabulary, held_out = corpus.vocabulary, corpus.held_out
    loss = dict(checkpoint.validation).get(steps)
    if loss is None:
        loss = evaluation.mean_loss(model, checkpoint.recipe, held_out)
    unigram = evaluation.unigram_log_probabilities(corpus.train, len(vocabulary.tokens))
    torch.manual_seed(checkpoint.recipe.seed % 2**64)
    drawn = generation.sample(model, [], SAMPLE_TOKENS[vocabulary.unit], temperature=0.8)
    return {
        "perplexity": math.exp(loss),
        "loss": loss,
        "tokens": len(held_out),
        "unigram_perplexity": math.exp(-unigram[held_out].mean()),
        "unknown": corpus.unknown,
        "unknown_share": (held_out == UNKNOWN_ID).float().mean().item(),
        "vocabulary": len(vocabulary.tokens),
        "steps": steps,
        "sample": vocabulary.decode(list(drawn)),
    }


def _show(report: dict[str, Any]) -> None:
    work = f"Trained {report['steps']:,} steps" if report["steps"] else "Counted"
    print(
        f"{work} in {report['seconds']:.0f} s on {report['device']}; backend: {report['backend']}"
    )
    print(
        f"Held-out perplexity: {report['perplexity']:.1f} (frequencies alone: "
        f"{report['unigram_perplexity']:.1f}) on {report['tokens']:,} tokens, "
        f"{report['unknown_share']:.0%} of them unknown"
    )
    print(f"Sample:\n{printable(report['sample'])}")


def run(options: argparse.Namespace) -> int:
    earlier = _earlier_run(options)
    if earlier is None:
        architecture, recipe = settings.new_settings(options)
    else:
        architecture, recipe = earlier.architecture, settings.resumed_recipe(options, earlier)
    with _processes(options) as (device, backend):
        corpus = _corpus(options, recipe, earlier)
        runs.require_room(architecture, recipe, corpus, device)
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            check_output("--out", options.out / INDEX)
        start, steps = time.monotonic(), 0
        model = earlier.model(device) if earlier else runs.new_model(architecture, recipe, corpus)
        checkpoint = earlier or Checkpoint(architecture, recipe, corpus.vocabulary, corpus.digest())
        checkpoint.recipe = recipe
        if isinstance(model, LanguageModel):
            steps = _fit(options, model.to(device), checkpoint, corpus)
        elif options.out and _leads():
            checkpoint.hold(model, {})
            checkpoint.validation = [(0, evaluation.mean_loss(model, recipe, corpus.held_out))]
            save_checkpoint(options.out, checkpoint)
            (options.out / PLOT).unlink(missing_ok=True)  # that of a run which this replaces
        if not _leads():
            return 0
    facts = {"seconds": time.monotonic() - start, "device": str(device), "backend": backend}
    report = _report(model, checkpoint, corpus, steps) | facts
    if options.json:
        print(json.dumps(report))
    else:
        _show(report)
    return 0
