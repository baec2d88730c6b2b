"""Record what a call does, and do it again without the Python that decided it.

A call's checks, plan, tiles and Triton's choice of compiled code depend only on its signature:
shapes, strides, dtypes and settings. A tape holds what is left, the ATen ops and the launches, as
one flat function. Unlike a CUDA graph's, its tensors are new at every call.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nlm.torch_private import DispatchMode, binding_of

MAX_TAPES = 256
# Python may act on the values, or the shapes, that such an op gives.
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

# For each signature: its tape, or how often it has been called without one.
tapes: dict[tuple, Callable | int] = {}
suspensions: list[None] = []  # while there is one, no tape is made or used


class _Thread(threading.local):
    recorder: "Recorder | None" = None


thread = _Thread()


@contextmanager
def suspended() -> Iterator[None]:
    suspensions.append(None)
    try:
        yield
    finally:
        suspensions.pop()


def remember(signature: tuple, entry: Callable | int) -> None:
    if len(tapes) >= MAX_TAPES and signature not in tapes:
        tapes.clear()
    tapes[signature] = entry


class Rebuilt(NamedTuple):
    """An argument that holds tensors, and is made anew as `function(*arguments)`."""

    function: Callable
    arguments: tuple


class _Line(NamedTuple):
    code: str
    variables: set[str]
    views: set[str] | None  # what it makes, if it has no other effect


def _is_whole_view(view: Any, base: Tensor) -> bool:
    return (
        isinstance(view, Tensor)
        and view.dtype == base.dtype
        and (
            (view.shape, view.stride(), view.data_ptr())
            == (base.shape, base.stride(), base.data_ptr())
        )
    )


def _reads_values(op: Any, args: tuple) -> bool:
    if op is torch.ops.aten.index.Tensor:  # only a mask's values decide a shape
        return any(index is not None and index.itemsize == 1 for index in args[1])
    return bool(READS_VALUES & set(op.tags))


class Recorder(DispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.names, self.numbers = WeakIdKeyDictionary(), itertools.count()
        self.constants: dict[str, Any] = {}
        self.lines: list[_Line] = []
        self.shared: set[str] = set()  # names that stand for several tensors
        self.launches, self.faithful, self.paused = 0, True, False
        self.parameters = [self._name(tensor) for tensor in inputs]

    def _name(self, tensor: Tensor) -> str:
        self.names[tensor] = name = f"t{next(self.numbers)}"
        return name

    def _constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def _code(self, value: Any, used: set[str], pointers: bool = False) -> str:
        """An expression for `value`, whose variables are added to `used`."""
        if isinstance(value, Tensor):
            self.faithful &= value in self.names  # or it comes from outside the call
            used.add(name := self.names.get(value, "None"))
            return f"{name}.data_ptr()" if pointers else name
        if isinstance(value, Rebuilt):
            return f"{self._constant(value.function)}(*{self._code(value.arguments, used)})"
        if isinstance(value, list | tuple):
            own: set[str] = set()
            items = "".join(f"{self._code(item, own, pointers)}, " for item in value)
            used |= own
            if isinstance(value, list):
                return f"[{items}]"
            if own:
                named = hasattr(value, "_fields") and not pointers
                return f"{self._constant(type(value)) if named else ''}({items})"
        return self._constant(value)

    def add(
        self,
        function: Callable,
        args: tuple,
        kwargs: dict,
        result: Any,
        pointers: bool = False,
        view: bool = False,
    ) -> None:
        made: set[str] = set()
        used: set[str] = set()
        arguments = [self._code(each, used, pointers) for each in args]
        arguments += [f"{name}={self._code(each, used)}" for name, each in kwargs.items()]
        code = f"{self._constant(function)}({', '.join(arguments)})"
        if result is not None:
            results = [result] if isinstance(result, Tensor) else list(result)
            names = [self._name(each) if isinstance(each, Tensor) else "_" for each in results]
            code = f"{names[0] if isinstance(result, Tensor) else str(names)} = {code}"
            code, made = code.replace("'", ""), set(names) - {"_"}
        self.lines.append(_Line(code, used | made, made if view else None))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.paused:
            return result
        if op.is_view and args[0] in self.names and _is_whole_view(result, args[0]):
            self.names[result] = self.names[args[0]]
            self.shared.add(self.names[result])
            return result
        tensors = result is None or isinstance(result, Tensor | list | tuple)
        reshapes_shared = (
            torch.Tag.inplace_view in op.tags and self.names.get(args[0]) in self.shared
        )
        self.faithful &= tensors and not (_reads_values(op, args) or reshapes_shared)
        self.add(binding_of(op), args, kwargs or {}, result if tensors else None, view=op.is_view)
        return result

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Around a launch, inside which Triton's interpreter calls ATen."""
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    def tape(self, result: Any) -> Callable | None:
        """A function of the input tensors, or None if the call cannot be repeated so."""
        needed: set[str] = set()
        body = [f"return {self._code(result, needed)}"]
        if not (self.faithful and self.launches):
            return None
        for code, variables, views in reversed(self.lines):
            if views is not None and not views & needed:
                continue
            if last := variables - needed:  # each tensor is freed after its last use
                body.append(f"del {', '.join(sorted(last))}")
            body.append(code)
            needed |= variables
        source = "\n    ".join([f"def tape({', '.join(self.parameters)}):", *reversed(body)])
        exec(source, self.constants)  # every value is a constant, so no caller's text is in it
        return self.constants.pop("tape")
