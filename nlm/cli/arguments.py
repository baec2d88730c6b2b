"""Options that the commands share."""

import argparse
import importlib.util
import math
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from nlm.functional.backends import describe
from nlm.training.checkpoint import Checkpoint, files_of, load_checkpoint
from nlm.training.evaluation import Model


class UsageError(Exception):
    """The command cannot run as asked. The message says why."""


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def size(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
    return float(text)


def portion(text: str) -> float:
    if not 0 < (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1")
    return value


def printable(text: str) -> str:
    """Users' text must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def check_outputs(outputs: dict[str, Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Before the work, so that none of it is lost. A folder of `inputs` is a checkpoint."""
    taken = {
        file: "is an input"
        for path in filter(None, inputs)
        for file in (files_of(path) if path.is_dir() else [path])
    }
    for flag, path in outputs.items():
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"{flag} is {path}, and needs to be a file in a folder that exists")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"{flag} is {path}, which cannot be written")
        for file, why in taken.items():
            if same_file(path, file):
                raise UsageError(f"{flag} would overwrite {file}, which {why}")
        taken[path] = f"{flag} writes"


def tuned_table() -> Path | None:
    """An input of every command that launches a kernel."""
    return Path(name) if (name := os.environ.get("NLM_TILES")) else None


def require_library(name: str, purpose: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise UsageError(f"{purpose} needs {name}, of nlm's `tools` extra: pip install {name}")


class _StoreIfGiven(argparse.Action):
    """argparse also stores an absent positional, which would erase the flag of its name."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        if values is not None:
            setattr(namespace, self.dest, values)


def add_op(parser: argparse.ArgumentParser, ops: Collection[str], about: str) -> None:
    """The op, by position or as `--op`."""
    either = parser.add_mutually_exclusive_group()
    either.add_argument("op", nargs="?", choices=ops, action=_StoreIfGiven, help=about)
    either.add_argument("--op", choices=ops, metavar="OP", help="the same, as a flag")


def add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1, mps (default: a GPU if there is one)")
    parser.add_argument("--json", action="store_true", help="print JSON alone on standard output")


def open_device(name: str | None) -> tuple[torch.device, str]:
    """The device to run on, made current, and the backend that will run there."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
        if device.type != "cpu":
            if accelerator is None or device.type != accelerator.type:
                raise UsageError(f"--device is {name}, and torch {torch.__version__} finds none")
            device = torch.empty(0, device=device).device
        if device.type == "cuda":
            torch.cuda.set_device(device)
    except RuntimeError as error:
        raise UsageError(f"--device is {name}: {error}") from error
    try:
        return device, describe(device, torch.float32)
    except (RuntimeError, ValueError) as error:
        raise UsageError(str(error)) from error


def open_checkpoint(folder: Path, device: str | None) -> tuple[Checkpoint, Model]:
    require_library("safetensors", "a checkpoint")
    checkpoint = load_checkpoint(folder)
    if checkpoint.vocabulary.tokenizer_json is not None:
        require_library("tokenizers", "this checkpoint")
    return checkpoint, checkpoint.model(open_device(device)[0])
