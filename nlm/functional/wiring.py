"""How an op joins autograd, autocast and `torch.compile`."""

import functools
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from nlm import torch_private
from nlm.functional.exporting import refuse_onnx

R = TypeVar("R")
_flop_formulas: dict[Any, Callable] = {}


def traced() -> bool:
    """Whether something is recording ops, and would miss a kernel that is launched directly."""
    return torch.compiler.is_compiling() or torch_private.count_dispatch_modes() > 0


def op_scope(name: str, operand: Tensor | None = None) -> AbstractContextManager:
    """The profiler's range `nlm::name`, in which autocast is off for the device of `operand`."""
    scope: AbstractContextManager = nullcontext()
    if operand is not None and autocast_dtype(operand) is not None:
        scope = torch.autocast(operand.device.type, enabled=False)
    if torch.compiler.is_compiling() or not torch_private.profiling():  # or `emit_nvtx`
        return scope
    return _profiled(name, scope)


@contextmanager
def _profiled(name: str, scope: AbstractContextManager) -> Iterator[None]:
    with torch.profiler.record_function(f"nlm::{name}"), scope:
        yield


def register_op(
    name: str, function: Callable[..., R], fake: Callable, flops: Callable | None, **options: Any
) -> Callable[..., R]:
    """`torch.ops.nlm.<name>`. Given its arguments, `fake` gives tensors like its results, and
    `flops` the count for `FlopCounterMode`."""

    @functools.wraps(function)
    def body(*args: Any) -> R:
        torch_private.add_flop_formulas(_flop_formulas)  # for counters around compiled code
        return function(*args)

    def shapes(*args: Any) -> R:
        refuse_onnx(name)
        return fake(*args)

    op = torch.library.custom_op(f"nlm::{name}", body, mutates_args=(), **options)
    op.register_fake(shapes)
    if flops is not None:
        _flop_formulas[getattr(torch.ops.nlm, name)] = lambda *args, out_val: flops(*args)

    def call(*args: Any) -> R:
        if not torch.compiler.is_compiling():
            torch_private.add_flop_formulas(_flop_formulas)
        return op(*args)

    return call


def custom_op(
    fake: Callable, flops: Callable | None = None
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Make a function one op to tracers, with `register_op`.

    Eager calls skip the dispatcher, which costs as much as a whole small step. The function's
    first argument is a tensor, and it runs in an `op_scope`.
    """

    def register(function: Callable[..., R]) -> Callable[..., R]:
        @functools.wraps(function)
        def body(*args: Any) -> R:
            with op_scope(function.__name__, args[0]):
                return function(*args)

        op = register_op(function.__name__, body, fake, flops)

        def call(*args: Any) -> R:
            if traced():
                return op(*args)
            with op_scope(function.__name__, args[0]):
                return function(*args)

        return call

    return register


def schema_of(record: Any) -> str:
    """The fields of a NamedTuple, which all have defaults, as the arguments of a registered op."""
    names: dict[Any, str] = {float: "float", int: "SymInt", bool: "bool", str: "str"}
    names |= {kind | None: f"{name}?" for kind, name in names.items()}
    kinds, defaults = typing.get_type_hints(record), record._field_defaults
    fields = (f"{names[kinds[field]]} {field}={default!r}" for field, default in defaults.items())
    return ", ".join(fields).replace("'", '"')


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    # `device.type` formats a string, which shows in the time of a small step.
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    active = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if active else None


def shared_cast(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """`parameter.to(dtype)`. Autocast casts a parameter once in a region, and this is that copy.

    Its cache has no interface, but a product with no rows saves the copy for backward.
    """
    if parameter.dtype == dtype:
        return parameter
    if traced() or autocast_dtype(parameter) != dtype or parameter.is_inference():
        return parameter.to(dtype)
    if not (parameter.requires_grad and parameter.is_leaf and parameter.dim() == 2):
        return parameter.to(dtype)
    saved: list[Tensor] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: parameter)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        torch.mm(parameter.new_empty(0, len(parameter), dtype=dtype, requires_grad=True), parameter)
    cast = max(saved, key=Tensor.numel)
    saved.clear()  # the product's node holds the hook, and so the list
    return (
        cast if cast.requires_grad and cast.numel() else parameter.to(dtype)
    )  # or it was cached under no_grad


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, in which nothing may wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def wants_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def needs_autograd(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a call has to go through its `autograd.Function`, which `jit.trace` also records."""
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return wanted or torch.jit.is_tracing()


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


def _is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` or `is_grads_batched` has hidden an axis of it, and with that its memory."""
    try:
        tensor.untyped_storage()
    except NotImplementedError:
        return True
    return False


def saved_tensors(ctx: Any, op: str, way_out: str, *upstream: Tensor) -> list[Any]:
    """Call first in a backward. It refuses what would otherwise give wrong gradients, and sets
    `ctx.kernels` to the backend that made the tensors."""
    if torch.is_grad_enabled():  # `once_differentiable` would let a gradient penalty pass
        raise RuntimeError(f"{op} does not support double backward (create_graph=True); {way_out}")
    if not torch.compiler.is_compiling() and any(map(_is_batched, upstream)):
        raise RuntimeError(f"{op} does not support batched gradients (vectorize=True); {way_out}")
    made_by, *tensors = ctx.saved_tensors
    if made_by is not None and not traced():
        ctx.kernels = made_by.item()
    return tensors


def is_last_backward() -> bool:
    """Whether the running backward is its graph's last, so that it may overwrite what it saved."""
    return not traced() and not torch_private.backward_retains_graph()


def spread(values: list[Tensor], wanted: Iterable[bool]) -> list[Tensor | None]:
    """An op returns only the gradients that are wanted. Put None back for the others."""
    remaining = list(values)
    return [remaining.pop(0) if want else None for want in wanted]


def empty_gradients(operands: Iterable[Any], wanted: Iterable[bool]) -> list[Tensor]:
    return [
        torch.empty(operand.shape, dtype=operand.dtype, device=operand.device)
        for operand, want in zip(operands, wanted, strict=True)
        if want
    ]
