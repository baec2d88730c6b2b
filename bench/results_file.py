"""Result files: what was measured, where and with what."""

import json
import typing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from nlm.bench.case import DTYPES, FLOOR, Case, is_yardstick
from nlm.bench.ceilings import Ceilings
from nlm.bench.ops import OPS
from nlm.bench.standing import Row, best_peer, row_of, speed

FORMAT = 3  # 2 had no rounds; 1 no ceilings, no sequences and nothing derived
DERIVED = ("speed", "share_of_floor", "tokens_per_second")

LARGEST = 2**80  # of any figure

T = TypeVar("T")


@dataclass
class Results:
    environment: dict[str, Any]
    cases: dict[Case, list[Row]] = field(default_factory=dict)
    ceilings: Ceilings | None = None

    def floor(self, case: Case) -> float | None:
        """Seconds: the bare matmuls where those were timed, and otherwise the roofline's."""
        if timed := row_of(self.cases[case], FLOOR).seconds:
            return timed
        return max(self.ceilings.limits(case).values()) if self.ceilings else None

    def derived(self, case: Case, row: Row) -> dict[str, float | None]:
        if not row.seconds or is_yardstick(row.contender):
            return dict.fromkeys(DERIVED)
        floor, tokens = self.floor(case), OPS[case.op].work(case).tokens
        figures = (speed(row, best_peer(self.cases[case])), floor and floor / row.seconds)
        return dict(zip(DERIVED, (*figures, tokens / row.seconds), strict=True))

    def as_json(self) -> dict[str, Any]:
        cases = [
            {"case": asdict(case), "rows": [asdict(row) | self.derived(case, row) for row in rows]}
            for case, rows in self.cases.items()
        ]
        head = {"format": FORMAT, "environment": self.environment}
        return head | {"ceilings": self.ceilings and asdict(self.ceilings), "cases": cases}


def load_results(path: Path) -> Results:
    """Raises ValueError, with the cause, for a file that cannot be used."""
    try:
        saved = json.loads(path.read_text(encoding="utf-8-sig"))
        if saved["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"it has format {saved['format']!r}, and this nlm reads 1 to {FORMAT}")
        results = Results(dict(saved["environment"]))
        results.environment.get("versions", {}).items()
        if saved.get("ceilings"):
            results.ceilings = _read_ceilings(saved["ceilings"])
        for each in saved["cases"]:
            case = _read(Case, each["case"])
            if case.op not in OPS or case.dtype not in DTYPES:
                raise ValueError(f"this nlm does not know {case.op!r} in {case.dtype!r}")
            if not all(getattr(case, size) for size in OPS[case.op].sizes.values()):
                raise ValueError(f"{case.name!r} has a size of 0")
            results.cases[case] = [_read(Row, row) for row in each["rows"]]
            if len({len(row.rounds) for row in results.cases[case] if row.rounds}) > 1:
                raise ValueError(f"the rows of {case.name!r} have different counts of rounds")
            results.floor(case)
        return results
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a result file: {cause}") from error


def _read_ceilings(saved: dict[str, Any]) -> Ceilings:
    ceilings = Ceilings(**saved)
    for rate in (ceilings.bandwidth, *ceilings.flops.values()):
        if not (isinstance(rate, int | float) and 1 <= rate < LARGEST):
            raise ValueError(f"a ceiling is {rate!r}")
    if not (isinstance(ceilings.tf32, list) and all(isinstance(op, str) for op in ceilings.tf32)):
        raise ValueError(f"tf32 is {ceilings.tf32!r}")
    return ceilings


def _read(kind: type[T], saved: dict[str, Any]) -> T:
    record = kind(**{name: value for name, value in saved.items() if name not in DERIVED})
    for name, hint in typing.get_type_hints(kind).items():
        value = getattr(record, name)
        if name == "rounds":
            valid = value is None or all(1 / LARGEST < seconds < LARGEST for seconds in value)
        elif isinstance(value, int | float):
            valid = 0 <= value < LARGEST and (isinstance(value, hint) or isinstance(0.0, hint))
        else:
            valid = isinstance(value, hint)
        if not valid:
            raise ValueError(f"{name} is {value!r}")
    return record
