"""Tiny Hugging Face models, whose logits are large enough for a scale or a cap to matter."""

import copy

import torch
import transformers

V = 97
SIZES = dict(vocab_size=V, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
SIZES |= dict(intermediate_size=24, bos_token_id=0, eos_token_id=1, pad_token_id=2)
MODELS = {
    "gpt2": dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "llama": {},
    "qwen2": dict(num_key_value_heads=1, tie_word_embeddings=True),
    "gemma2": dict(num_key_value_heads=1, head_dim=8, final_logit_softcapping=3.0),
    "cohere": dict(logit_scale=0.4),
    "granite": dict(logits_scaling=0.4),
    "phi": {},
    "mixtral": dict(
        num_key_value_heads=1, num_local_experts=3, output_router_logits=True,
        router_aux_loss_coef=0.5, experts_implementation="eager",
    ),
}  # fmt: skip


def model_of(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.get_output_embeddings().parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    return model.train()


def twins(kind="llama", **changes):
    """A model, and a copy to convert."""
    model = model_of(kind, **changes)
    return model, copy.deepcopy(model)


def batch(rows=3, length=7):
    ids = torch.randint(3, V, (rows, length), generator=torch.Generator().manual_seed(1))
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids, "labels": labels}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


LAYERS = {f"{side}_layers": 1 for side in ("encoder", "decoder")}
LAYERS |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
LAYERS |= dict(d_model=16, encoder_ffn_dim=24, decoder_ffn_dim=24, decoder_start_token_id=0)
OTHER_KINDS = {
    "t5": ("Seq2SeqLM", dict(d_kv=8, d_ff=24, decoder_start_token_id=0)),
    "bart": ("Seq2SeqLM", LAYERS),
    "whisper": ("SpeechSeq2Seq", LAYERS | dict(num_mel_bins=4, max_source_positions=5)),
    "bert": ("MaskedLM", {}),
    "esm": ("MaskedLM", {}),  # it adds a trained bias to its head's output
}


def other_kind(kind):
    """A model without dropout, and its inputs."""
    torch.manual_seed(0)
    auto, changes = OTHER_KINDS[kind]
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    vars(config).update({name: 0.0 for name in vars(config) if "dropout" in name})
    model, inputs = getattr(transformers, f"AutoModelFor{auto}").from_config(config), batch()
    if kind == "whisper":
        inputs = {"input_features": torch.randn(3, 4, 10), "labels": inputs["labels"]}
    return model.train(), inputs
