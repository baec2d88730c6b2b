"""The functions that take deferred logits to a few numbers for each row, by the fused ops.

They run on the head call's private graph. Each takes the arguments of PyTorch's function of its
name, and gives None to decline.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import acc_dtype
from nlm.deferred.call import Gathered
from nlm.deferred.recipe import Recipe
from nlm.deferred.storage import Layout, Rows
from nlm.functional.checks import PLAIN
from nlm.functional.head.cross_entropy import cross_entropy_and_rows, linear_cross_entropy
from nlm.functional.head.logprobs import LogProbs, linear_logprobs
from nlm.functional.wiring import is_capturing

NO_ID = -(2**62)  # an ignore_index that no caller means
MAX_IDS = 256  # for each row; a wider gather is no longer sparse
# Up to this many logits, a pass costs its launches. A loss then finds all that may be read next.
SMALL = 2**18


class Pass(NamedTuple):
    """What a fused op has found for each of its rows."""

    recipe: Recipe
    rows: Tensor  # of x
    source: tuple[Tensor | None, Layout]  # where that came from, to know the same rows again
    counted: Tensor | None  # the others were left out
    logsumexp: Tensor
    argmax: Tensor


def _are_ids(ids: Any, rows: Rows) -> bool:
    return type(ids) in PLAIN and (ids.dtype, ids.device) == (
        torch.int64,
        rows.logits.call.x.device,
    )


def _along(dim: Any, rows: Rows) -> bool:
    dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
    return type(dim) is int and dim in (rows.axis, rows.axis - len(rows.layout.size) - 1)


def _shaped(values: Tensor, rows: Rows, keepdim: bool) -> Tensor:
    values = values.view(rows.layout.size)
    return values.unsqueeze(rows.axis) if keepdim else values


def _run(op: Callable, rows: Rows, ids: Tensor, **options: Any) -> Any:
    return rows.logits.call.run(op, rows.x(), rows.logits.recipe, ids, **options)


def _note(rows: Rows, counted: Tensor | None, logsumexp: Tensor, argmax: Tensor) -> None:
    call, table, recipe = rows.logits
    if call.is_replayed():  # the next replay would not renew it
        return
    source, index = (table, rows.layout), rows.numbers().flatten()
    call.passes.append(Pass(recipe, index, source, counted, logsumexp, argmax))


def score(rows: Rows, ids: Tensor, counted: Tensor | None = None) -> LogProbs:
    """One pass, on flat ids. `_known` can then give its other results."""
    ids = ids if counted is None else ids.where(counted, NO_ID)
    found = _run(linear_logprobs, rows, ids, ignore_index=NO_ID)
    _note(rows, counted, found.logsumexp, found.argmax)
    return found


def _covers_all(done: Pass, N: int) -> bool:
    """As far as can be told without waiting for the device."""
    table, layout = done.source
    return done.counted is None and table is None and layout.numel() == N and not layout.repeats()


def _known(field: str, rows: Rows) -> Tensor:
    """Each row's "logsumexp" or "argmax". Only rows that no pass has covered cost a new one.

    The earliest pass serves. In `gather - logsumexp` the two log-sum-exps are then one node, and
    their gradients cancel exactly, not after rounding to 16 bits.
    """
    call, _, recipe = rows.logits
    needs_graph = field == "logsumexp" and torch.is_grad_enabled()
    passes = [
        done
        for done in call.passes
        if done.recipe.has_softmax_of(recipe) and (done.logsumexp.requires_grad or not needs_graph)
    ]
    zeros = torch.zeros(rows.layout.numel(), dtype=torch.int64, device=call.x.device)
    if not passes:
        return getattr(score(rows, zeros), field)
    table, layout = passes[0].source
    if table is rows.logits.rows and layout == rows.layout and passes[0].counted is None:
        return getattr(passes[0], field)

    values, missing, index = zeros, zeros == 0, rows.numbers().flatten()
    for done in passes:
        at = call.places(done.rows, done.counted)[index]
        values = torch.where(missing & (at >= 0), getattr(done, field)[at], values)
        missing = missing & (at < 0)
    if any(_covers_all(done, call.N) for done in passes):
        return values
    if is_capturing(call.x.device) or call.x.is_meta or missing.any():
        values = torch.where(missing, getattr(score(rows, zeros, missing), field), values)
    return values


def cross_entropy(
    rows: Rows,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    call, _, recipe = rows.logits
    usual = size_average is reduce is None and reduction in ("mean", "sum", "none")
    usual &= 0 <= label_smoothing <= 1 and recipe.log_scale in (None, 1)
    usual &= rows.axis == min(1, len(rows.layout.size))
    usual &= weight is None or (type(weight) in PLAIN and not weight.requires_grad)
    if not (usual and _are_ids(target, rows) and target.shape == rows.layout.size):
        return None
    settings, target = call.settings, target.flatten()
    small = call.N * call.V <= SMALL and settings.budget is None
    shares_gradient, shares = small or settings.read_logsumexp, small or settings.read_argmax
    settings.read_logsumexp = settings.read_argmax = False
    options: dict[str, Any] = dict(
        weight=weight, ignore_index=ignore_index, reduction=reduction,
        label_smoothing=label_smoothing, sampled_backward=settings.sampled_backward,
    )  # fmt: skip

    if shares_gradient and weight is None and not (label_smoothing or settings.sampled_backward):
        counted = target != ignore_index
        loss = -score(rows, target.where(counted, 0)).logprobs.where(counted, 0)
        if reduction != "none":
            loss = loss.sum() / (counted.sum() if reduction == "mean" else 1)
    elif shares or shares_gradient:
        loss, logsumexp, argmax = _run(cross_entropy_and_rows, rows, target, **options)
        _note(rows, target != ignore_index, logsumexp, argmax)
    else:
        loss = _run(linear_cross_entropy, rows, target, **options)
    return loss.view(rows.layout.size) if reduction == "none" else loss


def nll_loss(rows: Rows, target: Tensor, **options: Any) -> Tensor | None:
    return cross_entropy(rows, target, **options) if rows.logits.recipe.log_scale == 1 else None


def gather(rows: Rows, dim: int, index: Tensor) -> Tensor | None:
    call, _, recipe = rows.logits
    if not (
        _along(dim, rows) and _are_ids(index, rows) and index.dim() == len(rows.layout.size) + 1
    ):
        return None
    ids = index.movedim(rows.axis, -1)
    if ids.shape[:-1] != rows.layout.size or not 0 < ids.shape[-1] <= MAX_IDS:
        return None
    flat = ids.reshape(-1, ids.shape[-1])
    values = score(rows, flat).logprobs
    if recipe.log_scale is None:
        values = values + _known("logsumexp", rows)[:, None]
    else:
        values = values * recipe.log_scale
    places = rows.layout.view_of(torch.arange(rows.logits.num_rows(), device=flat.device))
    given = values.detach().to(rows.dtype)
    call.gathered.append(Gathered(recipe, rows.logits.rows, places.flatten(), flat, given))
    return values.view(ids.shape).movedim(-1, rows.axis)


def logsumexp(rows: Rows, dim: Any, keepdim: bool = False) -> Tensor | None:
    call, _, recipe = rows.logits
    if not _along(dim, rows) or recipe.log_scale is not None:
        return None
    if torch.is_grad_enabled():
        call.settings.read_logsumexp = True
    else:  # the loss finds its value together with the argmax
        call.settings.read_argmax = True
    return _shaped(_known("logsumexp", rows), rows, keepdim)


def argmax(rows: Rows, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    call, _, recipe = rows.logits
    if not _along(dim, rows) or (recipe.log_scale or 1) < 0:
        return None
    call.settings.read_argmax = True
    return _shaped(_known("argmax", rows), rows, keepdim)


def row_sum(
    rows: Rows, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor | None:
    """Label smoothing's sum of log-probabilities. Without a cap, a sum of logits is linear in x."""
    call, _, recipe = rows.logits
    if (
        not _along(dim, rows)
        or recipe.log_scale is None
        or not (dtype or call.dtype).is_floating_point
    ):
        return None
    if recipe.softcap is None:
        call.check()
        wide, bias = acc_dtype(call.dtype), call.bias_of(recipe)
        total = (rows.x().to(wide) * call.parameters[0].sum(0, dtype=wide)).sum(1)
        total = total if bias is None else total + bias.sum(dtype=wide)
        total = total * recipe.scale - call.V * _known("logsumexp", rows)
    else:
        ids = torch.zeros(rows.layout.numel(), dtype=torch.int64, device=call.x.device)
        mean = _run(linear_cross_entropy, rows, ids, reduction="none", label_smoothing=1.0)
        total = -call.V * mean
    return _shaped(total * recipe.log_scale, rows, keepdim)


_signature = functools.cache(inspect.signature)


def accepts(function: Callable, args: tuple, kwargs: dict) -> bool:
    """PyTorch has more overloads and keywords."""
    try:
        _signature(function).bind(None, *args, **kwargs)
    except TypeError:
        return False
    return True


FUNCTIONS: dict[str, Callable[..., Tensor | None]] = {
    "cross_entropy": cross_entropy,
    "nll_loss": nll_loss,
    "gather": gather,
    "logsumexp": logsumexp,
    "argmax": argmax,
    "sum": row_sum,
}
