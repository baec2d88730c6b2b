"""Fast output and recurrent layers for neural language models."""

import argparse
import os
import sys

from nlm import __version__
from nlm.cli import bench, doctor, evaluate, generate, profile, train, tune, vectors
from nlm.cli.arguments import UsageError, printable
from nlm.system.memory import TooLargeError, is_exhaustion
from nlm.text.reading import TextError
from nlm.training.checkpoint import CheckpointError
from nlm.training.trainer import DivergedError

COMMANDS = {"train": train, "eval": evaluate, "generate": generate, "vectors": vectors}
COMMANDS |= {"bench": bench, "profile": profile, "tune": tune, "doctor": doctor}
REFUSALS = (UsageError, TextError, CheckpointError, TooLargeError, DivergedError, OSError)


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
    except BrokenPipeError:  # as in `nlm generate DIR | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except REFUSALS as error:
        print(f"nlm {options.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if not is_exhaustion(error):
            raise
        print(f"nlm {options.command}: out of memory. {error}".strip(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\nnlm {options.command}: interrupted", file=sys.stderr)
        return 130
