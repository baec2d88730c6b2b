import json

import pytest

from nlm.cli.main import main


@pytest.fixture
def command(capsys):
    """Runs `nlm`, and gives its status, output and errors."""

    def command(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return command


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("the students opened their books\nthe naïve cat sat on a mat\n" * 60, "utf-8")
    return path


@pytest.fixture
def report(command):
    """Runs `nlm` on the CPU, and gives its JSON."""

    def report(*arguments):
        device = ["--device", "cpu"] * (arguments[0] != "vectors")
        status, out, err = command(*arguments, *device, "--json")
        assert status == 0, err
        return json.loads(out)

    return report
