"""Workers that crash, hang or run out of time."""

import math
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from nlm.bench import suite
from nlm.bench.pool import NOT_RUN, Outcome, run_jobs
from nlm.bench.standing import Row
from tests.bench.faulty import misbehave
from tests.bench.samples import CASE

HUNG = "hung: it stood still for 2 s, and was killed"


def test_the_run_survives_crashes_and_hangs(capfd):
    work, later = ["a", "crash", "raise", "hang", "b"], time.monotonic() + 300
    outcomes = run_jobs(misbehave, work, deadline=later, patience=99, hung_after=2, verbose=True)
    assert list(outcomes) == [
        Outcome("a", "A"),
        Outcome("crash", failure="crashed with status -9"),
        Outcome("raise", failure="ValueError: as asked"),
        Outcome("hang", failure=HUNG),
        Outcome("b", "B"),
    ]
    assert "as asked" in capfd.readouterr().err


def test_a_busy_job_has_not_hung_but_can_time_out():
    [outcome] = run_jobs(misbehave, ["loop"], deadline=math.inf, patience=8, hung_after=6)
    assert outcome == Outcome("loop", failure="timed out, and was killed")


class Deadline(float):
    """One that can be moved, since how long a worker takes to start is not known."""

    at = math.inf

    def __gt__(self, now):
        return self.at > now

    def __le__(self, now):
        return self.at <= now


@pytest.mark.parametrize("job, failure", [("loop", NOT_RUN), ("hang", HUNG.replace("2", "6"))])
def test_the_deadline_does_not_hide_a_hang(job, failure):
    deadline = Deadline()
    outcomes = run_jobs(misbehave, ["a", job, "b"], deadline=deadline, patience=99, hung_after=6)
    assert next(outcomes) == Outcome("a", "A")
    deadline.at = time.monotonic() + 3
    assert list(outcomes) == [Outcome(job, failure=failure), Outcome("b", failure=NOT_RUN)]


def test_workers_share_the_threads_out(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    outcomes = run_jobs(misbehave, ["threads"], deadline=math.inf, patience=99, workers=2)
    assert list(outcomes) == [Outcome("threads", 1)]


@pytest.mark.skipif(sys.platform != "linux", reason="kernels run only on Linux")
def test_a_hung_worker_dies_with_a_parent_that_is_killed(tmp_path):
    note = tmp_path / "pid"
    code = f"""
from pathlib import Path
from nlm.bench.pool import run_jobs
from tests.bench.faulty import misbehave
list(run_jobs(misbehave, [Path({str(note)!r})], deadline=float("inf"), patience=600))
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) as parent:
        while parent.poll() is None and not (note.exists() and note.read_text()):
            time.sleep(0.1)
        worker = os.pidfd_open(int(note.read_text()))
        parent.kill()
    assert select.select([worker], [], [], 30)[0]
    os.close(worker)


def test_a_peer_that_crashes_costs_only_its_own_row():
    def timed(work):
        for job in work:
            fine = "bad" not in job.names
            rows = [Row(name, seconds=len(job.names)) for name in job.names]
            yield Outcome(job, rows) if fine else Outcome(job, failure="crashed")

    job = suite.Job(CASE, ("PyTorch", "bad", "nlm"), torch.device("cpu"), 1.0)
    rows = suite.without_culprits(job, timed)
    assert rows == [Row("PyTorch", 2), Row("nlm", 2), Row("bad", note="crashed")]
