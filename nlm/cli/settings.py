"""The flags of `nlm train` that shape a model and its training."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nlm.cli.arguments import UsageError, count, portion, positive, share, size, whole
from nlm.kernels.mixing.operands import ACTIVATIONS
from nlm.models.architecture import Architecture
from nlm.models.language import CHOICES_OF_ACTIVATION, COMPOSITIONS
from nlm.models.ngram import SMOOTHINGS
from nlm.training import recipe as recipes
from nlm.training.checkpoint import Checkpoint
from nlm.training.recipe import PRESETS, Recipe

SWITCH = argparse.BooleanOptionalAction
# A name, then its type or choices, and what it means.
FLAGS: dict[str, dict[str, tuple[Any, str]]] = {
    "text": {
        "tokens": (str, "words, characters, or the path of a tokenizers file"),
        "lowercase": (SWITCH, "fold the text to lower case"),
        "verbatim": (SWITCH, "keep blank lines and trailing spaces"),
        "vocab_size": (count, "keep only this many tokens, the commonest"),
    },
    "model": {
        "model": ((*COMPOSITIONS, "ngram"), "the composition"),
        "hidden": (count, "units in a layer"),
        "embedding": (count, "features of an embedding, if not --hidden"),
        "layers": (whole, "0 makes `window` a plain concatenation"),
        "window": (count, "tokens that a sum, window, convolution or attention sees"),
        "heads": (count, "of attention, or of slstm, which by default has 1"),
        "activation": (ACTIVATIONS, "for window, cnn, transformer and rnn"),
        "dropout": (share, "a rate"),
        "tied": (SWITCH, "the embedding is the head's matrix"),
        "bias": (SWITCH, "layers have biases"),
        "multi_token": (whole, "further tokens to predict in training"),
        "order": (count, "of the n-gram model"),
        "smoothing": (SMOOTHINGS, "of the n-gram model"),
        "delta": (positive, "what add-delta adds"),
    },
    "training": {
        "steps": (
            count,
            f"by default {recipes.STEPS}, or {recipes.EPOCHS} epochs if that is fewer",
        ),
        "epochs": (count, "in place of --steps"),
        "batch": (count, "sequences in a step, over all processes"),
        "length": (count, "tokens in each"),
        "carry": (SWITCH, "streams that keep their state, and not random windows"),
        "optimizer": (recipes.OPTIMIZERS, "the optimiser"),
        "lr": (positive, "the learning rate"),
        "weight_decay": (size, "of matrices"),
        "clip": (positive, "the gradient's largest norm"),
        "schedule": (recipes.SCHEDULES, "of the rate"),
        "warmup": (whole, "steps"),
        "precision": (recipes.PRECISIONS, "of autocast"),
        "sampled_backward": (portion, "experimental: the vocabulary's share that backward takes"),
        "seed": (int, "of all chance"),
    },
}
DEFAULTS = asdict(Architecture()) | asdict(Recipe())
LENGTHS = ("steps", "epochs")
# Where float32 and int64 end. Sizes are bounded by the memory that they need.
LARGEST = {"lr": 3e38, "weight_decay": 3e38, "warmup": 2**62, "length": 2**62}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, help="named settings, which flags override")
    for title, flags in FLAGS.items():
        group = parser.add_argument_group(title)
        for name, (kind, meaning) in flags.items():
            key = "action" if kind is SWITCH else "choices" if isinstance(kind, tuple) else "type"
            usual = "" if DEFAULTS[name] is None else f" (default: {DEFAULTS[name]})"
            group.add_argument(flag_of(name), help=meaning + usual, **{key: kind})


def _given(options: argparse.Namespace, base: dict[str, Any]) -> dict[str, Any]:
    flags = {
        name: value for name in DEFAULTS if (value := getattr(options, name, None)) is not None
    }
    for name in (name for name, most in LARGEST.items() if flags.get(name, 0) > most):
        raise UsageError(
            f"{flag_of(name)} is {flags[name]}, and can be {LARGEST[name]:.3g} at most"
        )
    if set(LENGTHS) <= set(flags):
        raise UsageError("give --steps or --epochs, and not both")
    if set(LENGTHS) & set(flags):
        flags = dict.fromkeys(LENGTHS) | flags
    return base | flags


def new_settings(options: argparse.Namespace) -> tuple[Architecture, Recipe]:
    a, recipe = recipes.settings_from(_given(options, PRESETS.get(options.preset, {})))
    allowed = CHOICES_OF_ACTIVATION.get(a.model, ())
    if a.activation is not None and a.activation not in allowed:
        takes = ", ".join(allowed) or "none"
        raise UsageError(f"--activation is {a.activation}, and --model {a.model} takes {takes}")
    if a.layers == 0 and a.model not in ("window", "sum", "ngram"):
        raise UsageError(f"--layers is 0, and --model {a.model} needs one")
    if a.model == "transformer" and a.hidden % (2 * a.heads):
        raise UsageError(
            f"--hidden is {a.hidden}, and must be a multiple of twice --heads, {a.heads}"
        )
    if a.model == "slstm" and a.hidden % a.heads:
        raise UsageError(f"--hidden is {a.hidden}, and must be a multiple of --heads, {a.heads}")
    if recipe.vocab_size is not None and recipe.vocab_size < 3:
        raise UsageError(f"--vocab-size is {recipe.vocab_size}, and <eos> and <unk> alone take 2")
    return a, recipe


def _changed_from(
    saved: dict[str, Any], options: argparse.Namespace, folder: Path, free: set[str]
) -> tuple[Architecture, Recipe]:
    preset = {n: v for n, v in PRESETS.get(options.preset, {}).items() if n not in LENGTHS}
    wanted = _given(options, saved | preset)
    for name in (name for name in saved if name not in free and wanted[name] != saved[name]):
        raise UsageError(
            f"{flag_of(name)} is {wanted[name]}, and the run in {folder} has {saved[name]}"
        )
    return recipes.settings_from(wanted)


def resumed_recipe(options: argparse.Namespace, checkpoint: Checkpoint) -> Recipe:
    """A resumed run may be made longer, and is otherwise the same."""
    saved = asdict(checkpoint.architecture) | asdict(checkpoint.recipe)
    return _changed_from(saved, options, options.out, {*LENGTHS})[1]


def fine_tuning_settings(
    options: argparse.Namespace, checkpoint: Checkpoint
) -> tuple[Architecture, Recipe]:
    """It keeps the model's shape and tokens, and takes the rest as defaults, but for the length."""
    if checkpoint.architecture.model == "ngram":
        raise UsageError(f"--fine-tune needs a neural model, and {options.fine_tune} holds n-grams")
    saved = asdict(checkpoint.architecture) | asdict(checkpoint.recipe) | dict.fromkeys(LENGTHS)
    free = saved.keys() - {*FLAGS["text"], *FLAGS["model"]} | {"dropout"}
    return _changed_from(saved, options, options.fine_tune, free)
