"""`nlm.logprobs`."""

import contextlib
import inspect
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nlm import torch_private
from nlm.common.gemm import acc_dtype
from nlm.deferred import fused
from nlm.deferred.gradients import Fused, Results
from nlm.deferred.settings import ModelCall, Settings
from nlm.deferred.storage import Rows, Wrapper, rows_of
from nlm.deferred.tensor import run_fused
from nlm.functional.checks import check_shape, check_tensor
from nlm.functional.head.arguments import check_ids, positive
from nlm.functional.head.logprobs import LogProbs
from nlm.functional.head.tokens import labels_of
from nlm.integrations import heads, huggingface

IGNORED = -100
WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")
_warned_of_padding: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Scores(LogProbs):
    """It unpacks as four."""

    aux_loss: Tensor | None = None


@torch_private.disable_compiler
def logprobs(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor | None = None,
    *,
    temperature: float = 1.0,
    **inputs: Any,
) -> LogProbs:
    """A Hugging Face model's log-probability of each label, by `linear_logprobs`.

    `input_ids` and `labels` are (B, T) and aligned, as for the model's loss. The results are those
    of `linear_logprobs`, and are 0 for a label of -100. For a causal model each is (B, T - 1), and
    entry t scores `labels[:, t + 1]`. For a masked or encoder-decoder model, entry t scores
    `labels[:, t]`. `.aux_loss` is a mixture of experts' auxiliary loss, or None.

    By default the labels are the ids, less any that an `attention_mask` hides or leaves first.
    Other keywords go to the model. It need not be converted, and may be inside PEFT, DDP, FSDP or
    DeepSpeed.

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
    root: Any = model
    while any(kind.__name__ in WRAPPERS for kind in type(root).__mro__):
        root = root.module
    check_tensor("input_ids", input_ids)
    causal = not (inner.config.is_encoder_decoder or _is_masked(inner))
    if inner.config.is_encoder_decoder:
        target, inputs = _for_decoder(inner, input_ids, labels, inputs)
    else:
        target = _targets(input_ids, labels, inputs, causal)
        inputs = {"input_ids": input_ids} | inputs
    if causal:
        _warn_of_left_padding(inner, inputs)
    settings, call = getattr(inner, "_nlm", None) or Settings(), ModelCall(True, "scoring")
    if cause := heads.why_not(inner.get_output_embeddings()):
        settings.report(cause, call.what)

    def score(module: nn.Module, args: tuple, output: Any) -> dict[str, Tensor]:
        """Inside the model's call, so that FSDP and DDP see the scores as its output."""
        named = isinstance(output, dict)
        logits = output["logits"] if named else output[int("labels" in inputs)]
        logits, ids = _aligned(root, logits, target.to(logits.device), inputs)
        results = _scores(logits.to(acc_dtype(logits.dtype)) / temperature, ids)
        if causal and not isinstance(inputs.get("logits_to_keep"), Tensor):
            results = [each[..., :-1].clone() for each in results]
        aux_loss = output.get("aux_loss") if named else None
        fields = dict(zip(LogProbs._fields, results, strict=True))
        return fields | ({"aux_loss": aux_loss} if isinstance(aux_loss, Tensor) else {})

    deferring = contextlib.nullcontext() if cause else heads.deferring(inner, settings, call)
    with root.register_forward_hook(score, prepend=True), deferring:
        fields = model(**({} if _is_masked(inner) else {"use_cache": False}) | inputs)
    scores = Scores._make(fields[name] for name in LogProbs._fields)
    scores.aux_loss = fields.get("aux_loss")
    return scores


def _is_masked(model: Any) -> bool:
    names = [kind.__name__ for kind in type(model).__mro__]
    if any(name.endswith("WithLMHeadModel") for name in names):  # XLM and Flaubert are either
        return not model.config.causal
    return any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in names)


def _for_decoder(
    model: Any, source: Tensor, labels: Tensor | None, inputs: dict
) -> tuple[Tensor, dict]:
    if labels is None:
        raise ValueError("labels is None, and an encoder-decoder model needs its decoder's")
    check_ids("labels", labels, source)
    inputs = {model.main_input_name: source} | inputs
    if "decoder_input_ids" not in inputs and "decoder_inputs_embeds" not in inputs:
        # Without that method only its forward knows how to shift them, and takes a loss too.
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        inputs |= {"labels": labels} if shift is None else {"decoder_input_ids": shift(labels)}
    return labels.long(), inputs


def _targets(input_ids: Tensor, labels: Tensor | None, inputs: dict, causal: bool) -> Tensor:
    """What each position predicts."""
    if labels is None:
        labels, mask = input_ids, inputs.get("attention_mask")
        if mask is not None and mask.shape == labels.shape:
            labels = labels.where((mask * mask.roll(int(causal), -1)).bool(), IGNORED)
    check_ids("labels", labels, input_ids)
    check_shape("labels", labels, input_ids.shape, "input_ids")
    if not causal:
        return labels.long()
    following, positions = labels[..., 1:].long(), inputs.get("position_ids")
    if positions is not None and positions.dim() <= 2 and positions.shape[-1] == labels.shape[-1]:
        starts = (positions[..., 1:] == 0) | (positions[..., 1:] < positions[..., :-1])
        following = following.masked_fill(starts.to(labels.device), IGNORED)  # of documents
    return pad(following, (0, 1), value=IGNORED)


def _warn_of_left_padding(model: Any, inputs: dict) -> None:
    mask = inputs.get("attention_mask")
    if mask is None or mask.dim() != 2 or inputs.get("position_ids") is not None:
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


def _aligned(model: Any, logits: Tensor, target: Tensor, inputs: dict) -> tuple[Tensor, Tensor]:
    """`logits_to_keep` leaves positions out, and PEFT's prompt tuning puts some first."""
    kept, T = inputs.get("logits_to_keep", 0), target.shape[-1]
    if isinstance(kept, Tensor):
        target = target[..., kept]
    elif kept:
        logits, target = logits[..., -min(kept, T) :, :], target[..., -kept:]
    elif getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        logits = logits[..., -T:, :]
    check_shape("labels", target, logits.shape[:-1], "the positions of the model's logits")
    return logits, target


def _scores(logits: Tensor, ids: Tensor) -> list[Tensor]:
    def privately(rows: Rows) -> LogProbs | None:
        if rows.axis != ids.dim() or rows.logits.recipe.log_scale is not None:
            return None
        return fused.score(rows, ids.flatten(), ids.flatten() != IGNORED)

    if isinstance(logits, Wrapper):
        with torch_private.without_subclass_overrides():
            if found := run_fused(logits, privately):
                *scores, argmax = (each.view(ids.shape) for each in found)
                results = Results(scores, None, lambda real: _from_logits(real, ids)[:-1])
                return [*Fused.apply(logits, rows_of(logits), results), argmax]
    return _from_logits(logits, ids)


def _from_logits(logits: Tensor, ids: Tensor) -> list[Tensor]:
    ids, log_p = labels_of("labels", ids, IGNORED, logits.shape[-1]), logits.log_softmax(-1)
    entropy = -(log_p.exp() * log_p.where(log_p > -torch.inf, 0)).sum(-1)
    chosen = log_p.gather(-1, ids.clamp(min=0)[..., None])[..., 0]
    results = (chosen, entropy, logits.logsumexp(-1), logits.argmax(-1))
    return [each.where(ids >= 0, 0) for each in results]
