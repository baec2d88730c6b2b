"""The ATen ops after which logits are still deferred. Views are in `tensor.py`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlm import torch_private
from nlm.common.gemm import acc_dtype
from nlm.deferred.call import are_few
from nlm.deferred.expression import Expression, Map
from nlm.deferred.layout import Layout, table_of
from nlm.deferred.recipe import Recipe
from nlm.deferred.storage import Frame, Rows, Wrapper, gradient_rows_of, is_gradient, rows_of
from nlm.functional.checks import PLAIN
from nlm.functional.wiring import wants_gradient

# Each has its `dim` at this place.
SOFTMAXES = {"_softmax": 1, "_log_softmax": 1}
SOFTMAXES |= {"_softmax_backward_data": 2, "_log_softmax_backward_data": 2}
CONTIGUOUS = {*SOFTMAXES, "masked_fill"}  # their result is, whatever their operands are
# These are pointwise, though some releases of PyTorch do not tag them so.
UNTAGGED = {"_to_copy", "clone", "masked_fill", "where", "rsub", "softplus", "softplus_backward"}
UNTAGGED |= {"hardtanh", "hardtanh_backward", "gelu", "gelu_backward", "leaky_relu", "silu"}
UNTAGGED |= {"leaky_relu_backward", "silu_backward", "xlogy", "lt", "le", "gt", "ge", "eq", "ne"}
MAX_DEPTH = 100  # of an expression. A loop that deepens one at each step would take quadratic time.


class RowOp(NamedTuple):
    """A call of an op that treats each row alone."""

    function: Callable[..., Tensor]  # of the same rows of each operand
    operands: list[Tensor]
    frame: Frame  # of the result
    dtype: torch.dtype

    def of(self, inputs: list[Expression]) -> Map:
        return Map(self.function, inputs, self.frame.size[self.frame.axis], self.dtype)

    def node_of(self, operand: Tensor, copy: bool) -> Expression | None:
        if not isinstance(operand, Wrapper):
            return self.frame.node_of(operand, copy)
        rows = rows_of(operand)
        rows = rows and self.frame.arrange(rows)
        return rows and rows.node()


def _frame(name: str, z: Tensor, axis: int, operands: list[Tensor], kwargs: dict) -> Frame | None:
    """PyTorch orders a result's axes as its first operand's. None if that would part a row."""
    shapes = {each.shape for each in operands}
    size = torch.broadcast_shapes(*shapes) if len(shapes) > 1 else z.shape
    axis += len(size) - z.dim()
    # Nobody relies on a gradient's strides, unless they were asked for.
    leaders = [] if is_gradient(z) else operands
    first = next((each for each in leaders if each.shape == size and all(each.stride())), z)
    if first.shape != size or first.is_contiguous() or (name in CONTIGUOUS and leaders):
        layout = Layout.contiguous(size)
    else:
        order = kwargs.get("memory_format") or torch.preserve_format
        layout = Layout.of(torch.empty_like(Layout.of(first).meta(z.dtype), memory_format=order))
    return Frame.of(size, axis, layout.stride) if layout.stride[axis] == 1 else None


def row_op(name: str, op: Any, args: tuple, kwargs: dict) -> RowOp | None:
    """None unless the call is understood in full."""
    plain, in_place = name.removesuffix("_"), torch_private.writes(op)
    known = torch.Tag.pointwise in op.tags or plain in UNTAGGED or plain in SOFTMAXES
    tensors = [each for each in args if isinstance(each, Tensor)]
    if not known or any(isinstance(each, Tensor) for each in kwargs.values()):
        return None
    z = next(filter(is_gradient, args), None)
    z = next((each for each in args if rows_of(each)), None) if z is None else z
    rows = rows_of(z) or gradient_rows_of(z)
    if z is None or rows is None or rows.axis == z.dim() or (in_place and z is not args[0]):
        return None
    places = [i for i, each in enumerate(args) if isinstance(each, Tensor) and each.dim()]
    operands = [args[i] for i in places]
    usual = all(
        type(each) in PLAIN or (isinstance(each, Wrapper) and each.dim()) for each in tensors
    )
    usual &= all(each.device == z.device and each.layout == torch.strided for each in operands)
    usual &= (kwargs.get("device") or z.device) == z.device and not kwargs.get("pin_memory")
    frame = _frame(name, z, rows.axis, operands, kwargs) if usual else None
    if frame is None or 0 in frame.size or (in_place and frame.size != z.shape):
        return None
    # A number in a tensor may be changed later, as a learned temperature is.
    given = [
        each.detach().clone() if isinstance(each, Tensor) and not each.dim() else each
        for each in args
    ]
    if plain in SOFTMAXES:
        if given[SOFTMAXES[plain]] % len(frame.size) != frame.axis:
            return None
        given[SOFTMAXES[plain]] = 1
    options = {key: value for key, value in kwargs.items() if key != "memory_format"}
    for place in places:
        given[place] = None

    def function(*strips: Tensor) -> Tensor:
        filled = list(given)
        for place, strip in zip(places, strips, strict=True):
            filled[place] = strip.clone() if in_place and place == 0 else strip
        return op(*filled, **options)

    # On no rows, the op gives its dtype and raises its own errors.
    width = frame.size[frame.axis]
    probe = function(*(torch.empty(0, width, dtype=t.dtype, device=z.device) for t in operands))
    return RowOp(function, operands, frame, probe.dtype) if isinstance(probe, Tensor) else None


def apply(name: str, op: Any, args: tuple, kwargs: dict) -> Tensor | None:
    """The op's result, or None if it needs the values."""
    if name in ("index", "index_select"):
        return _select(args[0], op, list(args[1:]))
    if (found := row_op(name, op, args, kwargs)) is None:
        return None
    z = next(each for each in found.operands if rows_of(each))
    real = (each for each in found.operands if not isinstance(each, Wrapper))
    if not all(may_hold(each) for each in real if each.shape == found.frame.size):
        return None
    in_place = torch_private.writes(op)
    if in_place and not rows_of(z).are_all():  # type: ignore[union-attr]
        return None
    inputs = [found.node_of(each, copy=True) for each in found.operands]
    if None in inputs or (node := found.of(inputs)).depth > MAX_DEPTH:  # type: ignore[arg-type]
        return None
    deferred = [each for each in inputs if each and each.calls]
    if len(deferred) == 1 and (source := deferred[0].logits) is not None:
        others = [each for each in args if each is not z]
        if z is args[0] or name == "add":
            recipe = _recipe(name.removesuffix("_"), z, source, others, kwargs, found.dtype)
            node.made_by(source, recipe if found.frame.size == z.shape else None)
    _outlast_the_weight(node)
    if in_place:
        z.held.content, z.held.values = node, None  # type: ignore[attr-defined]
        return z
    return _result(z, node, found.frame.layout())  # type: ignore[arg-type]


