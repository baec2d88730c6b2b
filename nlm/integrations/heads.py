"""Finding a model's output layer, and deferring its logits for the length of one call."""

import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from nlm import torch_private
from nlm.deferred.linear import deferred_linear
from nlm.deferred.settings import ModelCall, Settings
from nlm.layers.deferred import DeferredLinear

LEAST_VOCABULARY = 1000  # for a layer to look like a head where no embedding has its size


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forwards: dict[nn.Module, Callable] = {}  # of the heads that this thread defers


_thread = _Thread()
_open_calls: Counter[nn.Module] = Counter()  # on each head, in all threads
_lock = threading.Lock()


def _forward(head: nn.Module, input: Tensor) -> Tensor:
    """It stands in for the head's own while any thread defers that head."""
    return _thread.forwards.get(head, type(head).forward)(head, input)


def _is_replaced(head: nn.Module) -> bool:
    forward = vars(head).get("forward")
    theirs = forward is not None and getattr(forward, "func", None) is not _forward
    return theirs or torch_private.call_override(head) is not None


def is_linear(module: Any) -> bool:
    return type(module).forward in (nn.Linear.forward, DeferredLinear.forward)


def linears_of(head: nn.Module) -> list[nn.Module]:
    """The head itself, or what FSDP1 or PEFT's `modules_to_save` calls in its place."""
    wraps = type(head).__name__ in ("FullyShardedDataParallel", "ModulesToSaveWrapper")
    return [each for each in (head.modules() if wraps else [head]) if is_linear(each)]


def why_not(head: nn.Module) -> str | None:
    """Why the head may compute something else than x Wᵀ + b."""
    if not (linears := linears_of(head)):
        kind = type(head)
        return f"its head is a {kind.__module__}.{kind.__name__}, and no plain nn.Linear"
    if any(_is_replaced(each) for each in linears):
        return "its head's forward has been replaced"
    return None


def likely_heads(model: nn.Module) -> list[str]:
    """The names of linear layers that are as wide as the model's largest embedding is long."""
    sizes = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    widths = {name: m.out_features for name, m in model.named_modules() if type(m) is nn.Linear}
    named = [name for name, width in widths.items() if width == max(sizes, default=None)]
    return named or [name for name in list(widths)[-1:] if widths[name] >= LEAST_VOCABULARY]


def is_deferring(head: nn.Module) -> bool:
    """Whether an outer call in this thread has put `deferring` on it already."""
    return any(each in _thread.forwards for each in linears_of(head))


def _is_freed_early(model: nn.Module, head: nn.Module) -> bool:
    """FSDP frees a unit's weights when its forward ends, which for `model` is after the loss."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not torch_private.is_under_fsdp(head):
        return False
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    units = (each for each in model.modules() if isinstance(each, kinds) and each is not model)
    return any(head in unit.modules() for unit in units)


@contextmanager
def deferring(model: Any, settings: Settings, call: ModelCall) -> Iterator[None]:
    """The head's class stays as it is, and it is called as ever, with its hooks. Other threads
    get its usual logits meanwhile."""
    linears, outer = linears_of(model.get_output_embeddings()), _thread.forwards
    options: dict[str, Any] = {"settings": settings, "model_call": call}
    _thread.forwards = outer | {
        each: functools.partial(deferred_linear, **options, copies=_is_freed_early(model, each))
        for each in linears
    }
    with _lock:
        _open_calls.update(linears)
        for each in linears:
            each.forward = functools.partial(_forward, each)
    try:
        yield
    finally:
        call.open, _thread.forwards = False, outer
        with _lock:
            for each in linears:
                _open_calls[each] -= 1
                if not _open_calls[each]:
                    del _open_calls[each], each.forward
