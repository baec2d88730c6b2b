"""Files of vectors: word2vec's binary format, its text format, which fastText shares, and GloVe's,
which lacks the first line of sizes."""

import io
import itertools
import re
import sys
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from nlm.system.files import replacing
from nlm.text.reading import TextError
from nlm.vectors.space import Space

LOOK_AHEAD = 8  # lines, by which the format is known
SIZES = re.compile(r"\s*(\d{1,12})\s+([1-9]\d{0,8})\s*")
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
FASTTEXT_MODEL = (793712314).to_bytes(4, "little")  # how its .bin files start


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
    has_fractions = any("." in cell for row in rows for cell in row[:usual])
    # Texts have whole numbers too, but seldom after one new word on most lines.
    words = {
        word
        for word, *numbers in filter(None, map(_fields, lines))
        if len(numbers) == usual and all(map(NUMBER.fullmatch, numbers))
        if not NUMBER.fullmatch(word)
    }
    return usual if usual > 1 and (has_fractions or 2 * len(words) > len(lines)) else None


def is_binary(start: bytes, path: Path) -> bool:
    """Whether a file with this start has a line of sizes, and then something other than text."""
    if start.startswith(FASTTEXT_MODEL):
        raise TextError(f"{path} is a whole fastText model; give its .vec file")
    text = start.decode(errors="replace")
    lines = text.split("\n", LOOK_AHEAD)[:LOOK_AHEAD]
    has_bytes = "\0" in text or "\ufffd" in text[:-1]  # the last character may be cut
    return bool(SIZES.fullmatch(lines[0])) and has_bytes and dimension_of(lines) is None


def read_binary(file: io.BufferedReader, path: Path) -> Space:
    """Each word is followed by a space, its float32 numbers and perhaps a newline."""
    promised, D = map(int, file.readline().decode().split())

    def records() -> Iterator[tuple[str, array]]:
        while file.peek(1):
            word = bytearray()
            while (byte := file.read(1)) not in (b" ", b""):
                word += byte
            if not (byte or word.strip()):
                return
            # word2vec cuts long words short, even within a character.
            name = word.lstrip(b"\r\n").decode(errors="backslashreplace")
            if len(numbers := file.read(4 * D)) < 4 * D:
                raise TextError(f"{path} ends within the vector of {name[:40]!r}; it is cut short")
            yield name, array("f", numbers)

    return _space_of(records(), promised, D, path)


def read_vectors(lines: Iterable[str], D: int, path: Path) -> Space:
    """The text formats. A word may hold spaces."""

    def record(line: str) -> tuple[str, array]:
        word, *numbers = _fields(line, D)
        try:
            vector = array("f", map(float, numbers))
        except ValueError:
            vector = array("f")
        if len(vector) != D or re.search(r"[ \t]-?\d+\.\d+(e-?\d+)?$", word):
            raise TextError(f"{path}: the line {line[:40]!r} needs a word and {D} numbers")
        return re.sub(r"<U\+([0-9A-F]{4})>", _unspelt, word), vector

    rest = iter(lines)
    sizes = SIZES.fullmatch(first := next(rest))
    rows = rest if sizes else itertools.chain([first], rest)
    return _space_of(map(record, rows), int(sizes[1]) if sizes else None, D, path)


def _space_of(
    records: Iterable[tuple[str, array]], promised: int | None, D: int, path: Path
) -> Space:
    """A word that is repeated keeps its first vector."""
    words: dict[str, None] = {}
    values, count = array("f"), 0
    for word, vector in records:
        count += 1
        if word not in words:
            words[word] = None
            values += vector
    if promised not in (None, count):  # people cut these files short on purpose
        print(f"{path} announces {promised:,} words, and holds {count:,}", file=sys.stderr)
    space = Space(list(words), torch.frombuffer(values, dtype=torch.float32).view(-1, D))
    for row in (~space.vectors.isfinite().all(1)).nonzero()[:1]:
        raise TextError(f"{path}: the vector of {space.words[row]!r} is not finite")
    return space
