"""`nlm doctor` says when a library is newer than those tested."""

import json

import pytest

from nlm.bench import environment
from nlm.cli.main import main


@pytest.mark.parametrize(
    "torch, triton, newer",
    [("2.9.1", "3.6.0", []), ("2.16.1+cu132", "3.10.0", ["triton"]), ("3.0.0a0", "", ["torch"])],
)
def test_versions_are_compared_as_numbers(monkeypatch, torch, triton, newer):
    monkeypatch.setattr(environment, "TESTED", {"torch": (2, 16), "triton": (3, 9)})
    notes = environment.untested({"torch": torch} | ({"triton": triton} if triton else {}))
    assert [note.split()[0] for note in notes] == newer


def test_the_doctor_says_so_and_still_passes(monkeypatch, capsys):
    monkeypatch.setattr(environment, "TESTED", {"torch": (2, 0)})
    monkeypatch.setattr("nlm.cli.doctor.HAS_TRITON", False)
    line = ["doctor", "--op", "rnn_step", "--device", "cpu"]
    assert main(line) == 0 and "is newer than 2.0" in capsys.readouterr().out
    assert main([*line, "--json"]) == 0 and len(json.loads(capsys.readouterr().out)["notes"]) == 1
