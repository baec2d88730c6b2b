"""One call of a head: its operands, as they were when it was called."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from nlm import torch_private
from nlm.common.gemm import acc_dtype
from nlm.deferred.recipe import Recipe
from nlm.deferred.settings import ModelCall, Settings
from nlm.functional.wiring import is_capturing, op_scope, wants_gradient

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
FREED = (
    "the logits cannot be built, because the head's weight is sharded; with FSDP, use them before "
    "backward, and keep the root's reshard_after_forward off"
)
CHANGED = (
    "the logits were not built in the forward pass, and the head's weights have changed since; "
    "read the logits, or detach them, before the optimiser's step"
)


class StaleError(RuntimeError):
    """The head's operands are no longer those that it was called with."""


class Gathered(NamedTuple):
    """Entries of the logits that a fused op has given out."""

    recipe: Recipe
    table: Tensor | None  # of rows of x; None is all
    places: Tensor  # in that table
    ids: Tensor
    values: Tensor


def are_few(rows: int, features: int) -> bool:
    """As in decoding. Their logits are smaller than anything that deferring them holds."""
    return 4 * rows < features


def _leaf(tensor: Tensor, copy: bool) -> Tensor:
    own = tensor.detach().clone() if copy else tensor.detach()
    return own.requires_grad_(wants_gradient(tensor))


def _checksums(parameters: list[Tensor]) -> list[Tensor]:
    """Fused optimisers and `.data` change weights, and not their versions.

    These are the sums of each row's bits, and the first column. The sums wrap round, and would
    miss a change of every sign or exponent.
    """
    parts = [each.detach().view(BITS[each.itemsize]) for each in parameters]
    return [torch.stack([part.sum(-1, dtype=part.dtype), part[..., 0]]) for part in parts]


