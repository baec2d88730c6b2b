"""The ways through the N x V logits. They trade memory for matmuls, and give the same results.

To add a plan, subclass `Plan` and give it a place in `PLANS`.
"""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from nlm.common.gemm import spans
from nlm.functional.head import memory
from nlm.functional.head.gradients import (
    ExactSlice,
    Scratch,
    Source,
    empty_gradients,
    empty_store,
    scale_gradients,
    take_gradients,
)
from nlm.functional.head.head_op import HeadOp
from nlm.functional.head.memory import Blocks, Work
from nlm.functional.head.options import Wanted
from nlm.functional.head.sampled_gradients import SampledSlice
from nlm.functional.head.tokens import EVERY_TOKEN, Tokens, select, work_to_plan
from nlm.kernels.head.operands import StoredLogits
from nlm.kernels.runtime.events import PlanChoice, listeners, tell


class Backward(NamedTuple):
    upstream: list[Tensor]
    saved: list[Tensor]  # what the plan's forward gave, and then the op's `saved_result`
    inplace: bool  # it may overwrite those


class Plan:
    description: ClassVar[str]

    def __init__(self, op: HeadOp, tokens: Tokens = EVERY_TOKEN, traced: bool = False) -> None:
        self.op, self.tokens, self.traced = op, tokens, traced
        self.work = tokens.narrow(op.work)
        self.slice_of: Callable = functools.partial(ExactSlice, self.work)

    @classmethod
    def applies(cls, op: HeadOp) -> bool:
        """Whether it can give this op's gradients at all."""
        return True

    @classmethod
    def fits(cls, op: HeadOp, work: Work, traced: bool) -> bool:
        """Whether it stays within the budget. Few comparisons, since sizes may be symbolic."""
        return True

    def forward(self) -> list[Tensor]:
        """Drive the op over every token that counts. Gives what backward needs."""
        if self.work.N and self.work.V:
            for span in spans(self.work.N, memory.forward_rows(self.work)):
                self.op.forward(self.tokens.at(span), [])
        return []

    def empty_saved(self) -> list[Tensor]:
        """Tensors like those that a traced `forward` gives."""
        return []

    def backward(self, given: Backward) -> list[Tensor]:
        """The wanted ones of dX, dW and db."""
        raise NotImplementedError

    def take(self, blocks: Blocks, source: Source) -> list[Tensor]:
        return take_gradients(self.op, self.tokens, blocks, source, self.slice_of)


class ForwardOnly(Plan):
    description = "no gradient: one matmul"

    @classmethod
    def applies(cls, op: HeadOp) -> bool:
        return not any(op.work.wanted)


class Keep(Plan):
    """Forward stores an N x V matrix, so that backward needs no matmul but dX and dW."""

    @classmethod
    def fits(cls, op: HeadOp, work: Work, traced: bool) -> bool:
        if op.options.recomputes or work.kept_bytes() > work.limit():
            return False
        return not (
            Chunked.applies(op) and work.prefers_chunks() and Chunked.fits(op, work, traced)
        )

    def _store(self) -> list[Tensor]:
        N = self.work.N if self.work.V else 0
        # What a traced op saves may not depend on the targets, so it has room for every token.
        store = empty_store(self.work, self.op.work.N if self.traced else self.work.N)
        if N:
            self.op.forward(self.tokens.at(slice(0, N)), [part[:N] for part in store])
        for part in store if len(store[0]) > N else ():
            part[N:].zero_()
        return store


class KeepExponentials(Keep):
    description = "store the exponentials, which are the logits' gradient: three matmuls"

    @classmethod
    def applies(cls, op: HeadOp) -> bool:
        return op.has(HeadOp.row_factors) and not op.work.needs.stores_logits

    def forward(self) -> list[Tensor]:
        [exponentials] = self._store()
        return [self.op.row_factors(self.tokens.at(slice(None)), exponentials), exponentials]

    def empty_saved(self) -> list[Tensor]:
        return [self.op.empty(self.work.N), *empty_store(self.work, self.work.N)]

    def backward(self, given: Backward) -> list[Tensor]:
        (factors, exponentials), [upstream] = given.saved, given.upstream
        r = self.op.launch.times_upstream(factors, upstream)[self.tokens.at(slice(None))]
        whole = Blocks(self.work.N, self.work.V)
        return self.take(whole, lambda span, _: (exponentials[span], r))


