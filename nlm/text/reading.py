"""Text files, read a piece at a time."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

PIECE = 2**16  # characters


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


def read_pieces(path: Path, verbatim: bool = False) -> Iterator[Piece]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            try:
                yield from pieces(file, verbatim)
            except UnicodeDecodeError as error:
                end = file.buffer.tell() if file.seekable() else 0  # type: ignore[attr-defined]
                place = f" (at byte {end - len(error.object) + error.start})" if end else ""
                raise TextError(f"{path} is not UTF-8{place}; save it as UTF-8") from error
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from error


def pieces_of(text: str, verbatim: bool = False) -> Iterator[Piece]:
    return pieces(io.StringIO(text, newline=None), verbatim)


def python_manual() -> str:
    """The language reference that ships with Python.

    Its topics quote each other at length, and a repeat would leak into the held-out text.
    """
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))
