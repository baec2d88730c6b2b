"""The ATen ops after which logits are still deferred. Views are in `tensor.py`."""

from typing import Any

import torch
from torch import Tensor

from nlm.deferred.call import are_few
from nlm.deferred.recipe import Recipe
from nlm.deferred.storage import Layout, Logits, Rows, Storage, Wrapper, meta_of, rows_of
from nlm.functional.checks import PLAIN
from nlm.functional.wiring import wants_gradient


def apply(name: str, op: Any, args: tuple, kwargs: dict) -> Tensor | None:
    """The op's result, or None if it needs the values."""
    if name == "add" and not isinstance(args[0], Wrapper):
        args = args[::-1]
    z, *others = args
    rows = rows_of(z)
    if rows is None:
        return None
    if name in ("index", "index_select"):
        return _select(z, rows, op, others)
    recipe, dtype = _arithmetic(name.removesuffix("_"), z, rows, others, kwargs)
    if recipe is None:
        return None
    if name.endswith("_"):
        return _in_place(z, rows, recipe) if dtype == z.dtype else None
    order = torch.contiguous_format if name == "_log_softmax" else kwargs.get("memory_format")
    result = Layout.of(torch.empty_like(meta_of(z), memory_format=order or torch.preserve_format))
    found = result.split_rows(rows.logits.call.V)
    if found is None or found[0] != rows.axis:  # a row would no longer be adjacent in memory
        return None
    index = rows.logits.rows
    if not (rows.are_all() and found[1].is_contiguous()):
        source = rows.numbers()
        found[1].view_of(index := source.new_empty(source.numel())).copy_(source)
    return _result(z, Logits(rows.logits.call, index, recipe), result, dtype)


def is_bias(value: Any, z: Tensor, rows: Rows) -> bool:
    if type(value) not in PLAIN or not value.is_floating_point() or value.device != z.device:
        return False
    return value.shape[-1:] == z.shape[rows.axis :] == (value.numel(),) and value.dim() <= z.dim()


def _arithmetic(
    name: str, z: Tensor, rows: Rows, others: list, kwargs: dict
) -> tuple[Recipe | None, torch.dtype]:
    recipe, dtype = rows.logits.recipe, z.dtype
    if name == "clone":
        return recipe, dtype
    if name == "_to_copy":
        wide = kwargs.get("dtype") or dtype
        widens = wide.is_floating_point and (wide == dtype or wide.itemsize > dtype.itemsize)
        stays = (kwargs.get("device") or z.device) == z.device
        return recipe.cast(wide) if widens and stays else None, wide
    if kwargs:
        return None, dtype
    if name in ("mul", "div", "neg"):
        return recipe.scaled(others[0] if others else -1, divide=name == "div"), dtype
    if name == "tanh":
        return recipe.capped(), dtype
    if name == "add" and len(others) == 1 and is_bias(others[0], z, rows):
        if wants_gradient(others[0]):  # autograd would sum the gradient for it; see `AddBias`
            return None, dtype
        bias = others[0].detach().flatten().clone()
        return recipe.biased(bias), torch.promote_types(dtype, bias.dtype)
    if name == "_log_softmax" and others[0] % z.dim() == rows.axis:
        dtype = torch.float32 if others[1] else dtype  # its `half_to_float`
        return recipe.cast(dtype).normalised(), dtype
    return None, dtype


def _in_place(z: Wrapper, rows: Rows, recipe: Recipe) -> Tensor | None:
    """A storage has one recipe, so the op must reach all of it."""
    if rows.layout.numel() < rows.logits.num_rows() or rows.layout.repeats():
        return None
    z.held.content, z.held.values, z.held.pieces = rows.logits._replace(recipe=recipe), None, {}
    return z


def _select(z: Wrapper, rows: Rows, op: Any, others: list) -> Tensor | None:
    """Indexing of the leading axes is the same indexing of their row numbers."""
    if not 0 < rows.axis == z.dim() - 1:
        return None
    if isinstance(others[0], int):
        others = [others[0] + z.dim() * (others[0] < 0), *others[1:]]
    try:
        index = op(rows.numbers(), *others)
    except (IndexError, RuntimeError):  # it reaches the vocabulary, or real logits raise too
        return None
    layout = Layout.contiguous((*index.shape, rows.logits.call.V))
    return _result(z, rows.logits._replace(rows=index.flatten().contiguous()), layout, z.dtype)


def _result(z: Wrapper, logits: Logits, layout: Layout, dtype: torch.dtype) -> Tensor:
    result, call = z.like(Storage(logits), layout, dtype), logits.call
    few = logits.num_rows() < call.N and are_few(logits.num_rows(), call.x.shape[1])
    if few and not z.requires_grad:  # so that a row which is kept does not keep the head alive
        result.held.build(None, writes=True)
    return result
