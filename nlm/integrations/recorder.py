"""The fused loss of a Hugging Face causal model under `torch.compile`.

The head gives a plain object that records the model's scaling and capping, and the model's
`loss_function` turns that record into one fused call. The record knows its shape, dtype and device,
and any other use builds the logits.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from nlm import torch_private
from nlm.common.pytree import tree_map_only
from nlm.deferred.head import BREAK_THE_GRAPH
from nlm.deferred.settings import Settings
from nlm.functional import linear_cross_entropy
from nlm.functional.checks import PLAIN
from nlm.functional.wiring import autocast_dtype
from nlm.integrations import heads

LOSS_ARGUMENTS = {"logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index"}
LOSS_ARGUMENTS |= {"shift_labels", "source", "target", "kwargs"}
# "mul" or "div" and a number, "to" and a dtype, or "tanh" and None.
Step = tuple[str, Any]
# What the logits share with the head's input, and so can tell without being built.
LIKE_HIDDEN = {"device", "ndim", "layout", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu"}
METHODS = {name for name in dir(Tensor) if callable(getattr(Tensor, name))}
OPERATORS = ["eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "bool", "len", "getitem", "setitem"]
OPERATORS += [r + op for op in ("add", "sub", "mul", "truediv", "pow", "matmul") for r in ("", "r")]
IN_PLACE = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "ipow": "pow_"}


def suits(kind: type) -> bool:
    """Whether its forward calls `loss_function`, and that has no option which is unknown here."""
    from transformers.loss.loss_utils import ForCausalLMLoss, fixed_cross_entropy

    forwards = [inspect.unwrap(vars(c)["forward"]) for c in kind.__mro__ if "forward" in vars(c)]
    losses = (ForCausalLMLoss, fixed_cross_entropy)
    known = all(set(inspect.signature(each).parameters) <= LOSS_ARGUMENTS for each in losses)
    return known and any("loss_function" in each.__code__.co_names for each in forwards)


def why_not(model: Any) -> str | None:
    head = model.get_output_embeddings()
    if model.loss_function is not causal_loss:
        return "its loss_function is not the usual causal one, which torch.compile needs"
    if not heads.is_linear(head) or type(head.weight) not in PLAIN:
        return "its head is wrapped or sharded, inside a compiled model"
    if torch_private.output_hooks(head) or torch_private.input_hooks(head):
        return "its head has hooks, such as FSDP's, inside a compiled model"
    return None


class _Recording:
    def __init__(self, head: Any, settings: Settings) -> None:
        self.head, self.settings, self.fused = head, settings, False
        self.cause: str | None = None

    def withhold(self, head: nn.Module, args: tuple[Tensor]) -> Tensor:
        """The head's own forward gets no rows."""
        (self.hidden,) = args
        return self.hidden.new_empty(0, self.hidden.shape[-1])

    def record(self, *_: Any) -> "RecordedLogits":
        return RecordedLogits(self, self.hidden, autocast_dtype(self.hidden), [])


def is_recording(head: nn.Module) -> bool:
    hooks = torch_private.input_hooks(head)
    return any(isinstance(getattr(hook, "__self__", None), _Recording) for hook in hooks)


def run(head: Any, settings: Settings, forward: Callable, args: tuple, kwargs: dict) -> Any:
    recording = _Recording(head, settings)
    torch_private.replace_forward_hooks(head, recording.withhold, recording.record)
    try:
        output = forward(*args, **kwargs)
    finally:
        torch_private.replace_forward_hooks(head, None, None)
    if recording.cause or not recording.fused:
        cause = recording.cause and f"{recording.cause}; {BREAK_THE_GRAPH}"
        settings.report(cause or "its loss did not come from its head")
    return _without_records(output)


def _without_records(output: Any) -> Any:
    """What a compiled graph has not built is None, and keeps its place among the fields."""
    if isinstance(output, dict):
        for name in [name for name in output if isinstance(output[name], RecordedLogits)]:
            output[name] = output[name].built
    elif isinstance(output, tuple):
        return tuple(each.built if isinstance(each, RecordedLogits) else each for each in output)
    return output


