"""Putting off a model's call of its output layer, until it is known what the logits are for.

The head is still called once, with its hooks, when the loss is taken. FSDP therefore gathers
its weight then, however it is grouped, and hooks the loss for backward.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nlm import torch_private
from nlm.functional.checks import PLAIN
from nlm.functional.wiring import autocast_dtype

# "mul" or "div" and a number, "to" and a dtype, or "tanh" and None.
Step = tuple[str, Any]
BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def why_not(head: Any) -> str | None:
    """Why the head may compute something else than x Wᵀ + b, or show its logits to others."""
    if type(head).forward is not nn.Linear.forward:
        return (
            f"its head is a {type(head).__module__}.{type(head).__name__}, and no plain nn.Linear"
        )
    if "forward" in head.__dict__ or torch_private.call_override(head) is not None:
        return "its head's forward has been replaced"
    hooks = torch_private.output_hooks(head)
    if any(
        not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp") for hook in hooks
    ):
        return "its head has a hook, which would miss the logits"
    if (hooks or torch_private.input_hooks(head)) and torch.compiler.is_compiling():
        return "its head has hooks, such as FSDP's, inside a compiled model"
    if type(head.weight) not in PLAIN and type(head.weight).__name__ != "DTensor":
        return f"its head's weight is a {type(head.weight).__name__}"
    return None


def is_intercepted(head: nn.Module) -> bool:
    return isinstance(getattr(torch_private.call_override(head), "__self__", None), Interception)


def _fingerprint(head: Any) -> list[Tensor]:
    """Sums of each row's bits. Fused optimisers and `.data` change weights, and not versions."""
    parts = [part.detach() for part in (head.weight, head.bias) if part is not None]
    return [part.view(BITS[part.itemsize]).sum(-1, dtype=BITS[part.itemsize]) for part in parts]


class Interception:
    """While it lasts, a call of the head gives `wrap` of its `Pending` logits."""

    def __init__(self, head: Any, wrap: Callable[["Pending"], Any], budget: int | None) -> None:
        self.head, self.wrap, self.budget = head, wrap, budget
        self.active = self.traced = self.fused = False
        self.cause: str | None = None  # of real logits while it lasted
        self.fingerprint: list[Tensor] | None = None

    def record(self, hidden: Tensor) -> Any:
        return self.wrap(Pending(self, hidden))

    def start(self) -> None:
        self.active = True
        torch_private.override_call(self.head, self.record)
        self.traced = torch.compiler.is_compiling()
        if self.traced:  # the compiler goes straight to `forward`, unless there are hooks
            torch_private.replace_forward_hooks(
                self.head, self._withhold, lambda *_: self.record(self.withheld)
            )

    def _withhold(self, head: nn.Module, args: tuple[Tensor]) -> Tensor:
        """The head's own forward gets no rows."""
        (self.withheld,) = args
        return self.withheld.new_empty(0, self.withheld.shape[-1])

    def stop(self) -> None:
        self.active = False
        torch_private.override_call(self.head, None)
        if self.traced:
            torch_private.replace_forward_hooks(self.head, None, None)

    def call(self, hidden: Tensor, compute: Callable[[Tensor], Any]) -> Any:
        """Run `compute` as the head's forward. FSDP may cast what that returns, so it is kept."""
        if self.traced:  # then it has no hooks
            return compute(hidden)
        head, results = self.head, []

        def forward(x: Tensor) -> Any:
            self._check_weights()
            results.append(compute(x))
            return results[0]

        head.forward = forward
        try:
            torch_private.call_past_override(head, hidden)
        finally:
            del head.forward
        return results[0]

    def _check_weights(self) -> None:
        if type(self.head.weight) not in PLAIN:
            raise RuntimeError(
                "the logits cannot be built, because the head's weight is sharded; with FSDP, use "
                "them before backward, and keep the root's reshard_after_forward off"
            )
        if self.active:
            self.note_weights()
        elif not all(map(torch.equal, _fingerprint(self.head), self.fingerprint or ())):
            raise RuntimeError(
                "the logits were not built in the forward pass, and the head's weights have "
                "changed since; call outputs.logits.detach() before the optimiser's step"
            )

    def note_weights(self) -> None:
        if self.fingerprint is None and type(self.head.weight) in PLAIN:
            self.fingerprint = _fingerprint(self.head)


class Pending:
    """Logits that are not built: the head's input, and what has been done to them since."""

    def __init__(self, source: Interception, hidden: Tensor) -> None:
        self.source, self.hidden = source, hidden
        self.steps: list[Step] = []
        self.cast, self.grad = autocast_dtype(hidden), torch.is_grad_enabled()
        self.dtype = hidden.dtype if hidden.dtype == torch.float64 else self.cast or hidden.dtype
        self.shape, self.device = (*hidden.shape[:-1], source.head.weight.shape[0]), hidden.device

    def then(self, step: Step) -> "Pending":
        later = Pending(self.source, self.hidden)
        later.cast, later.grad, later.steps = self.cast, self.grad, [*self.steps, step]
        later.dtype = step[1] if step[0] == "to" else self.dtype
        return later

    def step_of(self, name: str, args: tuple, kwargs: dict) -> Step | None:
        """What a call with these further arguments does, if the fused ops can do the same."""
        if name == "to" and not args and list(kwargs) == ["dtype"]:
            args, kwargs = (kwargs["dtype"],), {}
        if kwargs or len(args) > 1:
            return None
        if not args:
            casts = {"float": ("to", torch.float32), "contiguous": ("to", self.dtype)}
            return ("tanh", None) if name == "tanh" else casts.get(name)
        if name == "to" and isinstance(args[0], torch.dtype):
            return (
                ("to", args[0]) if args[0] in (self.dtype, torch.float32, torch.float64) else None
            )
        kind = {"mul": "mul", "rmul": "mul", "div": "div", "truediv": "div"}.get(name.strip("_"))
        scales = isinstance(args[0], int | float) and 0 < args[0] < math.inf
        in_place = name.endswith("_") and not name.startswith("__")
        return (kind, args[0]) if kind and scales and not in_place else None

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

    def through_head(self, compute: Callable[[Tensor], Any]) -> Any:
        """In the modes in which the model called its head."""
        autocast = torch.autocast(self.device.type, self.cast, enabled=self.cast is not None)
        with torch.set_grad_enabled(self.grad), autocast:
            return self.source.call(self.hidden, compute)

    def build(self, why: str) -> Tensor:
        def logits(x: Tensor) -> Tensor:
            z = nn.Linear.forward(self.source.head, x)
            for kind, value in self.steps:
                z = z.tanh() if value is None else getattr(z, kind)(value)
            return z

        if self.source.active:
            self.source.cause = self.source.cause or why
        return self.through_head(logits)

    def fused(self, op: Callable[..., Any], ids: Tensor, **options: Any) -> Any:
        """One of the head's functions on these logits. `options()` must have found their form."""
        head = self.source.head
        options = (self.options() or {}) | {"memory_budget": self.source.budget} | options
        self.source.fused = True
        return self.through_head(
            lambda x: op(x, head.weight, ids, linear_bias=head.bias, **options)
        )
