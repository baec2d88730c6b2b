"""The fused loss for Hugging Face causal language models.

The model's own forward runs. Its head gives lazy logits, which record the model's scaling and
capping, and its `loss_function` turns that record into one fused call.
"""

import functools
import inspect
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nlm import torch_private
from nlm.functional import linear_cross_entropy
from nlm.integrations import heads
from nlm.integrations.lazy import LazyLogits, TracedLogits, stand_in, unbuilt

LOSS_ARGUMENTS = {"logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index"}
LOSS_ARGUMENTS |= {"shift_labels", "source", "target", "kwargs"}
NO_LABELS = "it was given no labels, which Trainer's label smoothing and compute_loss_func remove"


@dataclass(eq=False)
class Settings:
    budget: int | None = None
    strict: bool = False
    warned: set[str] = field(default_factory=set)


def has_head(module: nn.Module) -> bool:
    """A model can be Hugging Face's only if something else has imported that."""
    library: Any = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(module, library.PreTrainedModel):
        return False
    return module.get_output_embeddings() is not None


def why_not(model: Any) -> str | None:
    from transformers.loss import loss_utils

    forwards = [
        inspect.unwrap(vars(c)["forward"]) for c in type(model).__mro__ if "forward" in vars(c)
    ]
    if not any("loss_function" in forward.__code__.co_names for forward in forwards):
        return "it computes its loss itself, and not through loss_function"
    if "forward" in vars(model):
        return "its forward has been replaced; convert it before it is dispatched or prepared"
    known = (loss_utils.ForCausalLMLoss, loss_utils.fixed_cross_entropy)
    if (
        new := {name for each in known for name in inspect.signature(each).parameters}
        - LOSS_ARGUMENTS
    ):
        return f"this release of transformers has options that nlm does not know: {sorted(new)}"
    return _why_not_now(model)


def _why_not_now(model: Any) -> str | None:
    """The loss and the head may each be replaced at any time."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    if model.loss_function is not ForCausalLMLoss and model.loss_function is not causal_loss:
        return "its loss_function is not the usual causal one"
    return heads.why_not(model.get_output_embeddings())


def causal_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | float | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    pending = unbuilt(logits)
    if pending is None or pending.shape[-1] != vocab_size:
        from transformers.loss.loss_utils import ForCausalLMLoss

        if isinstance(logits, LazyLogits | TracedLogits):
            logits = logits.made(
                "its logits are not a scaled or capped product of vocab_size words"
            )
        given: Any = (num_items_in_batch, ignore_index, shift_labels)
        return ForCausalLMLoss(logits, labels, vocab_size, *given, **others)
    if shift_labels is None:
        shift_labels = pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.to(pending.device)
    if target.numel() == pending.hidden.shape[:-1].numel():
        target = target.reshape(pending.shape[:-1])
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = pending.fused(
        linear_cross_entropy, target, ignore_index=ignore_index, reduction=reduction
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    # A tensor of its own, since models add to it in place.
    return loss.float() / (1 if num_items_in_batch is None else num_items_in_batch)


def _tell(text: str, strict: bool) -> None:
    """The compiler runs this while it traces, and torch 2.11 passes it only constants."""
    if strict:
        raise RuntimeError(text)
    warnings.warn(text, stacklevel=5)


def report(settings: Settings, what: str, cause: str) -> None:
    if not (settings.strict or torch.compiler.is_compiling()):
        if cause in settings.warned:
            return
        settings.warned.add(cause)
    _tell(f"nlm did not fuse this {what}, and the logits were built: {cause}", settings.strict)


def _is_sharded(model: Any) -> bool:
    library: Any = sys.modules.get("torch.distributed.fsdp")
    return library is not None and any(isinstance(m, library.FSDPModule) for m in model.modules())


def _without_traced(output: Any) -> Any:
    """What a compiled graph has not built, it cannot give."""
    values = list(output.values()) if isinstance(output, dict) else output
    if not isinstance(values, list | tuple) or not any(isinstance(v, TracedLogits) for v in values):
        return output
    real = [v.built if isinstance(v, TracedLogits) else v for v in values]
    if isinstance(output, dict):
        return type(output)(**dict(zip(output.keys(), real, strict=True)))
    return tuple(real)


def _forward(model: Any, plain: Any, labelled: bool, args: tuple, kwargs: dict) -> Any:
    head, settings = model.get_output_embeddings(), model._nlm
    training = model.training and torch.is_grad_enabled()
    if not (labelled or training) or heads.is_intercepted(head):
        return plain(model, *args, **kwargs)
    # Evaluation reads the logits, and here they could not be built later.
    if not training and (torch.compiler.is_compiling() or _is_sharded(model)):
        return plain(model, *args, **kwargs)
    if cause := _why_not_now(model) if labelled else NO_LABELS:
        if training:
            report(settings, "training step", cause)
        return plain(model, *args, **kwargs)

    call = heads.Interception(head, stand_in, settings.budget)
    call.start()
    try:
        output = plain(model, *args, **kwargs)
    finally:
        call.stop()
    if not torch.compiler.is_compiling():
        call.note_weights()
    if training and (call.cause or not call.fused):
        report(settings, "training step", call.cause or "its loss did not come from its head")
    return _without_traced(output)


@functools.cache
def _fused_class(base: Any) -> type:
    """A subclass under the same name. Wrappers such as PEFT's call `forward` past any hook, and a
    method on the instance would not follow it into a copy or a replica."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    torch.compiler.assume_constant_result(_tell)  # so it runs while tracing; this loads dynamo
    plain, usual = base.forward, base.loss_function
    names = list(inspect.signature(plain).parameters)[1:]
    place = names.index("labels") if "labels" in names else sys.maxsize

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if len(args) > place else kwargs.get("labels")
        return _forward(self, plain, labels is not None, args, kwargs)

    def loss_function(self: Any) -> Any:
        own = usual.fget(self)
        return causal_loss if own is ForCausalLMLoss else own

    members = {
        "forward": functools.wraps(plain)(forward),  # Trainer reads the signature
        "loss_function": property(loss_function, usual.fset),
        "__reduce_ex__": lambda self, protocol: (_blank, (base,), self.__getstate__()),
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "config_class": base.config_class,
        "_nlm": Settings(),
    }
    return type(base)(base.__name__, (base,), members)


def _blank(base: type) -> object:
    return object.__new__(_fused_class(base))


def fuse(model: Any, budget: int | None, strict: bool) -> None:
    """A second call keeps the settings that it does not give."""
    if not hasattr(type(model), "_nlm"):
        model.__class__ = _fused_class(model.__class__)
        # As an interception leaves it. Otherwise the second step would compile the model again.
        torch_private.override_call(model.get_output_embeddings(), None)
    old = model._nlm
    model._nlm = Settings(budget or old.budget, strict or old.strict, set(old.warned))
