"""Worker processes that may crash or hang without taking the run with them."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

NOT_RUN = "not run: out of time"
START_SECONDS = 120.0


class Outcome(NamedTuple):
    job: Any
    value: Any = None
    failure: str | None = None


def attempt(function: Callable[[Any], Any], job: Any) -> Outcome:
    try:
        return Outcome(job, function(job))
    except Exception as error:  # noqa: BLE001 (it becomes the job's outcome)
        traceback.print_exc()
        return Outcome(job, failure=f"{type(error).__name__}: {error}".splitlines()[0])


def _serve(pipe: Connection, verbose: bool, environment: dict[str, str]) -> None:
    os.setsid()  # so that the compilers which a job starts are killed with it
    os.environ.update(environment)
    if not verbose:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.dup2(2, 1)  # standard output belongs to the command's results
    pipe.send("ready")
    while True:
        _, value, failure = attempt(*pipe.recv())
        pipe.send((value, failure, _device_works()))


def _device_works() -> bool:
    """After an illegal access or an assert, every later call in the process fails too."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


class _Worker:
    def __init__(self, verbose: bool, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, verbose, environment))
        self.process.start()
        far_end.close()
        self.job: Any = None
        self.due = time.monotonic() + START_SECONDS

    def kill(self) -> None:
        assert self.process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(10)


def run_jobs(
    function: Callable[[Any], Any],
    jobs: Sequence[Any],
    *,
    deadline: float,
    patience: float,
    workers: int = 1,
    verbose: bool = False,
    environment: dict[str, str] | None = None,
) -> Iterator[Outcome]:
    """Yield an outcome for every job, as they end.

    A job gets `patience` seconds, and none runs past `deadline` (on `time.monotonic`). A worker
    that dies, hangs or breaks its device is replaced.
    """
    waiting = deque(jobs)
    pool: list[_Worker] = []
    try:
        while (waiting or pool) and time.monotonic() < deadline:
            while waiting and len(pool) < workers:
                pool.append(_Worker(verbose, environment or {}))
                pool[-1].job = waiting.popleft()
            soonest = min(deadline, *(worker.due for worker in pool))
            ready = wait([worker.pipe for worker in pool], max(soonest - time.monotonic(), 0))
            for worker in list(pool):
                if worker.pipe in ready:
                    outcome, healthy = _receive(worker)
                elif time.monotonic() >= worker.due:
                    outcome, healthy = Outcome(worker.job, failure="hung, and was killed"), False
                else:
                    continue
                if outcome is None or (healthy and waiting):
                    worker.job = worker.job if outcome is None else waiting.popleft()
                    worker.due = time.monotonic() + patience
                    worker.pipe.send((function, worker.job))
                else:
                    worker.kill()
                    pool.remove(worker)
                if outcome is not None:
                    yield outcome
    finally:
        for worker in pool:
            worker.kill()
    for job in [*(worker.job for worker in pool), *waiting]:
        yield Outcome(job, failure=NOT_RUN)


def _receive(worker: _Worker) -> tuple[Outcome | None, bool]:
    """The outcome, or None from a worker that has only just started; and whether it can go on."""
    try:
        message = worker.pipe.recv()
    except (EOFError, ConnectionError):
        worker.process.join(10)
        return Outcome(worker.job, failure=f"crashed with status {worker.process.exitcode}"), False
    if message == "ready":
        return None, True
    value, failure, healthy = message
    return Outcome(worker.job, value, failure), healthy
