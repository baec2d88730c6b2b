"""`nlm.logprobs`."""

import contextlib
import inspect
import threading
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from nlm import torch_private
from nlm.deferred.settings import ModelCall, Settings
from nlm.functional.checks import ArgumentError, check_shape, check_tensor
from nlm.functional.head.arguments import check_ids, positive
from nlm.functional.head.logprobs import LogProbs
from nlm.integrations import heads, huggingface
from nlm.integrations.counted_tokens import cache_in
from nlm.integrations.loss_tracer import LossTracer
from nlm.integrations.scorer import Scorer

WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")
_warned_of_padding: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_stance_lock = threading.RLock()  # the compiler has one stance for all threads


class Scores(LogProbs):
    """It unpacks as four."""

    aux_loss: Tensor | None = None


@torch_private.disable_compiler
def logprobs(
    model: nn.Module,
    input_ids: Tensor | None = None,
    labels: Tensor | None = None,
    *,
    temperature: float = 1.0,
    **inputs: Any,
) -> LogProbs:
    """A Hugging Face model's log-probability of each label, by `linear_logprobs`.

    `labels` are (B, T), as for the model's loss, and each score is the log-probability of the
    target that the model's own cross-entropy uses. The results are those of `linear_logprobs`.
    They are 0 for a label of -100, and for the first token of a packed document. If a causal model
    shifts its labels, each is (B, T - 1), and entry t scores `labels[:, t + 1]`. Otherwise entry t
    scores `labels[:, t]`, or `shift_labels[:, t]`. `.aux_loss` is a mixture of experts' auxiliary
    loss, or None.

    Without labels it scores the ids, less any that an `attention_mask` hides or leaves first.
    Other keywords go to the model, and `inputs_embeds` may replace `input_ids`. The model need not
    be converted, may be inside PEFT, DDP, FSDP or DeepSpeed, and may be shared by threads.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1)
    >>> logprobs(LlamaForCausalLM(LlamaConfig(**sizes)), torch.tensor([[5, 8, 2]])).logprobs.shape
    torch.Size([1, 2])
    """
    temperature, model = positive("temperature", temperature), getattr(model, "_orig_mod", model)
    inner: Any = next(filter(huggingface.has_head, model.modules()), None)
    if inner is None:
        raise TypeError(
            f"model is a {type(model).__name__}, and must be a causal language model, or a masked "
            "or encoder-decoder one"
        )
    causal = not (inner.config.is_encoder_decoder or _is_masked(inner))
    targets = _checked_targets(inner, input_ids, labels, inputs)
    if input_ids is not None:
        inputs[inner.main_input_name if inner.config.is_encoder_decoder else "input_ids"] = (
            input_ids
        )
    if not _is_masked(inner):
        inputs.setdefault("use_cache", False)
    if causal:
        _warn_of_left_padding(inner, inputs)
    scorer = Scorer(targets, inputs, causal, temperature)

    fields = {}
    if labels is not None and huggingface.takes_labels(inner):
        tracer = LossTracer(targets)
        fields = _call(model, inner, scorer, tracer)
        _warn_of_unused(tracer, inputs | targets)
        # A model with a fused loss of its own hides its logits, and is called again without labels.
        if not fields and cache_in(inputs) is not None:
            raise ArgumentError("labels hide this model's logits; leave them or the cache out")
    fields = fields or _call(model, inner, scorer, LossTracer({}))
    if not fields:
        raise TypeError(f"model is a {type(inner).__name__}, whose output has no logits")
    scores = Scores._make(fields[name] for name in LogProbs._fields)
    scores.aux_loss = fields.get("aux_loss")
    return scores


