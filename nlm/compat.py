"""The names that release 0.1.0 wrote into files. No other module knows them."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# A field of `Tile`, and its name in tuned tables and JSON. Two of them share "parts".
_TILE_FIELDS = {
    "block_m": "rows",
    "block_n": "columns",
    "block_k": "depth",
    "num_warps": "warps",
    "num_stages": "stages",
    "split_k": "parts",
    "persistent": "resident",
}


def stored_tile(fields: dict[str, int]) -> dict[str, int]:
    stored = {name: fields[field] for field, name in _TILE_FIELDS.items()}
    return stored | {"parts": fields["split_k"] * fields["epilogue_subtiles"]}


def tile_fields(key: str, stored: dict[str, int]) -> dict[str, int]:
    fields = {name: field for field, name in _TILE_FIELDS.items()}
    if key.startswith(("head/", "loss/")):
        fields["parts"] = "epilogue_subtiles"
    return {fields[name]: value for name, value in stored.items()}


def table_name(kernel: str) -> str:
    """How a key of a tuned table starts."""
    layer = re.fullmatch(r"(.+)-layer-(forward|backward)", kernel)
    return kernel if layer is None else f"walk-{layer[1]}" + "-back" * (layer[2] == "backward")


# Exported programs call one op for each head function, and store its arguments by name.
_SHARED = (
    "Tensor x, Tensor weight, Tensor? bias, float temperature, float? softcap, bool kernels, "
    "bool[] wanted, SymInt? budget"
)
_HEAD_OPS = {
    "cross_entropy": "float smoothing, bool stats, bool skip, str reduction, bool traced, "
    "float z_loss, SymInt ignore_index, Tensor target, Tensor? class_weight, Tensor? token_weight",
    "logprobs": "bool skip, bool traced, Tensor index, SymInt ignore_index",
    "kl_div": "Tensor teacher_x, Tensor teacher_weight, Tensor? teacher_bias, "
    "float? teacher_softcap, float mix, bool skip, str reduction, bool traced, "
    "Tensor? token_weight",
    "softmax": "bool log",
    "topk": "SymInt k",
    "sample": "Tensor uniform, Tensor? temperatures, SymInt? top_k, float? top_p, float? min_p",
}
_FIELDS = {"smoothing": "label_smoothing", "stats": "return_stats", "skip": "skip_ignored"}
_FIELDS |= {"target": "ids", "index": "ids", "mix": "beta"}
_MOST_SAVED = 6  # tensors that followed the results. A program names them, and never reads them.
_library = torch.library.Library("nlm", "FRAGMENT")


def _call(run: Callable[..., list[Tensor]], op: str, names: list[str], *values: Any) -> Any:
    fields = {_FIELDS.get(name, name): value for name, value in zip(names, values, strict=True)}
    fields.pop("traced", None)
    operands = (fields["x"], fields["weight"], fields["bias"])
    for name, tensor, wanted in zip(
        ("dx", "dw", "db"), operands, fields.pop("wanted"), strict=True
    ):
        fields[f"needs_{name}"] = wanted and tensor.requires_grad and torch.is_grad_enabled()
    if op == "logprobs":
        fields |= {"k": fields["ids"].shape[1], "batch_invariant": True}
    results = run(op=op, **fields)
    if op == "softmax":
        return results[0]
    return results + [fields["x"].new_empty(0) for _ in range(_MOST_SAVED)]


def register_head_ops(run: Callable[..., list[Tensor]]) -> None:
    """`run` takes the fields of today's `Inputs` and `Options` by name."""
    for op, own in _HEAD_OPS.items():
        arguments, results = f"{_SHARED}, {own}", "Tensor" if op == "softmax" else "Tensor[]"
        names = [argument.split()[-1] for argument in arguments.split(",")]
        _library.define(f"{op}_forward({arguments}) -> {results}")
        call = functools.partial(_call, run, op, names)
        _library.impl(f"{op}_forward", call, "CompositeImplicitAutograd")
