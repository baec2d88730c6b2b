"""The text format of word2vec and fastText, and GloVe's, which lacks the first line of sizes."""

import itertools
import re
import sys
from array import array
from collections.abc import Iterable
from pathlib import Path

import torch

from nlm.system.files import replacing
from nlm.text.reading import TextError
from nlm.vectors.space import Space

LOOK_AHEAD = 8  # lines, by which the format is known
SIZES = re.compile(r"\s*(\d{1,12})\s+([1-9]\d{0,8})\s*")
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


def export(space: Space, path: Path) -> None:
    """The format has no way to hold white space but to spell it out."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        print(*space.vectors.shape, file=file)
        for word, vector in zip(space.words, space.vectors, strict=True):
            name = "".join(f"<U+{ord(c):04X}>" if c.isspace() else c for c in word)
            print(name, *(f"{value:.7g}" for value in vector.tolist()), file=file)


def _unspelt(match: re.Match) -> str:
    character = chr(int(match[1], 16))
    return character if character.isspace() else match[0]


def _fields(line: str, most: int = -1) -> list[str]:
    """Only ASCII white space divides them: a no-break space is a token in published files."""
    return [field.decode() for field in line.encode().rsplit(None, most)]


def dimension_of(lines: list[str]) -> int | None:
    """The length of the vectors in a file that starts with `lines`, or None if it is a text."""
    sizes = SIZES.fullmatch(lines[0]) if lines else None
    rows = [_fields(line)[:0:-1] for line in lines[bool(sizes) :]]
    runs = sorted(len(list(itertools.takewhile(NUMBER.fullmatch, row))) for row in rows)
    usual = runs[len(runs) // 2] if runs else 0
    if sizes and usual and (usual == int(sizes[2]) or usual > 4):
        return int(sizes[2])
    return usual if usual > 1 and any("." in cell for row in rows for cell in row[:usual]) else None


def read_vectors(lines: Iterable[str], D: int, path: Path) -> Space:
    """A word may hold spaces. One that is repeated keeps its first vector."""
    words: dict[str, None] = {}
    values, promised, count = array("f"), None, 0
    for line in lines:
        if not count and promised is None and (sizes := SIZES.fullmatch(line)):
            promised = int(sizes[1])
            continue
        word, *numbers = _fields(line, D)
        try:
            vector = array("f", map(float, numbers))
        except ValueError:
            vector = array("f")
        if len(vector) != D or re.search(r"[ \t]-?\d+\.\d+(e-?\d+)?$", word):
            raise TextError(f"{path}: the line {line[:40]!r} needs a word and {D} numbers")
        word, count = re.sub(r"<U\+([0-9A-F]{4})>", _unspelt, word), count + 1
        if word not in words:
            words[word] = None
            values += vector
    if promised not in (None, count):  # people cut these files short on purpose
        print(f"{path} announces {promised:,} words, and holds {count:,}", file=sys.stderr)
    space = Space(list(words), torch.frombuffer(values, dtype=torch.float32).view(-1, D))
    for row in (~space.vectors.isfinite().all(1)).nonzero()[:1]:
        raise TextError(f"{path}: the vector of {space.words[row]!r} is not finite")
    return space