class KeepLogits(Keep):
    description = "store the logits, and turn them into their gradient in backward: three matmuls"

    @classmethod
    def applies(cls, op: HeadOp) -> bool:
        work = op.work
        return work.needs.stores_logits and work.logit_dtype.itemsize == work.block_dtype.itemsize

    def forward(self) -> list[Tensor]:
        store = self._store()
        return [*self.op.state(), *store]

    def empty_saved(self) -> list[Tensor]:
        return [*self.op.empty_state(), *empty_store(self.work, self.work.N)]

    def backward(self, given: Backward) -> list[Tensor]:
        *state, logits, bases = given.saved
        work, stored, scratch = self.work, StoredLogits(logits, bases), Scratch(self.work)
        dlogits = self.op.dlogits(state, given.upstream)
        whole = given.inplace or work.kept_bytes() + logits.nbytes <= work.limit()

        def block(span: slice, columns: slice) -> tuple[Tensor, Tensor]:
            out = logits[span].view(work.block_dtype) if given.inplace else scratch(span, columns)
            return out, dlogits(self.tokens.at(span), columns, stored.part(span, columns), out)

        blocks = Blocks(work.N, work.V if whole else work.logit_slice())
        return self.take(blocks, block)


class Chunked(Plan):
    """Liger's way. A scalar's upstream gradient is one number, so backward has only to scale."""

    description = "take the gradients in forward, a chunk of tokens at a time: three matmuls"

    @classmethod
    def applies(cls, op: HeadOp) -> bool:
        # float16 has too little range for gradients without their loss scale.
        scalar = op.options.reduction != "none" and op.work.dtype != torch.float16
        in_place = KeepLogits.applies(op) or not op.work.needs.stores_logits
        holds = not op.options.recomputes
        return scalar and in_place and holds and op.has(HeadOp.forward_and_dlogits)

    @staticmethod
    def _copies(op: HeadOp, traced: bool) -> int:
        """A compiled backward may not scale saved gradients in place, so it holds them twice."""
        operands = zip((op.head.x, op.head.weight, op.head.bias), op.work.wanted, strict=True)
        held = (tensor for tensor, wanted in operands if traced and wanted and tensor is not None)
        return sum(tensor.numel() * tensor.itemsize for tensor in held)

    @classmethod
    def fits(cls, op: HeadOp, work: Work, traced: bool) -> bool:
        room = work.limit() - cls._copies(op, traced)
        return work.chunk_bytes(work.efficient_rows) <= room or work.kept_bytes() <= room

    def forward(self) -> list[Tensor]:
        scratch = Scratch(self.work)

        def block(span: slice, columns: slice) -> tuple[Tensor, Tensor]:
            out = scratch(span, columns)
            return out, self.op.forward_and_dlogits(self.tokens.at(span), out)

        rows = memory.chunk_rows(self.work, self._copies(self.op, self.traced))
        return self.take(Blocks(rows, self.work.V), block)

    def empty_saved(self) -> list[Tensor]:
        return empty_gradients(self.op)

    def backward(self, given: Backward) -> list[Tensor]:
        return scale_gradients(self.op, given.saved, given.upstream[0], given.inplace)


