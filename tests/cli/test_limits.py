"""Absurd numbers, damaged files, and a machine that runs out."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nlm
from nlm.cli import train

HUGE = "1" + "0" * 400
TRAIN = "train text.txt --hidden 8 --steps 1"
LSTM = Path(__file__).parent / "format_1/lstm"
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")


@pytest.fixture(autouse=True)
def beside_the_text(text, monkeypatch):
    monkeypatch.chdir(text.parent)


@pytest.mark.parametrize(
    "line, cause",
    [
        (f"{TRAIN} --lr 1000", "training diverged by step 1"),
        (f"{TRAIN} --lr 1e39 --optimizer sgd", "--lr is 1e+39, and can be"),
        (f"{TRAIN} --weight-decay 1e39 --optimizer sgd", "--weight-decay is"),
        (f"{TRAIN} --warmup {HUGE}", "--warmup is"),
        (f"{TRAIN} --no-carry --length {HUGE}", "--length is"),
        (f"{TRAIN} --hidden {HUGE}", "GiB of memory"),
        (f"{TRAIN} --model ngram --order {HUGE}", "GiB of memory"),
        (f"vectors text.txt --window {HUGE}", "GiB of memory"),
        ("eval LSTM text.txt --adapt --adapt-rate 1e300", "lower --adapt-rate"),
        (f"bench --shape V={HUGE}", "takes at most"),
        ("bench --op lstm --shape layers=100000000", "takes at most 10,000 for layers"),
        ("profile lstm --shape layers=100000000,H=1 --target sm_90", "takes at most"),
        ("bench --op causal_lm --shape layers=10000,D=4096", "GiB of memory"),
    ],
    ids=lambda value: value[-50:],
)
def test_an_absurd_number_gets_its_cause(command, line, cause):
    status, out, err = command(*(LSTM if word == "LSTM" else word for word in line.split()))
    assert (status, out) == (2, "") and cause in err


def test_an_extreme_temperature_is_uniform_or_greedy(report):
    def drawn(temperature):
        return report("generate", LSTM, "--seed", 0, "--temperature", temperature)["text"]

    assert drawn(1e300) == drawn(1e12) != drawn(0) == drawn(1e-300)


def places(value, above=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (*above, key)
        yield from places(value[key], (*above, key))


@pytest.mark.parametrize("wrong", [None, "text", 0, int(HUGE), [1]], ids=lambda v: str(v)[:4])
def test_a_result_file_with_any_one_value_spoilt_is_shown_or_refused(command, wrong):
    saved = json.loads((Path(nlm.__file__).parent / "bench/results/cpu.json").read_text("utf-8"))
    [case] = saved["cases"] = saved["cases"][:1]
    case["rows"] = [row for row in case["rows"] if row["contender"] in ("nlm", "floor")]
    statuses = set()
    for *above, key in places(saved):
        spoilt = inner = copy.deepcopy(saved)
        for step in above:
            inner = inner[step]
        inner[key] = wrong
        Path("results.json").write_text(json.dumps(spoilt))
        status, _, err = command("bench", "--load", "results.json")
        assert status == 0 or "results.json is not a result file" in err
        statuses.add(status)
    assert statuses == {0, 2}


def limited(limit, size, line):
    code = f"""
import resource, signal, sys
from nlm.cli.main import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.{limit}, ({size},) * 2)
sys.exit(main())
"""
    done = subprocess.run([sys.executable, "-c", code, *line.split()], capture_output=True)
    assert done.returncode == 2 and b"Traceback" not in done.stderr, done.stderr
    return done.stderr.decode()


@linux
def test_a_limit_on_the_address_space_counts_as_the_memory():
    line = f"{TRAIN} --device cpu --hidden 16000 --batch 1 --length 1"
    assert "GiB of memory, and cpu has" in limited("RLIMIT_AS", "mapped + 2**30", line)


def test_an_allocation_that_fails_is_a_message(command, monkeypatch):
    monkeypatch.setattr(train, "run", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert command("train")[0] == 2
    monkeypatch.setattr(train, "run", lambda _: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        command("train")


@linux
@pytest.mark.parametrize(
    "line, file",
    [
        (f"{TRAIN} --device cpu --out run", "run/tensors-"),
        ("vectors text.txt --export v.txt", "v.txt"),
        ("profile rnn_step --device cpu --trace t.json", "t.json"),
    ],
)
def test_a_full_disk_names_the_file_and_leaves_no_draft(line, file):
    assert f"cannot write {file}" in limited("RLIMIT_FSIZE", 500, line)
    assert not list(Path().rglob("*.part*"))
