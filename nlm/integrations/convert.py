"""`nlm.convert`."""

import functools
import logging
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from nlm.functional.head.arguments import budget_in_bytes
from nlm.integrations import causal
from nlm.layers.cells import GRUCell, LSTMCell, RNNCell
from nlm.layers.recurrent import GRU, LSTM, RNN

OURS: dict[type[nn.Module], type[nn.Module]] = {nn.RNN: RNN, nn.GRU: GRU, nn.LSTM: LSTM}
OURS |= {nn.RNNCell: RNNCell, nn.GRUCell: GRUCell, nn.LSTMCell: LSTMCell}

M = TypeVar("M", bound=nn.Module)
log = logging.getLogger("nlm")


def convert(model: M, *, memory_budget: int | str | None = None, strict: bool = False) -> M:
    """Move `model` to nlm's layers, in place, and return it.

    torch.nn's recurrent layers and cells become nlm's. A Hugging Face causal language model
    computes its loss with `linear_cross_entropy`, within `memory_budget`. Modules stay the same
    objects, with their parameters, hooks and mode.

    The "nlm" logger tells what was changed, and warns of what was left. With `strict`, anything
    that would be left raises `ValueError` and nothing is changed, and a training step that is not
    fused raises `RuntimeError`.

    >>> type(convert(nn.Sequential(nn.LSTM(8, 32)))[0])
    <class 'nlm.layers.recurrent.LSTM'>
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, and must be a torch.nn.Module")
    budget = budget_in_bytes(memory_budget)
    changes: dict[str, Callable[[], None]] = {}
    left = []
    for path, module in model.named_modules():
        name = f"{path or 'the model'} ({type(module).__name__})"
        if issubclass(type(module), tuple(OURS)):
            why, change = _why_not(module), functools.partial(_swap, module)
        elif causal.has_head(module):
            why = causal.why_not(module)
            change = functools.partial(causal.fuse, module, budget, strict)
        else:
            continue
        if why:
            left.append(f"{name}: {why}")
        else:
            changes[name] = change
    if left and strict:
        raise ValueError(f"nlm cannot convert {'; or '.join(left)}")
    for name, each in changes.items():
        each()
        log.info("nlm converted %s", name)
    for text in left:
        log.warning("nlm left %s", text)
    if not (changes or left):
        log.info("nlm found nothing to convert in %s", type(model).__name__)
    return model


def _why_not(module: nn.Module) -> str | None:
    if type(module) not in OURS:
        return "it is a subclass; if a parametrization or FSDP made it one, convert before that"
    if "forward" in vars(module):
        return "its forward has been replaced"
    return None


def _swap(module: nn.Module) -> None:
    """Ours have torch.nn's attributes, so a new class is nearly all that it takes."""
    if isinstance(module, nn.RNNBase):
        cell = module.mode.removeprefix("RNN_").lower()
        vars(module).update(cell=cell, layer_norm=False, zoneout=0.0, weight_dropout=0.0)
    module.__class__ = OURS[type(module)]
