"""The reductions that the fused ops can do: cross-entropy and its kin.

They run on the head call's private graph. Each takes the arguments of PyTorch's function of its
name, and gives None to decline, which leaves the call to `reductions.py`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm import torch_private
from nlm.common.gemm import acc_dtype
from nlm.deferred.call import Gathered, Logits
from nlm.deferred.gradients import Found, Reduced
from nlm.deferred.layout import Index, key_of, select
from nlm.deferred.operands import StaleError
from nlm.deferred.recipe import Recipe
from nlm.deferred.reductions import Plan, axes_of
from nlm.deferred.storage import Rows, Wrapper
from nlm.functional.head.cross_entropy import cross_entropy_and_rows
from nlm.functional.head.logprobs import LogProbs, logprobs_of_rows
from nlm.functional.head.route import Plan as HeadPlan
from nlm.functional.wiring import autocast_dtype, is_capturing, op_scope, wants_gradient

NO_ID = -(2**62)  # an ignore_index that no caller means
MAX_IDS = 256  # for each row; a wider gather is no longer sparse
DOT_PRODUCTS = 4  # for each row, at most, in place of a second pass
PIECE_ROWS = 256  # below this many rows, a fused op's time is that of reading W and writing dW


class Pass(NamedTuple):
    """What a fused op has found for each of its rows."""

    rows: Index
    recipe: Recipe
    counted: Tensor | None  # the others were left out
    logsumexp: Tensor
    argmax: Tensor | None  # a loss does not look for it


class Given(NamedTuple):
    logits: Logits
    rows: Rows
    ids: Tensor | None  # a loss's targets or a gather's index, with a row for each row of logits
    checkpointed: bool

    def run(self, op: Callable, ids: Tensor, **options: Any) -> Any:
        return self.logits.call.run(op, self.logits, ids, self.checkpointed, **options)

    def note(self, counted: Tensor | None, logsumexp: Tensor, argmax: Tensor | None) -> None:
        if not self.logits.call.is_replayed():  # the next replay would not renew it
            self.logits.call.passes.append(Pass(*self.logits[1:], counted, logsumexp, argmax))

    def zeros(self) -> Tensor:
        return torch.zeros(
            self.rows.layout.numel(), 1, dtype=torch.int64, device=self.logits.call.device
        )

    def may_wait(self) -> bool:
        device = self.logits.call.device
        return not (is_capturing(device) or device.type == "meta")

    def shaped(self, values: Tensor, keepdim: bool) -> Tensor:
        values = values.view(self.rows.layout.size)
        return values.unsqueeze(self.rows.axis) if keepdim else values

    def is_along(self, dim: Any) -> bool:
        return axes_of(dim, len(self.rows.layout.size) + 1) == [self.rows.axis]


def score(given: Given, ids: Tensor, counted: Tensor | None = None) -> LogProbs:
    """One pass, on a matrix of ids. `_known` can then give its other results."""
    ids = ids if counted is None else ids.where(counted[:, None], NO_ID)
    found = given.run(logprobs_of_rows, ids, ignore_index=NO_ID)
    given.note(counted, found.logsumexp, found.argmax)
    return found


def _last_pass(given: Given, field: str, needs_graph: bool = False) -> Pass | None:
    for done in reversed(given.logits.call.passes):
        usable = getattr(done, field) is not None and (
            done.logsumexp.requires_grad or not needs_graph
        )
        if usable and done.recipe.has_softmax_of(given.logits.recipe):
            return done
    return None


def _known(given: Given, field: str, needs_graph: bool = False) -> tuple[Tensor, Tensor]:
    """Each row's "logsumexp" or "argmax", and its log-sum-exp. Only the rows that the last pass
    left out cost a new one."""
    call, rows, _ = given.logits
    if (done := _last_pass(given, field, needs_graph)) is None:
        found = score(given, given.zeros())
        return getattr(found, field), found.logsumexp
    values, logsumexp = getattr(done, field), done.logsumexp
    if key_of(done.rows) == key_of(rows) and done.counted is None:
        return values, logsumexp
    at = select(call.places(done.rows, done.counted), rows)
    values, logsumexp, missing = values[at], logsumexp[at], at < 0
    if not given.may_wait() or missing.any():
        with torch.set_grad_enabled(torch.is_grad_enabled() and logsumexp.requires_grad):
            rest = score(given, given.zeros(), missing)
        values = getattr(rest, field).where(missing, values)
        logsumexp = rest.logsumexp.where(missing, logsumexp)
        given.note(None, logsumexp, values if field == "argmax" else None)
    return values, logsumexp


def _if_finite(given: Given, field: str, keepdim: bool) -> Tensor | None:
    """The fused ops do not tell a row with +inf from one with NaN, and PyTorch does."""
    values, logsumexp = _known(given, field)
    return (
        None
        if given.may_wait() and not logsumexp.isfinite().all()
        else given.shaped(values, keepdim)
    )


def _log_probabilities_at(given: Given, ids: Tensor) -> Tensor:
    """With a known log-sum-exp, each takes a dot product and no GEMM. Its gradient is row-wise."""
    (call, _, recipe), wide = given.logits, acc_dtype(given.logits.call.dtype)
    with torch.no_grad():
        (x, weight, bias), columns = call.operands_of(given.logits), []
        for own in ids.T:
            z = torch.linalg.vecdot(x.to(wide), weight.index_select(0, own).to(wide))
            columns.append(z if bias is None else z + bias[own])
        z = torch.stack(columns, 1)
        z = z if recipe.softcap is None else torch.tanh(z / recipe.softcap)
        return (z * recipe.scale - _known(given, "logsumexp")[0][:, None]).clamp_(max=0)


def _entries(given: Given, ids: Tensor, by_gemm: bool) -> Tensor | None:
    """Of a softmax or its log. Once their last bits have been compared, only those will do."""
    call, rows, recipe = given.logits
    if recipe.log_scale is None or call.compared or ids.shape[1] > MAX_IDS:
        return None
    values = score(given, ids).logprobs if by_gemm else _log_probabilities_at(given, ids)
    values = values.exp() if recipe.exponentiated else values * recipe.log_scale
    call.gathered.append(Gathered(rows, recipe, ids, values.detach()))
    return values


def cross_entropy(
    given: Given,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    usual = 0 <= label_smoothing <= 1 and given.logits.recipe.log_scale in (None, 1)
    if given.ids is None or given.ids.dtype != torch.int64 or not usual:
        return None
    target = given.ids[:, 0]
    loss, logsumexp = given.run(
        cross_entropy_and_rows, target, weight=weight, ignore_index=ignore_index,
        reduction=reduction, label_smoothing=label_smoothing,
        sampled_backward=given.logits.call.settings.sampled_backward,
    )  # fmt: skip
    given.note(target != ignore_index, logsumexp, None)
    return given.shaped(loss, False) if reduction == "none" else loss


def nll_loss(given: Given, target: Tensor, **options: Any) -> Tensor | None:
    return cross_entropy(given, target, **options) if given.logits.recipe.log_scale == 1 else None


def gather(given: Given, dim: int, index: Tensor) -> Tensor | None:
    assert given.ids is not None
    done = _last_pass(given, "logsumexp") if given.ids.shape[1] <= DOT_PRODUCTS else None
    values = _entries(
        given, given.ids, done is None or key_of(done.rows) != key_of(given.logits.rows)
    )
    return (
        None
        if values is None
        else values.view(*given.rows.layout.size, -1).movedim(-1, given.rows.axis)
    )


def logsumexp(given: Given, dim: Any, keepdim: bool = False) -> Tensor | None:
    return (
        _if_finite(given, "logsumexp", keepdim) if given.logits.recipe.log_scale is None else None
    )


def argmax(given: Given, dim: int, keepdim: bool = False) -> Tensor | None:
    return (
        _if_finite(given, "argmax", keepdim) if (given.logits.recipe.log_scale or 1) > 0 else None
    )


def row_sum(
    given: Given, dim: Any, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor | None:
    """Label smoothing's sum of log-probabilities. Without a cap, a sum of logits is linear in x."""
    call, _, recipe = given.logits
    usual = given.is_along(dim) and (dtype or call.dtype).is_floating_point
    if not usual or recipe.log_scale is None or recipe.softcap is not None:
        return None
    normaliser, _ = _known(given, "logsumexp", needs_graph=torch.is_grad_enabled())
    (x, weight, bias), wide = call.operands_of(given.logits), acc_dtype(call.dtype)
    total = (x.to(wide) * weight.sum(0, dtype=wide)).sum(1)
    total = total if bias is None else total + bias.sum(dtype=wide)
    return given.shaped(
        (total * recipe.scale - len(weight) * normaliser) * recipe.log_scale, keepdim
    )


