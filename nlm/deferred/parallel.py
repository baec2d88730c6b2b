"""A head whose weight is a DTensor, split over the vocabulary.

Its logits are a DTensor whose local part is deferred, so DTensor's own rules serve every op. Only
`cross_entropy` is taken aside, to the vocabulary-parallel loss.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.functional import cross_entropy, linear

from nlm import torch_private
from nlm.deferred.call import Logits
from nlm.deferred.gradients import follows_values
from nlm.deferred.layout import Layout, select
from nlm.deferred.linear import Caller, deferred_linear, dtype_of
from nlm.deferred.storage import Wrapper, rows_of
from nlm.functional import linear_cross_entropy
from nlm.functional.head.shards import localise
from nlm.functional.wiring import autocast_dtype


@dataclass
class Source:
    """The head's operands, from which the loss starts again."""

    x: Tensor
    weight: DTensor
    bias: Tensor | None = None
    hooked: bool = False  # something waits for the logits' gradient, which the loss would not make


def _why_not(caller: Caller, x: Any, weight: Any, *bias: Any) -> str | None:
    placements = [getattr(each, "placements", None) for each in (x, weight, *bias)]
    if placements != [(Replicate(),), *[(Shard(0),)] * (1 + len(bias))]:
        return "its head's weight is a DTensor, and is not placed as ColwiseParallel places it"
    ranks = weight.device_mesh.size()
    if len(weight) - (ranks - 1) * -(-len(weight) // ranks) < 2:
        return "a rank has under two classes of its head"
    return "its head is under both tensor parallelism and FSDP" if caller.copies else None


def parallel_linear(caller: Caller, x: Tensor, *parameters: Any) -> Tensor:
    if cause := _why_not(caller, x, *parameters):
        caller.report(cause)
    if cause or (dtype := dtype_of(x, list(parameters))) is None or caller.has_few_rows(x):
        return linear(x, *parameters)
    source = Source(x.to(dtype).to_local(), *(each.to(dtype) for each in parameters))  # type: ignore[attr-defined]
    shard, *operands = localise(source.x, source.weight, source.bias)
    local = deferred_linear(caller, *(each for each in operands if each is not None))
    whole = Layout.contiguous((*x.shape[:-1], shard.V))
    logits = DTensor.from_local(
        local, shard.mesh, [Shard(x.dim() - 1)], shape=torch.Size(whole.size), stride=whole.stride
    )
    return _marked(logits, source)


def _fusable(z: DTensor) -> tuple[Logits, int] | None:
    """The local part as the fused ops take it, and its axis of classes."""
    with torch.no_grad():
        rows = rows_of(z.to_local())
    if rows is None or (logits := rows.node().logits) is None:
        return None
    if logits.recipe.bias is not None or logits.recipe.log_scale is not None:
        return None
    whole = len(logits.recipe.classes) == logits.call.V and z.placements == (Shard(rows.axis),)
    return (logits, rows.axis) if whole else None


def _marked(z: Any, source: Source) -> Any:
    if type(z) is tuple:
        return tuple(_marked(each, source) for each in z)
    with torch.no_grad():
        if type(z) is DTensor and isinstance(z.to_local(), Wrapper):
            z.__class__, vars(z)["source"] = ParallelLogits, source
    return z


def _cross_entropy(z: Any, target: Any, **options: Any) -> Tensor | None:
    source, found = z.source, _fusable(z)
    legacy = [options.pop(name, None) for name in ("size_average", "reduce")]
    if found is None or source.hooked or legacy != [None, None] or target.is_floating_point():
        return None
    (logits, axis), mesh = found, source.weight.device_mesh
    if axis != 1 or target.shape != z.shape[:1] + z.shape[2:]:
        return None
    trains = z.requires_grad and torch.is_grad_enabled()
    if trains and not follows_values((z.grad_fn, z.output_nr), logits):
        return None
    call = logits.call
    call.check(call.leaves)
    call.note_use()
    target, options["weight"] = (
        each.full_tensor() if isinstance(each, DTensor) else each
        for each in (target, options.get("weight"))
    )
    dtype = torch.promote_types(z.dtype, torch.float32) if autocast_dtype(z) else z.dtype
    with torch.autocast(z.device.type, enabled=False), torch.set_grad_enabled(trains):
        x = select(source.x.reshape(-1, call.D), logits.rows).reshape(*target.shape, call.D)
        loss = linear_cross_entropy(
            x, source.weight, target, linear_bias=source.bias, memory_budget=call.settings.budget,
            sampled_backward=call.settings.sampled_backward, **logits.recipe.options(), **options,
        )  # fmt: skip
    return DTensor.from_local(loss.to(dtype), mesh, [Replicate()])


class _Absent:
    def __get__(self, *_: Any) -> Any:
        raise AttributeError


class ParallelLogits(DTensor):
    source: Source
    # With this method, the compiler would trace a DTensor's local part. Now it breaks its graph.
    __tensor_flatten__ = _Absent()

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        """ColwiseParallel calls it even where nothing moves."""
        return _marked(super().redistribute(*args, **kwargs), self.source)

    @classmethod
    @torch_private.disable_compiler
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        z, kwargs = next((each for each in args if isinstance(each, cls)), None), kwargs or {}
        with torch_private.without_subclass_overrides():
            if z is None:
                return function(*args, **kwargs)
            z.source.hooked |= function in (Tensor.register_hook, Tensor.retain_grad)
            is_loss = function is cross_entropy and z is args[0]
            result = _cross_entropy(*args, **kwargs) if is_loss else None
            return _marked(function(*args, **kwargs), z.source) if result is None else result
