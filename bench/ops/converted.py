"""Steps after `nlm.convert` and without it: two whole models', and two of post-training."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, kl_div, layer_norm, linear

import nlm
from nlm.bench.case import COMPILED, Case, Forward, Judge, Op, Peer, Tensors, Values, Work
from nlm.bench.check import against, widen
from nlm.bench.ops import head
from nlm.bench.ops.head import KL, LOSS
from nlm.bench.ops.head_check import PIECE
from nlm.common.gemm import acc_dtype

CAUSAL, ENTROPY, DISTILLATION = "causal_lm", "entropy_bonus", "distillation"
NANOGPT, HEAD_SIZE = "nanogpt", 64


def _shapes(case: Case) -> dict[str, tuple[int, ...]]:
    """A Llama with tied embeddings."""
    D, inner, heads = case.features, case.features * 16 // 5, max(case.features // HEAD_SIZE, 1)
    layer = {f"self_attn.{name}_proj": (heads * HEAD_SIZE, D) for name in "qkv"}
    layer |= {"self_attn.o_proj": (D, heads * HEAD_SIZE), "mlp.down_proj": (D, inner)}
    layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, D))
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (D,))
    each = {
        f"layers.{n}.{name}": s for n in range(case.layers) for name, s in (layer | norms).items()
    }
    return {"embed_tokens": (case.width, D), "norm": (D,), **each}


def _gpt_shapes(case: Case) -> dict[str, tuple[int, ...]]:
    D = case.features
    layer = {"norm1": (D,), "qkv": (3 * D, D), "out": (D, D)}
    layer |= {"norm2": (D,), "up": (4 * D, D), "down": (D, 4 * D)}
    each = {f"{n}.{name}": shape for n in range(case.layers) for name, shape in layer.items()}
    return {"tokens": (case.width, D), "positions": (case.steps, D), "norm": (D,), **each}


def inputs(case: Case, values: Values) -> Tensors:
    def weight(shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1:
            return values.leaf(0.5 + values.uniform(*shape))
        return values.normal(*shape, scale=shape[1] ** -0.5)

    shapes = _gpt_shapes(case) if case.op == NANOGPT else _shapes(case)
    weights = {name: weight(shape) for name, shape in shapes.items()}
    return {"ids": values.ids(case.width, case.rows, case.steps)} | weights


def _set_weight(module: Any, weight: Tensor) -> None:
    del module.weight  # the judge's float64 copies are no Parameters
    module.weight = weight


def _model(case: Case, tensors: Tensors) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config: Any = LlamaConfig(num_hidden_layers=case.layers, use_cache=False)
    config.vocab_size, config.hidden_size = tensors["embed_tokens"].shape
    config.intermediate_size, config.head_dim = case.features * 16 // 5, HEAD_SIZE
    config.num_attention_heads = config.num_key_value_heads = max(case.features // HEAD_SIZE, 1)
    with torch.device("meta"):
        model: Any = LlamaForCausalLM(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(tensors["ids"].device)
    for name in _shapes(case):
        _set_weight(model.model.get_submodule(name), tensors[name])
    _set_weight(model.lm_head, tensors["embed_tokens"])
    return model.train(case.backward)


def _loss(convert: bool, case: Case, tensors: Tensors) -> Forward:
    model, ids = _model(case, tensors), tensors["ids"]
    model = nlm.convert(model, strict=True) if convert else model
    return lambda: model(ids, labels=ids).loss


def _against_sum(losses: Iterable[Tensor], wide: Tensors) -> Judge:
    """Each loss's backward runs before the next loss is made."""
    values = []
    for loss in losses:
        if loss.requires_grad:
            loss.backward()
        values.append(loss.detach())
    gradients = [tensor.grad for tensor in wide.values() if tensor.grad is not None]
    return against([torch.stack(values).sum(), *gradients])


def judge(case: Case, tensors: Tensors) -> Judge:
    """One sequence at a time. The model itself keeps its norms and angles in float32."""
    model = _model(case, wide := widen(tensors))
    losses = (
        cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]) / case.rows
        for ids in tensors["ids"].split(1)
    )
    return _against_sum(losses, wide)


