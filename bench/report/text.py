"""Markdown, which also reads well in a terminal."""

import re
from collections.abc import Sequence
from typing import Any

Cells = list[list[str]]  # the first line is the header


def one_line(text: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(text))


def literal(text: object) -> str:
    """`text` on one line, with nothing that Markdown or a terminal would act on."""
    return re.sub(r"([\\|<>`*~\[\]&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))


def figure(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:,.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def without_empty_columns(cells: Sequence[Sequence[Any]]) -> Cells:
    columns = [[str(cell) for cell in column] for column in zip(*cells, strict=True)]
    kept = [column for column in columns if any(column[1:])] or columns
    return [list(line) for line in zip(*kept, strict=True)]


def markdown(cells: Sequence[Sequence[Any]]) -> str:
    lines = [[literal(cell) for cell in line] for line in without_empty_columns(cells)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = min(widths[-1], 24)  # a long note pads no other line
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def heading(environment: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {v}" for name, v in environment.get("versions", {}).items())
    stamp = [environment.get("date"), environment.get("commit") and f"at {environment['commit']}"]
    parts = [environment.get("device"), f"backend: {environment.get('backend')}", versions]
    return "; ".join(map(str, filter(None, [*parts, " ".join(map(str, filter(None, stamp)))])))
