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
from nlm.functional.wiring import autocast_dtype, is_capturing, op_scope, wants_gradient

NO_ID = -(2**62)  # an ignore_index that no caller means
MAX_IDS = 256  # for each row; a wider gather is no longer sparse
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

    def shaped(self, values: Tensor | None, keepdim: bool) -> Tensor | None:
        if values is None:
            return None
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


def _known(given: Given, field: str, needs_graph: bool = False) -> Tensor | None:
    """Each row's "logsumexp" or "argmax". Only rows that the last pass left out cost a new one.

    None if a row has no finite log-sum-exp: the fused ops do not tell +inf from NaN.
    """
    call, device = given.logits.call, given.logits.call.device
    may_wait = not (is_capturing(device) or device.type == "meta")
    passes = [
        done
        for done in call.passes
        if done.recipe.has_softmax_of(given.logits.recipe)
        and getattr(done, field) is not None
        and (done.logsumexp.requires_grad or not needs_graph)
    ]
    found: Any = passes[-1] if passes else score(given, given.zeros())
    values, logsumexp = getattr(found, field), found.logsumexp
    if passes and not (key_of(found.rows) == key_of(given.logits.rows) and found.counted is None):
        at = select(call.places(found.rows, found.counted), given.logits.rows)
        values, logsumexp, missing = values[at], logsumexp[at], at < 0
        if not may_wait or missing.any():
            with torch.set_grad_enabled(torch.is_grad_enabled() and logsumexp.requires_grad):
                rest = score(given, given.zeros(), missing)
                values = getattr(rest, field).where(missing, values)
                logsumexp = rest.logsumexp.where(missing, logsumexp)
            given.note(None, logsumexp, values if field == "argmax" else None)
    return values if not may_wait or logsumexp.isfinite().all() else None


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
    """Of log-probabilities. Once their last bits have been compared, it has to give those."""
    (call, rows, recipe), ids = given.logits, given.ids
    if recipe.log_scale is None or call.compared or ids is None or ids.shape[1] > MAX_IDS:
        return None
    values = score(given, ids).logprobs * recipe.log_scale
    call.gathered.append(Gathered(rows, recipe, ids, values.detach()))
    return values.view(*given.rows.layout.size, -1).movedim(-1, given.rows.axis)


def logsumexp(given: Given, dim: Any, keepdim: bool = False) -> Tensor | None:
    if given.logits.recipe.log_scale is not None:
        return None
    return given.shaped(_known(given, "logsumexp"), keepdim)


def argmax(given: Given, dim: int, keepdim: bool = False) -> Tensor | None:
    if (given.logits.recipe.log_scale or 1) < 0:
        return None
    return given.shaped(_known(given, "argmax"), keepdim)


def row_sum(
    given: Given, dim: Any, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor | None:
    """Label smoothing's sum of log-probabilities. Without a cap, a sum of logits is linear in x."""
    call, _, recipe = given.logits
    usual = given.is_along(dim) and (dtype or call.dtype).is_floating_point
    if not usual or recipe.log_scale is None or recipe.softcap is not None:
        return None
    if (normaliser := _known(given, "logsumexp", torch.is_grad_enabled())) is None:
        return None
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


def attempt(name: str, plan: Plan, rows: Rows, args: tuple, kwargs: dict) -> Tensor | None:
    """What `plan.run` would give, if a fused op can."""
    (z, *others), (node, *rest) = args, plan.reduction.inputs
    ids = getattr(rest[0], "matrix", None) if rest else None
    if name not in FUNCTIONS or (given := given_of(rows, node.logits, ids)) is None:
        return None
    call = given.logits.call
    # Row-wise, the small pieces of a loop share their GEMMs.
    is_piece = 4 * node.num_rows < call.N and node.num_rows < PIECE_ROWS
    if is_piece and not call.settings.sampled_backward:
        return None
    try:
        _signature(FUNCTIONS[name]).bind(given, *others, **kwargs)
    except TypeError:  # PyTorch has more overloads and keywords
        return None
    result = privately(
        z, given, lambda it: FUNCTIONS[name](it, *others, **kwargs), name != "argmax"
    )
    if result is None or name == "argmax":
        return None if result is None else result.clone()
    dtype, is_loss = kwargs.get("dtype") or z.dtype, name in ("cross_entropy", "nll_loss")
    in_float32 = is_loss or (z.is_cuda and name != "gather")
    if in_float32 and autocast_dtype(z) is not None and not kwargs.get("dtype"):
        dtype = torch.promote_types(dtype, torch.float32)
    return Reduced.apply(plan.reduction, Found([result], dtype, joins=not is_loss), z)[0]
