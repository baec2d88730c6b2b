"""`linear`, with its result deferred."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from nlm.deferred.call import HeadCall, are_few
from nlm.deferred.gradients import DeferredHead
from nlm.deferred.settings import ModelCall, Settings
from nlm.deferred.tensor import Deferred
from nlm.functional.checks import FLOATS, PLAIN
from nlm.functional.wiring import autocast_dtype, shared_cast


class Caller(NamedTuple):
    """The head, at one call of its forward."""

    settings: Settings
    model_call: ModelCall | None
    training: bool
    copies: bool  # the weight may be freed before the logits are used

    def report(self, cause: str) -> None:
        """The head gives real logits."""
        call = self.model_call
        if call is not None:
            call.used = True
        if self.training if call is None else call.reports:
            self.settings.report(cause, call.what if call else "training step")

    def has_few_rows(self, x: Tensor) -> bool:
        return self.model_call is None and are_few(x.shape[:-1].numel(), x.shape[-1])


def why_not(operands: list[Any]) -> str | None:
    for name, each in zip(("input", "weight", "bias"), operands, strict=False):
        if type(each) not in PLAIN or each.is_nested or each.layout != torch.strided:
            return f"its head's {name} is a {type(each).__name__}, and no plain tensor"
    return None


def dtype_of(x: Tensor, parameters: list[Tensor]) -> torch.dtype | None:
    """That of the logits. None if there are none, or `linear` has an error to raise."""
    cast, weight = autocast_dtype(x), parameters[0]
    operands = (x, *parameters)
    dtypes = {t.dtype if t.dtype == torch.float64 else cast or t.dtype for t in operands}
    usual = all(t.dtype in FLOATS and t.device == x.device for t in operands)
    shaped = weight.dim() == 2 and x.shape[-1:] == weight.shape[1:]
    shaped &= all(bias.shape == weight.shape[:1] for bias in parameters[1:])
    fits = usual and shaped and len(dtypes) == 1 and x.numel() > 0 and len(weight) > 1
    return dtypes.pop() if fits else None


def deferred_linear(caller: Caller, x: Tensor, *parameters: Tensor) -> Tensor:
    """`parameters` are the weight and any bias."""
    if cause := why_not([x, *parameters]):
        caller.report(cause)
        return linear(x, *parameters)
    dtype = dtype_of(x, list(parameters))
    if dtype is None or caller.has_few_rows(x):
        return linear(x, *parameters)
    given = [x.to(dtype), *(shared_cast(each, dtype) for each in parameters)]
    private = [cast is not own for cast, own in zip(given, (x, *parameters), strict=True)]
    settings, model_call, training, copies = caller
    call = HeadCall(given, private, settings, model_call, training=training, copies=copies)
    return DeferredHead.apply(Deferred, call, *given)
