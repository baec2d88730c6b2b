"""The tensor subclass. Any op that is not known here builds the values, and runs on those."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm import torch_private
from nlm.common.pytree import tree_leaves, tree_map_only
from nlm.deferred import fused, gradients, steps
from nlm.deferred.call import StaleError
from nlm.deferred.storage import Layout, Logits, Wrapper, gradient_of, meta_of, rows_of, values_of
from nlm.functional.wiring import autocast_dtype, op_scope, wants_gradient

FACTS = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad", "__hash__"}
# These read memory past the dispatcher, and the second group may also write to it.
READS = {"tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
LENDS = {"numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "apply_", "map_"}
LENDS |= {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_"}
SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split", "unbind", "__iter__"}
RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "transpose_", "t_", "as_strided_"}


class _Thread(threading.local):
    function: str | None = None  # what the user called, for a warning to name


_thread = _Thread()


class Deferred(Wrapper):
    @classmethod
    @torch_private.disable_compiler
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name  # type: ignore[attr-defined]
        with torch_private.without_subclass_overrides():
            if name in FACTS or torch_private.is_redispatched(function):
                return function(*args, **kwargs)
            outer, _thread.function = _thread.function, name.strip("_") if "__" in name else name
            try:
                return _call(name, function, args, kwargs)
            finally:
                _thread.function = outer

    @classmethod
    @torch_private.disable_compiler
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        with torch_private.without_subclass_overrides():
            return _dispatch(op.overloadpacket.__name__, op, args, kwargs or {})


def _why(name: str, to: str = "them") -> str:
    return f"it applies {_thread.function or name} to {to}"


def _call(name: str, function: Callable, args: tuple, kwargs: dict) -> Any:
    """Above autograd, where the user's own functions are seen whole."""
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Wrapper)]
    for each in given:
        if gradient_of(each):  # autograd's nodes never come here, so this is a hook or the like
            each.held.build(_why(name, "their gradient"), writes=True)
    z, result = args[0] if args else None, None
    if isinstance(z, Wrapper) and (name in READS or name in LENDS):
        real = values_of(z, _why(name), writes=name in LENDS).detach()
        return function(real.requires_grad_(z.requires_grad), *args[1:], **kwargs)
    if name in ("add", "__add__", "__radd__") and len(args) == 2 and not kwargs:
        result = _add_trained_bias(*args)
    elif isinstance(z, Wrapper) and name in fused.FUNCTIONS:
        result = _fuse(name, function, z, args[1:], kwargs)
    elif isinstance(z, Wrapper) and name in SPLITS and wants_gradient(z):
        result = _split(name, function, z, args[1:], kwargs)
    result = function(*args, **kwargs) if result is None else result
    if isinstance(result, Wrapper | tuple) and not torch_private.in_function_forward():
        for each in given:
            _keep_for_later(name, each, result)
    return result


def _keep_for_later(name: str, z: Wrapper, result: Any) -> None:
    """What is detached or cloned may be meant to outlast an optimiser's step.

    So may whatever is made from a Hugging Face model's output, except by Accelerate's cast.
    """
    first = result[0] if isinstance(result, tuple) and result else result
    logits = first.held.content if isinstance(first, Wrapper) else None
    if isinstance(logits, Logits) and first.held.values is None:
        model_call = logits.call.model_call
        if model_call is None:
            keeps = name in ("detach", "clone", "data")
        else:
            keeps = not (model_call.open or (name == "float" and z.itemsize == 2))
        if keeps:
            logits.call.keep()


def _add_trained_bias(a: Any, b: Any) -> Tensor | None:
    z, bias = (a, b) if isinstance(a, Wrapper) else (b, a)
    rows = rows_of(z)
    if (
        rows is not None
        and wants_gradient(z)
        and steps.is_bias(bias, z, rows)
        and bias.requires_grad
    ):
        return gradients.AddBias.apply(z, bias)
    return None