FUNCTIONS: dict[str, Callable[..., Tensor | None]] = {
    "cross_entropy": cross_entropy,
    "nll_loss": nll_loss,
    "gather": gather,
    "logsumexp": logsumexp,
    "argmax": argmax,
    "sum": row_sum,
}
_signature = functools.cache(inspect.signature)


def privately(
    z: Wrapper, given: Given, function: Callable[[Given], Any], differentiable: bool = True
) -> Any:
    """`function(given)`, on the private graph. None if the head's operands have changed."""
    # Checkpointing must not see the private graph, which it could not record again.
    private = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with private, torch.set_grad_enabled(differentiable and wants_gradient(z)):
        try:
            with op_scope("deferred_logits", z):
                result = function(given)
        except StaleError:  # a row-wise pass gives a kept copy's values, or this error
            return None
    given.logits.call.note_use()
    return result


def given_of(rows: Rows, logits: Logits | None, ids: Tensor | None = None) -> Given | None:
    return logits and Given(logits, rows, ids, torch_private.has_saved_tensor_hooks())


def _is_piece(given: Given) -> bool:
    """Row-wise, the small pieces of a loop share their GEMMs."""
    count, call = given.rows.layout.numel(), given.logits.call
    return 4 * count < call.N and count < PIECE_ROWS and not call.settings.sampled_backward


