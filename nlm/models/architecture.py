"""What decides a model's shape."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    model: str = "rnn"
    hidden: int = 192
    embedding: int | None = None  # the hidden size, unless given
    layers: int = 1
    window: int = 4  # tokens that a sum, a window, a convolution or attention sees
    heads: int = 4
    activation: str | None = None  # each composition has a default
    dropout: float = 0.4
    tied: bool = True
    bias: bool = True
    multi_token: int = 0  # further tokens to predict in training
    order: int = 5  # this and the next two are the n-gram model's
    smoothing: str = "kneser-ney"
    delta: float = 0.01

    @property
    def features(self) -> int:
        return self.embedding or self.hidden
