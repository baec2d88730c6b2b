"""Functions that take each row of logits to a few numbers: PyTorch's own, a strip at a time.

`plan` reads a call, and gives None for one that it does not understand in full.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.common.pytree import tree_leaves
from nlm.deferred.expression import Real, evaluate
from nlm.deferred.gradients import Found, Reduced, Reduction, in_autocast
from nlm.deferred.steps import may_hold
from nlm.deferred.storage import Frame, Rows, Wrapper, rows_of
from nlm.functional.checks import PLAIN
from nlm.functional.wiring import wants_gradient

# The place of each one's `dim`, among the arguments after the tensor.
SMOOTH = dict.fromkeys(("sum", "nansum", "mean", "var", "std", "logsumexp", "prod"), 0)
SMOOTH |= {"special_logsumexp": 0, "norm": 1, "linalg_vector_norm": 1}
SELECTING = dict.fromkeys(("max", "min", "amax", "amin", "argmax", "argmin", "median", "gather"), 0)
SELECTING |= {"any": 0, "all": 0, "count_nonzero": 0, "topk": 1, "kthvalue": 1}
# Over more than the classes, each begins with this one on every row.
EXTREMES: dict[str, Callable] = {"any": torch.any, "all": torch.all}
EXTREMES |= {"max": torch.amax, "amax": torch.amax, "min": torch.amin, "amin": torch.amin}
CLASS_LOSSES = {"cross_entropy", "nll_loss"}
ENTRY_LOSSES = {"kl_div", "mse_loss", "l1_loss", "binary_cross_entropy_with_logits"}
NAMES = {*SMOOTH, *SELECTING, *CLASS_LOSSES, *ENTRY_LOSSES}


class Plan(NamedTuple):
    reduction: Reduction
    tensors: list[Wrapper]  # the deferred ones among its inputs
    shape: Callable[[Tensor], Tensor]  # from a result's rows to the shape that its gradient has
    finish: Callable[[tuple[Tensor, ...]], Any]  # from those to what the function returns

    def run(self) -> Any:
        function, inputs, _, _, compares = self.reduction
        again = any(map(wants_gradient, self.tensors))
        found = evaluate(inputs, function, inputs[0].calls[0], compares=compares, again=again)
        results = Found([self.shape(each) for each in found])
        return self.finish(Reduced.apply(self.reduction, results, *self.tensors))


def plan(name: str, function: Callable, rows: Rows, args: tuple, kwargs: dict) -> Plan | None:
    z, *others = args
    if name in CLASS_LOSSES or name in ENTRY_LOSSES:
        return _loss(name, function, z, rows, others, kwargs)
    if name == "gather":
        return _gather(z, rows, others, kwargs)
    if any(isinstance(each, Tensor) for each in tree_leaves((others, kwargs))):
        return None
    place, keyword = (SMOOTH | SELECTING)[name], "axis" if "axis" in kwargs else "dim"
    default = -1 if name in ("topk", "kthvalue") else None
    dim = others[place] if len(others) > place else kwargs.get(keyword, default)
    axes = axes_of(dim, z.dim())
    if axes == [rows.axis] and dim is not None:
        return _along_classes(name, function, z, rows, others, kwargs)
    if axes is None or rows.axis not in axes:
        return None
    if name in ("sum", "mean"):
        return _total(name, function, z, rows, others, kwargs)
    if name not in EXTREMES or wants_gradient(z):  # ties in different rows would share a gradient
        return None
    inner = _along_classes(name, EXTREMES[name], z, rows, [rows.axis, True], {})
    return inner._replace(finish=lambda results: function(results[0], *others, **kwargs))


def _total(
    name: str, function: Callable, z: Wrapper, rows: Rows, others: list, kwargs: dict
) -> Plan | None:
    """Each row is summed, and PyTorch's own function takes those sums from there."""
    one = torch.zeros((1,) * z.dim(), dtype=z.dtype, device=z.device)
    dtype = function(one, *others, **kwargs).dtype
    if not (dtype.is_floating_point or dtype == torch.int64):
        return None
    wide = acc_dtype(dtype) if dtype.is_floating_point else dtype
    options = {key: value for key, value in kwargs.items() if key != "dtype"}

    def finish(results: tuple[Tensor, ...]) -> Tensor:
        total = function(results[0], *others, **options)
        return (total / len(rows.classes) if name == "mean" else total).to(dtype)

    inner = _along_classes("sum", torch.sum, z, rows, [rows.axis, True], {"dtype": wide})
    return inner._replace(finish=finish)


def axes_of(dim: Any, rank: int) -> list[int] | None:
    dims = range(rank) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    valid = dims and all(type(each) is int and -rank <= each < rank for each in dims)
    return sorted(each % rank for each in dims) if valid else None


def _shaped(rows: Rows, values: Tensor) -> Tensor:
    values = values.view((*rows.layout.size, *values.shape[1:]))
    return values.movedim(-1, rows.axis) if values.dim() > len(rows.layout.size) else values


