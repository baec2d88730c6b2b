"""The `--out` of `nlm train`: who may write there, and what may be replaced."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from nlm.cli.arguments import UsageError, check_outputs, printable, require_library
from nlm.training import checkpoint as checkpoints
from nlm.training.checkpoint import DRAFTS, INDEX, LOCK, TENSORS, Checkpoint


def _check_contents(options: argparse.Namespace) -> None:
    out = options.out
    if options.overwrite or (options.resume and (out / INDEX).exists()):
        return
    if options.resume and any(out.glob(TENSORS)):
        raise UsageError(
            f"{out} holds weights, and no {INDEX} to resume from; put that back, or give "
            "--overwrite to start afresh and delete them"
        )
    if set(out.glob("*")) - {out / LOCK, *out.glob(DRAFTS)}:
        way_out = "--resume, --overwrite" if (out / INDEX).exists() else "--overwrite"
        raise UsageError(f"--out is {out}, which is not empty; give {way_out} or another folder")


@contextlib.contextmanager
def claimed(options: argparse.Namespace) -> Iterator[Checkpoint | None]:
    """Keeps other runs out of the folder, and gives the run to resume, if there is one."""
    out = options.out
    if out is None:
        if options.resume or options.overwrite:
            raise UsageError("--resume and --overwrite need --out")
        yield None
        return
    for library in ("safetensors", "matplotlib", "filelock"):
        require_library(library, "--out")
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out is {out}, which is a file, and needs a folder")
    _check_contents(options)  # before a lock is left in a folder of something else
    out.mkdir(parents=True, exist_ok=True)
    inputs = [options.file, options.valid, options.fine_tune, Path(options.tokens or os.devnull)]
    for file in checkpoints.files_of(out):
        check_outputs({"--out": file}, inputs)
    leads = os.environ.get("RANK", "0") == "0" or "LOCAL_RANK" not in os.environ
    with checkpoints.locked(out) if leads else contextlib.nullcontext():
        _check_contents(options)
        resumes = options.resume and (out / INDEX).exists()
        if options.resume and not resumes and leads:
            print(printable(f"{out} holds no run to resume, so one starts afresh"), file=sys.stderr)
        yield checkpoints.load_checkpoint(out) if resumes else None
