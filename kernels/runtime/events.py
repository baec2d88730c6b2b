"""What an op decided and launched, for the commands that explain or tune it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

# Callers test this before they build an event, so that a launch pays nothing for it.
listeners: list[list[object]] = []


class RouteChoice(NamedTuple):
    route: Any  # the record of a decision, whose `str` says it in words


class Launch(NamedTuple):
    kernel: str
    programs: int
    times: int


def tell(event: object) -> None:
    for heard in listeners:
        heard.append(event)


@contextmanager
def listening() -> Iterator[list[object]]:
    """Yields the list that collects each `RouteChoice`, `Choice` and `Launch`, of any thread."""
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


def routes_in(events: list[object]) -> str | None:
    """In words, and each once."""
    routes = (str(event.route) for event in events if isinstance(event, RouteChoice))
    return ". ".join(dict.fromkeys(routes)) or None
