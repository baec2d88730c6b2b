"""A text, cut into tokens and split for training and evaluation."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

END, UNKNOWN = "<eos>", "<unk>"
END_ID, UNKNOWN_ID = 0, 1
UNITS = ("words", "characters")
FEWEST_TOKENS = 100


class TextError(ValueError):
    """The text cannot be trained on. The message says why."""


@dataclass(frozen=True)
class Corpus:
    unit: str
    vocabulary: list[str]
    train: Tensor
    held_out: Tensor

    def decode(self, ids: list[int]) -> str:
        lines: list[list[str]] = [[]]
        for id in ids:
            if id == END_ID:
                lines.append([])
            else:
                lines[-1].append(self.vocabulary[id])
        return "\n".join((" " if self.unit == "words" else "").join(line) for line in lines)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from error


def python_manual() -> str:
    """The language reference that ships with Python.

    Its topics quote each other at length, and a repeat would leak into the held-out text.
    """
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))


def make_corpus(text: str, name: str, unit: str = "words") -> Corpus:
    """Every line that is not blank ends in END. The last tenth of the tokens is held out.

    Tokens seen once in training become UNKNOWN, so that the model learns how often to expect a new
    one. A text that already has UNKNOWN in it keeps all of its own.
    """
    lines = filter(None, (line.rstrip() for line in text.splitlines()))
    tokens = [
        token for line in lines for token in (*(line.split() if unit == "words" else line), END)
    ]
    if not tokens:
        raise TextError(f"{name} is empty")
    hint = "; for a language without spaces, use --tokens characters" if unit == "words" else ""
    if len(tokens) < FEWEST_TOKENS:
        raise TextError(
            f"{name} is too short: it has {len(tokens)} tokens, and needs {FEWEST_TOKENS}{hint}"
        )
    cut = len(tokens) - len(tokens) // 10
    counts = Counter(tokens[:cut])
    fewest = 1 if UNKNOWN in counts else 2
    known = [token for token, count in counts.most_common() if count >= fewest]
    vocabulary = list(dict.fromkeys([END, UNKNOWN, *known]))
    if len(vocabulary) == 2:
        raise TextError(f"none of the {unit} in {name} occurs twice, so none can be learnt{hint}")
    index = {token: id for id, token in enumerate(vocabulary)}
    ids = torch.tensor([index.get(token, UNKNOWN_ID) for token in tokens])
    return Corpus(unit, vocabulary, ids[:cut], ids[cut:])
