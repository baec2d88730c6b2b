"""The timer and its verdicts, on a fake clock."""

import functools
import math
import random
import weakref
from unittest import mock

import pytest
import torch

from nlm.bench import timer
from nlm.bench.standing import Row, best_peer, ratio_of, verdict

CPU = torch.device("cpu")


def rows_of(timings):
    return {n: Row(n, each.seconds, each.spread, rounds=each.rounds) for n, each in timings.items()}


def timed(costs, seconds, **options):
    """`costs` maps a name to a function of the time, which gives what its next call takes."""
    now, order = [0.0], []

    def call(name):
        def spend():
            order.append(name)
            now[0] += costs[name](now[0])

        return spend

    timings = timer.time_interleaved(
        {n: call(n) for n in costs}, CPU, seconds, lambda: now[0], **options
    )
    return rows_of(timings), "".join(order)


def test_contenders_take_turns_and_get_their_medians():
    costs = [9, 1, 50, 3, 2, 40, 3]
    rows, order = timed({"a": lambda _: costs.pop(0), "b": lambda _: 2}, seconds=0)
    assert order == "ab" + "ab" + "ba" + "ab" + "ba" + "ab" + "ba"
    assert (rows["a"].seconds, rows["a"].rounds) == (3, [1, 50, 3, 2, 40, 3])
    assert (rows["a"].spread, rows["b"]) == (28.5 / 3, Row("b", 2, 0, rounds=[2] * 6))


def test_quick_calls_are_repeated_and_the_rounds_end():
    rows, order = timed({"a": lambda _: 2**-10}, seconds=100)
    assert len(order) == 1 + 11 * timer.LOOKS[-1] and rows["a"].seconds == 2**-10


@pytest.mark.parametrize("seed", range(40))
def test_copies_are_level_and_a_fifth_slower_is_flagged(seed):
    """With jitter, a machine that heats up, and a rare long stall."""
    chance = random.Random(seed)

    def cost(usual):
        return lambda now: (
            usual * (1 + now / 40) * chance.gauss(1, 0.03) + (chance.random() < 0.03) * 5 * usual
        )

    rows, _ = timed({"a": cost(0.02), "b": cost(0.02), "c": cost(0.024)}, seconds=4)
    a, b, c = rows.values()
    assert abs(a.seconds / b.seconds - 1) <= max(a.spread, b.spread)
    assert (verdict(a, b), verdict(c, a), verdict(a, c)) == ("level", "slower", "faster")


@pytest.mark.parametrize("slower, word", [(1.0, "level"), (1.15, "faster"), (0.85, "slower")])
def test_pairing_sees_through_drift_and_the_rounds_end_once_it_is_clear(slower, word):
    chance = random.Random(0)

    def cost(usual):
        return lambda now: usual * (1.5 + math.sin(now / 4)) * chance.gauss(1, 0.04)

    def decided(timings):
        return verdict(*rows_of(timings).values()) != "unclear"

    rows, _ = timed({"a": cost(0.1), "b": cost(0.1 * slower)}, seconds=1e6, decided=decided)
    assert verdict(*rows.values()) == word and len(rows["a"].rounds) < timer.LOOKS[-1]
    assert verdict(*rows.values(), paired=False) == "unclear" or word != "level"


@pytest.mark.parametrize("rounds", [6, 12, 48])
def test_the_interval_holds_the_true_ratio_95_times_in_100(rounds):
    chance = random.Random(0)

    def row(seconds):
        return Row(
            "", seconds, rounds=[seconds * chance.lognormvariate(0, 1) for _ in range(rounds)]
        )

    held = sum(low <= 2 <= high for low, _, high in (ratio_of(row(1), row(2)) for _ in range(1000)))
    assert 940 < held < 990


def test_a_difference_within_the_noise_is_unclear():
    assert verdict(Row("", 1.2, 0.3), Row("", 1.0, 0.0)) == "unclear"
    assert verdict(Row("", 1.02, 0.01), Row("", 1.0, 0.0)) == "level"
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
