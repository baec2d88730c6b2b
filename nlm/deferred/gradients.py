"""Backward. A fused function's gradient is deferred too: a note of what the private graph owes.

Autograd's nodes pass the notes along, and the head's node settles them all in one backward pass.
Anything else that touches that gradient, such as a hook, gets the dense one.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm import torch_private
from nlm.deferred.call import HeadCall
from nlm.deferred.recipe import Recipe
from nlm.deferred.storage import (
    Gradient,
    Layout,
    Logits,
    Rows,
    Storage,
    Wrapper,
    gradient_of,
    rows_of,
)

# The ATen ops in the backward of `steps.py` and of views. Some are given the result's size.
SIZED = {"slice_backward", "select_backward", "new_zeros", "new_empty_strided"}
JOINS = {"add", "index_put", "index_add", "index_add_", "copy_"}
CARRIED = SIZED | JOINS | {"mul", "div", "neg", "tanh_backward", "clone", "_to_copy"}
CARRIED |= {"_log_softmax_backward_data"}
ARITHMETIC_NODES = ("Mul", "Div", "Neg", "Tanh", "Add", "LogSoftmax", "torch::autograd::CopySlices")
# Their Functions hand on each tensor as it is, and its gradient too.
TRUSTED = ("torch.", "deepspeed.", "nlm.")


class Owed(NamedTuple):
    results: list[Tensor]  # on the private graph
    upstream: list[Tensor]


class Settled(NamedTuple):
    gradients: list[Tensor | None]  # of x and of each parameter


def settle(owed: Gradient, *others: Tensor) -> list[Tensor | None]:
    """The gradients of x, of each parameter, and of `others`."""
    leaves = [owed.call.x, *owed.call.parameters, *others]
    totals: list[Tensor | None] = [None] * len(leaves)
    parts = [note.gradients for note in owed.notes if isinstance(note, Settled)]
    if notes := [note for note in owed.notes if isinstance(note, Owed)]:
        found = iter(
            torch.autograd.grad(
                [result for note in notes for result in note.results],
                [leaf for leaf in leaves if leaf.requires_grad],
                [upstream for note in notes for upstream in note.upstream],
                retain_graph=torch_private.backward_retains_graph(), allow_unused=True,
            )
        )  # fmt: skip
        parts.append([next(found) if leaf.requires_grad else None for leaf in leaves])
    for part in parts:
        for i, (total, gradient) in enumerate(zip(totals, part, strict=False)):
            if gradient is not None:
                totals[i] = gradient if total is None else total + gradient
    return totals


def follows_values(z: Tensor, rows: Rows) -> bool:
    """Whether autograd's way from z to the head undoes just what made z's values.

    It does not after a change through `.data`, or where a Function of the user's picks the way.
    """
    node: Any = z.grad_fn
    arithmetic, number = 0, z.output_nr
    while node is not None:
        function = torch_private.function_of(node)
        if function is DeferredHead:
            return node.call() is rows.logits.call and arithmetic == rows.logits.recipe.arithmetic
        if function is None:
            edge = next((each for each in node.next_functions if each[0] is not None), (None, 0))
        elif function.__module__.startswith(TRUSTED) and number < len(node.next_functions):
            edge = node.next_functions[number]
        else:
            return False
        arithmetic += node.name().startswith(ARITHMETIC_NODES)
        node, number = edge
    return False


def _later(z: Wrapper) -> Callable[[], Tensor]:
    """A function that gives z's present values, and leaves it unbuilt."""
    content, values, layout = z.held.content, z.held.values, Layout.of(z)
    if content is None:
        return lambda: layout.view_of(values)  # type: ignore[arg-type]
    return lambda: layout.view_of(content.build().contiguous())


def carry(name: str, op: Any, args: tuple, kwargs: dict) -> Tensor | None:
    """A node's op on deferred gradients keeps their notes, and how to do it in earnest."""
    if name not in CARRIED:
        return None
    given = [t for t in (args if name in JOINS else args[:1]) if isinstance(t, Tensor)]
    owed = [gradient_of(t) for t in given if t.is_floating_point()]
    first = owed[0] if owed else None
    if first is None or any(each is None or each.call is not first.call for each in owed):
        return None
    z, notes = args[0], tuple(note for each in owed if each is not None for note in each.notes)
    dtype, device = kwargs.get("dtype") or z.dtype, z.device
    layout = Layout.contiguous(args[1] if name in SIZED else z.shape)
    if name.startswith("new_"):
        layout = layout if name == "new_zeros" else layout._replace(stride=tuple(args[2]))
        zeros = Gradient(
            first.call, (), lambda: torch.zeros(layout.size, dtype=dtype, device=device)
        )
        return z.like(Storage(zeros), layout, dtype)
    if name == "copy_":  # in the backward of an op that changed a view in place
        source, target = _later(args[1]), Layout.of(z)

        def overwritten() -> Tensor:
            target.view_of(values := first.build().contiguous()).copy_(source())
            return values

        assert owed[1] is not None
        z.held.content = Gradient(first.call, owed[1].notes, overwritten)
        return z
    later = [_later(each) if isinstance(each, Wrapper) else each for each in args]

    def dense() -> Tensor:
        return op(*(each() if callable(each) else each for each in later), **kwargs)

    if name.endswith("_"):  # on the zeros that its node has just made
        z.held.content = Gradient(first.call, notes, dense)
        return z
    return z.like(Storage(Gradient(first.call, notes, dense)), layout, dtype)


