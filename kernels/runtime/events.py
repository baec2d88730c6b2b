"""What an op decided and launched, for the commands that explain or tune it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

# Callers test this before they build an event, so that a launch pays nothing for it.
listeners: list[list[object]] = []


class PlanChoice(NamedTuple):
    description: str


class Launch(NamedTuple):
    kernel: str
    programs: int
    times: int


def tell(event: object) -> None:
    for heard in listeners:
        heard.append(event)


@contextmanager
def listening() -> Iterator[list[object]]:
    """Yields the list that collects every `Launch`, tile `Choice` and `Plan`, from any thread."""
    listeners.append([])
    try:
        yield listeners[-1]
    finally:
        listeners.pop()


@contextmanager
def unheard() -> Iterator[None]:
    """For work that is no part of the op."""
    absent = listeners[:]
    listeners.clear()
    try:
        yield
    finally:
        listeners.extend(absent)
