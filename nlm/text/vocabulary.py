"""Text to ids, and back."""

import functools
import itertools
import sys
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlm.text.reading import Piece, TextError

END, UNKNOWN = "<eos>", "<unk>"
END_ID, UNKNOWN_ID = 0, 1
UNITS = ("words", "characters")
SUBWORDS = "subwords"


@dataclass
class Vocabulary:
    unit: str = "words"
    lowercase: bool = False
    verbatim: bool = False
    tokenizer_json: str | None = None  # the file of the tokenizers library, for SUBWORDS
    tokens: list[str] = field(default_factory=lambda: [END, UNKNOWN])
    normalize: bool = True  # to Unicode's NFC. Verbatim text and a tokenizer's are left alone.

    @functools.cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_str(self.tokenizer_json or "")
        except Exception as error:  # the library raises nothing narrower
            raise TextError(f"the tokenizers file cannot be read: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _composes(self) -> bool:
        return self.normalize and not self.verbatim

    def split(self, pieces: Iterable[Piece]) -> Iterator[Sequence[str]]:
        for text, ends in pieces:
            text = text.lower() if self.lowercase else text
            if self.unit == SUBWORDS:
                ids = self.tokenizer.encode(text, add_special_tokens=False).ids
                yield [self.tokenizer.id_to_token(id) for id in ids]
            else:
                text = unicodedata.normalize("NFC", text) if self._composes() else text
                yield text.split() if self.unit == "words" else text
            if ends:
                yield (END,)

    def first_seen(self, pieces: Iterable[Piece]) -> tuple[np.ndarray, list[str]]:
        """Four bytes for each token: its place among these tokens and then any new ones."""
        index = {token: id for id, token in enumerate(self.tokens)}
        tokens = itertools.chain.from_iterable(self.split(pieces))
        ids = array("i", (index.setdefault(token, len(index)) for token in tokens))
        seen = list(index)
        if not self._composes() and (respelt := self._respelt(seen[len(self.tokens) :])):
            print(
                f"{respelt[0]!a} is unknown because the text and this run's vocabulary spell "
                "accents differently; convert the text to the run's Unicode form, NFC or NFD",
                file=sys.stderr,
            )
        return np.frombuffer(ids, dtype=np.intc), seen

    def _respelt(self, unknown: list[str]) -> list[str]:
        """Those that the vocabulary has in another normal form."""
        decomposed = functools.partial(unicodedata.normalize, "NFD")
        known = set(map(decomposed, self.tokens[2:]))
        if self.unit != "characters":
            return [token for token in unknown if decomposed(token) in known]
        parts = set("".join(known))
        return [c for c in unknown if not c.isascii() and parts.issuperset(decomposed(c))]

    def encode(self, pieces: Iterable[Piece]) -> tuple[Tensor, int]:
        """The ids, and how many tokens were not in the vocabulary."""
        ids = self.first_seen(pieces)[0]
        unknown = ids >= len(self.tokens)
        ids[unknown] = UNKNOWN_ID
        return torch.from_numpy(ids), int(unknown.sum())

    def decode(self, ids: list[int]) -> str:
        lines: list[list[str]] = [[]]
        for id in ids:
            if id == END_ID:
                lines.append([])
            else:
                lines[-1].append(self.tokens[id])
        return "\n".join(map(self._joined, lines))

    def _joined(self, tokens: list[str]) -> str:
        if self.unit == SUBWORDS:
            ids = (self.tokenizer.token_to_id(token) for token in tokens)
            return self.tokenizer.decode([id for id in ids if id is not None], False)
        return (" " if self.unit == "words" else "").join(tokens)
