"""A text, cut into tokens and split for training and evaluation."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nlm.text.reading import Piece, TextError
from nlm.text.vocabulary import SUBWORDS, UNKNOWN_ID, Vocabulary

FEWEST_TOKENS = 100
BLOCK = 2**18  # tokens at a time, since numpy would widen a whole text to index or count it


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    train: Tensor  # int32
    held_out: Tensor
    unknown: int  # held-out tokens that are not in the vocabulary

    def digest(self) -> str:
        hasher = hashlib.sha256(repr(self.vocabulary.tokens).encode())
        for ids in (self.train, self.held_out):
            hasher.update(ids.numpy().data)
        return hasher.hexdigest()


def counts_of(ids: np.ndarray, V: int) -> np.ndarray:
    blocks = (np.bincount(ids[at : at + BLOCK], minlength=V) for at in range(0, len(ids), BLOCK))
    return sum(blocks, np.zeros(V, dtype=np.int64))


def _hint(vocabulary: Vocabulary) -> str:
    return "; for a language without spaces, use --tokens characters" * (vocabulary.unit == "words")


def _check_length(ids: np.ndarray, name: str, vocabulary: Vocabulary) -> None:
    if not ids.any():
        raise TextError(f"{name} is empty")
    if len(ids) < FEWEST_TOKENS:
        needs = f"needs {FEWEST_TOKENS}{_hint(vocabulary)}"
        raise TextError(f"{name} is too short: it has {len(ids)} tokens, and {needs}")


def corpus_in(
    vocabulary: Vocabulary, text: Iterable[Piece], name: str, valid: Iterable[Piece] | None
) -> Corpus:
    """As `make_corpus`, for a model that has its vocabulary already."""
    ids, tokens = vocabulary.first_seen(text)
    _check_length(ids, name, vocabulary)
    renamed = np.arange(len(tokens), dtype=ids.dtype)
    renamed[len(vocabulary.tokens) :] = -1
    return _split(vocabulary, ids, renamed, len(ids) - len(ids) // 10 * (valid is None), valid)


def make_corpus(
    text: Iterable[Piece],
    name: str,
    blank: Vocabulary,
    valid: Iterable[Piece] | None = None,
    most: int | None = None,
    hold_out: bool = True,
) -> Corpus:
    """Without `valid`, the last tenth of the tokens is held out. `blank` says how to split.

    Tokens seen once in training become UNKNOWN, so that the model learns how often to expect a new
    one. A text that already has UNKNOWN in it keeps all of its own, and a tokenizer keeps all.
    """
    if blank.unit == SUBWORDS:
        own = blank.tokenizer.get_vocab()
        blank = replace(
            blank, tokens=list(dict.fromkeys([*blank.tokens, *sorted(own, key=own.get)]))
        )
    ids, tokens = blank.first_seen(text)
    _check_length(ids, name, blank)
    cut = len(ids) - len(ids) // 10 * (hold_out and valid is None)
    counts = counts_of(ids[:cut], len(tokens))
    fewest = 0 if blank.unit == SUBWORDS else 1 if counts[UNKNOWN_ID] else 2
    ranked = 2 + np.argsort(-counts[2:], kind="stable")
    kept = [0, 1, *ranked[counts[ranked] >= fewest]][:most]
    if len(kept) == 2:
        raise TextError(
            f"none of the {blank.unit} in {name} occurs twice, so none can be learnt{_hint(blank)}"
        )
    vocabulary = replace(blank, tokens=[tokens[id] for id in kept])
    renamed = np.full(len(tokens), -1, dtype=ids.dtype)
    renamed[kept] = np.arange(len(kept))
    return _split(vocabulary, ids, renamed, cut, valid)


def _split(
    vocabulary: Vocabulary,
    ids: np.ndarray,
    renamed: np.ndarray,
    cut: int,
    valid: Iterable[Piece] | None,
) -> Corpus:
    """`renamed` has each id's place in the vocabulary, or -1."""
    unknown = int(counts_of(ids[cut:], len(renamed))[renamed < 0].sum())
    renamed[renamed < 0] = UNKNOWN_ID
    for at in range(0, len(ids), BLOCK):
        ids[at : at + BLOCK] = renamed[ids[at : at + BLOCK]]
    train, held_out = torch.from_numpy(ids[:cut]), torch.from_numpy(ids[cut:])
    if valid is not None:
        held_out, unknown = vocabulary.encode(valid)
        if not held_out.any():
            raise TextError("the validation text is empty")
    return Corpus(vocabulary, train, held_out, unknown)
