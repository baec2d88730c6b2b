"""One call of a head's forward: whether it can defer its logits, and leaving a compiled graph."""

import functools
import inspect
import threading
from collections.abc import Callable
from types import MethodDescriptorType
from typing import Any

import torch
from torch import Tensor, nn

from nlm import torch_private
from nlm.deferred.linear import Caller
from nlm.deferred.products import Products, product
from nlm.deferred.settings import ModelCall, Settings
from nlm.deferred.tensor import Deferred
from nlm.functional.exporting import is_exporting

NOT_IN_THIS_TORCH = "this release of torch lacks a name that deferring them needs"
BREAK_THE_GRAPH = "convert it with graph_break=True, and compile it without fullgraph=True"
NO_PRODUCT = "its head makes them by no F.linear or matmul that nlm can see; it may be quantised"


class _Thread(threading.local):
    in_head = False  # a head may call another, as an adapter does its base layer


_thread = _Thread()


def may_break_graph() -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return not torch.compiler.is_compiling()
    import nlm.functional.while_tracing as while_tracing

    return while_tracing.may_break_graph()


@torch_private.disable_compiler
def uncompiled(function: Callable, *args: Any) -> Any:
    """The compiler ends its graph here, and traces nothing that `function` calls."""
    return function(*args)


@functools.cache
def _give_logits_python_methods() -> None:
    """In `z.view(-1, z.size(-1))` the graph breaks while `z.view` is on the stack. The compiler
    knows a built-in method by its identity, and would compile the rest again at every step."""

    def in_python(method: Callable) -> Callable:
        return torch_private.disable_compiler(lambda *args, **kwargs: method(*args, **kwargs))

    for name, method in inspect.getmembers(Deferred):
        if isinstance(method, MethodDescriptorType) and not name.startswith("_"):
            setattr(Deferred, name, in_python(method))


def call_head(head: Any, forward: Callable, args: tuple, kwargs: dict) -> Any:
    """The forward of a head that defers in every call."""
    settings = head._nlm
    given = (head, forward, settings, None, torch_private.is_under_fsdp(head), args, kwargs)
    if settings.graph_break and may_break_graph():
        return uncompiled(run_head, *given)
    return run_head(*given)


def _why_not() -> str | None:
    if not torch_private.CAN_DEFER:
        return NOT_IN_THIS_TORCH
    if torch.compiler.is_compiling():
        return f"its head is under torch.compile; {BREAK_THE_GRAPH}"
    if torch_private.transforming() or torch_private.is_recording():
        return "its head is being traced or transformed"
    return None


def run_head(
    head: nn.Module,
    forward: Callable,
    settings: Settings,
    model_call: ModelCall | None,
    copies: bool,
    args: tuple,
    kwargs: dict,
) -> Any:
    """`forward(head, ...)`, with its product onto the vocabulary deferred."""
    x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
    if is_exporting() or x is None:  # torch.fx gives a proxy
        return forward(head, *args, **kwargs)
    if not torch.compiler.is_compiling() and _thread.in_head:
        return forward(head, *args, **kwargs)
    caller = Caller(settings, model_call, head.training and torch.is_grad_enabled(), copies)
    if cause := _why_not():
        # The recorder of a compiled Hugging Face model calls its head with no rows.
        if x.numel() and (torch_private.CAN_DEFER or settings.strict):  # or the import has warned
            caller.report(cause)
        elif model_call is not None:
            model_call.used = True
        return forward(head, *args, **kwargs)
    if settings.graph_break:
        _give_logits_python_methods()
    if forward is nn.Linear.forward:
        return product(caller, x, head.weight, head.bias)
    _thread.in_head = True
    try:
        with Products(head, caller) as products:
            output = forward(head, *args, **kwargs)
    finally:
        _thread.in_head = False
    if products.first is None:
        caller.report(NO_PRODUCT)
    return products.joined(output)
