"""What each `Plan` does in forward and in backward."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from nlm.common.gemm import spans
from nlm.functional.head.gradients import (
    ExactSlice,
    Scratch,
    Source,
    empty_gradients,
    empty_store,
    scale_gradients,
    take_gradients,
)
from nlm.functional.head.head_op import OPS, Backward, BlockGradient, HeadOp, route_for
from nlm.functional.head.memory import Blocks
from nlm.functional.head.options import Inputs, Options
from nlm.functional.head.route import Plan
from nlm.functional.head.sampled_gradients import SampledSlice
from nlm.kernels.head.operands import StoredLogits, select
from nlm.kernels.runtime.events import RouteChoice, listeners, tell


def begin(inputs: Inputs, options: Options, traced: bool) -> HeadOp:
    """The op, on its route and ready for its plan's forward."""
    op = OPS[options.op](inputs, options, route_for(inputs, options, traced))
    counted = op.prepare()
    if counted is not None and op.route.drops_tokens:
        op.drop_tokens(counted, traced)
    if listeners:
        tell(RouteChoice(op.route))
    return op


def _gradients(op: HeadOp, blocks: Blocks, source: Source) -> list[Tensor]:
    exact = op.route.problem.sampled is None
    return take_gradients(op, blocks, source, ExactSlice if exact else SampledSlice)


def _in_chunks(op: HeadOp, traced: bool) -> list[Tensor]:
    for span in spans(op.route.problem.N if op.V else 0, op.route.rows):
        op.forward(op.rows(span), [])
    return op.state() if any(op.wanted) else []


def _store(op: HeadOp, traced: bool) -> list[Tensor]:
    """The N x V matrix. A traced op may not size it by the targets, so has room for every token."""
    N = op.route.problem.N
    store = empty_store(op, op.N if traced else N)
    if N and op.V:
        op.forward(op.rows(slice(0, N)), [part[:N] for part in store] if traced else store)
    for part in store if traced and N < op.N else ():
        part[N:].zero_()
    return store


def _keep_exponentials(op: HeadOp, traced: bool) -> list[Tensor]:
    [exponentials] = _store(op, traced)
    return [op.row_factors(op.rows(slice(0, op.route.problem.N)), exponentials), exponentials]


def _from_exponentials(op: HeadOp, given: Backward) -> list[Tensor]:
    (factors, exponentials), [upstream], N = given.saved, given.upstream, op.route.problem.N
    r = select(op.backend.scale_by_grad_output(factors, upstream), op.rows(slice(0, N)))
    g = exponentials if op.order is None else exponentials[:N]
    return _gradients(op, op.route.blocks, lambda span, columns: (g, r))


def _keep_logits(op: HeadOp, traced: bool) -> list[Tensor]:
    store = _store(op, traced)
    return [*op.state(), *store]


def _from_logits(op: HeadOp, given: Backward) -> list[Tensor]:
    *state, logits, bases = given.saved
    route, stored, scratch = op.route, StoredLogits(logits, bases), Scratch(op)
    dlogits = op.dlogits(state, given.upstream)

    def block(span: slice, columns: slice) -> tuple[Tensor, Tensor]:
        out = logits[span].view(route.block_dtype) if given.inplace else scratch(span, columns)
        return out, dlogits(op.rows(span), columns, stored.part(span, columns), out)

    return _gradients(op, Blocks(route.problem.N, op.V) if given.inplace else route.blocks, block)


def _gradients_in_forward(op: HeadOp, traced: bool) -> list[Tensor]:
    """Liger's way. A scalar's upstream gradient is one number, so backward has only to scale."""
    return _in_scratch(op, lambda rows, columns, _, out: op.forward_and_dlogits(rows, out))


def _recompute(op: HeadOp, given: Backward) -> list[Tensor]:
    return _in_scratch(op, op.dlogits(given.saved, given.upstream))


def _in_scratch(op: HeadOp, fill: BlockGradient) -> list[Tensor]:
    scratch = Scratch(op)

    def block(span: slice, columns: slice) -> tuple[Tensor, Tensor]:
        out = scratch(span, columns)
        return out, fill(op.rows(span), columns, None, out)

    return _gradients(op, op.route.blocks, block)


class Passes(NamedTuple):
    forward: Callable[[HeadOp, bool], list[Tensor]]  # given whether it is traced: what it saves
    backward: Callable[[HeadOp, Backward], list[Tensor]]  # the wanted ones of dX, dW and db
    empty_saved: Callable[[HeadOp], list[Tensor]]  # like what a traced forward saves


PASSES = {
    Plan.FORWARD_ONLY: Passes(_in_chunks, lambda op, given: op.backward(given), lambda op: []),
    Plan.KEEP_EXPONENTIALS: Passes(
        _keep_exponentials, _from_exponentials, lambda op: [op.empty(op.N), *empty_store(op, op.N)]
    ),
    Plan.KEEP_LOGITS: Passes(
        _keep_logits, _from_logits, lambda op: [*op.empty_state(), *empty_store(op, op.N)]
    ),
    Plan.CHUNKED: Passes(_gradients_in_forward, scale_gradients, empty_gradients),
    Plan.RECOMPUTE: Passes(_in_chunks, _recompute, lambda op: op.empty_state()),
}