def _call(model: nn.Module, inner: Any, scorer: Scorer, tracer: LossTracer) -> dict[str, Tensor]:
    """It scores inside the call, so that FSDP and DDP see the scores as the model's output."""
    root: Any = model
    while any(kind.__name__ in WRAPPERS for kind in type(root).__mro__):
        root = root.module
    head, thread = inner.get_output_embeddings(), threading.get_ident()
    settings, call = getattr(inner, "_nlm", None) or Settings(), ModelCall(True, "scoring")
    if cause := heads.why_not(head):
        settings.report(cause, call.what)
    stack, tracing = contextlib.ExitStack(), contextlib.ExitStack()

    def after_head(*_: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            tracing.close()  # a model may call its head again
            tracing.enter_context(tracer)

    def after_model(module: nn.Module, args: tuple, output: Any) -> dict[str, Tensor] | None:
        if threading.get_ident() != thread:
            return None
        tracing.close()
        return scorer.fields(tracer.calls, module, output)

    with stack, tracing:
        if _is_compiled(root) or _is_compiled(inner):  # the compiler cannot defer logits
            stack.enter_context(_stance_lock)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not cause:
            stack.enter_context(heads.deferring(inner, settings, call))
        if tracer.arguments:
            stack.enter_context(head.register_forward_hook(after_head))
        stack.enter_context(root.register_forward_hook(after_model, prepend=True))
        return model(**scorer.inputs | tracer.arguments)


def _is_compiled(model: nn.Module) -> bool:
    """In place, by `model.compile()` or `model.forward = torch.compile(model.forward)`."""
    return bool(torch_private.call_override(model)) or hasattr(model.forward, "get_compiler_config")


def _is_masked(model: Any) -> bool:
    names = [kind.__name__ for kind in type(model).__mro__]
    if any(name.endswith("WithLMHeadModel") for name in names):  # XLM and Flaubert are either
        return not model.config.causal
    return any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in names)


def _checked_targets(
    model: Any, input_ids: Tensor | None, labels: Tensor | None, inputs: dict
) -> dict[str, Tensor]:
    """Those of "labels" and "shift_labels" that are given, in int64. It takes the second out of
    `inputs`."""
    given = {"labels": labels, "shift_labels": inputs.pop("shift_labels", None)}
    targets = {name: ids for name, ids in given.items() if ids is not None}
    name, source = "input_ids", input_ids
    if source is None and inputs.get("inputs_embeds") is not None:
        name, source = (
            "inputs_embeds",
            check_tensor("inputs_embeds", inputs["inputs_embeds"])[..., 0],
        )
    if model.config.is_encoder_decoder and labels is None:
        raise ValueError("labels is None, and an encoder-decoder model needs its decoder's")
    if model.config.is_encoder_decoder and source is None:  # such as input_features, by keyword
        name, source = "labels", labels
    source = check_tensor(name, source)
    if not targets and input_ids is None:
        raise ValueError("labels is None, and inputs_embeds has no ids to score")
    for argument, ids in (targets or {"input_ids": source}).items():
        check_ids(argument, ids, source)
    if labels is not None and not model.config.is_encoder_decoder:
        check_shape("labels", labels, source.shape, name)
    if (flat := targets.get("shift_labels")) is not None and flat.numel() % len(source) == 0:
        targets["shift_labels"] = flat.reshape(len(source), -1)
    return {argument: ids.long() for argument, ids in targets.items()}


def _warn_of_unused(tracer: LossTracer, inputs: dict) -> None:
    texts = []
    if tracer.lost_track and not tracer.calls:
        texts.append("makes its targets in a way that nlm cannot follow; labels are read as usual")
    for loss in tracer.calls[:1]:
        if "shift_labels" in inputs and loss.argument != "shift_labels":
            texts.append("does not use shift_labels, and nor do its scores")
        if inputs.get("ignore_index", loss.ignore_index) != loss.ignore_index:
            texts.append("does not use ignore_index, and nor do its scores")
    for text in texts:
        warnings.warn(f"this model's loss {text}", stacklevel=5)


def _warn_of_left_padding(model: Any, inputs: dict) -> None:
    mask = inputs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2 or inputs.get("position_ids") is not None:
        return
    keys = vars(model.config.get_text_config())
    relative = any(word in key for key in keys for word in ("rope", "rotary", "alibi"))
    if relative or "position_ids" not in inspect.signature(model.forward).parameters:
        return
    if model not in _warned_of_padding and not mask[:, 0].all():
        warnings.warn(
            "left padding moves this model's positions, and so its scores; pass "
            "position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0)",
            stacklevel=5,
        )
        _warned_of_padding.add(model)
