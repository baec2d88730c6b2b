"""Convert and score every language-model class of transformers that builds from a tiny config.

    python examples/sweep_transformers.py [MODEL_TYPE ...]

Each takes one training step, which is repeated after `nlm.convert`. `nlm.logprobs` must then give
the terms of the model's own cross-entropy, and their gradients. Either is "fused" if it agrees and
no logits were built, "built" if it agrees all the same, and "wrong" otherwise. A class whose plain
step fails at this size is "skipped". The status is 1 if any is wrong.
"""

import collections
import copy
import inspect
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto import modeling_auto

import nlm

KINDS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
V, B, T, MAX_PARAMETERS = 211, 2, 8, 30_000_000
# Sizes go by many names. The first pattern that a name ends with gives its value.
SIZES = {
    "vocab_size": V, "vocab_size_per_layer_input": V, "layers": 2, "n_layer": 2, "heads": 2,
    "n_head": 2, "head_dim": 16, "d_kv": 16, "hidden_size": 32, "d_model": 32, "n_embd": 32,
    "emb_dim": 32, "embedding_size": 32, "word_embed_proj_dim": 32, "intermediate_size": 32,
    "ffn_dim": 32, "d_ff": 32, "hidden_dim": 32, "n_inner": 32, "rotary_dim": 8, "experts": 4,
    "experts_per_tok": 2, "lora_rank": 16, "n_group": 1, "topk_group": 1, "max_source_positions": T,
    "dropout": 0.0, "pdrop": 0.0, "dropout_prob": 0.0, "dropout_rate": 0.0, "layerdrop": 0.0,
}  # fmt: skip
UNSET = ("head_dim", "num_key_value_heads", "vocab_size", "num_experts_per_tok")  # at times None


def shrunk(config: Any, keeps_depth: bool) -> Any:
    fields = {}
    for name, value in config.to_dict().items():
        size = next((size for end, size in SIZES.items() if name.endswith(end)), None)
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            fields[name] = shrunk(part, keeps_depth).to_dict()
        elif keeps_depth and name.endswith(("layers", "n_layer", "layer_types")):
            continue
        elif size is not None and (type(value) in (int, float) or name in UNSET):
            fields[name] = size
        elif name.endswith("token_id") and type(value) is int:
            fields[name] = min(value, 2)
        elif name == "layer_types" and value:
            fields[name] = [value[0], value[-1]]
    tiny = type(config)(**fields)
    for name in ("pad_token_id", "decoder_start_token_id"):
        if tiny.is_encoder_decoder and getattr(tiny, name, None) is None:
            setattr(tiny, name, 0)
    return tiny


def tiny_model(model_type: str, kind: Any, keeps_depth: bool) -> Any:
    config = shrunk(transformers.AutoConfig.for_model(model_type), keeps_depth)
    if kind.config_class is not type(config):
        config = config.get_text_config()
    with torch.device("meta"):
        if sum(each.numel() for each in kind(config).parameters()) > MAX_PARAMETERS:
            raise MemoryError("it is not tiny")
    return kind(config).train()


def batch(model: Any) -> dict[str, Any]:
    torch.manual_seed(0)
    ids = torch.randint(3, V, (B, T))
    inputs = {"input_ids": ids, "labels": ids.roll(3).masked_fill(ids < 30, -100)}
    if model.main_input_name == "input_features":
        inputs["input_features"] = torch.randn(B, model.config.num_mel_bins, 2 * T)
        del inputs["input_ids"]
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    return inputs


def with_gradients(model: Any, values: torch.Tensor) -> list[torch.Tensor]:
    model.zero_grad()
    values.sum().backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return [values.detach(), torch.cat([each.flatten() for each in gradients])]


def step(model: Any) -> list[torch.Tensor]:
    return with_gradients(model, model(**batch(model)).loss)


def own_terms(model: Any) -> list[torch.Tensor]:
    """The log-probability of each target that the model's first cross-entropy counts, in order."""
    calls = mock.Mock()
    calls.cross_entropy.side_effect, calls.nll_loss.side_effect = F.cross_entropy, F.nll_loss
    with mock.patch.multiple(F, cross_entropy=calls.cross_entropy, nll_loss=calls.nll_loss):
        model(**(inputs := batch(model)))
    _, (logits, target, *_), _ = calls.mock_calls[0]
    terms = -F.cross_entropy(logits, target, reduction="none")[target != -100]
    # ProphetNet goes on to the tokens after next.
    return with_gradients(model, terms[: (inputs["labels"] != -100).sum()])


def scores(model: Any) -> list[torch.Tensor]:
    """The entries that stand for labels other than -100."""
    found = nlm.logprobs(model, **(inputs := batch(model))).logprobs
    return with_gradients(model, found[inputs["labels"][:, -found.shape[1] :] != -100])


def converted_step(model: Any) -> list[torch.Tensor]:
    kind = type(model)
    if type(nlm.convert(model)) is kind:
        warnings.warn("its output layer was not converted", nlm.LogitsBuiltWarning, stacklevel=1)
    return step(model)


class Verdict(NamedTuple):
    word: str
    why: str = ""


def judge(run: Callable, model: Any, wanted: list[torch.Tensor]) -> Verdict:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", nlm.LogitsBuiltWarning)
        try:
            found = run(model)
        except Exception as error:  # noqa: BLE001 (it is reported)
            return Verdict("wrong", repr(error))
    for mine, theirs in zip(found, wanted, strict=True):
        if not (mine.shape == theirs.shape and (mine - theirs).norm() <= 1e-4 * theirs.norm()):
            return Verdict("wrong", "its values or gradients differ")
    causes = [str(each.message) for each in caught if each.category is nlm.LogitsBuiltWarning]
    return Verdict("built", causes[0].rpartition(": ")[2]) if causes else Verdict("fused")


def verdicts(model_type: str, kind: type, keeps_depth: bool = False) -> dict[str, Verdict]:
    try:
        plain = tiny_model(model_type, kind, keeps_depth)
        twins, wanted = [copy.deepcopy(plain) for _ in range(3)], step(plain)
        if not all(each.isfinite().all() for each in wanted):
            raise ArithmeticError("its own step is not finite")
    except Exception as error:  # noqa: BLE001 (a tiny config can fail in any way)
        if not keeps_depth:
            return verdicts(model_type, kind, True)
        return dict.fromkeys(("convert", "logprobs"), Verdict("skipped", type(error).__name__))
    return {
        "convert": judge(converted_step, twins[0], wanted),
        "logprobs": judge(scores, twins[1], own_terms(twins[2])),
    }


def verdict(model_type: str, kind: type) -> Verdict:
    """The worse of the two."""
    order = ("fused", "built", "skipped", "wrong")
    return max(verdicts(model_type, kind).values(), key=lambda each: order.index(each.word))


def main() -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    classes = {
        name: model_type
        for kind in KINDS
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").items()
        if model_type in sys.argv[1:] or len(sys.argv) == 1
    }
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, model_type in classes.items():
        torch.manual_seed(0)
        for function, (word, why) in verdicts(
            model_type, getattr(transformers, name, object)
        ).items():
            counts[function][word] += 1
            print(f"{function:8} {word:8} {name} {why}", flush=True)
    for function, count in counts.items():
        print(f"transformers {transformers.__version__}, nlm.{function}: {dict(count)}")
    return int(any(count["wrong"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
