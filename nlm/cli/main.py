"""Fast output and recurrent layers for neural language models."""

import argparse
import os
import sys

from nlm import __version__
from nlm.cli import bench, doctor, profile, train, tune
from nlm.cli.arguments import UsageError
from nlm.system.memory import TooLargeError

COMMANDS = {"train": train, "bench": bench, "profile": profile, "tune": tune, "doctor": doctor}


def make_parser() -> argparse.ArgumentParser:
    # Abbreviations are off, because a later flag could make a released one ambiguous.
    parser = argparse.ArgumentParser(prog="nlm", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"nlm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        about = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures memory is chatty
    try:
        return COMMANDS[options.command].run(options)
    except (UsageError, TooLargeError, OSError) as error:
        print(f"nlm {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\nnlm {options.command}: interrupted", file=sys.stderr)
        return 130
