"""Results as a Markdown table, which also reads well in a terminal."""

import re

from nlm.bench.contenders import OURS
from nlm.bench.results_file import Results

HEADER = ["Case", "Contender", "Time", "Spread", "Time / nlm's", "Peak MiB", "Error", "Note"]


def literal(text: object) -> str:
    """`text` on one line, with nothing that Markdown or a terminal would act on."""
    printable = "".join(c if c.isprintable() else " " for c in str(text))
    return re.sub(r"([\\|<>`*\[\]&])", r"\\\1", printable)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def table(results: Results) -> str:
    lines = [HEADER]
    for case, rows in results.cases.items():
        ours = next((row.seconds for row in rows if row.contender == OURS), None)
        for row in rows:
            cells = [
                case.name,
                row.contender,
                "" if row.seconds is None else _duration(row.seconds),
                "" if row.spread is None else f"{row.spread:.0%}",
                f"{row.seconds / ours:.2f}" if row.seconds and ours else "",
                "" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:,.1f}",
                "" if row.error is None else f"{row.error:.1e}",
                row.note,
            ]
            lines.append([literal(cell) for cell in cells])
    shown = range(len(HEADER) if any(line[-1] for line in lines[1:]) else len(HEADER) - 1)
    widths = [max(len(line[column]) for line in lines) for column in shown]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(line[column].ljust(widths[column]) for column in shown) + " |"
        for line in lines
    )


def heading(results: Results) -> str:
    environment = results.environment
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return literal(f"{environment['device']}; backend: {environment['backend']}; {versions}")