def _along_classes(
    name: str, function: Callable, z: Wrapper, rows: Rows, others: list, kwargs: dict
) -> Plan:
    """A strip is given z's number of axes, so the caller's arguments serve as they are."""
    rank, kinds = z.dim(), [tuple]

    def of_rows(strip: Tensor) -> list[Tensor]:
        if rank == 1:
            found = function(strip[0], *others, **kwargs)
        else:
            found = function(strip[(None,) * (rank - 2)].movedim(-1, rows.axis), *others, **kwargs)
        kinds[0] = type(found)
        return [
            each.movedim(rows.axis, -1).reshape(len(strip), -1)
            if each.dim() == rank
            else each.reshape(-1)
            for each in (found if isinstance(found, tuple) else [found])
        ]

    linear, frame = name in ("sum", "mean"), Frame.of(z.shape, rows.axis)
    reduction = Reduction(in_autocast(z, of_rows), [rows.node()], frame, linear, name in SELECTING)
    return Plan(
        reduction, [z], functools.partial(_shaped, rows),
        lambda results: kinds[0](results) if len(results) > 1 else results[0],
    )  # fmt: skip


def _gather(z: Wrapper, rows: Rows, others: list, kwargs: dict) -> Plan | None:
    given = dict(zip(("dim", "index"), others, strict=False)) | kwargs
    if len(others) + len(kwargs) != 2 or given.keys() != {"dim", "index"}:
        return None
    index = given["index"]
    if axes_of([given["dim"]], z.dim()) != [rows.axis] or type(index) not in PLAIN:
        return None
    if (index.dtype, index.device, index.dim()) != (torch.int64, z.device, z.dim()):
        return None
    ids = index.movedim(rows.axis, -1)
    if ids.shape[:-1] != rows.layout.size or not ids.numel():
        return None
    ids = ids.reshape(-1, ids.shape[-1]).clone()  # the caller may reuse them before backward
    reduction = Reduction(
        lambda strip, own: [strip.gather(1, own)], [rows.node(), Real(ids)],
        Frame.of(z.shape, rows.axis), linear=True, compares=True,
    )  # fmt: skip
    return Plan(reduction, [z], functools.partial(_shaped, rows), lambda results: results[0])


def _loss(
    name: str, function: Callable, z: Wrapper, rows: Rows, others: list, kwargs: dict
) -> Plan | None:
    """`torch.nn.functional` hands on the input and the target by place, and the rest by name."""
    options, frame = dict(kwargs), Frame.of(z.shape, rows.axis)
    how, by_class = options.pop("reduction", None), name in CLASS_LOSSES
    ways = {"sum", "mean", "none" if by_class else "batchmean" if name == "kl_div" else "sum"}
    if len(others) != 1 or how not in ways or (by_class and rows.axis != min(1, z.dim() - 1)):
        return None
    [target], weight = others, options.get("weight")
    extras = [options.get(key) for key in ("size_average", "reduce", "pos_weight")]
    if any(each is not None for each in extras) or not isinstance(target, Tensor):
        return None
    if weight is not None:
        if not by_class or type(weight) not in PLAIN or weight.requires_grad:
            return None
        options["weight"] = weight = weight.clone()
    tensors, inputs, has_ids = [z], [rows.node()], by_class and not target.is_floating_point()
    if target.device != z.device or target.shape != (rows.layout.size if has_ids else z.shape):
        return None
    if (own := rows_of(target)) is not None and own.axis == rows.axis and not has_ids:
        tensors.append(target)  # type: ignore[arg-type]
        inputs.append(own.node())
    elif type(target) not in PLAIN or not (has_ids or may_hold(target)):
        return None
    elif has_ids:
        inputs.append(Real(target := target.reshape(-1, 1).clone()))
    else:
        inputs.append(frame.node_of(target, copy=False))

    @functools.cache
    def divisor() -> Tensor | int:
        if how != "mean":
            return frame.size[0] if how == "batchmean" else 1
        if not has_ids:
            return rows.layout.numel() if by_class else math.prod(frame.size)
        counted = target != options["ignore_index"]
        each = counted if weight is None else weight[target.long() * counted].where(counted, 0)
        return each.sum(dtype=acc_dtype(z.dtype))

    dtypes = [z.dtype]

    def of_rows(strip: Tensor, truth: Tensor) -> list[Tensor]:
        losses = function(strip, truth[:, 0] if has_ids else truth, reduction="none", **options)
        if how == "none":
            return [losses]
        dtypes[0], wide = losses.dtype, acc_dtype(losses.dtype)
        total = losses.to(wide) if by_class else losses.sum(1, dtype=wide)
        # Where every target is ignored, the mean is NaN and its gradient is 0.
        count = divisor()
        return [total / (count.where(count != 0, 1) if isinstance(count, Tensor) else count)]

    def shape(losses: Tensor) -> Tensor:
        if how == "none":
            return losses.view(rows.layout.size)
        total, count = losses.sum().to(dtypes[0]), divisor()
        return total.where(count != 0, torch.nan) if isinstance(count, Tensor) else total

    reduction = Reduction(in_autocast(z, of_rows), inputs, frame)
    return Plan(reduction, tensors, shape, lambda results: results[0])
