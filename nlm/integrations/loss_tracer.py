"""Finding which logits a model's own cross-entropy pairs with which labels.

Models shift, pad, mask and flatten their labels in many ways, and no attribute says how. So each
op that moves the labels is repeated on their indices, until they arrive at `cross_entropy`.

The labels are a tensor subclass, and so see each op on themselves. Deferred logits would take
their cross-entropy first, so once the head has run, a function mode sees every op. It stays out of
the layers before the head, which it would slow down and which may be compiled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode

from nlm import torch_private
from nlm.common.pytree import tree_leaves, tree_map_only
from nlm.deferred.storage import Wrapper

IGNORED = -100
FIRST_INDEX = 2**30  # above any id, so that what the model pads the labels with is no index
LOSSES = (cross_entropy, nll_loss)
SLICES = {"__getitem__", "narrow"}
MOVES = SLICES | {"roll", "pad", "cat", "concat", "masked_fill", "masked_select", "where"}
MOVES |= {"view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "index_select"}
MOVES |= {"contiguous", "clone", "detach", "to", "long", "split", "chunk", "unbind"}


class _Origin(NamedTuple):
    calls: "list[LossCall]"  # the tracer's
    argument: str  # "labels" or "shift_labels"
    indices: Tensor  # of each entry in that argument, from FIRST_INDEX up
    shifted: bool


class LossCall(NamedTuple):
    """One call of `cross_entropy` or `nll_loss`, which was skipped."""

    argument: str  # where its target came from
    shifted: bool  # whether the model has moved the labels to the left
    indices: Tensor  # of each target in the flattened argument, or -1 for one that does not count
    target: Tensor
    ignore_index: int
    logits: Tensor | None  # one row for each target, classes last. None if it had no such logits.


class _Labels(Tensor):
    nlm_origin: _Origin

    @classmethod
    @torch_private.disable_compiler
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return _trace(function, args, kwargs or {})


class LossTracer(TorchFunctionMode):
    """Give a model `arguments`, and enter this once its head has run. A cross-entropy on any of
    them then gives 0, and is listed in `calls`."""

    def __init__(self, targets: dict[str, Tensor]) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        self.lost_track = False  # the head's logits met a target that some other op had made
        self.arguments = {}
        for name, ids in targets.items():
            indices = FIRST_INDEX + torch.arange(ids.numel(), device=ids.device).view(ids.shape)
            own = ids.clone(memory_format=torch.contiguous_format)  # models change them in place
            self.arguments[name] = _labels(own, _Origin(self.calls, name, indices, shifted=False))

    @torch_private.disable_compiler
    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function in LOSSES and _origin_of(args[1]) is None:
            self.lost_track |= isinstance(args[0], Wrapper)
        # Losses call float() to widen the logits, and the fused ops cannot narrow them.
        if function is Tensor.float and isinstance(args[0], Wrapper) and args[0].itemsize == 8:
            return args[0]
        return _trace(function, args, kwargs or {})


def _labels(ids: Tensor, origin: _Origin) -> _Labels:
    labels = ids.as_subclass(_Labels)
    labels.nlm_origin = origin
    return labels


def _origin_of(value: object) -> _Origin | None:
    return getattr(value, "nlm_origin", None)


def _trace(function: Callable, args: tuple, kwargs: dict) -> Any:
    name = getattr(function, "__name__", "")
    plain, options = tree_map_only(_Labels, lambda ids: ids.as_subclass(Tensor), (args, kwargs))
    if function in LOSSES and (origin := _origin_of(args[1])):
        return _skip_loss(function, origin, plain[0], plain[1].clone(), **options)
    result = function(*plain, **options)
    if name == "__setitem__":
        _follow_assignment(*args)
    return _follow(function, args, options, result) if name in MOVES else result


def _follow(function: Callable, args: tuple, options: dict, result: Any) -> Any:
    name = function.__name__
    moved = tree_leaves(args if name == "where" else args[:1])
    if (origin := next(filter(None, map(_origin_of, moved)), None)) is None:
        return result
    if name == "roll" or (name in SLICES and result.storage_offset() > args[0].storage_offset()):
        origin = origin._replace(shifted=True)
    args = tree_map_only(
        Tensor, lambda each: own.indices if (own := _origin_of(each)) else each, args
    )

    def followed(ids: Tensor, indices: Tensor) -> Tensor:
        return _labels(ids, origin._replace(indices=indices)) if ids.dtype == torch.int64 else ids

    indices = function(*args, **options)
    is_one = isinstance(result, Tensor)
    return followed(result, indices) if is_one else tuple(map(followed, result, indices))


def _follow_assignment(ids: Any, where: Any, value: object) -> None:
    """`ids` may be a plain tensor, which only the mode will see again."""
    old, new = _origin_of(ids), _origin_of(value)
    if new is not None and ids.dtype == torch.int64:
        indices = torch.zeros_like(ids) if old is None else old.indices
        indices[where] = new.indices.clone()
        ids.nlm_origin = new._replace(indices=indices)


def _skip_loss(
    function: Callable, origin: _Origin, logits: Tensor, target: Tensor, **options: Any
) -> Tensor:
    counts = (origin.indices >= FIRST_INDEX) & (target != options["ignore_index"])
    indices = (origin.indices - FIRST_INDEX).where(counts, -1)
    rows = logits.movedim(min(1, logits.dim() - 1), -1)
    paired = function is cross_entropy and rows.shape[:-1] == target.shape
    origin.calls.append(
        LossCall(
            origin.argument, origin.shifted, indices, target, options["ignore_index"],
            logits=rows if paired else None,
        )
    )  # fmt: skip
    shape = target.shape if options["reduction"] == "none" else ()
    return torch.zeros(shape, dtype=logits.dtype, device=logits.device)
