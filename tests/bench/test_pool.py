"""Workers that crash, hang or run out of time."""

import time

import torch

from nlm.bench import suite
from nlm.bench.measure import Row
from nlm.bench.pool import NOT_RUN, Outcome, run_jobs
from tests.bench.faulty import misbehave
from tests.bench.samples import CASE


def test_the_run_survives_crashes_and_hangs(capfd):
    work = ["a", "crash", "raise", "hang", "b"]
    outcomes = run_jobs(misbehave, work, deadline=time.monotonic() + 300, patience=3, verbose=True)
    assert list(outcomes) == [
        Outcome("a", "A"),
        Outcome("crash", failure="crashed with status -9"),
        Outcome("raise", failure="ValueError: as asked"),
        Outcome("hang", failure="hung, and was killed"),
        Outcome("b", "B"),
    ]
    assert "as asked" in capfd.readouterr().err


def test_jobs_past_the_deadline_are_reported():
    soon = time.monotonic() + 0.2
    outcomes = run_jobs(misbehave, ["hang", "a"], deadline=soon, patience=600)
    assert list(outcomes) == [Outcome("hang", failure=NOT_RUN), Outcome("a", failure=NOT_RUN)]


def test_a_peer_that_crashes_costs_only_its_own_row():
    def timed(work):
        for job in work:
            fine = "bad" not in job.names
            rows = [Row(name, seconds=len(job.names)) for name in job.names]
            yield Outcome(job, rows) if fine else Outcome(job, failure="crashed")

    job = suite.Job(CASE, ("PyTorch", "bad", "nlm"), torch.device("cpu"), 1.0)
    rows = suite.without_culprits(job, timed)
    assert rows == [Row("PyTorch", 2), Row("nlm", 2), Row("bad", note="crashed")]
