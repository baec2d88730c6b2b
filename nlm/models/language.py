"""A neural language model embeds the prefix, composes the embeddings, and applies the softmax."""

from typing import Any

from torch import Tensor, nn

from nlm import functional as F
from nlm.kernels.mixing.operands import ACTIVATIONS
from nlm.layers.head import LinearSoftmax
from nlm.layers.multi_token import MultiTokenHead
from nlm.models.architecture import Architecture
from nlm.models.composition import State
from nlm.models.recurrent import Recurrence
from nlm.models.stacks import Stack
from nlm.models.windows import Convolutions, Sum, Window

COMPOSITIONS = {"sum": Sum, "window": Window, "cnn": Convolutions}
COMPOSITIONS |= dict.fromkeys(("rnn", "gru", "lstm", "slstm"), Recurrence)
COMPOSITIONS |= dict.fromkeys(("mamba", "transformer"), Stack)
CHOICES_OF_ACTIVATION: dict[str, tuple[str, ...]] = {"rnn": ("tanh", "relu", "sigmoid")}
CHOICES_OF_ACTIVATION |= dict.fromkeys(("window", "cnn", "transformer"), ACTIVATIONS)


class LanguageModel(nn.Module):
    def __init__(self, a: Architecture, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, a.features)
        self.composition = COMPOSITIONS[a.model](a)
        self.dropout, width = nn.Dropout(a.dropout), self.composition.width
        # The head has the embedding's width if it shares its matrix, or is given its vectors.
        narrowed = width != a.features and (a.tied or a.multi_token > 0)
        self.narrow = nn.Linear(width, a.features, bias=False) if narrowed else nn.Identity()
        sizes = (a.features if narrowed else width, vocab_size, a.bias)
        self.head = (
            MultiTokenHead(*sizes, depth=a.multi_token) if a.multi_token else LinearSoftmax(*sizes)
        )
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        if a.tied:
            self.embedding.weight = self.head.weight

    def compose(self, ids: Tensor, state: State) -> tuple[Tensor, State]:
        """The head's input after each of the (B, T) ids, and the state to go on from."""
        output, state = self.composition(ids, self.embedding, state)
        return self.narrow(self.dropout(output)), [part.detach() for part in state]

    def forward(self, ids: Tensor, targets: Tensor, state: State) -> tuple[Tensor, State]:
        """The mean training loss."""
        output, state = self.compose(ids, state)
        further = [self.embedding(ids)] if isinstance(self.head, MultiTokenHead) else []
        return self.head(output, targets, *further), state

    def losses(self, ids: Tensor, targets: Tensor, state: State) -> tuple[Tensor, State]:
        """-log p of each target."""
        output, state = self.compose(ids, state)
        head: dict[str, Any] = {"linear_bias": self.head.bias, "reduction": "none"}
        return F.linear_cross_entropy(output, self.head.weight, targets, **head), state

    def next_token(self, ids: Tensor, state: State) -> tuple[tuple[Tensor, Tensor, Tensor], State]:
        """The x, W and b of the softmax that follows the (T,) ids."""
        output, state = self.compose(ids[None], state)
        weight, bias = self.head.weight, self.head.bias
        return (
            output[0, -1],
            weight,
            weight.new_zeros(len(weight)) if bias is None else bias,
        ), state
