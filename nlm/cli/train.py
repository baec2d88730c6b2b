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
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nlm.cli import perplexity, run_folder, settings
from nlm.cli.arguments import (
    UsageError,
    add_common,
    count,
    open_device,
    printable,
    require_library,
)
from nlm.cli.progress import Progress
from nlm.models.language import LanguageModel
from nlm.text import reading
from nlm.text.corpus import Corpus, corpus_in, make_corpus
from nlm.text.vocabulary import SUBWORDS, UNITS, UNKNOWN_ID, Vocabulary
from nlm.training import evaluation, generation
from nlm.training import run as runs
from nlm.training.checkpoint import PLOT, Checkpoint, load_checkpoint, save_checkpoint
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
    parser.add_argument(
        "--fine-tune", type=Path, metavar="DIR", help="start from this run's weights and vocabulary"
    )
    parser.add_argument("--save-every", type=count, default=1000, help="steps (default: 1000)")
    settings.add_settings(parser)
    add_common(parser)


def _blank_vocabulary(recipe: Recipe) -> Vocabulary:
    if recipe.tokens in UNITS:
        return Vocabulary(recipe.tokens, recipe.lowercase, recipe.verbatim)
    if not Path(recipe.tokens).is_file():
        raise UsageError(f"--tokens is {recipe.tokens}: neither words, characters nor a file")
    require_library("tokenizers", "--tokens FILE")
    content = "".join(text + "\n" * ends for text, ends in reading.read_pieces(Path(recipe.tokens)))
    return Vocabulary(SUBWORDS, recipe.lowercase, recipe.verbatim, content)


def _corpus(
    options: argparse.Namespace, recipe: Recipe, source: Checkpoint | None, resumes: bool
) -> Corpus:
    """A model that is resumed or fine-tuned keeps the vocabulary of its `source`."""
    name = str(options.file or "Python's language reference")

    def read(prose_only: bool = True) -> Corpus:
        if options.file is None:
            text = reading.pieces_of(reading.python_manual(prose_only), recipe.verbatim)
        else:
            text = reading.read_pieces(options.file, recipe.verbatim)
        valid = options.valid and reading.read_pieces(options.valid, recipe.verbatim)
        if source is not None:
            return corpus_in(source.vocabulary, text, name, valid)
        return make_corpus(text, name, _blank_vocabulary(recipe), valid, recipe.vocab_size)

    corpus = read()
    if source is not None and resumes:
        if source.text != corpus.digest() and options.file is None:
            corpus = read(prose_only=False)
        if source.text != corpus.digest():
            raise UsageError(f"the run in {options.out} had another training or validation text")
    sizes = (
        f"{len(corpus.train):,} training tokens, vocabulary of {len(corpus.vocabulary.tokens):,}"
    )
    if source is not None and not resumes:
        lacks = int((corpus.train == UNKNOWN_ID).sum()) / len(corpus.train)
        sizes += f", which lacks {lacks:.0%} of them"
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
    return perplexity.figures(loss, model, checkpoint.recipe, [held_out]) | {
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
        f"Held-out perplexity: {perplexity.in_words(report, 1)} (frequencies alone: "
        f"{report['unigram_perplexity']:.1f}) on {report['tokens']:,} tokens, "
        f"{report['unknown_share']:.0%} of them unknown"
    )
    print(f"Sample:\n{printable(report['sample'])}")


def run(options: argparse.Namespace) -> int:
    with run_folder.claimed(options) as earlier:
        return _train(options, earlier)


def _train(options: argparse.Namespace, earlier: Checkpoint | None) -> int:
    source = earlier
    if earlier is not None:
        architecture, recipe = earlier.architecture, settings.resumed_recipe(options, earlier)
    elif options.fine_tune:
        require_library("safetensors", "--fine-tune")
        source = load_checkpoint(options.fine_tune)
        source.architecture, recipe = settings.fine_tuning_settings(options, source)
        architecture = source.architecture
    else:
        architecture, recipe = settings.new_settings(options)
    with _processes(options) as (device, backend):
        corpus = _corpus(options, recipe, source, resumes=earlier is not None)
        runs.require_room(architecture, recipe, corpus, device)
        start, steps = time.monotonic(), 0
        model = source.model(device) if source else runs.new_model(architecture, recipe, corpus)
        checkpoint = earlier or Checkpoint(architecture, recipe, corpus.vocabulary, corpus.digest())
        checkpoint.recipe = recipe
        if isinstance(model, LanguageModel):
            steps = _fit(options, model.to(device), checkpoint, corpus)
        elif options.out and _leads():
            checkpoint.hold(model, {})
            loss = evaluation.mean_loss(model, recipe, corpus.held_out)
            checkpoint.validation = [(0, loss)] if math.isfinite(loss) else []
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
