"""The ATen ops of PyTorch's backward formulas, on a deferred gradient.

They are linear in the gradient, so each is applied to every term alone. Users' code never gets
here: `tensor.py` builds a gradient before a hook or the like can touch it.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nlm import torch_private
from nlm.common.gemm import acc_dtype
from nlm.deferred.expression import Map
from nlm.deferred.layout import Index, Layout, compose, index_of, key_of, table_of
from nlm.deferred.steps import row_op
from nlm.deferred.storage import Frame, Rows, Wrapper, gradient_rows_of, is_gradient
from nlm.deferred.terms import Gradient, Term, column_sums, merged


def carry(name: str, op: Any, args: tuple, kwargs: dict) -> Tensor | None:
    """The op's result, or None if it needs the values."""
    g = args[0]
    if name in ("new_zeros", "new_empty_strided"):
        dtype, content = kwargs.get("dtype") or g.dtype, g.held.content
        layout = Layout(tuple(args[1]), tuple(args[2])) if args[2:] else Layout.contiguous(args[1])
        num_rows, rest = divmod(layout.numel(), content.width)
        zeros = content._replace(terms=(), num_rows=num_rows, dtype=dtype)
        return None if rest else g.like(zeros, layout)
    if name in ("slice_backward", "select_backward"):
        return _unslice(name, *args)
    if name in ("copy_", "index_put", "index_put_", "_index_put_impl_", "index_add", "index_add_"):
        return _place(name, args, kwargs)
    if name == "sum":
        total = _sum(*args)  # CUDA's autocast asks for a dtype
        return None if total is None else total.to(kwargs.get("dtype") or g.dtype)
    return _pointwise(name, op, args, kwargs)


def _terms(rows: Rows | None, device: torch.device) -> tuple[Term, ...] | None:
    """With their places among the view's rows. None unless the view has all of the gradient."""
    if rows is None or not rows.are_all():
        return None
    order = index_of(rows.layout, rows.content.num_rows)
    if order is None:
        return rows.content.terms
    return _moved(rows.content.terms, table_of(order, device).argsort())


def _moved(terms: tuple[Term, ...], places: Index) -> tuple[Term, ...]:
    terms = tuple(merged(terms, notes=True))
    return tuple(t._replace(places=compose(places, t.places, t.call.device)) for t in terms)