class Deferred(Plan):
    """For an op that seldom has a backward, so that its forward pays nothing for one."""

    description = "run a differentiable op in backward: four or five matmuls"

    @classmethod
    def applies(cls, op: HeadOp) -> bool:
        return op.has(HeadOp.differentiable_form)

    def forward(self) -> list[Tensor]:
        if self.work.budget is not None:
            now = self.work._replace(wanted=Wanted(False, False, False))
            memory.check_budget(now, self.op.differentiable_form(None).work)
        return super().forward()

    def backward(self, given: Backward) -> list[Tensor]:
        op = self.op.differentiable_form(given.saved[-1])
        plan = begin(op, traced=False)
        unused = [given.upstream[0].new_zeros(op.work.N)] * (op.differentiable - 1)
        return plan.backward(Backward([*given.upstream, *unused], plan.forward(), inplace=True))


class Recompute(Plan):
    description = "recompute the logits in backward, a block at a time: four or five matmuls"

    def forward(self) -> list[Tensor]:
        memory.sweep_blocks(self.work)  # a budget too small for backward is refused now, not then
        super().forward()
        return self.op.state()

    def empty_saved(self) -> list[Tensor]:
        return self.op.empty_state()

    def backward(self, given: Backward) -> list[Tensor]:
        dlogits, scratch = self.op.dlogits(given.saved, given.upstream), Scratch(self.work)

        def block(span: slice, columns: slice) -> tuple[Tensor, Tensor]:
            out = scratch(span, columns)
            return out, dlogits(self.tokens.at(span), columns, None, out)

        return self.take(memory.sweep_blocks(self.work), block)


class FromOutput(Recompute):
    description = "make the logits' gradient from the output, a block at a time: three matmuls"

    @classmethod
    def applies(cls, op: HeadOp) -> bool:
        return op.saved_result is not None


class Sampled(Plan):
    """An exact plan makes the logits' gradient, and its blocks are multiplied in part."""

    description = "multiply a sample of the vocabulary in backward"

    @classmethod
    def applies(cls, op: HeadOp) -> bool:
        return op.work.sampled is not None

    def _exact(self, kind: type[Plan], labels: Tensor) -> Plan:
        plan = kind(self.op, self.tokens, self.traced)
        plan.slice_of = functools.partial(SampledSlice, labels)
        return plan

    def _choose(self, traced: bool) -> type[Plan]:
        work = work_to_plan(self.op.work, self.tokens, self.op.options.skip_ignored, traced)
        return choose_plan(self.op, work, traced, EXACT_PLANS)

    def forward(self) -> list[Tensor]:
        kind, labels = self._choose(self.traced), self.op.labels  # type: ignore[attr-defined]
        number = self.op.empty(EXACT_PLANS.index(kind), 0)
        return [number, labels.clone(), *self._exact(kind, labels).forward()]

    def empty_saved(self) -> list[Tensor]:
        kind, labels = self._choose(traced=True), self.op.empty(self.work.N, dtype=torch.int64)
        return [self.op.empty(EXACT_PLANS.index(kind), 0), labels, *kind(self.op).empty_saved()]

    def backward(self, given: Backward) -> list[Tensor]:
        number, labels, *saved = given.saved
        return self._exact(EXACT_PLANS[len(number)], labels).backward(given._replace(saved=saved))


# The fastest first.
EXACT_PLANS = (ForwardOnly, KeepExponentials, KeepLogits, Chunked, Deferred, FromOutput, Recompute)
PLANS = (Sampled, *EXACT_PLANS)


def choose_plan(op: HeadOp, work: Work, traced: bool, among: tuple | None = None) -> type[Plan]:
    return next(plan for plan in among or PLANS if plan.applies(op) and plan.fits(op, work, traced))


def begin(op: HeadOp, traced: bool) -> Plan:
    """Prepare the op, leave out the tokens that do not count, and choose the plan."""
    counted, skip = op.prepare(), op.options.skip_ignored
    tokens = EVERY_TOKEN if counted is None else select(counted, op.work, skip)
    plan = choose_plan(op, work_to_plan(op.work, tokens, skip, traced), traced)(op, tokens, traced)
    if listeners:
        tell(PlanChoice(plan.description))
    return plan