def may_hold(matrix: Tensor) -> bool:
    """Whether an expression may take a real tensor that is as large as itself.

    Its gradient would be N x V, and checkpointing could not free it.
    """
    return not (wants_gradient(matrix) or torch_private.has_saved_tensor_hooks())


def _outlast_the_weight(node: Expression) -> None:
    """Only the logits, and the steps by which a plain loss follows from them, need not."""
    known = node.logits
    if known is None or known.recipe.exponentiated or len(known.recipe.classes) < known.call.V:
        for call in node.calls:
            call.keep()


def is_bias(value: Any, z: Tensor, dtype: torch.dtype) -> bool:
    """Whether the fused ops of a head of this dtype can add it to z without rounding it."""
    if type(value) not in PLAIN or not value.is_floating_point() or value.device != z.device:
        return False
    rows, narrow = rows_of(z), value.itemsize <= acc_dtype(dtype).itemsize
    along = rows is not None and value.shape[-1:] == z.shape[rows.axis :] == (value.numel(),)
    return narrow and along and value.dim() <= z.dim()


def _recipe(
    name: str, z: Tensor, source: Any, others: list, kwargs: dict, dtype: torch.dtype
) -> Recipe | None:
    recipe: Recipe = source.recipe
    if name in ("clone", "_to_copy"):
        widens = dtype.is_floating_point and (dtype == z.dtype or dtype.itemsize > z.itemsize)
        return recipe if widens else None
    if kwargs:
        return None
    if name in ("mul", "div", "neg") and len(others) == (name != "neg"):
        return recipe.scaled(others[0] if others else -1, divide=name == "div")
    if name == "add" and len(others) == 1 and is_bias(others[0], z, source.call.dtype):
        if wants_gradient(others[0]):  # autograd would sum the gradient for it; see `AddBias`
            return None
        return recipe.biased(others[0].detach().flatten().clone())
    if name == "tanh":
        return recipe.capped()
    return recipe.normalised("log" in name) if name in ("_softmax", "_log_softmax") else None


def _select(z: Any, op: Any, others: list) -> Tensor | None:
    """Indexing of the leading axes is the same indexing of their row numbers."""
    rows: Rows | None = rows_of(z)
    if rows is None or not 0 < rows.axis == z.dim() - 1:
        return None
    if isinstance(others[0], int):
        others = [others[0] + z.dim() * (others[0] < 0), *others[1:]]
    try:
        index = op(table_of(rows.layout, z.device).view(rows.layout.size), *others)
    except (IndexError, RuntimeError):  # it reaches the vocabulary, or real logits raise too
        return None
    if not index.numel():
        return torch.empty(*index.shape, len(rows.classes), dtype=z.dtype, device=z.device)
    node = rows.content.take(index.flatten().contiguous()).cut(rows.classes)
    _outlast_the_weight(node)
    return _result(z, node, Layout.contiguous((*index.shape, node.width)))


def _result(z: Wrapper, node: Expression, layout: Layout) -> Tensor:
    result, call = z.like(node, layout), node.calls[0]
    few = node.num_rows < call.N and are_few(node.num_rows, call.D)
    if few and not z.requires_grad:
        result.held.build(None, writes=True)  # a row that is kept must not keep the head alive
    return result
