"""What outlives one call of a head, and how users learn that its logits were built."""

import inspect
import traceback
import warnings
from dataclasses import dataclass, field

import torch


class LogitsBuiltWarning(UserWarning):
    """A training step has built the logits that nlm had deferred.

    `warnings.simplefilter("error", nlm.LogitsBuiltWarning)` makes that an error.

    >>> issubclass(LogitsBuiltWarning, UserWarning)
    True
    """


@dataclass(eq=False)
class Settings:
    """Pickles hold these, so a new field has a plain default."""

    budget: int | None = None
    strict: bool = False
    sampled_backward: float | None = None
    warned: set[str] = field(default_factory=set)
    graph_break: bool = False

    def report(self, cause: str, what: str = "training step", may_raise: bool = True) -> None:
        """Warn once for each cause, or with `strict` raise."""
        text = f"nlm did not fuse this {what}, and the logits were built: {cause}"
        if torch.compiler.is_compiling():
            import nlm.functional.while_tracing as while_tracing

            while_tracing.call(_tell, text, self.strict)
        elif (self.strict and may_raise) or cause not in self.warned:
            _tell(text, self.strict and may_raise)
            self.warned.add(cause)


def _tell(text: str, strict: bool) -> None:
    if strict:
        raise RuntimeError(text)
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    modules = ((level, frame.f_globals.get("__name__", "")) for level, (frame, _) in frames)
    users = (level for level, name in modules if not name.startswith(("nlm.", "torch.")))
    warnings.warn(text, LogitsBuiltWarning, stacklevel=next(users, 1))


@dataclass
class ModelCall:
    """One call of a Hugging Face model. No optimiser steps while it is open."""

    reports: bool
    what: str = "training step"
    open: bool = True
    used: bool = False  # the logits have been fused, or built
