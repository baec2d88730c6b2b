"""A whole run: building the model, training it, and saving as it goes."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from nlm.models import ngram
from nlm.models.architecture import Architecture
from nlm.models.language import LanguageModel
from nlm.system.memory import require
from nlm.text.corpus import Corpus
from nlm.training import evaluation
from nlm.training.checkpoint import PLOT, Checkpoint, save_checkpoint
from nlm.training.plot import save_loss_plot
from nlm.training.recipe import Recipe
from nlm.training.trainer import Trainer

READ_EVERY = 20  # steps
BYTES_FOR_A_PARAMETER = 24  # itself, its gradient, two moments, and the copy that is saved
ACTIVATIONS = 40  # values that a layer keeps for each token and hidden unit, at the most


def require_room(a: Architecture, recipe: Recipe, corpus: Corpus, device: torch.device) -> None:
    V, N = len(corpus.vocabulary.tokens), len(corpus.train)
    if a.model == "ngram":
        needed = N * (ngram.BYTES_TO_COUNT + ngram.BYTES_IN_AN_ORDER * a.order)
        return require(f"--order {a.order} on {N:,} tokens", needed, torch.device("cpu"))

    def parameters(layers: int, depth: int) -> int:
        with torch.device("meta"):
            model = LanguageModel(replace(a, layers=layers, multi_token=depth), V)
        return sum(parameter.numel() for parameter in model.parameters())

    widest = max(a.hidden, a.features)
    count = widest * (V + widest + a.window)
    traces_too_much = a.model == "slstm" and a.hidden > 2**17  # on real rows of that width
    # Beyond this size, even a meta tensor's overflows.
    if widest * widest * a.window < 2**50 and not traces_too_much:
        few, depth = min(a.layers, 2), min(a.multi_token, 1)
        count = parameters(few, depth)
        count += (a.layers - few) * (parameters(3, depth) - parameters(2, depth))
        count += (a.multi_token - depth) * 2 * a.features**2
    tokens = min(recipe.batch * recipe.length, N)
    each = ACTIVATIONS * widest * (a.layers + a.multi_token + 1)
    if a.model == "transformer":
        each += 3 * a.heads * a.layers * (min(recipe.length, N) + min(a.window, N))
    else:
        each += 2 * a.window * widest * max(a.layers, 1)
    what = f"a model of {count:,} parameters, on {tokens:,} tokens a step,"
    require(what, BYTES_FOR_A_PARAMETER * count + 4 * tokens * each, device)


def new_model(a: Architecture, recipe: Recipe, corpus: Corpus) -> evaluation.Model:
    V = len(corpus.vocabulary.tokens)
    if a.model == "ngram":
        return ngram.NGramModel(a, ngram.count(a, corpus.train, V))
    torch.manual_seed(recipe.seed % 2**64)
    model = LanguageModel(a, V)
    if recipe.init is not None:
        for parameter in model.parameters():
            nn.init.uniform_(parameter, -recipe.init, recipe.init)
    elif model.head.bias is not None:
        # Starting from the tokens' frequencies saves the steps that would only learn those.
        model.head.bias.detach().copy_(evaluation.unigram_log_probabilities(corpus.train, V))
    return model


def train(
    trainer: Trainer, checkpoint: Checkpoint, corpus: Corpus, folder: Path | None, every: int
) -> Iterator[float]:
    """Yields the recent training loss. Rank 0 validates at the end, and after each epoch of a run
    that is saved or counts in epochs."""
    model, recipe, per_epoch = trainer.model, trainer.recipe, len(trainer.batches)
    assert isinstance(model, LanguageModel)
    # A tiny text has an epoch every few steps.
    stride = per_epoch * max(trainer.steps // per_epoch // 20, 1)
    while trainer.done < trainer.steps:
        trainer.step()
        done = trainer.done
        validates = done == trainer.steps or (done % stride == 0 and bool(folder or recipe.epochs))
        saves = folder is not None and (validates or done % every == 0)
        if not (validates or saves or done % READ_EVERY == 0):
            continue
        loss = trainer.read_losses()
        if validates and trainer.rank == 0:
            held_out = evaluation.mean_loss(model, recipe, corpus.held_out)
            if not held_out < evaluation.LARGEST_LOSS:
                raise trainer.diverged(held_out)
            checkpoint.validation.append((done, held_out))
        if saves and folder is not None:
            checkpoint.hold(model, trainer.tensors())
            if trainer.rank == 0:
                save_checkpoint(folder, checkpoint)
                save_loss_plot(folder / PLOT, trainer.losses, checkpoint.validation)
        yield loss
