"""Made-up results."""

from nlm.bench.case import Case
from nlm.bench.ceilings import Ceilings
from nlm.bench.results_file import Results
from nlm.bench.standing import Row

CASE = Case("small", "linear_cross_entropy", 300, 8, 50, "float32", bias=True, ignored=0.3)


def results_of(spread=0.01, **seconds):
    rows = [Row(name, time, spread, 2**20, 1e-7) for name, time in seconds.items()]
    environment = {"device": "H100", "backend": "triton", "versions": {"torch": "2.13.0"}}
    return Results(environment, {CASE: rows}, Ceilings(1e12, {"float32": 1e6}))
