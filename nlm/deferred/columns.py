"""One class's column, such as `log_probs[..., blank]`. It stays a view, so writes to it count."""

from typing import Any

import torch
from torch import Tensor

from nlm import torch_private
from nlm.deferred import fused
from nlm.deferred.expression import Real, evaluate, unobserved
from nlm.deferred.layout import Layout
from nlm.deferred.storage import MAX_PIECES, Rows, Storage, Wrapper, column_of
from nlm.deferred.terms import Gradient


def _evaluate(z: Wrapper, rows: Rows) -> Tensor:
    found = fused.column(z, rows)
    if found is None:
        [found] = evaluate([rows.node()], lambda strip: [strip], rows.call, compares=True)
    with unobserved():
        return found.to(z.dtype).clone().view(rows.layout.size)


def values_of_column(z: Wrapper) -> Tensor | None:
    """None for any other view. A loop over a column's parts finds it evaluated once, whole."""
    rows, held = column_of(z), z.held
    if rows is None or any(call.is_replayed() for call in rows.content.calls):
        return None
    count, key = rows.content.num_rows, (rows.content, rows.classes)
    if key not in held.columns:
        if 4 * rows.layout.numel() < count and held.pieces < MAX_PIECES // 2:
            held.pieces += 1
            return _evaluate(z, rows)
        if len(held.columns) >= MAX_PIECES:
            return None
        held.columns[key] = _evaluate(z, rows._replace(axis=1, layout=Layout((count,), (1,))))
    return rows.layout.view_of(held.columns[key])


def defer_gradient(column: Any, rows: Rows) -> None:
    """Autograd would put a column's gradient into an N x V matrix of zeros."""
    kind, calls = type(column), list(rows.content.calls)

    def deferred(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
        [g], own = gradients, tuple(calls)
        if not torch_private.backward_retains_graph():
            calls.clear()  # a loss that is kept must not keep them
        usual = torch_private.subclass_overrides_are_on() and not torch.is_grad_enabled()
        if type(g) is not Tensor or not own or not usual:
            return None
        values = Real(g.reshape(-1, 1).clone())
        values.calls = own
        content = Gradient.of(own[0], values)
        return (kind(Storage(content), Layout.contiguous(g.shape), g.dtype, g.device),)

    column.grad_fn.register_prehook(deferred)
