import pytest

from nlm.cli.main import main


@pytest.fixture
def command(capsys):
    """Runs `nlm`, and gives its status, output and errors."""

    def command(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return command
