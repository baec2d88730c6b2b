"""A copy of a function that keeps the numbers it reads from outside as they are now.

A kernel has those numbers compiled in. The fallback calls the function at every step, and would
follow a global, a closure or an attribute that changed. So both are made from this copy.
"""

import abc
import copy
import functools
import pickle
import sys
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}  # whose code is taken to be constant
PLAIN_METACLASSES = (type, abc.ABCMeta, type(torch.autograd.Function))


def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it may read."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


class Snapshot:
    """`held` collects the tensors that it met, other than those that are just a number."""

    def __init__(self) -> None:
        self.held: list[Tensor] = []
        self._copies: dict[Any, tuple[Any, Any]] = {}  # with the originals, so no id is used again

    def of(self, value: Any, names: frozenset[str] = frozenset()) -> Any:
        """`names` are those of the code that reads `value`, which say what a module is asked."""
        key = (id(value), names) if isinstance(value, ModuleType) else id(value)
        if key in self._copies:
            return self._copies[key][1]
        of = functools.partial(self.of, names=names)

        def remember(made: Any) -> Any:
            """Before its parts are copied, since they may lead back to it."""
            self._copies[key] = (value, made)
            return made

        if isinstance(value, Tensor):
            if value.dim() == 0 and not (value.requires_grad or value.is_meta):
                return value.to("cpu", copy=True)
            self.held.append(value)
            return value
        if isinstance(value, ModuleType):
            if _is_library(value.__name__):
                return value
            made = remember(ModuleType(value.__name__))
            vars(made).update(vars(value))
            vars(made).update({name: of(vars(value)[name]) for name in names & vars(value).keys()})
            return made
        if isinstance(value, FunctionType):
            return value if _is_library(value.__module__) else self._function(value, remember)
        if isinstance(value, type):
            return self._class(value, remember)
        if isinstance(value, MethodType):
            return MethodType(of(value.__func__), of(value.__self__))
        if isinstance(value, staticmethod | classmethod):
            return type(value)(of(value.__func__))
        if isinstance(value, property):
            return property(of(value.fget), value.fset, value.fdel)
        if isinstance(value, functools.partial):
            return functools.partial(of(value.func), *of(value.args), **of(value.keywords))
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(value, "_make", tuple)(map(of, value))
        return self._instance(value, remember, of)

    def _function(self, function: FunctionType, remember: Any) -> FunctionType:
        code, theirs = function.__code__, function.__globals__
        names, cells = _names_in(code), tuple(CellType() for _ in code.co_freevars)
        scope = {name: theirs[name] for name in theirs if name.startswith("__")}
        made = remember(FunctionType(code, scope, function.__name__, closure=cells))
        scope |= {name: self.of(theirs[name], names) for name in names & theirs.keys()}
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            if original != CellType():  # or its variable has no value yet
                cell.cell_contents = self.of(original.cell_contents, names)
        made.__defaults__ = self.of(function.__defaults__, names)
        made.__kwdefaults__ = self.of(function.__kwdefaults__, names)
        vars(made).update(self.of(vars(function), names))
        return made

    def _class(self, kind: type, remember: Any) -> type:
        """A class like it, and no subclass, whose `super()` would lead to the original."""
        special = type(kind) not in PLAIN_METACLASSES or "__slots__" in vars(kind)
        watched = any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1])
        if special or watched or _is_library(kind.__module__):
            return kind
        made = remember(type(kind)(kind.__name__, self.of(kind.__bases__), {}))
        for name in vars(kind).keys() - vars(made).keys():
            setattr(made, name, self.of(vars(kind)[name]))
        return made

    def _instance(self, value: Any, remember: Any, of: Any) -> Any:
        try:
            made = remember(copy.copy(value))
        except (TypeError, RuntimeError, pickle.PickleError):  # a lock, a file or compiled code
            return remember(value)
        if made is value:
            return value
        if isinstance(value, list | dict):
            for key in range(len(value)) if isinstance(value, list) else list(value):
                made[key] = of(value[key])
        if isinstance(getattr(value, "__dict__", None), dict):
            vars(made).update({name: of(each) for name, each in vars(value).items()})
            if (kind := self.of(type(value))) is not type(value):
                object.__setattr__(made, "__class__", kind)
        return made
