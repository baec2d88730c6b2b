"""Files that are replaced in one step."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, *, follow_symlinks: bool = True) -> Iterator[Path]:
    """Yields a draft to write. A kill at any moment, or a second writer, leaves `path` whole.

    Without `follow_symlinks` a link is itself replaced, and the file that it names stays as it is.
    """
    target = path.resolve() if follow_symlinks else path
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            yield path
            return
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:  # a full disk's names no file, and others would name the draft
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def save_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def save_json(path: Path, content: object) -> None:
    save_text(path, json.dumps(content, indent=1) + "\n")
