"""`nn.Linear`'s forward, with its result deferred."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from nlm import torch_private
from nlm.deferred.call import HeadCall, are_few
from nlm.deferred.gradients import DeferredHead
from nlm.deferred.settings import ModelCall, Settings
from nlm.deferred.tensor import Deferred
from nlm.functional.checks import FLOATS, PLAIN
from nlm.functional.exporting import is_exporting
from nlm.functional.wiring import autocast_dtype, shared_cast

NOT_IN_THIS_TORCH = "this release of torch lacks a name that deferring them needs"


def _why_not(x: Any, parameters: list[Tensor]) -> str | None:
    if not torch_private.CAN_DEFER:
        return NOT_IN_THIS_TORCH
    if torch.compiler.is_compiling():
        return "its head is under torch.compile, which cannot defer them"
    if torch_private.transforming() or torch_private.is_recording():
        return "its head is being traced or transformed"
    for name, each in zip(("input", "weight", "bias"), (x, *parameters), strict=False):
        if type(each) not in PLAIN or each.is_nested or each.layout != torch.strided:
            return f"its head's {name} is a {type(each).__name__}, and no plain tensor"
    return None


def _dtype_of(x: Tensor, parameters: list[Tensor]) -> torch.dtype | None:
    """That of the logits. None if there are none, or `linear` has an error to raise."""
    cast, weight = autocast_dtype(x), parameters[0]
    operands = (x, *parameters)
    dtypes = {t.dtype if t.dtype == torch.float64 else cast or t.dtype for t in operands}
    usual = all(t.dtype in FLOATS and t.device == x.device for t in operands)
    shaped = weight.dim() == 2 and x.shape[-1:] == weight.shape[1:]
    shaped &= all(bias.shape == weight.shape[:1] for bias in parameters[1:])
    fits = usual and shaped and len(dtypes) == 1 and x.numel() > 0 and len(weight) > 1
    return dtypes.pop() if fits else None


def deferred_linear(
    head: Any, x: Tensor, settings: Settings, model_call: ModelCall | None, copies: bool
) -> Tensor:
    """`copies` says that the weight may be freed before the logits are used."""
    parameters = [each for each in (head.weight, head.bias) if each is not None]
    if is_exporting() or not isinstance(x, Tensor):  # such as torch.fx's proxy
        return linear(x, *parameters)
    training = head.training and torch.is_grad_enabled()
    if cause := _why_not(x, parameters):
        if model_call is not None:
            model_call.used = True
        # The recorder of a compiled Hugging Face model calls its head with no rows.
        reports = (training if model_call is None else model_call.reports) and x.numel()
        if reports and (torch_private.CAN_DEFER or settings.strict):  # or the import has warned
            settings.report(cause)
        return linear(x, *parameters)
    dtype = _dtype_of(x, parameters)
    if dtype is None or (model_call is None and are_few(x.numel() // x.shape[-1], x.shape[-1])):
        return linear(x, *parameters)
    given = [x.to(dtype), *(shared_cast(each, dtype) for each in parameters)]
    private = [cast is not own for cast, own in zip(given, (x, *parameters), strict=True)]
    call = HeadCall(given, private, settings, model_call, training=training, copies=copies)
    return DeferredHead.apply(Deferred, call, *given)
