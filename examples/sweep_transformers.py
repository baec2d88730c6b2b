"""Convert every language-model class of transformers that builds from a tiny config.

    python examples/sweep_transformers.py [MODEL_TYPE ...]

Each takes one training step, plain and converted. It is "fused" if the losses and gradients agree
and no logits were built, "built" if they agree all the same, and "wrong" otherwise. A class whose
plain step fails at this size is "skipped". The status is 1 if any is wrong.
"""

import collections
import copy
import inspect
import logging
import sys
import warnings
from typing import Any

import torch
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


def step(model: Any) -> list[torch.Tensor]:
    torch.manual_seed(0)
    ids = torch.randint(3, V, (B, T))
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids < 30, -100)}
    if model.main_input_name == "input_features":
        inputs["input_features"] = torch.randn(B, model.config.num_mel_bins, 2 * T)
        del inputs["input_ids"]
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    loss = model(**inputs).loss
    loss.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return [loss.detach(), torch.cat(gradients)]


def verdict(model_type: str, kind: type, keeps_depth: bool = False) -> tuple[str, str]:
    try:
        plain = tiny_model(model_type, kind, keeps_depth)
        ours, wanted = copy.deepcopy(plain), step(plain)
        if not all(each.isfinite().all() for each in wanted):
            raise ArithmeticError("its own step is not finite")
    except Exception as error:  # noqa: BLE001 (a tiny config can fail in any way)
        return ("skipped", type(error).__name__) if keeps_depth else verdict(model_type, kind, True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", nlm.LogitsBuiltWarning)
        try:
            found = step(nlm.convert(ours))
        except Exception as error:  # noqa: BLE001 (it is reported)
            return "wrong", repr(error)
    causes = ["its output layer was not converted"] * (type(ours) is type(plain))
    causes += [str(each.message) for each in caught if each.category is nlm.LogitsBuiltWarning]
    for mine, theirs in zip(found, wanted, strict=True):
        if not (mine.shape == theirs.shape and (mine - theirs).norm() <= 1e-4 * theirs.norm()):
            return "wrong", "its loss or gradients differ"
    return ("built", causes[0].rpartition(": ")[2]) if causes else ("fused", "")


def main() -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    classes = {
        name: model_type
        for kind in KINDS
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").items()
        if model_type in sys.argv[1:] or len(sys.argv) == 1
    }
    counts: collections.Counter[str] = collections.Counter()
    for name, model_type in classes.items():
        torch.manual_seed(0)
        word, why = verdict(model_type, getattr(transformers, name, object))
        counts[word] += 1
        print(f"{word:8} {name} {why}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