class DeferredHead(torch.autograd.Function):
    """x Wᵀ + b. It saves what `linear` does, so autograd refuses what it would for that."""

    @staticmethod
    def forward(
        ctx: Any, kind: type[Wrapper], call: HeadCall, x: Tensor, *parameters: Tensor
    ) -> Any:
        ctx.call, ctx.shape = weakref.ref(call), x.shape  # a loss that is kept must not keep it
        weight = parameters[0]
        ctx.save_for_backward(
            x if weight.requires_grad else None, weight if x.requires_grad else None
        )
        layout = Layout.contiguous((*x.shape[:-1], call.V))
        return kind(Storage(Logits(call, None, Recipe())), layout, call.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), owed = ctx.saved_tensors, gradient_of(upstream)
        if owed is not None and owed.call is ctx.call():
            dx, *others = settle(owed)
            gradients = [None if dx is None else dx.view(ctx.shape), *others]
        else:
            g = upstream.reshape(-1, upstream.shape[-1])
            gradients = [
                None if weight is None else (g @ weight.to(g.dtype)).view(ctx.shape),
                None if x is None else g.T @ x.reshape(len(g), -1).to(g.dtype),
                *(g.sum(0) if wanted else None for wanted in ctx.needs_input_grad[4:]),
            ]
        HeadCall.backward_passes += 1
        return None, None, *gradients


class AddBias(torch.autograd.Function):
    """`z + bias` for a trained bias, whose gradient has to be settled here."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, bias: Tensor) -> Tensor:
        result, ctx.shape = z + bias, bias.shape
        rows = rows_of(result)
        ctx.leaf = rows and rows.logits.recipe.bias.requires_grad_()  # type: ignore[union-attr]
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> tuple[Tensor, Tensor | None]:
        owed = gradient_of(upstream)
        if owed is None:
            return upstream, upstream.sum_to_size(ctx.shape)
        *gradients, own = settle(owed, ctx.leaf)
        with torch_private.without_subclass_overrides():
            settled = Storage(owed._replace(notes=(Settled(gradients),)))
            return upstream.like(settled, Layout.of(upstream)), own.view(ctx.shape)  # type: ignore[union-attr]


class Results(NamedTuple):
    private: list[Tensor]
    dtype: torch.dtype | None  # that PyTorch would give
    dense: Callable[[Tensor], list[Tensor]]  # the same from real logits


class Fused(torch.autograd.Function):
    """Joins results on the private graph to the logits on the user's."""

    @staticmethod
    def forward(ctx: Any, z: Wrapper, rows: Rows, results: Results) -> tuple[Tensor, ...]:
        ctx.held, ctx.follows = (z, rows, results), z.requires_grad and follows_values(z, rows)
        ctx.layout = Layout.of(z)
        return tuple(
            each.detach().to(results.dtype, copy=True, memory_format=torch.contiguous_format)
            for each in results.private
        )

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        if ctx.held is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        z, rows, results = ctx.held
        if not torch_private.backward_retains_graph():
            ctx.held = None
        # With `__torch_function__` off, a hook could not be told from one of autograd's nodes.
        defers = ctx.follows and torch_private.subclass_overrides_are_on()

        def dense() -> Tensor:
            with torch.no_grad():
                real = rows.build()
            with torch.enable_grad():
                return torch.autograd.grad(results.dense(real.requires_grad_()), real, upstream)[0]

        with torch_private.without_subclass_overrides():
            if torch.is_grad_enabled():  # `create_graph`, which the fused ops cannot do
                if z.held.content is not rows.logits or Layout.of(z) != ctx.layout:
                    raise RuntimeError("the logits have been modified by an inplace operation")
                z = z.view_as(z)  # or its hooks would run twice
                [gradient] = torch.autograd.grad(results.dense(z), z, upstream, create_graph=True)
            elif defers:
                given = [g.to(r.dtype) for g, r in zip(upstream, results.private, strict=True)]
                owed = Gradient(rows.logits.call, (Owed(results.private, given),), dense)
                gradient = z.like(Storage(owed), Layout.contiguous(ctx.layout.size))
            else:
                rows.logits.call.report("their gradient is read, or does not lead to the head")
                gradient = dense()
        return gradient, None, None
