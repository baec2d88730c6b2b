"""Text files, read a piece at a time."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

PIECE = 2**16  # characters
BUFFER = 2**16  # bytes
ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04")  # how gzip's and zip's files start


class TextError(ValueError):
    """The text cannot be used. The message says why."""


Piece = tuple[str, bool]  # a line without its end or part of a long one, and whether it ends there


def pieces(file: TextIO, verbatim: bool) -> Iterator[Piece]:
    """Unless `verbatim`, blank lines and trailing spaces go. A long line is cut between words."""
    held, begun = "", False
    while (read := file.readline(PIECE)) or held or begun:
        text, held = held + read.removesuffix("\n"), ""
        if len(read) == PIECE and not read.endswith("\n"):
            words = text.rsplit(maxsplit=1)
            if len(words) > 1 or (words and len(text) > 4 * PIECE):
                begun, held = True, text[len(words[0]) :]
                yield words[0], False
            else:
                held = text
            continue
        if verbatim or begun or text.strip():
            yield text if verbatim else text.rstrip(), True
        begun = False


def _unless_full_of_nuls(text: Iterable[Piece], path: Path) -> Iterator[Piece]:
    """UTF-16 without a byte-order mark is often valid UTF-8."""
    nuls = characters = 0
    for piece, ends in text:
        nuls, characters = nuls + piece.count("\0"), characters + len(piece)
        if nuls > 8 + characters // 20:
            raise TextError(f"{path} is not UTF-8: it is full of NULs; save it as UTF-8")
        yield piece, ends


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """Its `peek` shows the start of the file, also of a pipe, which can be read only once."""
    try:
        with cast(io.BufferedReader, path.open("rb", BUFFER)) as file:
            if file.peek().startswith(ARCHIVES):
                raise TextError(f"{path} is compressed; unpack it first")
            yield file
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from error


def decoded(file: io.BufferedReader, path: Path, verbatim: bool = False) -> Iterator[Piece]:
    with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
        try:
            yield from _unless_full_of_nuls(pieces(text, verbatim), path)
        except UnicodeDecodeError as error:
            end = file.tell() if file.seekable() else 0
            place = f" (at byte {end - len(error.object) + error.start})" if end else ""
            raise TextError(f"{path} is not UTF-8{place}; save it as UTF-8") from error


def read_pieces(path: Path, verbatim: bool = False) -> Iterator[Piece]:
    with opened(path) as file:
        yield from decoded(file, path, verbatim)


def pieces_of(text: str, verbatim: bool = False) -> Iterator[Piece]:
    return pieces(io.StringIO(text, newline=None), verbatim)


def lines_of(text: Iterable[Piece]) -> Iterator[str]:
    line = ""
    for piece, ends in text:
        line += piece
        if ends:
            yield line
            line = ""


def _is_prose(paragraph: str) -> bool:
    """Tables, headings, grammar and code are not sentences, or have few plain words."""
    words = paragraph.split()
    plain = sum(word.rstrip(".,:;").isalpha() for word in words)
    return bool(re.fullmatch(r"[A-Z].*[.:)]", paragraph)) and plain > max(4, 0.7 * len(words))


def python_manual(prose_only: bool = True) -> str:
    """The language reference that ships with Python. Release 0.1.0 trained on all of it.

    Its topics quote each other at length, and a repeat would leak into the held-out text.
    """
    from pydoc_data.topics import topics

    blocks = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    paragraphs: Iterable[str] = (" ".join(block.split()) for block in blocks)
    if prose_only:
        unmarked = (re.sub(r"\*(\w[\w -]*)\*", r"\1", p.removeprefix("* ")) for p in paragraphs)
        paragraphs = filter(_is_prose, unmarked)
    return "\n".join(dict.fromkeys(paragraphs))
