"""`nlm.logprobs`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nlm import torch_private
from nlm.functional.checks import check_shape, check_tensor
from nlm.functional.head.arguments import check_ids, positive
from nlm.functional.head.logprobs import LogProbs, linear_logprobs
from nlm.functional.head.tokens import labels_of
from nlm.integrations import causal, heads
from nlm.integrations.lazy import LazyLogits, unbuilt

IGNORED = -100


@torch_private.disable_compiler
def logprobs(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor | None = None,
    *,
    temperature: float = 1.0,
    **inputs: Any,
) -> LogProbs:
    """A Hugging Face causal model's log-probability of each next token, by `linear_logprobs`.

    `input_ids` and `labels` are (B, T) and aligned, as for the model's loss. The results are those
    of `linear_logprobs`, each (B, T - 1): entry t scores `labels[:, t + 1]`, and is 0 for -100.
    By default the labels are the ids, less any that an `attention_mask` hides or leaves first.
    Other keywords go to the model, which need not be converted and may be inside PEFT or DDP.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1)
    >>> logprobs(LlamaForCausalLM(LlamaConfig(**sizes)), torch.tensor([[5, 8, 2]])).logprobs.shape
    torch.Size([1, 2])
    """
    temperature, model = positive("temperature", temperature), getattr(model, "_orig_mod", model)
    inner: Any = next(filter(causal.has_head, model.modules()), None)
    if inner is None:
        raise TypeError(f"model is a {type(model).__name__}, and must be a causal language model")
    target = _targets(check_tensor("input_ids", input_ids), labels, inputs.get("attention_mask"))
    head, settings = inner.get_output_embeddings(), getattr(inner, "_nlm", None)
    cause = heads.why_not(head)
    call = heads.Interception(head, LazyLogits.of, settings and settings.budget)

    def score(module: nn.Module, args: tuple, output: Any) -> LogProbs:
        """Inside the model's call, so that FSDP and DDP see the scores as its output."""
        logits = output["logits"] if isinstance(output, dict) else output[0]
        ids = target.to(logits.device)
        if pending := unbuilt(logits):
            return pending.then(("div", temperature)).fused(_fused, ids)
        why = cause or call.cause or "its logits are not a scaled or capped product"
        causal.report(settings or causal.Settings(), "scoring", why)
        return _from_logits(logits[..., :-1, :].float() / temperature, ids[..., :-1])

    root = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    with root.register_forward_hook(score, prepend=True):
        if cause is None:
            call.start()
        try:
            return model(input_ids=input_ids, **{"use_cache": False} | inputs)
        finally:
            if cause is None:
                call.stop()


def _targets(input_ids: Tensor, labels: Tensor | None, mask: Tensor | None) -> Tensor:
    """What each position predicts."""
    if labels is None:
        labels = input_ids
        if mask is not None and mask.shape == labels.shape:
            labels = labels.where((mask * mask.roll(1, -1)).bool(), IGNORED)
    check_ids("labels", labels, input_ids)
    check_shape("labels", labels, input_ids.shape, "input_ids")
    return pad(labels[..., 1:].long(), (0, 1), value=IGNORED)


def _fused(*args: Any, **options: Any) -> LogProbs:
    return LogProbs._make(each[..., :-1].clone() for each in linear_logprobs(*args, **options))


def _from_logits(logits: Tensor, ids: Tensor) -> LogProbs:
    ids, log_p = labels_of("labels", ids, IGNORED, logits.shape[-1]), logits.log_softmax(-1)
    chosen = log_p.gather(-1, ids.clamp(min=0)[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.where(log_p > -torch.inf, 0)).sum(-1)
    results = (chosen, entropy, logits.logsumexp(-1), logits.argmax(-1))
    return LogProbs._make(each.where(ids >= 0, 0) for each in results)