def work(case: Case) -> Work:
    N, D, passes = case.rows * case.steps, case.features, 1 + 2 * case.backward
    weights = case.width * D + case.layers * (60 if case.op == NANOGPT else 68) * D * D // 5
    flops = 2 * N * (weights + case.layers * case.steps * D) * passes
    held = 4 * case.width + case.layers * (40 * D + 2 * case.steps * D // HEAD_SIZE)
    return Work(flops, weights * passes * case.torch_dtype.itemsize, N, N * held, case.steps * held)


def head_of(case: Case) -> Case:
    sizes = (case.rows * case.steps, case.features, case.width)
    return Case(case.name, LOSS, *sizes, "bfloat16" if case.autocast else case.dtype, case.backward)


def _head(convert: bool, weight: Tensor, **options: Any) -> nn.Module:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    _set_weight(layer, weight)
    return nlm.convert(layer, head=layer, strict=True, **options) if convert else layer


def _nanogpt(convert: bool, compile: bool, case: Case, tensors: Tensors) -> Forward:
    """GPT-2 with tied embeddings and no biases, which returns its logits beside its loss."""
    head, ids = _head(convert, tensors["tokens"], graph_break=True), tensors["ids"]
    D, targets = case.features, ids.roll(-1, 1)

    def model() -> tuple[Tensor, Tensor]:
        x = nn.functional.embedding(ids, tensors["tokens"]) + tensors["positions"]
        for n in range(case.layers):
            qkv = linear(layer_norm(x, (D,), tensors[f"{n}.norm1"]), tensors[f"{n}.qkv"])
            q, k, v = qkv.unflatten(-1, (3, max(D // HEAD_SIZE, 1), -1)).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(mixed.transpose(1, 2).flatten(2), tensors[f"{n}.out"])
            wide = linear(layer_norm(x, (D,), tensors[f"{n}.norm2"]), tensors[f"{n}.up"])
            x = x + linear(gelu(wide), tensors[f"{n}.down"])
        logits = head(layer_norm(x, (D,), tensors["norm"]))
        return logits, cross_entropy(logits.view(-1, case.width), targets.view(-1), ignore_index=-1)

    if compile:
        torch.compiler.reset()  # or later cases would pass the recompile limit, and run eagerly
    run = torch.compile(model, dynamic=False) if compile else model
    return torch.autocast(ids.device.type, torch.bfloat16, case.autocast)(lambda: run()[1])


def _judge_nanogpt(case: Case, tensors: Tensors) -> Judge:
    wide = widen(tensors)
    sequences = (wide | {"ids": ids} for ids in tensors["ids"].split(1))
    return _against_sum((_nanogpt(False, False, case, t)() / case.rows for t in sequences), wide)


def _post_training(convert: bool, case: Case, tensors: Tensors) -> Forward:
    """Each loss is written on the logits, as it would be without nlm."""
    student = _head(convert, tensors["linear_weight"])
    teacher = _head(convert, tensors.get("teacher_weight", tensors["linear_weight"]))

    def loss() -> Tensor:
        log_p = student(tensors["input"]).to(acc_dtype(tensors["input"].dtype)).log_softmax(-1)
        if case.op == DISTILLATION:
            log_q = teacher(tensors["teacher_input"]).to(log_p.dtype).log_softmax(-1)
            return kl_div(log_p, log_q, reduction="batchmean", log_target=True)
        entropy = -(log_p.exp() * log_p).sum(-1)
        return -log_p.gather(-1, tensors["target"][:, None]).mean() - 0.01 * entropy.mean()

    return loss


def _as_head_op(case: Case) -> Case:
    return replace(case, op=KL if case.op == DISTILLATION else LOSS)


def _judge_by_pieces(case: Case, tensors: Tensors) -> Judge:
    wide = widen(tensors)

    def loss(start: int) -> Tensor:
        piece = {k: t if "weight" in k else t[start : start + PIECE] for k, t in wide.items()}
        return _post_training(False, case, piece)() * len(piece["input"]) / case.rows

    return _against_sum(map(loss, range(0, case.rows, PIECE)), wide)


def _post_training_op(name: str) -> Op:
    def work(case: Case) -> Work:
        own = head.work(_as_head_op(case))
        return own._replace(activations=2 * own.activations)  # they are in float32

    return Op(
        name, "whole training steps", "loss", {"N": "rows", "D": "features", "V": "width"},
        lambda case, values: head.inputs(_as_head_op(case), values),
        functools.partial(_post_training, True), functools.partial(_post_training, False),
        _judge_by_pieces, work, stand_in=_as_head_op,
    )  # fmt: skip


SIZES = {"B": "rows", "T": "steps", "D": "features", "V": "width", "layers": "layers"}
OPS = (
    Op(
        CAUSAL, "whole training steps", "loss", SIZES, inputs, functools.partial(_loss, True),
        functools.partial(_loss, False), judge, work, stand_in=head_of, needs="transformers",
    ),
    Op(
        NANOGPT, "whole training steps", "loss", SIZES, inputs,
        lambda case, tensors: _nanogpt(True, case.compiled, case, tensors),
        functools.partial(_nanogpt, False, False), _judge_nanogpt, work,
        (Peer(COMPILED, functools.partial(_nanogpt, False, True), plain=True),), stand_in=head_of,
    ),
    _post_training_op(ENTROPY),
    _post_training_op(DISTILLATION),
)  # fmt: skip
