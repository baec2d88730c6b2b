"""Words and their vectors, compared by cosine."""

import difflib
import unicodedata
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from nlm.system.files import replacing
from nlm.text.reading import TextError

Ranked = list[tuple[str, float]]


def _folded(word: str) -> str:
    return unicodedata.normalize("NFC", word.lower())


class Space:
    """`words` come commonest first. One that is missing is looked for in any case of letters, and
    with its accents composed or not."""

    def __init__(self, words: list[str], vectors: Tensor) -> None:
        self.words, self.vectors, self.units = words, vectors, normalize(vectors.float())
        self._exact = {word: id for id, word in enumerate(words)}
        self._folded = {_folded(word): id for word, id in reversed(self._exact.items())}
        # The same number for every spelling of a word.
        self.kin = torch.tensor([self._folded[_folded(word)] for word in words])

    def find(self, word: str) -> int | None:
        return self._exact.get(word, self._folded.get(_folded(word)))

    def ids(self, words: list[str]) -> Tensor:
        for word in words:
            if self.find(word) is None:
                near = ", ".join(difflib.get_close_matches(word, self.words))
                raise TextError(
                    f"{word!r} is not in the vocabulary" + f"; it has {near}" * bool(near)
                )
        return torch.tensor([self.find(word) for word in words])

    def cosines(self, directions: Tensor, banned: Tensor) -> Tensor:
        """Of each of N directions with every word, but for any spelling of its (N, K) `banned`."""
        cosines = normalize(directions) @ self.units.T
        for ids in banned.T:
            cosines.masked_fill_(self.kin == self.kin[ids, None], -torch.inf)
        return cosines

    def completions(self, questions: Tensor) -> Tensor:
        """For each row a, b, c: how well every word answers "a is to b as c is to what?"."""
        a, b, c = self.units[questions].unbind(1)
        return self.cosines(b - a + c, questions)

    def _best(self, cosines: Tensor, k: int) -> Ranked:
        values, ids = (each.tolist() for each in cosines.topk(min(k, len(cosines))))
        return [(self.words[id], v) for id, v in zip(ids, values, strict=True) if v > -torch.inf]

    def nearest(self, word: str, k: int) -> Ranked:
        ids = self.ids([word])
        return self._best(self.cosines(self.units[ids], ids[None])[0], k)

    def analogy(self, words: list[str], k: int) -> Ranked:
        return self._best(self.completions(self.ids(words)[None])[0], k)

    def synonym(self, word: str, choices: list[str]) -> Ranked:
        cosines = self.units[self.ids(choices)] @ self.units[self.ids([word])[0]]
        return sorted(zip(choices, cosines.tolist(), strict=True), key=lambda pair: -pair[1])

    def plot(self, path: Path, ids: Tensor) -> None:
        """The words on their first two principal components."""
        import matplotlib
        from matplotlib.figure import Figure

        centred = self.units[ids] - self.units[ids].mean(0)
        points = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T
        points = torch.nn.functional.pad(points, (0, 2 - points.shape[1]))
        with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
            figure = Figure((10, 8), layout="constrained")
            axes = figure.subplots()
            axes.scatter(points[:, 0].numpy(), points[:, 1].numpy(), s=8)
            for id, (x, y) in zip(ids.tolist(), points.tolist(), strict=True):
                label = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in self.words[id])
                axes.annotate(label, (x, y), (3, 2), textcoords="offset points", fontsize=8)
            axes.set(xlabel="first principal component", ylabel="second")
            with replacing(path) as draft:
                figure.savefig(draft, format=path.suffix[1:].lower(), dpi=120)
