"""Where one time stands against another."""

import math

from nlm.bench.case import OURS, is_yardstick
from nlm.bench.measure import Row

FASTER, LEVEL, SLOWER = "faster", "level", "slower"
LEAST_NOISE = 0.05  # a run's samples agree with each other better than two runs do


def row_of(rows: list[Row], contender: str = OURS) -> Row:
    return next((row for row in rows if row.contender == contender), Row(contender, note="absent"))


def noise(one: Row, other: Row) -> float:
    return max(math.hypot(one.spread or 0.0, other.spread or 0.0), LEAST_NOISE)


def speed(row: Row, other: Row | None) -> float | None:
    """How many times as fast as `other` it is."""
    return other.seconds / row.seconds if other and other.seconds and row.seconds else None


def verdict(row: Row, other: Row | None) -> str | None:
    ratio = speed(row, other)
    if ratio is None or other is None:
        return None
    margin = 1 + noise(row, other)
    return FASTER if ratio > margin else SLOWER if 1 / ratio > margin else LEVEL


def best_peer(rows: list[Row]) -> Row | None:
    peers = [r for r in rows if r.seconds and r.contender != OURS and not is_yardstick(r.contender)]
    return min(peers, key=lambda row: row.seconds or 0.0, default=None)