class HeadCall:
    """The fused ops run on a private graph, whose leaves are `x` and `parameters`."""

    backward_passes = 0  # of all heads. An optimiser's step comes after one.

    def __init__(
        self,
        x: Tensor,
        parameters: list[Tensor],
        dtype: torch.dtype,
        settings: Settings,
        model_call: ModelCall | None,
        *,
        training: bool,
        copies: bool,
    ) -> None:
        self.dtype, self.settings, self.model_call = dtype, settings, model_call
        self.reports = training if model_call is None else model_call.reports
        # If dW needs x, PyTorch too refuses a change to it, and a copy would be a second one.
        # A CUDA graph's input, though, is overwritten before every replay.
        captured = is_capturing(x.device)
        copies_x = captured or not wants_gradient(parameters[0])
        # Each replay writes the mark. Until the first, the flag holds whatever its memory did.
        self.replays, self.replay_mark = 0, time.monotonic_ns()
        self.replay_flag = x.new_full((), self.replay_mark, dtype=torch.int64) if captured else None
        self.x = _leaf(x.reshape(-1, x.shape[-1]), copies_x)
        self.parameters = [_leaf(each, copies) for each in parameters]  # W, and any b
        self.N, self.V = len(self.x), len(parameters[0])
        self.versions, self.backward_passes = self._versions(), HeadCall.backward_passes
        self.checksums = None if copies or x.is_meta else _checksums(self.parameters)
        self.kept: list[Tensor] | None = None  # copies of the parameters
        self.kept_logits: Tensor | None = None
        self.passes: list[Any] = []  # of `fused.py`
        self.gathered: list[Gathered] = []

    def _versions(self) -> list[int | None]:
        tensors = (self.x, *self.parameters)
        return [None if each.is_inference() else torch_private.version_of(each) for each in tensors]

    def is_replayed(self) -> bool:
        """Whether the call is part of a CUDA graph, whose replays change its operands unseen."""
        return self.replay_flag is not None and not is_capturing(self.x.device)

    def latest_replay(self) -> int:
        """A number that grows if there has been a replay, and is 0 before the first."""
        if self.replay_flag is not None and self.replay_flag.item() == self.replay_mark:
            with torch.inference_mode():  # the capture may have been
                self.replay_flag.zero_()
            self.replays += 1
        return self.replays

    def _why_lost(self, parameters: list[Tensor]) -> str | None:
        if self._versions()[0] != self.versions[0]:
            return "the logits were not built, and the head's input has changed"
        return FREED if any(each.untyped_storage().nbytes() == 0 for each in parameters) else None

    def check(self, parameters: list[Tensor] | None = None, may_wait: bool = False) -> None:
        """Raise `StaleError` unless the parameters, or these copies, are as they were.

        Comparing checksums waits for a GPU, so a loss does that only if it has a reason.
        """
        if cause := self._why_lost(parameters or self.parameters):
            raise StaleError(cause)
        capturing = is_capturing(self.x.device)
        is_open = self.model_call is not None and self.model_call.open
        trusted = is_open or capturing or not (may_wait or self.x.is_cpu or self.is_replayed())
        quiet = self._versions() == self.versions
        quiet &= self.backward_passes == HeadCall.backward_passes
        if self.checksums is None or (trusted and quiet):
            return
        if self.is_replayed() and self.latest_replay() == 0:  # no checksum has been taken yet
            return
        if capturing and parameters is None and self.kept is not None:
            raise StaleError(CHANGED)  # they may have, and the copy is sure to serve
        checksums = _checksums(parameters or self.parameters)
        for now, then in zip(checksums, self.checksums, strict=True):
            if capturing:
                torch_private.assert_async((now == then).all(), CHANGED)
            elif not torch.equal(now, then):
                raise StaleError(CHANGED)

    def keep(self) -> None:
        """Let the logits be built after an optimiser's step."""
        safe = self.checksums is None or self.kept is not None or self.kept_logits is not None
        if safe or self.is_replayed() or self._why_lost(self.parameters):
            return
        capturing = is_capturing(self.x.device)  # where a check that fails is fatal
        with torch.inference_mode(False), torch.no_grad(), contextlib.suppress(StaleError):
            if not capturing:
                self.check()
            if are_few(*self.x.shape) and not capturing:
                self.kept_logits = self._logits(None)
            else:
                self.kept = [each.clone() for each in self.parameters]

    def _logits(self, rows: Tensor | None) -> Tensor:
        if self.kept_logits is not None:
            return self.kept_logits.clone() if rows is None else self.kept_logits[rows]
        parameters = self.kept or self.parameters
        self.check(parameters, may_wait=True)
        x = self.x if rows is None else self.x[rows]
        with op_scope("build_logits", x):
            return linear(*(each.to(self.dtype) for each in (x, *parameters)))

    def build(self, recipe: Recipe, rows: Tensor | None) -> Tensor:
        """The values of these rows, or of all. Call it with gradients off."""
        z = self._logits(rows)
        for step in recipe.steps:
            with op_scope("build_logits", z):
                z = step(z)
        # A fused value differs from a built one in its last bit, and `z > z.gather(...)` would
        # tell.
        for done in self.gathered:
            if not (
                done.recipe.has_softmax_of(recipe) and done.recipe.log_scale == recipe.log_scale
            ):
                continue
            if done.table is rows:
                z[done.places[:, None], done.ids] = done.values.to(z.dtype)
                continue
            at = self.places(done.places if done.table is None else done.table[done.places])
            at = at if rows is None else at[rows]
            given, ids = done.values[at].to(z.dtype), done.ids[at]
            z.scatter_(1, ids, given.where(at[:, None] >= 0, z.gather(1, ids)))
        return z

    def places(self, rows: Tensor, counted: Tensor | None = None) -> Tensor:
        """For each row of x, its last counted place in `rows`, or -1."""
        order = torch.arange(len(rows), device=rows.device)
        order = order if counted is None else order.where(counted, -1)
        return rows.new_full((self.N,), -1).scatter_reduce_(0, rows, order, "amax")

    def bias_of(self, recipe: Recipe) -> Tensor | None:
        biases = self.parameters[1:]
        if recipe.bias is not None:
            biases.append(recipe.bias.to(acc_dtype(self.dtype)) / recipe.bias_scale)
        return sum(biases[1:], biases[0]) if biases else None

    def run(self, op: Callable, x: Tensor, recipe: Recipe, ids: Tensor, **options: Any) -> Any:
        """One of the head's functions, on some rows of x. Call it with autocast off."""
        self.check()
        bias = self.bias_of(recipe)
        return op(
            x.to(self.dtype), self.parameters[0].to(self.dtype), ids,
            linear_bias=None if bias is None else bias.to(self.dtype),
            memory_budget=self.settings.budget, **recipe.options(), **options,
        )  # fmt: skip

    def note_use(self) -> None:
        if self.model_call is not None:
            self.model_call.used = True

    def report(self, cause: str) -> None:
        """Only the first: whatever follows it finds the logits built."""
        self.note_use()
        reports, self.reports = self.reports, False
        if reports and self.model_call is None:
            self.settings.report(cause)
        elif reports and self.model_call is not None:
            self.settings.report(cause, self.model_call.what, may_raise=self.model_call.open)
