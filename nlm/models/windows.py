"""Compositions of the last few tokens: a bag of words, a fixed window, and convolutions."""

from torch import Tensor, nn

from nlm.layers.mixing import GatedLinear, WindowLinear
from nlm.models.architecture import Architecture
from nlm.models.composition import Composition, State, with_history


class Sum(Composition):
    """The sum of the window's embeddings, which forgets their order."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.window, self.width = a.window, a.features

    def forward(self, ids: Tensor, embedding: nn.Embedding, state: State) -> tuple[Tensor, State]:
        x, history = with_history(embedding(ids), state[0] if state else None, self.window - 1)
        return x.unfold(1, self.window, 1).sum(-1), [history]


class Window(Composition):
    """Bengio's model: hidden layers on the window's concatenation, or with none, that itself."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.window, self.width = a.window, a.hidden if a.layers else a.window * a.features
        f = a.activation or "tanh"
        self.first = None
        if a.layers:
            self.first = WindowLinear(a.window, a.features, a.hidden, a.bias, activation=f)
        self.rest = nn.Sequential()
        for _ in range(a.layers - 1):
            self.rest.append(nn.Dropout(a.dropout))
            self.rest.append(GatedLinear(a.hidden, a.hidden, a.bias, activation=f))

    def forward(self, ids: Tensor, embedding: nn.Embedding, state: State) -> tuple[Tensor, State]:
        # Id 0 ends a line, so a text begins as any line does.
        ids, history = with_history(ids, state[0] if state else None, self.window - 1)
        windows = ids.unfold(1, self.window, 1)
        if self.first is None:
            return embedding(windows).flatten(2), [history]
        return self.rest(self.first(windows, embedding.weight)), [history]


class Convolutions(Composition):
    """Causal gated convolutions with residual connections, after Dauphin et al. (2017)."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.window, self.width, self.dropout = a.window, a.hidden, nn.Dropout(a.dropout)
        self.layers = nn.ModuleList(
            GatedLinear(a.window * size, a.hidden, a.bias, activation=a.activation or "glu")
            for size in [a.features, *[a.hidden] * (a.layers - 1)]
        )

    def forward(self, ids: Tensor, embedding: nn.Embedding, state: State) -> tuple[Tensor, State]:
        x, histories = embedding(ids), []
        for n, layer in enumerate(self.layers):
            seen, history = with_history(
                self.dropout(x), state[n] if state else None, self.window - 1
            )
            mixed = layer(seen.unfold(1, self.window, 1).mT.flatten(2))
            x = x + mixed if n else mixed
            histories.append(history)
        return x, histories
