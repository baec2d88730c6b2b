"""The one road from a public function to its plan, through autograd and `torch.compile`.

linear_cross_entropy -> run -> _Head -> forward -> Plan.forward -> HeadOp.forward -> a launcher
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlm import compat
from nlm.functional import wiring
from nlm.functional.backends import takes_kernels
from nlm.functional.head import plans, tokens
from nlm.functional.head.arguments import WAY_OUT
from nlm.functional.head.gradients import empty_gradients
from nlm.functional.head.head_op import OPS, HeadOp
from nlm.functional.head.options import Inputs, Options
from nlm.functional.replay import replayed
from nlm.functional.wiring import wants_gradient


def run(inputs: Inputs, options: Options) -> list[Tensor]:
    """The op's results, on the backend that is set, and joined to autograd."""
    options = options._replace(
        kernels=takes_kernels(inputs.x, inputs.x.dtype, loss=options.op == "cross_entropy"),
        needs_dx=wants_gradient(inputs.x),
        needs_dw=wants_gradient(inputs.weight),
        needs_db=wants_gradient(inputs.bias),
    )
    return _apply(inputs, options)


def _wanted(options: Options) -> list[bool]:
    """`options.wanted`, for traced code. Torch 2.10 cannot compile a named tuple's property."""
    return [options.needs_dx, options.needs_dw, options.needs_db]


def _apply(inputs: Inputs, options: Options) -> list[Tensor]:
    if any(_wanted(options)):
        return list(_Head.apply(options, *inputs))
    return _call_forward(inputs, options)


@replayed
def forward(inputs: Inputs, options: Options, traced: bool) -> list[Tensor]:
    """The results. For backward, then: the plan's number, its tokens, and what it saves.

    The number is the length of an empty tensor, which a compiled graph carries at no cost.
    """
    op = OPS[options.op](inputs, options)
    plan = plans.begin(op, traced)
    saved = plan.forward()
    if not any(options.wanted):
        return op.results()
    number = op.empty(plans.PLANS.index(type(plan)), 0)
    return [*op.results(), number, plan.tokens.save(op.work, traced), *saved]


def empty_forward(inputs: Inputs, options: Options) -> list[Tensor]:
    op = OPS[options.op](inputs, options)
    if not any(options.wanted):
        return op.empty_results()
    work = tokens.work_to_plan(op.work, tokens.EVERY_TOKEN, options.skip_ignored, traced=True)
    plan = plans.choose_plan(op, work, traced=True)
    number, order = op.empty(plans.PLANS.index(plan), 0), op.empty(work.N, dtype=torch.int64)
    return [*op.empty_results(), number, order, *plan(op).empty_saved()]


@replayed
def backward(inputs: Inputs, options: Options, given: plans.Backward) -> list[Tensor]:
    op, (number, order, *saved) = OPS[options.op](inputs, options), given.saved
    plan = plans.PLANS[len(number)](op, tokens.restore(order, op.work, options.skip_ignored))
    return plan.backward(given._replace(saved=saved))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *tensors: Any) -> tuple[Tensor, ...]:
        op, inputs = OPS[options.op], Inputs(*tensors)
        found, count = _call_forward(inputs, options), op.count_results(options)
        results, saved = found[:count], found[count:]
        if op.saved_result is not None:
            saved = [*saved, results[op.saved_result]]
        ctx.options = options
        wiring.save_for_backward(ctx, options.kernels, *inputs.for_backward(), *saved)
        ctx.mark_non_differentiable(*results[op.differentiable :])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        options, count = ctx.options, len(Inputs._fields)
        upstream = list(gradients[: OPS[options.op].differentiable])
        name = f"linear_{'log_' * options.log}{options.op}"
        tensors = wiring.saved_tensors(ctx, name, WAY_OUT, *upstream)
        inputs, saved = Inputs(*tensors[:count]), tensors[count:]
        if ctx.kernels != options.kernels:  # activation checkpointing has recomputed
            options = options._replace(kernels=ctx.kernels)
        if wiring.traced():
            found = _backward_op(upstream, saved, *_flat(inputs, options))
        else:
            given = plans.Backward(upstream, saved, wiring.is_last_backward())
            found = _eagerly(backward, inputs, options, given)
        return None, *wiring.spread(found, _wanted(options)), *[None] * (count - 3)


def _call_forward(inputs: Inputs, options: Options) -> list[Tensor]:
    if wiring.traced():
        return _forward_op(*_flat(inputs, options))
    return _eagerly(forward, inputs, options, False)


def _eagerly(function: Callable, inputs: Inputs, options: Options, last: Any) -> list[Tensor]:
    """Past the dispatcher, which costs as much as a small launch."""
    name = f"{options.op}_{function.__name__}"
    return wiring.ranged(name, wiring.without_autocast, inputs.x, function, inputs, options, last)


# A registered op takes x, a list of the other inputs, and each field of Options. Only here are
# they flat.


def _flat(inputs: Inputs, options: Options) -> tuple:
    x, *others = inputs
    return x, others, *options


def _unflatten(x: Tensor, others: list[Any], *options: Any) -> tuple[Inputs, Options]:
    return Inputs(x, *others), Options(*options)


def _op_of(*flat: Any) -> HeadOp:
    inputs, options = _unflatten(*flat)
    return OPS[options.op](inputs, options)


def _traced_forward(*flat: Any) -> list[Tensor]:
    inputs, options = _unflatten(*flat)
    return wiring.without_autocast(inputs.x, forward, inputs, options, True)


def _traced_backward(upstream: list[Tensor], saved: list[Tensor], *flat: Any) -> list[Tensor]:
    (inputs, options), given = _unflatten(*flat), plans.Backward(upstream, saved, inplace=False)
    return wiring.without_autocast(inputs.x, backward, inputs, options, given)


_FLAT = f"Tensor x, Tensor?[] inputs, {wiring.schema_of(Options)}"
_forward_op = wiring.register_op(
    "head_forward", _traced_forward,
    fake=lambda *flat: empty_forward(*_unflatten(*flat)),
    flops=lambda *flat: _op_of(*flat).flops(backward=False),
    schema=f"({_FLAT}) -> Tensor[]",
)  # fmt: skip
_backward_op = wiring.register_op(
    "head_backward", _traced_backward,
    fake=lambda upstream, saved, *flat: empty_gradients(_op_of(*flat)),
    flops=lambda upstream, saved, *flat: _op_of(*flat).flops(backward=True),
    schema=f"(Tensor[] upstream, Tensor[] saved, {_FLAT}) -> Tensor[]",
)  # fmt: skip


def _by_name(**fields: Any) -> list[Tensor]:
    tensors = {name: fields.pop(name) for name in Inputs._fields if name in fields}
    return _apply(Inputs(**tensors), Options(**fields))


compat.register_head_ops(_by_name)
