"""Which tests are slow, and which of those a change calls for.

`make test` runs all but the slow ones. `.ci/run` adds `-m slow --since BASE`.
"""

import random
import re
import subprocess
import time
from collections import Counter
from typing import NamedTuple

import pytest

RUNTIME = ("kernels/runtime/", "kernels/arithmetic.py", "tests/kernels/", "tests/contract/")
HEAD = ("kernels/head/", "nlm/functional/head/", *RUNTIME)
RECURRENT = ("kernels/recurrent/", "nlm/functional/recurrent/", "nlm/layers/", *RUNTIME)
MIXING = ("kernels/mixing/", "nlm/functional/mixing/", *RUNTIME)
KERNELS = (*HEAD, *RECURRENT, *MIXING)
CONVERTING = ("nlm/deferred/", "nlm/integrations/", "nlm/layers/", "nlm/functional/head/")
EVERYTHING = ("tests/conftest.py", "tests/selection.py", "pyproject.toml", "Makefile")


class Group(NamedTuple):
    tests: str  # a pattern that is found in their ids
    subject: tuple[str, ...]  # where a change calls for them, besides their own file
    sample: str | int  # a pattern, or every nth


# These are slow as a whole. A test belongs to the first group that it matches.
SLOW = (
    Group(r"fits_its_gpu.*-head-|fits_a_t4|benchmark_shapes_on", HEAD, "installed-sm_90-head"),
    Group(r"fits_its_gpu.*-recurrent-|layer_acquires", RECURRENT, "acquires.*installed"),
    Group(r"fits_its_gpu.*-mixing-|mixing_shapes_on", MIXING, "mixing_shapes.*installed"),
    Group(r"test_compiles.py::.*(sizes_of_0_and_1|oldest_interpreter)", KERNELS, "interpreter"),
    Group(r"test_emulated.py::(?!test_planted)", (*KERNELS, "tests/emulator/"), "oldest-sm_80"),
    Group(r"test_every_tile.py", KERNELS, 7),
    Group(r"test_distilgpt2|test_training_curve", (*HEAD, "nlm/fallback/"), "fallback-bfloat16"),
    Group(r"test_gpu_command.py::test_a_rehearsal|pytest_benchmark", ("bench/", "nlm/cli/"), 2),
    Group(r"test_ranks.py(?!.*\[2\])|torchrun", (*CONVERTING, "nlm/training/"), 3),
    Group(r"test_each_name_is_taken_away", ("nlm/torch_private.py", "tests/package/"), 1),
)
# Of these, the tests that are marked slow, and the repeats of a sweep.
MIXED = (
    Group(r"tests/contract/", (*KERNELS, "nlm/functional/"), 20),
    Group(r"tests/(deferred|integrations)/", CONVERTING, 4),
    Group(r"", ("nlm/", "kernels/", "bench/", "examples/"), 4),
)
SWEEPS = r"tests/contract/test_(accuracy|extreme_values|citizenship).py::(?!test_matches_float64)"


def pytest_addoption(parser):
    parser.addoption(
        "--all-compiles", action="store_true", help="every tile, for every GPU and Triton version"
    )
    parser.addoption(
        "--since", metavar="REF", help="only tests whose subject has changed, or else a sample"
    )
    parser.addoption("--stop-at", type=float, metavar="EPOCH", help="skip the tests left by then")


def repeats(items):
    """The interpreted cases of a sweep, less a set in which each value of each axis occurs."""
    sweeps = [
        item
        for item in items
        if re.match(SWEEPS, item.nodeid)
        and hasattr(item, "callspec")
        and item.callspec.params.get("route", "kernels") == "kernels"
    ]
    seen = set()
    for item in sorted(sweeps, key=lambda item: random.Random(item.nodeid).random()):
        params = item.callspec.params.items()
        values = {(item.function, axis, id(value)) for axis, value in params}
        if values <= seen:
            yield item
        seen |= values


def changes_since(ref, root):
    """Nothing if git cannot tell."""
    command = ["git", "diff", "--name-only", "--no-renames", "--merge-base", ref]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.splitlines()


def called_for(tests, changed):
    """The groups take turns, so that a run which stops early has met them all."""
    turns, met, taken = {}, Counter(), Counter()
    for test in tests:
        group = next(group for group in (*SLOW, *MIXED) if re.search(group.tests, test))
        if changed:
            subject = (*group.subject, *EVERYTHING, test.partition("::")[0])
            wanted = any(path.startswith(subject) for path in changed)
        elif isinstance(group.sample, str):
            wanted = bool(re.search(group.sample, test))
        else:
            wanted = met[group] % group.sample == 0
        met[group] += 1
        if wanted:
            turns[test], taken[group] = (taken[group], group), taken[group] + 1
    return sorted(turns, key=lambda test: turns[test][0] / taken[turns[test][1]])


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    whole = (item for item in items if any(re.search(group.tests, item.nodeid) for group in SLOW))
    for item in (*whole, *repeats(items)):
        item.add_marker("slow")
    yield  # to `-m` and `-k`
    if ref := config.getoption("--since"):
        by_id = {item.nodeid: item for item in items}
        items[:] = map(by_id.pop, called_for(list(by_id), changes_since(ref, config.rootpath)))
        config.hook.pytest_deselected(items=list(by_id.values()))


def pytest_sessionfinish(session, exitstatus):
    """A change may call for no slow test."""
    if session.config.getoption("--since") and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


def pytest_runtest_setup(item):
    if time.time() > (item.config.getoption("--stop-at") or float("inf")):
        pytest.skip("out of time; `make test-all` runs it")
