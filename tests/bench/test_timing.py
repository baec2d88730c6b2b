"""The timer and its verdicts, on a fake clock."""

import functools
import random
import weakref
from unittest import mock

import pytest
import torch

from nlm.bench import timer
from nlm.bench.measure import Row
from nlm.bench.standing import best_peer, verdict

CPU = torch.device("cpu")


def timed(costs, seconds):
    """`costs` maps a name to a function of the time, which gives what its next call takes."""
    now, order = [0.0], []

    def call(name):
        def spend():
            order.append(name)
            now[0] += costs[name](now[0])

        return spend

    timings = timer.time_interleaved({n: call(n) for n in costs}, CPU, seconds, lambda: now[0])
    return {n: Row(n, *timing[:2]) for n, timing in timings.items()}, "".join(order)


def test_contenders_take_turns_and_get_their_medians():
    costs = [9, 1, 50, 3, 2, 40]
    rows, order = timed({"a": lambda _: costs.pop(0), "b": lambda _: 2}, seconds=0)
    assert order == "ab" + "ab" + "ba" + "ab" + "ba" + "ab"
    assert (rows["a"].seconds, rows["a"].spread, rows["b"]) == (3, 38 / 3, Row("b", 2, 0))


def test_quick_calls_are_repeated_and_the_rounds_end():
    rows, order = timed({"a": lambda _: 2**-10}, seconds=100)
    assert len(order) == 1 + 11 * timer.MOST_ROUNDS and rows["a"].seconds == 2**-10


@pytest.mark.parametrize("seed", range(40))
def test_copies_are_level_and_a_fifth_slower_is_flagged(seed):
    """With jitter, a machine that heats up, and a rare long stall."""
    chance = random.Random(seed)

    def cost(usual):
        return lambda now: (
            usual * (1 + now / 40) * chance.gauss(1, 0.03) + (chance.random() < 0.03) * 5 * usual
        )

    rows, _ = timed({"a": cost(0.02), "b": cost(0.02), "c": cost(0.024)}, seconds=2)
    a, b, c = rows.values()
    assert abs(a.seconds / b.seconds - 1) <= max(a.spread, b.spread)
    assert (verdict(a, b), verdict(c, a), verdict(a, c)) == ("level", "slower", "faster")


def test_a_difference_within_the_spread_is_level():
    assert verdict(Row("", 1.2, 0.3), Row("", 1.0, 0.0)) == "level"
    assert verdict(Row("", None), Row("", 1.0)) is verdict(Row("", 1.0), None) is None


def test_the_best_peer_is_neither_ours_nor_a_yardstick():
    rows = [Row(name, 1.0) for name in ("nlm", "floor", "nlm, no options")]
    assert best_peer(rows) is None
    assert best_peer([*rows, Row("a", 3.0), Row("b", 2.0), Row("c", note="wrong")]).contender == "b"


def test_a_graph_keeps_the_tensors_of_its_call_alive():
    tensor = torch.ones(1)
    alive = weakref.ref(tensor)
    with mock.patch.object(torch, "cuda"):
        replay = timer.captured(functools.partial(torch.neg, tensor))
    del tensor
    assert alive() is not None
    del replay
    assert alive() is None