def _pointwise(name: str, op: Any, args: tuple, kwargs: dict) -> Tensor | None:
    if (found := row_op(name, op, args, kwargs)) is None:
        return None
    frame, g = found.frame, next(filter(is_gradient, args))
    inputs: list[Any] = []  # for each operand, a gradient's terms or an expression
    for each in found.operands:
        if rows := gradient_rows_of(each):
            inputs.append(_terms(frame.arrange(rows), g.device))
        else:  # the gradient may be kept, but a second N x V matrix may not
            inputs.append(found.node_of(each, copy=each.shape != frame.size))
    if None in inputs:
        return None
    call = g.held.content.calls[0]
    if name in ("add", "add_", "sub", "sub_", "rsub"):
        usual = name.startswith("add") and not kwargs and len(inputs) == len(args) == 2
        if not usual or any((t.shape, t.dtype) != (frame.size, found.dtype) for t in args):
            return None
        first, second = (t if isinstance(t, tuple) else (Term(call, None, t),) for t in inputs)
        terms = first + second
    else:
        several = sum(isinstance(each, tuple) for each in inputs) > 1
        owed = {
            i: merged(t, notes=not several) for i, t in enumerate(inputs) if isinstance(t, tuple)
        }
        if len({tuple(key_of(term.places) for term in each) for each in owed.values()}) > 1:
            return None
        terms = tuple(
            term._replace(
                values=found.of(
                    [
                        owed[i][n].values if i in owed else each.take(term.places)
                        for i, each in enumerate(inputs)
                    ]
                ),
                note=None if several else term.note,
            )
            for n, term in enumerate(next(iter(owed.values())))
        )
    width = frame.size[frame.axis]
    content = Gradient(terms, math.prod(frame.size) // width, width, found.dtype, (call,))
    if torch_private.writes(op):
        g.held.content = content
        return g
    return g.like(content, frame.layout())


def _unslice(name: str, g: Wrapper, size: list[int], dim: int, *span: int) -> Tensor | None:
    """The gradient of a tensor of this size, from that of its slice."""
    rows, dim = gradient_rows_of(g), dim % len(size)
    if rows is None or (terms := _terms(rows, g.device)) is None:
        return None
    chosen = slice(*span) if name == "slice_backward" else span[0]
    axis = (
        dim
        if rows.axis == g.dim()
        else rows.axis + (name == "select_backward" and dim <= rows.axis)
    )
    frame, width = Frame.of(tuple(size), axis), size[axis]
    if axis == dim:
        classes = range(width)[chosen]
        classes = range(classes, classes + 1) if isinstance(classes, int) else classes
        if classes.step > 1 or len(classes) != rows.content.width:
            return None
        edges = (classes.start, width - classes.stop)
        terms = tuple(
            term._replace(values=Map(lambda z: pad(z, edges), [term.values], width, g.dtype))
            for term in merged(terms, notes=True)
        )
    else:
        part = Layout.of(frame.layout().meta(g.dtype)[(*[slice(None)] * dim, chosen)])
        _, places, _ = part.split_rows(width)  # type: ignore[misc]
        terms = _moved(terms, index_of(places, math.prod(size) // width))
    content = rows.content._replace(terms=terms, num_rows=math.prod(size) // width, width=width)
    return g.like(content, frame.layout())


def _place(name: str, args: tuple, kwargs: dict) -> Tensor | None:
    """Put a gradient into some rows of another: for indexing, or a view that changed in place."""
    z, g = args[0], args[{"copy_": 1, "index_add": 3, "index_add_": 3}.get(name, 2)]
    into, rows = gradient_rows_of(z), gradient_rows_of(g)
    if into is None or rows is None or (terms := _terms(rows, z.device)) is None or kwargs:
        return None
    same = (z.dtype, len(into.classes), z.dim() - into.axis) == (
        g.dtype,
        len(rows.classes),
        g.dim() - rows.axis,
    )
    if not same or len(into.classes) != into.content.width:
        return None
    if name == "copy_":
        if z.shape != g.shape or (into.content.terms and not into.are_all()):
            return None
        places = index_of(into.layout, into.content.num_rows)
    else:
        if into.content.terms or into.axis != z.dim() - 1:
            return None
        numbers = table_of(into.layout, z.device).view(into.layout.size)
        if name.startswith("index_add"):
            places = numbers.index_select(args[1] % z.dim(), args[2])
        else:
            places = torch.ops.aten.index(numbers, args[1])
        if places.shape != rows.layout.size:
            return None
        places = places.flatten()
    content = into.content._replace(terms=_moved(terms, places))
    if not name.endswith("_"):
        return z.like(content, Layout.of(z))
    z.held.content = content
    return z


def _sum(g: Wrapper, dims: list[int] | None = None, keepdim: bool = False) -> Tensor | None:
    """For an operand that was broadcast: a number, one for each row, or one for each class."""
    rows = gradient_rows_of(g)
    if rows is None or not rows.are_all() or not rows.content.terms or rows.axis == g.dim():
        return None
    axes = {dim % g.dim() for dim in dims or range(g.dim())}
    if rows.axis in axes:
        wide = acc_dtype(g.dtype)
        totals = rows.content.summed(lambda strip: strip.sum(1, True, dtype=wide), 1, wide)
        return rows.layout.view_of(totals).unsqueeze(rows.axis).sum(list(axes), keepdim)
    if any(length > 1 and dim not in {*axes, rows.axis} for dim, length in enumerate(g.shape)):
        return None
    size = [1 if dim in axes else n for dim, n in enumerate(g.shape) if keepdim or dim not in axes]
    return column_sums(rows.content.terms, rows.content.width, acc_dtype(g.dtype)).view(size)
