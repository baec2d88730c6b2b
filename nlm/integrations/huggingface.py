"""A Hugging Face model whose logits are deferred in every call that has labels.

The model's own forward runs, and takes its own loss. Under `torch.compile`, which cannot trace
deferred logits, `recorder.py` takes their place.
"""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn

from nlm import torch_private
from nlm.deferred.linear import NOT_IN_THIS_TORCH
from nlm.deferred.settings import ModelCall, Settings
from nlm.functional.exporting import is_exporting
from nlm.integrations import heads, recorder
from nlm.layers.deferred import DeferredLinear

NO_LABELS = (
    "it was given no labels, which Trainer's label smoothing and compute_loss_func remove; "
    "convert it with head= to defer every call"
)


def has_head(module: nn.Module) -> bool:
    """A model can be Hugging Face's only if something else has imported that."""
    library: Any = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(module, library.PreTrainedModel):
        return False
    return module.get_output_embeddings() is not None


def takes_labels(model: nn.Module) -> bool:
    parameters = inspect.signature(type(model).forward).parameters.values()
    return any(each.name == "labels" or each.kind is each.VAR_KEYWORD for each in parameters)


def why_not(model: Any) -> str | None:
    if not takes_labels(model):
        return "its forward takes no labels; name its head with head="
    if "forward" in vars(model):
        return "its forward has been replaced; convert it before it is dispatched or prepared"
    return heads.why_not(model.get_output_embeddings())


def _forward(model: Any, plain: Any, labelled: bool, args: tuple, kwargs: dict) -> Any:
    head, settings = model.get_output_embeddings(), model._nlm
    training, compiling = model.training and torch.is_grad_enabled(), torch.compiler.is_compiling()
    if is_exporting() and not labelled:
        return plain(model, *args, **kwargs)
    if not labelled and any(isinstance(m, DeferredLinear) for m in heads.linears_of(head)):
        return plain(model, *args, **kwargs)
    # Evaluation reads the logits, and here they could not be built later.
    if not training and (not labelled or compiling or torch_private.is_under_fsdp(head)):
        return plain(model, *args, **kwargs)
    if compiling and not torch_private.CAN_DEFER:
        if settings.strict:
            settings.report(NOT_IN_THIS_TORCH)
        return plain(model, *args, **kwargs)
    if recorder.is_recording(head) if compiling else heads.is_deferring(head):
        return plain(model, *args, **kwargs)
    cause = heads.why_not(head) if labelled else NO_LABELS
    if cause := cause or (recorder.why_not(model) if compiling else None):
        if training:
            settings.report(cause)
        return plain(model, *args, **kwargs)

    if compiling:
        return recorder.run(head, settings, plain, (model, *args), kwargs)
    with heads.deferring(model, settings, call := ModelCall(reports=training)):
        output = plain(model, *args, **kwargs)
    if training and not call.used:
        settings.report("its loss did not come from its head")
    return output


@functools.cache
def _fused_class(base: Any) -> type:
    """A subclass under the same name. Wrappers such as PEFT's call `forward` past any hook, and a
    method on the instance would not follow it into a copy or a replica."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    plain, usual, records = base.forward, base.loss_function, recorder.suits(base)
    names = list(inspect.signature(plain).parameters)[1:]
    place = names.index("labels") if "labels" in names else sys.maxsize

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "_nlm"):  # it was reverted, and a wrapper still holds this method
            return plain(self, *args, **kwargs)
        labels = args[place] if len(args) > place else kwargs.get("labels")
        return _forward(self, plain, labels is not None, args, kwargs)

    def loss_function(self: Any) -> Any:
        own = usual.fget(self)
        return recorder.causal_loss if own is ForCausalLMLoss else own

    def set_output_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        """`resize_token_embeddings` makes a new head, which is to defer if the old one did."""
        old = self.get_output_embeddings()
        result = base.set_output_embeddings(self, *args, **kwargs)
        new: Any = self.get_output_embeddings()
        if type(new) is nn.Linear and isinstance(old, DeferredLinear):
            new.__class__ = DeferredLinear
            vars(new)["_nlm"] = old._nlm
        return result

    members = {
        "set_output_embeddings": set_output_embeddings,
        "forward": functools.wraps(plain)(forward),  # Trainer reads the signature
        "loss_function": property(loss_function, usual.fset) if records else usual,
        "__reduce_ex__": lambda self, protocol: (_blank, (base,), self.__getstate__()),
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "config_class": base.config_class,
        "_nlm": Settings(),
    }
    return type(base)(base.__name__, (base,), members)


def _blank(base: type) -> object:
    return object.__new__(_fused_class(base))


def fuse(model: Any) -> None:
    if not hasattr(type(model), "_nlm"):
        model.__class__ = _fused_class(model.__class__)