def column(z: Wrapper, rows: Rows) -> Tensor | None:
    """The values of one class in these rows, if they are those of a softmax or its log."""
    given = given_of(rows, rows._replace(classes=range(rows.content.width)).node().logits)
    if given is None or _is_piece(given):
        return None
    ids = given.zeros() + rows.classes.start
    return privately(z, given, lambda own: _entries(own, ids, by_gemm=False), False)


def attempt(name: str, plan: Plan, rows: Rows, args: tuple, kwargs: dict) -> Tensor | None:
    """What `plan.run` would give, if a fused op can."""
    (z, *others), (node, *rest) = args, plan.reduction.inputs
    given = given_of(rows, node.logits, getattr(rest[0], "matrix", None) if rest else None)
    if name not in FUNCTIONS or given is None or _is_piece(given):
        return None
    if given.logits.recipe.exponentiated and name != "gather":
        return None
    try:
        _signature(FUNCTIONS[name]).bind(given, *others, **kwargs)
    except TypeError:  # PyTorch has more overloads and keywords
        return None
    result = privately(
        z, given, lambda own: FUNCTIONS[name](own, *others, **kwargs), name != "argmax"
    )
    if result is None or name == "argmax":
        return None if result is None else result.clone()
    dtype, is_loss = kwargs.get("dtype") or z.dtype, name in ("cross_entropy", "nll_loss")
    in_float32 = is_loss or (z.is_cuda and name != "gather")
    if in_float32 and autocast_dtype(z) is not None and not kwargs.get("dtype"):
        dtype = torch.promote_types(dtype, torch.float32)
    # A loss that samples its gradients, or has taken them in forward, keeps its own backward.
    route = getattr(result.grad_fn, "route", None)
    apart = given.logits.call.settings.sampled_backward or (
        route and route.plan is HeadPlan.CHUNKED
    )
    return Reduced.apply(plan.reduction, Found([result], dtype, not (is_loss and apart)), z)[0]
