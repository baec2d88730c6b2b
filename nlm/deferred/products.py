"""Finding the products onto the vocabulary in a head's own forward, and joining those that it adds.

LoRA's x Wᵀ + s · A(x) Bᵀ is one wider head: cat[x, s · A(x)] against cat[W, B].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from nlm import torch_private
from nlm.deferred.linear import Caller, deferred_linear
from nlm.deferred.operands import version_of
from nlm.deferred.tensor import Deferred
from nlm.functional.checks import is_dtensor

MATMULS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}
ADDS = {torch.add, Tensor.add, Tensor.__add__}
SCALINGS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
ALIGNMENT = 8  # of a joined head's features, without which a GPU's GEMMs are slow
ROWS_PER_FEATURE = 2  # below this, the joined weight and its gradient outweigh the logits


def vocabulary_of(head: nn.Module) -> int | None:
    """A head that does not state it has a parameter that is as long, and none that is longer."""
    if isinstance(width := getattr(head, "out_features", None), int):
        return width
    return max((length for each in head.parameters() for length in each.shape), default=None)


def product(caller: Caller, x: Tensor, weight: Any, bias: Any) -> Tensor:
    parameters = [weight] if bias is None else [weight, bias]
    if is_dtensor(weight):
        from nlm.deferred.parallel import parallel_linear  # DTensor takes long to import

        return parallel_linear(caller, x, *parameters)
    return deferred_linear(caller, x, *parameters)


def _operands(function: Callable, args: tuple, kwargs: dict) -> tuple[Any, Any, Any] | None:
    """x, W and b, if the call is x Wᵀ + b."""
    if function is linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        usual = given.keys() - {"bias"} == {"input", "weight"} and given["weight"].dim() == 2
        return (given["input"], given["weight"], given.get("bias")) if usual else None
    if function in MATMULS and len(args) == 2 and not kwargs and isinstance(args[1], Tensor):
        usual = args[1].dim() == 2 and (args[0].dim() == 2 or function.__name__ != "mm")
        return (args[0], args[1].T, None) if usual else None
    return None


class Term(NamedTuple):
    """scale · (x Wᵀ + b)."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0


class Sum(NamedTuple):
    terms: list[Term]
    versions: list[tuple[Tensor, int | None]]  # of every tensor on the way to it, and its own


class Products(TorchFunctionMode):
    """It is on while the head's forward runs."""

    def __init__(self, head: nn.Module, caller: Caller) -> None:
        super().__init__()
        self.head, self.caller, self.V = head, caller, vocabulary_of(head)
        self.checkpointed = torch_private.has_saved_tensor_hooks()
        self.first: Tensor | None = None  # product
        self.sums: dict[int, Sum] = {}  # by the id of a deferred tensor, which its entry holds

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.register_hook, Tensor.retain_grad):  # a joined head would pass it by
            self.sums.clear()
        operands = _operands(function, args, kwargs)
        if operands is None or not self._makes_logits(*operands[:2]):
            result = function(*args, **kwargs)
            if not kwargs and isinstance(result, Deferred):
                self._follow(function, args, result)
            return result
        result = product(self.caller, *operands)
        self.first = result if self.first is None else self.first
        given = [(each, version_of(each)) for each in operands if each is not None]
        self._note(result, Sum([Term(*operands)], given))
        return result

    def _makes_logits(self, x: Tensor, weight: Tensor) -> bool:
        """A quantised head's autograd Function would take a dense gradient, and a checkpoint in
        the head would run again without this mode. Products of weights are no logits."""
        if len(weight) != self.V or isinstance(x, nn.Parameter):
            return False
        if torch_private.has_saved_tensor_hooks() != self.checkpointed:
            return False
        first = self.first
        alike = first is None or (isinstance(first, Deferred) and first.shape[:-1] == x.shape[:-1])
        return alike and not torch_private.in_function_forward()

    def _note(self, result: Tensor, *parts: Sum) -> None:
        if isinstance(result, Deferred) and (torch.is_grad_enabled() or not self.caller.training):
            versions = [each for part in parts for each in part.versions]
            terms = [term for part in parts for term in part.terms]
            self.sums[id(result)] = Sum(terms, [*versions, (result, version_of(result))])

    def _follow(self, function: Callable, args: tuple, result: Tensor) -> None:
        if len(args) != 2 or (left := self.sums.get(id(args[0]))) is None:
            return
        if function in ADDS and id(args[1]) in self.sums:
            self._note(result, left, self.sums[id(args[1])])
        elif function in SCALINGS and type(args[1]) in (int, float):
            terms = [term._replace(scale=term.scale * args[1]) for term in left.terms]
            self._note(result, left._replace(terms=terms))
        elif function is Tensor.to and result.is_floating_point():
            self._note(result, left)

    def _may_join(self, found: Sum) -> bool:
        """Hooks on the head's layers, such as FSDP's, need the gradient to pass through them."""
        layers = [each for each in self.head.modules() if each is not self.head]
        watched = self.caller.copies or any(map(torch_private.output_hooks, layers))
        same = all(then is not None and version_of(each) == then for each, then in found.versions)
        x = found.terms[0].x
        return same and not watched and x.shape[:-1].numel() >= ROWS_PER_FEATURE * x.shape[-1]

    def joined(self, output: Any) -> Any:
        """A sum of products as one, which the fused ops can take. Any other sum stays row-wise."""
        found = self.sums.get(id(output))
        if self.first is None or found is None or len(found.terms) < 2 or not self._may_join(found):
            return output
        terms, dtype = found.terms, min(self.first, output, key=Tensor.element_size).dtype
        xs = [(term.x * term.scale).to(dtype) for term in terms]
        weights = [term.weight.to(dtype) for term in terms]
        spare = -sum(x.shape[-1] for x in xs) % ALIGNMENT
        operands = [
            torch.cat([*parts, parts[0].new_zeros(*parts[0].shape[:-1], spare)], -1)
            for parts in (xs, weights)
        ]
        if biases := [term.bias * term.scale for term in terms if term.bias is not None]:
            operands.append(sum(biases[1:], biases[0]).to(dtype))
        with torch.autocast(output.device.type, enabled=False):
            return deferred_linear(self.caller, *operands).to(output.dtype)