class RecordedLogits:
    def __init__(self, source: _Recording, hidden: Tensor, cast: Any, steps: list[Step]) -> None:
        self.source, self.hidden, self.cast, self.steps = source, hidden, cast, steps
        self.built: Tensor | None = None
        first = hidden.dtype if hidden.dtype == torch.float64 else cast or hidden.dtype
        self.dtype = [first, *(value for kind, value in steps if kind == "to")][-1]
        self.shape = hidden.shape[:-1] + source.head.weight.shape[:1]

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def autocast(self) -> torch.autocast:
        """As when the model called its head."""
        return torch.autocast(self.device.type, self.cast, enabled=self.cast is not None)

    def build(self, why: str) -> Tensor:
        if self.built is None:
            self.source.cause = self.source.cause or why
            with self.autocast():
                z = linear(self.hidden, self.source.head.weight, self.source.head.bias)
                for kind, value in self.steps:
                    z = z.tanh() if value is None else getattr(z, kind)(value)
            self.built = z
        return self.built

    def options(self) -> dict[str, Any] | None:
        """The temperature and cap that give these logits, if any do."""
        scale, softcap = 1.0, None
        for kind, value in self.steps:
            if kind == "tanh":
                if softcap is not None:
                    return None
                scale, softcap = 1.0, 1 / scale
            elif kind != "to":
                scale = scale * value if kind == "mul" else scale / value
        return {"temperature": (softcap or 1.0) / scale, "softcap": softcap}

    def _step_of(self, name: str, args: tuple, kwargs: dict) -> Step | None:
        if name == "to" and not args and list(kwargs) == ["dtype"]:
            args, kwargs = (kwargs["dtype"],), {}
        if kwargs or len(args) > 1:
            return None
        if not args:
            casts = {"float": ("to", torch.float32), "contiguous": ("to", self.dtype)}
            return ("tanh", None) if name == "tanh" else casts.get(name)
        if name == "to" and isinstance(args[0], torch.dtype):
            widens = args[0] in (self.dtype, torch.float32, torch.float64)
            return ("to", args[0]) if widens else None
        kind = {"mul": "mul", "rmul": "mul", "div": "div", "truediv": "div"}.get(name.strip("_"))
        scales = isinstance(args[0], int | float) and 0 < args[0] < math.inf
        return (kind, args[0]) if kind and scales else None

    def _apply(self, name: str, *args: Any, **kwargs: Any) -> Any:
        step = self._step_of(name, args, kwargs) if self.built is None else None
        if step is None:
            return getattr(self.build(f"it applies {name} to them"), name)(*args, **kwargs)
        if name in ("mul_", "div_"):
            self.steps = [*self.steps, step]
        elif step[0] != "to" or step[1] != self.dtype:
            return RecordedLogits(self.source, self.hidden, self.cast, [*self.steps, step])
        return self

    def __getattr__(self, name: str) -> Any:
        if name in LIKE_HIDDEN:
            return getattr(self.hidden, name)
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in METHODS:
            return lambda *args, **kwargs: self._apply(name, *args, **kwargs)
        return getattr(self.build(f"it reads their {name}"), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0]._apply("tanh")
        args, kwargs = tree_map_only(
            RecordedLogits, lambda z: z.build("it passes them to a function"), (args, kwargs or {})
        )
        return function(*args, **kwargs or {})


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._apply(name, *args)


for _name in OPERATORS:
    setattr(RecordedLogits, f"__{_name}__", _operator(f"__{_name}__"))
for _name, _method in IN_PLACE.items():
    setattr(RecordedLogits, f"__{_name}__", _operator(_method))


def causal_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | float | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, which also takes recorded logits."""
    recorded = isinstance(logits, RecordedLogits)
    options = logits.options() if recorded and logits.built is None else None
    if options is None or logits.shape[-1] != vocab_size:
        from transformers.loss.loss_utils import ForCausalLMLoss

        if recorded:
            logits = logits.build("they are not scaled or capped logits of vocab_size classes")
        given: Any = (num_items_in_batch, ignore_index, shift_labels)
        return ForCausalLMLoss(logits, labels, vocab_size, *given, **others)
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
    target, source = shift_labels.to(logits.device), logits.source
    if target.numel() == logits.hidden.shape[:-1].numel():
        target = target.reshape(logits.shape[:-1])
    with logits.autocast():
        loss = linear_cross_entropy(
            logits.hidden, source.head.weight, target, linear_bias=source.head.bias,
            reduction="mean" if num_items_in_batch is None else "sum", ignore_index=ignore_index,
            memory_budget=source.settings.budget,
            sampled_backward=source.settings.sampled_backward, **options,
        )  # fmt: skip
    source.fused = True
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    # A tensor of its own, since models add to it in place.
    return loss.float() / (1 if num_items_in_batch is None else num_items_in_batch)
