"""Cooperative launches in Triton's interpreter, which by itself would hang at a barrier.

Each program gets a thread, and one runs at a time. At a load, store or atomic, a seeded generator
may hand the turn to another, so a race shows as a wrong result that the same seed gives again.
Memory is always consistent here: only hardware can show a missing fence.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from triton.runtime import interpreter

Patch = tuple[Any, str, Any]  # the arguments of `setattr`

_seeds = [0]
_running: list["_Schedule"] = []


@contextmanager
def shuffled(seed: int) -> Iterator[None]:
    _seeds.append(seed)
    try:
        yield
    finally:
        _seeds.pop()


class _Schedule:
    def __init__(self, programs: int, seed: int) -> None:
        self.random = random.Random(seed)
        self.turns = [threading.Semaphore(0) for _ in range(programs)]
        # Some programs are seldom chosen, so that they fall as far behind as barriers let them.
        self.eagerness = [self.random.choice([1, 30]) for _ in range(programs)]
        self.unfinished = set(range(programs))
        self.polled: set[int] = set()  # have read the counters since those last changed
        self.parked: set[int] = set()  # and have asked again
        self.current = 0
        self.failure: BaseException | None = None

    def run(self, program: Callable[[], None]) -> None:
        def live(number: int) -> None:
            self.turns[number].acquire()
            try:
                with np.errstate(all="ignore"):
                    self._check()
                    program()
            except BaseException as error:  # noqa: BLE001 (it is raised again below)
                self.failure = self.failure or error
            self.unfinished.remove(number)
            self._hand_over()

        threads = [threading.Thread(target=live, args=(n,), daemon=True) for n in self.unfinished]
        for thread in threads:
            thread.start()
        self._hand_over()
        for thread in threads:
            thread.join()
        if self.failure is not None:
            raise self.failure

    def _check(self) -> None:
        if self.failure is not None:
            raise RuntimeError("another program failed")

    def _hand_over(self) -> None:
        if not self.unfinished:
            return
        if self.unfinished <= self.parked:
            self.failure = self.failure or RuntimeError("deadlock: every program is waiting")
        ready = sorted(self.unfinished if self.failure else self.unfinished - self.parked)
        [self.current] = self.random.choices(ready, [self.eagerness[n] for n in ready])
        interpreter.interpreter_builder.set_grid_idx(self.current, 0, 0)
        self.turns[self.current].release()

    def pause(self) -> None:
        turn = self.turns[self.current]
        self._hand_over()
        turn.acquire()
        self._check()

    def access(self) -> None:
        self.polled.discard(self.current)
        if self.random.random() < 0.2:
            self.pause()

    def atomic(self, changes: bool) -> None:
        if self.current in self.polled and not changes:
            self.parked.add(self.current)
        self.pause()
        if changes:
            self.polled.clear()
            self.parked.clear()
        else:
            self.polled.add(self.current)


def cooperative_patches() -> list[Patch]:
    builder, plain_call = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__

    def call(self: Any, *args: Any, **options: Any) -> None:
        if options.get("launch_cooperative_grid"):
            [programs] = self.grid

            # The executor asks for the grid once it has made the arguments, and then loops over it.
            def run_and_leave_nothing(arguments: dict[str, Any]) -> tuple[int]:
                interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
                _running.append(_Schedule(programs, _seeds[-1]))
                try:
                    _running[-1].run(lambda: self.fn(**arguments))
                finally:
                    _running.pop()
                return (0,)

            self.grid = run_and_leave_nothing
        plain_call(self, *args, **options)

    def watch(name: str, notice: Callable[..., None]) -> Patch:
        plain = getattr(builder, name)

        def watched(self: Any, *args: Any, **options: Any) -> Any:
            if _running:
                notice(_running[-1], *args)
            return plain(self, *args, **options)

        return builder, name, watched

    return [
        (interpreter.GridExecutor, "__call__", call),
        watch("create_masked_load", lambda schedule, *_: schedule.access()),
        watch("create_masked_store", lambda schedule, *_: schedule.access()),
        watch("create_atomic_rmw", lambda schedule, *args: schedule.atomic(args[2].data.any())),
    ]
