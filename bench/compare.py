"""nlm's times in one run against those in an earlier one."""

from typing import NamedTuple

from nlm.bench.case import EAGER, Case
from nlm.bench.measure import ran
from nlm.bench.pool import NOT_RUN
from nlm.bench.results_file import Results
from nlm.bench.standing import MARGIN, SLOWER, noise, row_of, speed, verdict

FAILED, SKIPPED = "failed", "not run"


class Change(NamedTuple):
    case: str
    before: float | None
    after: float | None
    noise: float
    verdict: str
    control: float | None  # eager PyTorch's time now over its time then: the machine's own drift

    @property
    def is_regression(self) -> bool:
        return self.verdict in (SLOWER, FAILED)


def timed_cases(results: Results) -> list[Case]:
    return [case for case, rows in results.cases.items() if row_of(rows).seconds]


def check_comparable(old: Results, new: Results, cases: list[Case]) -> None:
    for key in ("device", "backend"):
        before, after = old.environment.get(key), new.environment.get(key)
        if before != after:
            raise ValueError(f"its {key} is {before!r}, and this run's is {after!r}")
    if not set(cases) & set(timed_cases(old)):
        raise ValueError("it has a time for none of this run's cases")


def compare(old: Results, new: Results) -> list[Change]:
    changes = []
    for case in timed_cases(old):
        if case in new.cases:
            then, now = old.cases[case], new.cases[case]
            before, after = row_of(then), row_of(now)
            untimed = SKIPPED if ran(after) or after.note == NOT_RUN else FAILED
            times = (before.seconds, after.seconds, max(noise(before, after), MARGIN - 1))
            control = speed(row_of(then, EAGER), row_of(now, EAGER), paired=False)
            changes.append(
                Change(case.name, *times, verdict(after, before, paired=False) or untimed, control)
            )
    return changes
