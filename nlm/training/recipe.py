"""How a model is trained, and the named settings."""

from dataclasses import dataclass, fields
from typing import Any

from nlm.models.architecture import Architecture

STEPS, EPOCHS = 900, 12  # by default, whichever is less
OPTIMIZERS = ("adamw", "sgd")
SCHEDULES = ("linear", "cosine", "halving")
PRECISIONS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Recipe:
    tokens: str = "words"
    lowercase: bool = False
    verbatim: bool = False
    vocab_size: int | None = None
    steps: int | None = None
    epochs: int | None = None
    batch: int = 32
    length: int = 20
    carry: bool = True  # streams that keep their state; or else random windows that start afresh
    optimizer: str = "adamw"
    lr: float = 4e-3
    beta2: float = 0.999
    weight_decay: float = 0.1
    clip: float = 1.0
    schedule: str = "linear"
    warmup: int = 0
    hold: int = 5  # epochs before the halving begins
    init: float | None = None  # every parameter uniform within this
    precision: str = "float32"
    seed: int = 0
    sampled_backward: float | None = None

    def total_steps(self, per_epoch: int) -> int:
        if self.steps or self.epochs:
            return self.steps or (self.epochs or 0) * per_epoch
        return min(STEPS, EPOCHS * per_epoch)


_NANOGPT = dict(
    tokens="characters", verbatim=True, hidden=128, bias=False, dropout=0.0, steps=2000, batch=12,
    length=64, carry=False, lr=1e-3, beta2=0.99, schedule="cosine", warmup=100,
)  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "kneser-ney": dict(model="ngram"),
    "bengio": dict(
        model="window", hidden=192, window=5, activation="geglu", dropout=0.2, epochs=4, batch=128,
        length=8,
    ),
    "elman": dict(model="rnn", hidden=200, dropout=0.15, epochs=6, lr=3e-3),
    "zaremba-small": dict(
        model="lstm", hidden=200, layers=2, dropout=0.0, tied=False, init=0.1, epochs=13, batch=20,
        optimizer="sgd", lr=20.0, clip=0.25, weight_decay=0.0, schedule="halving",
    ),
    "nanogpt-cpu": _NANOGPT | dict(model="transformer", layers=4, window=64),
    "mamba-cpu": _NANOGPT | dict(model="mamba", layers=7),
    "word-vectors": dict(
        model="sum", hidden=64, window=5, lowercase=True, vocab_size=12_000, dropout=0.0,
        tied=False, steps=1400, batch=128, length=16, lr=0.01, weight_decay=0.05,
    ),
}  # fmt: skip
NAMES = {kind: [field.name for field in fields(kind)] for kind in (Architecture, Recipe)}


def settings_from(given: dict[str, Any]) -> tuple[Architecture, Recipe]:
    if given.get("model") == "transformer":
        given = {"window": given.get("length", Recipe.length)} | given
    if given.get("model") == "slstm":
        given = {"heads": 1} | given
    if given.get("model") == "sum":  # tied, a bag would mostly predict the words in it
        given = {"tied": False} | given
    architecture, recipe = ({n: given[n] for n in names if n in given} for names in NAMES.values())
    return Architecture(**architecture), Recipe(**recipe)
