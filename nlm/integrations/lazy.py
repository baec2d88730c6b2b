"""What a model holds in place of its logits. Any use that cannot be put off builds them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm import torch_private
from nlm.integrations.heads import Pending

# These are known without the values.
FACTS = {"shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse"}
FACTS |= {"size", "dim", "numel", "is_floating_point", "is_complex", "__len__", "__hash__"}
FACTS |= {"requires_grad", "grad_fn", "is_leaf", "_base", "is_nested"}


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name == "__get__" else name


class LazyLogits(Tensor):
    pending: Pending
    built: Tensor | None
    seen: int | None  # the version of the head's input

    @staticmethod
    def of(pending: Pending) -> Tensor:
        head = pending.source.head
        plain = [p for p in head.parameters() if type(p) is torch.nn.Parameter]
        with torch.set_grad_enabled(pending.grad):
            return _Link.apply(pending, pending.hidden, *plain)

    def made(self, why: str) -> Tensor:
        if self.built is None:
            if self.seen is not None and self.seen != torch_private.version_of(self.pending.hidden):
                raise RuntimeError("the logits were not built, and the head's input has changed")
            with torch.inference_mode(self.seen is None):
                self.built = self.pending.build(why)
        return self.built

    def _stays_lazy(self, name: str, args: tuple, kwargs: dict) -> Pending | None:
        pending = self.pending
        if self.built is not None:
            return None
        if pending.source.active:
            step = pending.step_of(name, args, kwargs)
            return step and pending.then(step)
        # Accelerate widens a model's outputs, and DDP clones them inside an autograd.Function.
        if name == "float" and pending.dtype.itemsize == 2:
            return pending.then(("to", torch.float32))
        return pending if name == "clone" and torch_private.in_function_forward() else None

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs, first = _name_of(function), kwargs or {}, args[0] if args else None
        if isinstance(first, LazyLogits):
            hooked = name == "register_hook" and _is_fsdps(args[1])
            if hooked or (name in FACTS and (first.built is None or name == "__hash__")):
                with torch_private.without_subclass_overrides():
                    return function(*args, **kwargs)
            if later := first._stays_lazy(name, args[1:], kwargs):
                return LazyLogits.of(later)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        why = f"the model applies {_name_of(function)} to its logits"
        args, kwargs = torch_private.tree_map_only(
            LazyLogits, lambda lazy: lazy.made(why), (args, kwargs or {})
        )
        return function(*args, **kwargs or {})


def _is_fsdps(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


class _Link(torch.autograd.Function):
    """Another `autograd.Function` takes its arguments' gradients past `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, pending: Pending, *sources: Tensor) -> Tensor:
        ctx.pending, ctx.sources = pending, sources
        ctx.set_materialize_grads(False)
        lazy = torch_private.make_wrapper_subclass(
            LazyLogits, pending.shape, dtype=pending.dtype, device=pending.device
        )
        lazy.pending, lazy.built = pending, None
        lazy.seen = (
            None if pending.hidden.is_inference() else torch_private.version_of(pending.hidden)
        )
        return lazy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * (1 + len(ctx.sources))
        # A detached input, or a tied weight's gradient would also come by way of the embedding.
        pending = ctx.pending.then(("to", ctx.pending.dtype))
        pending.hidden = pending.hidden.detach().requires_grad_()
        sources = [pending.hidden, *ctx.sources[1:]]
        wanted = [each for each in sources if each.requires_grad]
        found = iter(torch.autograd.grad(pending.build(""), wanted, upstream))
        return None, *(next(found) if each.requires_grad else None for each in sources)


class TracedLogits:
    """The same under `torch.compile`, which cannot trace that subclass."""

    def __init__(self, pending: Pending) -> None:
        self.pending, self.built = pending, None
        self.shape, self.dtype, self.device = pending.shape, pending.dtype, pending.device

    def made(self, why: str) -> Tensor:
        if self.built is None:
            self.built = self.pending.build(why)  # type: ignore[assignment]
        return self.built  # type: ignore[return-value]

    def _apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        step = self.pending.step_of(name, args, kwargs) if self.built is None else None
        if step is not None:
            return TracedLogits(self.pending.then(step))
        return getattr(self.made(f"the model applies {name} to its logits"), name)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self._apply(name, *args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0]._apply("tanh")
        why = "the model passes its logits to a function"
        args, kwargs = torch_private.tree_map_only(
            TracedLogits, lambda lazy: lazy.made(why), (args, kwargs or {})
        )
        return function(*args, **kwargs or {})


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._apply(name, *args)


for _name in ("mul", "rmul", "truediv", "add", "radd", "sub", "rsub", "neg", "getitem", "setitem"):
    setattr(TracedLogits, f"__{_name}__", _operator(f"__{_name}__"))


def stand_in(pending: Pending) -> Any:
    return TracedLogits(pending) if torch.compiler.is_compiling() else LazyLogits.of(pending)


def unbuilt(logits: Any) -> Pending | None:
    """The record behind `logits`, if they can still be fused."""
    if isinstance(logits, LazyLogits | TracedLogits) and logits.built is None:
        return logits.pending if logits.pending.options() is not None else None
    return None
