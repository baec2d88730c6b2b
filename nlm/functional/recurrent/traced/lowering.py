"""A graph of ATen ops, run on symbols."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor, fx

from nlm.functional.recurrent.traced import rules
from nlm.functional.recurrent.traced.program import Untraceable
from nlm.functional.recurrent.traced.symbols import Symbol

HOLDS_A_TENSOR = "reads a tensor that is no argument; use a number, or one of `parameters`"
SECOND_MATMUL = "is a second matmul, and the time loop has only the recurrent weight's"
MATMULS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "matmul", "linear", "bilinear"}
NO_RULE = "has no rule for a kernel"
# What a result's dtype and shape already say.
DESCRIPTIVE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def name_of(op: Any) -> str:
    """`add` for `aten.add.Tensor`. Another library's op keeps its namespace."""
    return str(op).removeprefix("aten.").rpartition(".")[0]


class Lowering:
    """After an `Untraceable`, `node` is the one that raised it."""

    def __init__(self, module: fx.GraphModule, arguments: list[Symbol], upstream: int) -> None:
        """The last `upstream` arguments are gradients, and backward begins where one is read."""
        self.module, self.sample = module, arguments[0]
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self.values: dict[fx.Node, Any] = dict(zip(placeholders, arguments, strict=True))
        self.upstream = set(placeholders[-upstream:])
        self.shared = {self._storage(argument) for argument in arguments}
        self.node = placeholders[0]

    @staticmethod
    def _storage(symbol: Symbol) -> int:
        return symbol.tags.untyped_storage().data_ptr()

    def run(self) -> Any:
        for self.node in self.module.graph.nodes:  # noqa: B020
            node = self.node
            if getattr(node.meta.get("val"), "is_meta", False):
                continue  # PyTorch works out a shape, as it does for a gradient that is all zeros
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value)
            self.sample.program.in_backward |= not self.upstream.isdisjoint(node.all_input_nodes)
            if node.op == "output":
                return args[0]
            if node.target is operator.getitem:
                self.values[node] = args[0][args[1]]
            elif node.op == "call_function":
                self.values[node] = self._call(node.target, args, kwargs, node.meta.get("val"))

    def _value(self, node: fx.Node) -> Any:
        if node.op != "get_attr":
            return self.values[node]
        held = operator.attrgetter(str(node.target))(self.module)
        if not isinstance(held, Tensor) or held.numel() != 1 or held.requires_grad:
            raise Untraceable(HOLDS_A_TENSOR)
        return self.sample.filled(held.item(), held.shape)

    def _call(self, op: Any, args: Any, kwargs: Any, made: Any) -> Any:
        name = name_of(op)
        if name in rules.COPIES | rules.ALIASES | rules.VIEWS and not str(op).endswith(".dtype"):
            return self._move(name, op, args, kwargs, made)
        in_place, name = name.endswith("_"), name.removesuffix("_")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Untraceable("draws random numbers; pass noise in with the input")
        if name not in rules.RULES or (name.startswith("bitwise") and made.dtype != torch.bool):
            raise Untraceable(SECOND_MATMUL if name in MATMULS else NO_RULE)
        rule, options = rules.RULES[name], {k: v for k, v in kwargs.items() if k not in DESCRIPTIVE}
        try:
            inspect.signature(rule).bind(*args, **options)
        except TypeError:
            raise Untraceable(f"{NO_RULE} with {' and '.join(options) or 'these'}") from None
        result = rule(*args, **options)
        if isinstance(result, tuple):
            pairs = zip(result, made, strict=True)
            return [None if a is None or b is None else self._as(a, b) for a, b in pairs]
        result = self._as(result, made, truncate=name in ("_to_copy", "copy"))
        if not in_place:
            return result
        if self._storage(args[0]) in self.shared:
            raise Untraceable("changes an argument, or memory that has views, in place")
        args[0].tags.copy_(result.tags)
        return args[0]

    def _as(self, result: Any, made: Tensor, truncate: bool = False) -> Symbol:
        """In the dtype and shape that PyTorch gave. Integers are held as floats."""
        result = result if isinstance(result, Symbol) else self.sample.filled(result)
        if made.dtype == torch.bool:
            result = result if result.is_bool else result != 0
        elif made.dtype in (torch.int32, torch.int64):
            result = rules.trunc(result) if truncate else result
        elif made.dtype not in (torch.float32, torch.get_default_dtype()):
            raise Untraceable(f"gives {made.dtype}, and a cell computes in float32")
        tags = result.tags
        tags = tags.reshape(made.shape) if tags.numel() == made.numel() else tags.expand(made.shape)
        return result.tagged(tags.clone())

    def _move(self, name: str, op: Any, args: Any, kwargs: Any, made: Any) -> Any:
        args = fx.node.map_aggregate(args, lambda a: a.tags if isinstance(a, Symbol) else a)
        tags = args[0].reshape(made.shape) if name in rules.RESHAPES else op(*args, **kwargs)
        if name in rules.VIEWS:
            self.shared.add(self._storage(self.sample.tagged(args[0])))
        tagged = self.sample.tagged
        return tagged(tags) if isinstance(tags, Tensor) else list(map(tagged, tags))
