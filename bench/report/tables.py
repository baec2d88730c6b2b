"""The cells of the tables that the terminal, the HTML report and the manual share."""

from collections import Counter

from nlm.bench.case import FLOOR, Case, is_approximate
from nlm.bench.compare import Change
from nlm.bench.ops import OPS
from nlm.bench.report.text import Cells, duration, figure, heading, literal, markdown
from nlm.bench.results_file import Results
from nlm.bench.standing import (
    FASTER,
    LEVEL,
    SLOWER,
    UNCLEAR,
    best_peer,
    ratio_of,
    row_of,
    speed,
    verdict,
)


def mebibytes(size: int | None) -> str:
    return figure(None if size is None else size / 2**20, "{:,.1f}")


def work_in_words(case: Case) -> str:
    passes = "" if case.backward else ", forward"
    return f"{case.op} {OPS[case.op].shape(case)} {case.dtype}{passes}"


def standings(results: Results) -> Cells:
    """nlm beside the best peer of each case."""
    cells = [
        [
            "Case",
            "Work",
            "nlm",
            "Best peer",
            "Speed",
            "Interval",
            "nlm is",
            "Share of floor",
            "Note",
        ]
    ]
    for case, rows in results.cases.items():
        ours, peer = row_of(rows), best_peer(rows)
        times = [duration(ours.seconds), peer.contender if peer else ""]
        ratio = ratio_of(ours, peer)
        interval = f"{ratio.low:.2f} to {ratio.high:.2f}" if ratio else ""
        standing = [figure(speed(ours, peer), "{:.2f}×"), interval, verdict(ours, peer) or ""]
        share = figure(results.derived(case, ours)["share_of_floor"], "{:.0%}")
        cells.append([case.name, work_in_words(case), *times, *standing, share, ours.note])
    return cells


def details(results: Results) -> Cells:
    header = ["Case", "Contender", "Time", "Spread", "Speed", "Share of floor", "Tokens/s"]
    cells = [[*header, "Peak MiB", "Error", "Note"]]
    for case, rows in results.cases.items():
        for row in (row for row in rows if not is_approximate(row.contender)):
            derived = results.derived(case, row).values()
            times = [duration(row.seconds), figure(row.spread, "{:.0%}")]
            times += map(figure, derived, ("{:.2f}×", "{:.0%}", "{:,.0f}"))
            rest = [mebibytes(row.peak_bytes), figure(row.error, "{:.1e}"), row.note]
            cells.append([case.name, row.contender, *times, *rest])
    return cells


def approximate(results: Results) -> Cells:
    """Contenders whose gradients are not exact. The inputs are random, unlike a trained head's."""
    cells = [
        ["Case", "Approximate", "Time", "Over exact nlm", "Over the bare GEMMs", "Error", "Note"]
    ]
    for case, rows in results.cases.items():
        for row in (row for row in rows if is_approximate(row.contender)):
            others = (speed(other, row) for other in (row_of(rows), row_of(rows, FLOOR)))
            times = [duration(row.seconds), *(figure(ratio, "{:.2f}×") for ratio in others)]
            name = row.contender.removesuffix(", approximate")
            cells.append([case.name, name, *times, figure(row.error, "{:.1e}"), row.note])
    return cells


def contenders(results: Results) -> list[Cells]:
    """The exact ones, and then any others."""
    others = approximate(results)
    return [details(results), *[others] * (len(others) > 1)]


def changes(found: list[Change]) -> Cells:
    cells = [["Case", "Before", "Now", "Change", "Noise", "nlm is", "PyTorch's change"]]
    for case, before, after, noise, word, control in found:
        change = figure(after / before - 1 if after and before else None, "{:+.0%}")
        drift = figure(None if control is None else control - 1, "{:+.0%}")
        cells.append([case, duration(before), duration(after), change, f"{noise:.0%}", word, drift])
    return cells


def tally(results: Results) -> str:
    counts = Counter(verdict(row_of(rows), best_peer(rows)) for rows in results.cases.values())
    text = ", ".join(f"{word} in {counts[word]}" for word in (FASTER, LEVEL, SLOWER, UNCLEAR))
    rest = f", and {counts[None]} without a ratio" * bool(counts[None])
    return f"Against the best peer of each case, nlm is {text}{rest}."


def ceilings(results: Results) -> str:
    if results.ceilings is None:
        return "No ceilings were measured."
    rates = (f"{rate / 1e12:,.3g} TFLOP/s in {k}" for k, rate in results.ceilings.flops.items())
    return f"Ceilings: {', '.join(rates)}, and {results.ceilings.bandwidth / 1e9:,.0f} GB/s."


def as_markdown(results: Results) -> str:
    """The standings come last, where a terminal leaves them in view."""
    top = [literal(heading(results.environment)), literal(ceilings(results))]
    tables = [*map(markdown, contenders(results)), markdown(standings(results))]
    return "\n\n".join([*top, *tables, tally(results)])
