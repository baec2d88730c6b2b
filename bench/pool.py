"""Worker processes that may crash or hang without taking the run with them."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

NOT_RUN = "not run: out of time"
START_SECONDS = 120.0
HUNG_SECONDS = 60.0  # at one place in the code, such as a wait for the device
BEAT_SECONDS = 0.25
PR_SET_PDEATHSIG = 1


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


def _beat(moved: ctypes.c_double) -> None:
    """Note the time whenever a thread has moved on. A slow job does, and a hung one does not."""
    before = None
    while True:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        now = [(id(frame), frame.f_lasti) for frame in frames.values()]
        del frames  # they would keep the job's tensors alive
        if now != before:
            moved.value, before = time.monotonic(), now
        time.sleep(BEAT_SECONDS)


def _serve(
    pipe: Connection,
    moved: ctypes.c_double,
    threads: int,
    verbose: bool,
    environment: dict[str, str],
) -> None:
    os.setsid()  # so that the compilers which a job starts are killed with it
    if sys.platform == "linux":  # and so is this process, if its parent is killed
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_beat, args=(moved,), daemon=True).start()
    torch.set_num_threads(threads)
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
    def __init__(self, threads: int, verbose: bool, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.moved = context.RawValue(ctypes.c_double, math.inf)
        arguments = (far_end, self.moved, threads, verbose, environment)
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        far_end.close()
        self.job: Any = None
        self.due = time.monotonic() + START_SECONDS

    def begin(self, function: Callable[[Any], Any], job: Any, patience: float) -> None:
        self.job, self.moved.value = job, time.monotonic()
        self.due = self.moved.value + patience
        self.pipe.send((function, job))

    def why_stop(self, deadline: float, hung_after: float) -> str | None:
        now = time.monotonic()
        still = now - self.moved.value
        if still > hung_after:
            return f"hung: it stood still for {hung_after:g} s, and was killed"
        if now >= self.due:
            return "timed out, and was killed"
        # A job that stands still at the deadline is kept until it moves, or proves to have hung.
        return NOT_RUN if now >= deadline and still < 2 * BEAT_SECONDS else None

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
    hung_after: float = HUNG_SECONDS,
    workers: int = 1,
    verbose: bool = False,
    environment: dict[str, str] | None = None,
) -> Iterator[Outcome]:
    """Yield an outcome for every job, as they end.

    A job fails after `patience` seconds, or `hung_after` seconds at one place. At `deadline` (on
    `time.monotonic`) the rest are not run. A worker that dies, hangs or breaks its device is
    replaced. Workers share this process's threads out between them.
    """
    waiting, threads = deque(jobs), max(torch.get_num_threads() // workers, 1)
    pool: list[_Worker] = []

    def has_work() -> bool:
        return bool(waiting) and time.monotonic() < deadline

    try:
        while pool or has_work():
            while has_work() and len(pool) < workers:
                pool.append(_Worker(threads, verbose, environment or {}))
                pool[-1].job = waiting.popleft()
            ready = wait([worker.pipe for worker in pool], BEAT_SECONDS)
            for worker in list(pool):
                if worker.pipe in ready:
                    outcome, healthy = _receive(worker)
                elif why := worker.why_stop(deadline, hung_after):
                    outcome, healthy = Outcome(worker.job, failure=why), False
                else:
                    continue
                if outcome is None:
                    worker.begin(function, worker.job, patience)
                    continue
                if healthy and has_work():
                    worker.begin(function, waiting.popleft(), patience)
                else:
                    worker.kill()
                    pool.remove(worker)
                yield outcome
    finally:
        for worker in pool:
            worker.kill()
    for job in waiting:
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
