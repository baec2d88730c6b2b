"""Making a head of any class defer its logits in every call."""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils import parametrize

from nlm.deferred.head import call_head
from nlm.deferred.settings import Settings
from nlm.functional.exporting import NotScriptable
from nlm.layers.deferred import DeferredLinear


def is_named(head: nn.Module) -> bool:
    return isinstance(head, DeferredLinear) or hasattr(type(head), "_nlm")


def set_class(module: nn.Module, kind: type) -> None:
    """A parametrization's class stays on top, where `remove_parametrizations` looks for it."""
    if parametrize.is_parametrized(module):
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind


@functools.cache
def _deferring_class(base: Any) -> type:
    """A subclass under the same name, which runs the head's own forward."""
    if base is nn.Linear:
        return DeferredLinear

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return call_head(self, base.forward, args, kwargs)

    members = {
        "forward": functools.wraps(base.forward)(forward),
        "__reduce_ex__": lambda self, protocol: (_blank, (base,), self.__getstate__()),
        "__prepare_scriptable__": NotScriptable.__prepare_scriptable__,
        "__module__": base.__module__,
        "_nlm": Settings(),
    }
    return type(base)(base.__name__, (base,), members)


def _blank(base: type) -> object:
    _watch_adapters()
    return object.__new__(_deferring_class(base))


def defer(head: nn.Module) -> None:
    _watch_adapters()
    if not is_named(head):
        set_class(head, _deferring_class(parametrize.type_before_parametrizations(head)))


@functools.cache
def _watch_adapters() -> None:
    """PEFT puts a layer of its own around the head, and that is then the one to defer."""

    def adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        wraps = name == "base_layer" and type(parent).__module__.startswith("peft.")
        if wraps and child is not None and is_named(child):
            defer(parent)
            vars(parent)["_nlm"] = child._nlm

    register_module_module_registration_hook(adopt)
