"""One HTML file, with no script and nothing to fetch."""

import html

from nlm.bench.compare import FAILED, Change
from nlm.bench.report import charts, tables
from nlm.bench.report.text import Cells, heading, one_line, without_empty_columns
from nlm.bench.results_file import Results
from nlm.bench.standing import FASTER, SLOWER

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: white;
       max-width: 1080px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
svg { width: 100%; height: auto }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; width: 100% }
th, td { padding: 3px 8px; text-align: left; border-bottom: 1px solid #e6e6e6 }
.figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.faster { color: #0072b2; font-weight: 600 }
.slower, .failed { color: #c04a00; font-weight: 600 }
"""
FIGURES = {"nlm", "Time", "Spread", "Speed", "Share of floor", "Tokens/s", "Peak MiB", "Error"}
FIGURES |= {"Before", "Now", "Change", "Noise", "PyTorch's change"}


def _element(tag: str, text: object, kind: str = "") -> str:
    return f"<{tag}{f' class={kind}' * bool(kind)}>{html.escape(one_line(text))}</{tag}>"


def _table(cells: Cells) -> str:
    def kind(column: str, cell: str) -> str:
        judged = column == "nlm is" and cell in (FASTER, SLOWER, FAILED)
        return cell if judged else "figure" * (column in FIGURES)

    header, *body = without_empty_columns(cells)
    lines = (
        "".join(_element(tag, c, kind(h, c)) for h, c in zip(header, line, strict=True))
        for tag, line in [("th", header), *(("td", line) for line in body)]
    )
    return "<div><table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def page(results: Results, changes: list[Change] | None = None) -> str:
    title = f"nlm on {results.environment.get('device')}"
    parts = [_element("h1", title), _element("p", heading(results.environment))]
    if changes:
        parts += ["<h2>Since the earlier run</h2>", _table(tables.changes(changes))]
    parts += ["<h2>Against the best peer</h2>", _element("p", tables.tally(results))]
    parts += [charts.speeds(results) or "", _table(tables.standings(results))]
    for family, picture in charts.against_size(results):
        parts += [_element("h2", f"Time and memory: {family}"), picture]
    parts += ["<h2>Roofline</h2>", _element("p", tables.ceilings(results))]
    parts += [charts.roofline(results) or "", "<h2>Every contender</h2>"]
    parts += [
        "<p>Speed is the best peer's time over the contender's. Spread is the interquartile range "
        "over the median. Error is relative, against float64.</p>",
        *map(_table, tables.contenders(results)),
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"{_element('title', title)}<style>{STYLE}</style>"
    return f'<!doctype html>\n<html lang="en">{head}\n' + "\n".join(parts) + "\n</html>\n"
