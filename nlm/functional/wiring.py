"""How an op joins autograd, autocast and `torch.compile`."""

import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from nlm import torch_private

R = TypeVar("R")


def traced() -> bool:
    """Whether something is recording ops, and would miss a kernel that is launched directly."""
    return torch.compiler.is_compiling() or torch_private.in_dispatch_mode()


def ranged(name: str, function: Callable[..., R], *args: Any, **kwargs: Any) -> R:
    """Call `function`, under `nlm::name` if a profiler is on. That includes `emit_nvtx`."""
    if torch.compiler.is_compiling() or not torch_private.profiling():
        return function(*args, **kwargs)
    with torch.profiler.record_function(f"nlm::{name}"):
        return function(*args, **kwargs)


def opaque(fake: Callable[..., Any]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Make a function one op, `torch.ops.nlm.<name>`, to tracers. `fake` gives its results' shapes.

    Eager calls skip the dispatcher, which costs as much as a whole small step. The function's
    first argument is a tensor, and autocast is off inside.
    """

    def register(function: Callable[..., R]) -> Callable[..., R]:
        @functools.wraps(function)
        def body(*args: Any, **kwargs: Any) -> R:
            return without_autocast(args[0], function, *args, **kwargs)

        op = torch.library.custom_op(f"nlm::{function.__name__}", body, mutates_args=())
        op.register_fake(fake)

        def call(*args: Any, **kwargs: Any) -> R:
            if traced():
                return op(*args, **kwargs)
            return ranged(function.__name__, body, *args, **kwargs)

        return call

    return register


def schema_of(*records: Any) -> str:
    """The fields of NamedTuples, as the arguments of a registered op."""
    names = {Tensor: "Tensor", float: "float", int: "SymInt", bool: "bool", str: "str"}
    names |= {kind | None: f"{name}?" for kind, name in names.items()}  # type: ignore[misc]
    arguments = []
    for record in records:
        for field, kind in typing.get_type_hints(record).items():
            default = (
                f"={record._field_defaults[field]!r}" if field in record._field_defaults else ""
            )
            arguments.append(f"{names[kind]} {field}{default}".replace("'", '"'))
    return ", ".join(arguments)


def without_autocast(like: Tensor, function: Callable[..., R], *args: Any, **kwargs: Any) -> R:
    if autocast_dtype(like) is None:
        return function(*args, **kwargs)
    with torch.autocast(like.device.type, enabled=False):
        return function(*args, **kwargs)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    # `device.type` formats a string, which shows in the time of a small step.
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    active = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if active else None


def wants_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def refuse_transforms(op: str, way_out: str) -> None:
    """Forward-mode AD through an opaque op would give zeros, not an error."""
    if torch_private.transforming():
        raise RuntimeError(f"{op} does not support torch.func or forward-mode AD; {way_out}")


def save_for_backward(ctx: Any, kernels: bool, *tensors: Tensor | None) -> None:
    """Activation checkpointing makes these again, perhaps on another backend, which saves other
    values in the same shapes. So the backend is saved among them."""
    ctx.kernels = kernels
    made_by = None if torch.compiler.is_compiling() else torch.full((), kernels, device="cpu")
    ctx.save_for_backward(made_by, *tensors)


def saved_tensors(ctx: Any, op: str, way_out: str, *upstream: Tensor) -> list[Any]:
    """Call first in a backward. It refuses what would otherwise give wrong gradients, and sets
    `ctx.kernels` to the backend that made the tensors."""
    if torch.is_grad_enabled():  # `once_differentiable` would let a gradient penalty pass
        raise RuntimeError(f"{op} does not support double backward (create_graph=True); {way_out}")
    if not torch.compiler.is_compiling() and any(map(torch_private.is_batched, upstream)):
        raise RuntimeError(f"{op} does not support batched gradients (vectorize=True); {way_out}")
    made_by, *tensors = ctx.saved_tensors
    if made_by is not None and not traced():
        ctx.kernels = made_by.item()
    return tensors


def is_last_backward() -> bool:
    """Whether the running backward is its graph's last, so that it may overwrite what it saved."""
    return not traced() and not torch_private.backward_retains_graph()


def spread(values: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
    """An op returns only the gradients that are wanted. Put None back for the others."""
    return [values[sum(wanted[:place])] if want else None for place, want in enumerate(wanted)]
