"""Where one time stands against another."""

import itertools
import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from nlm.bench.case import OURS, is_approximate, is_yardstick

FASTER, LEVEL, SLOWER, UNCLEAR = "faster", "level", "slower", "unclear"
MARGIN = 1.05  # within which two times are level
CONFIDENCE = 0.95


@dataclass
class Row:
    contender: str
    seconds: float | None = None
    spread: float | None = None
    peak_bytes: int | None = None  # beyond the inputs, so with the output and gradients
    error: float | None = None  # the worst of the output's and the gradients'
    note: str = ""  # why there is no time
    rounds: list[float] | None = None  # seconds in each, which the case's other rows share


class Ratio(NamedTuple):
    low: float
    estimate: float
    high: float


def row_of(rows: list[Row], contender: str = OURS) -> Row:
    return next((row for row in rows if row.contender == contender), Row(contender, note="absent"))


def noise(one: Row, other: Row) -> float:
    return math.hypot(one.spread or 0.0, other.spread or 0.0)


def _median_with_interval(values: list[float]) -> Ratio:
    """The sign test's interval, which assumes nothing about the shape of the noise."""
    n, ordered = len(values), sorted(values)
    tails = itertools.accumulate(2 * math.comb(n, below) / 2**n for below in range(n))
    outside = max(sum(tail <= 1 - CONFIDENCE for tail in tails) - 1, 0)
    return Ratio(ordered[outside], statistics.median(ordered), ordered[-1 - outside])


def ratio_of(row: Row, other: Row | None, paired: bool = True) -> Ratio | None:
    """How many times as fast as `other` it is. Rows of one run are `paired` by round."""
    if other is None or not (other.seconds and row.seconds):
        return None
    if paired and row.rounds and other.rounds:
        return _median_with_interval([b / a for a, b in zip(row.rounds, other.rounds, strict=True)])
    estimate, width = other.seconds / row.seconds, 1 + noise(row, other)
    return Ratio(estimate / width, estimate, estimate * width)


def speed(row: Row, other: Row | None, paired: bool = True) -> float | None:
    ratio = ratio_of(row, other, paired)
    return None if ratio is None else ratio.estimate


def verdict(row: Row, other: Row | None, paired: bool = True) -> str | None:
    ratio = ratio_of(row, other, paired)
    if ratio is None:
        return None
    if ratio.low >= 1 / MARGIN and ratio.high <= MARGIN:
        return LEVEL
    if ratio.low > 1 and ratio.estimate > MARGIN:
        return FASTER
    return SLOWER if ratio.high < 1 and ratio.estimate < 1 / MARGIN else UNCLEAR


def best_peer(rows: list[Row]) -> Row | None:
    peers = [
        r
        for r in rows
        if r.seconds and not r.contender.startswith(OURS) and not is_yardstick(r.contender)
    ]
    peers = [row for row in peers if not is_approximate(row.contender)]
    return min(peers, key=lambda row: row.seconds or 0.0, default=None)