def _split(name: str, function: Callable, z: Wrapper, args: tuple, kwargs: dict) -> Any:
    """As slices. A split's backward would join deferred gradients with real zeros."""
    if rows_of(z) is None or z.dim() == 0:
        return None
    if name in ("unbind", "__iter__"):
        dim = kwargs.get("dim", args[0] if args else 0)
        parts = tuple(z.select(dim, i) for i in range(z.size(dim)))
        return parts if name == "unbind" else iter(parts)
    dim = kwargs.get("dim", args[1] if len(args) > 1 else 0)
    with torch.no_grad():
        views = function(z, *args, **kwargs)
    starts = [
        (view.storage_offset() - z.storage_offset()) // max(z.stride(dim), 1) for view in views
    ]
    return tuple(z.narrow(dim, s, view.size(dim)) for s, view in zip(starts, views, strict=True))


def run_fused(z: Wrapper, function: Callable[..., Any], differentiable: bool = True) -> Any:
    """`function` of z's rows, on the private graph. None if there is no fused form."""
    rows = rows_of(z, replayed=not differentiable)
    if rows is None or torch_private.transforming():
        return None
    # Checkpointing must not see the private graph, which it could not record again.
    private = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with private, torch.set_grad_enabled(differentiable and wants_gradient(z)):
        try:
            with op_scope("deferred_logits", z):
                result = function(rows)
        except StaleError:  # building them gives a kept copy's values, or this error
            return None
    if result is not None:
        rows.logits.call.note_use()
    return result


def _fuse(name: str, function: Callable, z: Wrapper, args: tuple, kwargs: dict) -> Tensor | None:
    own = fused.FUNCTIONS[name]
    if not fused.accepts(own, args, kwargs):
        return None
    if name == "gather" and z.held.pieces and not torch_private.has_saved_tensor_hooks():
        return None  # it has to agree with those to the last bit
    # A dense gradient may read the targets after the caller has reused them.
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))
    result = run_fused(z, lambda rows: own(rows, *args, **kwargs), name != "argmax")
    if result is None or name == "argmax":
        return None if result is None else result.clone()
    dtype = kwargs.get("dtype") or z.dtype
    in_float32 = name in ("cross_entropy", "nll_loss") or (z.is_cuda and name != "gather")
    if in_float32 and autocast_dtype(z) is not None and not kwargs.get("dtype"):
        dtype = torch.promote_types(dtype, torch.float32)

    def dense(real: Tensor) -> list[Tensor]:
        return [function(real.to(dtype), *args, **kwargs)]

    return gradients.Fused.apply(z, rows_of(z), gradients.Results([result], dtype, dense))[0]


def _dispatch(name: str, op: Any, args: tuple, kwargs: dict) -> Any:
    """Below autograd, where the ops of backward arrive too."""
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result  # inference mode skips the layer that would have done this
    z = args[0] if args else None
    if isinstance(z, Wrapper) and torch.Tag.inplace_view in op.tags:
        # Autograd would replay a view from its base, and miss this.
        if name not in RESHAPES_IN_PLACE or (z.requires_grad and z.held.has_views):
            raise NotImplementedError(f"deferred logits cannot take {name} in place")
        with torch_private.without_subclass_dispatch():
            return op(*args, **kwargs)
    if isinstance(z, Wrapper) and (op.is_view or name == "_unsafe_view"):
        views = (op if op.is_view else torch.ops.aten.view.default)(meta_of(z), *args[1:], **kwargs)
        if all(view.dtype == z.dtype for view in tree_leaves(views)):
            z.held.has_views |= name != "detach"
            with torch.inference_mode(z.is_inference()):  # a view shares its base's version
                return tree_map_only(Tensor, lambda view: z.like(z.held, Layout.of(view)), views)
    if args and "out" not in kwargs:
        rule = gradients.carry if gradient_of(z) else steps.apply
        if (result := rule(name, op, args, kwargs)) is not None:
            return result
    # Collectives write to their arguments without saying so.
    writes = torch_private.writes(op) or op.is_view or op.namespace != "aten"
    args, kwargs = tree_map_only(
        Wrapper, lambda t: values_of(t, _why(name), writes), (args, kwargs)
    )
    return op(*args, **kwargs)
