"""The options with which `bench`, `profile` and `tune` choose their cases."""

import argparse
import difflib
import math
import time
from dataclasses import replace

from nlm.bench import cases as suite
from nlm.bench.case import DTYPES, Case
from nlm.bench.ops import OPS
from nlm.bench.ops.head import LOSS
from nlm.bench.runner import Runner
from nlm.cli.arguments import UsageError, open_device, positive

MAX_LAYERS, LARGEST_SIZE = 10_000, 2**48


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--case", action="append", metavar="NAME", help="only this case; repeatable"
    )
    parser.add_argument("--shape", action="append", help="your own, such as N=4096,D=768,V=50257")
    parser.add_argument("--dtype", choices=DTYPES, help="in place of the cases' own")
    parser.add_argument("--forward-only", action="store_true", help="leave backward out")


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minutes", type=positive, help="list what does not fit as not run")
    parser.add_argument("--verbose", action="store_true", help="show what worker processes print")


def open_runner(options: argparse.Namespace) -> Runner:
    device, _ = open_device(options.device)
    if device.type not in ("cpu", "cuda"):  # the float64 check needs one of these
        if options.device:
            raise UsageError(f"--device is {options.device}, and this command needs cpu or cuda")
        device, _ = open_device("cpu")
    minutes = getattr(options, "minutes", None) or math.inf
    return Runner(device, time.monotonic() + 60 * minutes, getattr(options, "verbose", False))


def _reshaped(case: Case, text: str) -> Case:
    sizes, given = OPS[case.op].sizes, {}
    letters = {letter.lower(): letter for letter in sizes}
    for part in filter(None, (part.strip() for part in text.split(","))):
        letter, _, value = (word.strip() for word in part.partition("="))
        value = value.replace("_", "")
        if letter.lower() not in letters or not value.isdecimal() or float(value) < 1:
            raise UsageError(
                f"--shape has {part!r}, and {case.op} takes positive whole numbers, "
                f"as in {OPS[case.op].shape(case)}"
            )
        most = MAX_LAYERS if letter.lower() == "layers" else LARGEST_SIZE
        if float(value) > most:
            raise UsageError(f"--shape has {part[:40]!r}, and takes at most {most:,} for {letter}")
        given[letters[letter.lower()]] = int(value)
    if "H" in given and OPS[case.op].family.startswith("recurrent"):
        given.setdefault("D", given["H"])
    case = replace(case, **{sizes[letter]: value for letter, value in given.items()})  # type: ignore[arg-type]
    top_k = case.top_k and min(case.top_k, case.width)
    return replace(case, name=OPS[case.op].shape(case), top_k=top_k)


def _named(name: str) -> Case:
    every = {case.name: case for case in (*suite.GPU_CASES, *suite.CPU_CASES)}
    if name not in every:
        near = difflib.get_close_matches(name, every, n=5, cutoff=0.3)
        raise UsageError(f"--case is {name!r}, and the nearest are {', '.join(near) or 'none'}")
    return every[name]


def select(options: argparse.Namespace, gpu: bool, full: bool = False) -> list[Case]:
    """A shape takes the sizes that it leaves out, and its options, from the op's first case."""
    every = suite.GPU_CASES if gpu else suite.CPU_CASES
    if options.case:
        own = {case.name: case for case in every}
        chosen = [own.get(name) or _named(name) for name in options.case]
        if wrong := [case for case in chosen if options.op not in (None, case.op)]:
            raise UsageError(f"{wrong[0].name} is a case of {wrong[0].op}, and not {options.op}")
    elif options.shape:
        chosen = [next(case for case in every if options.op in (None, case.op))]
    else:
        usual = every if full else suite.GPU_DEFAULT if gpu else suite.CPU_DEFAULT
        chosen = [case for case in usual if options.op in (None, case.op)]
    if options.shape:
        chosen = [_reshaped(case, text) for case in chosen for text in options.shape]
        chosen = [replace(case, graph=False) for case in chosen]
        chosen = suite.both_ways(*chosen) if gpu else chosen
    changes = {"dtype": options.dtype} if options.dtype else {}
    changes |= {"backward": False} if options.forward_only else {}
    if share := getattr(options, "sampled_backward", None):
        chosen = [replace(c, sampled_backward=share) if c.op == LOSS else c for c in chosen]
    return list(dict.fromkeys(replace(case, **changes) for case in chosen))


def for_interpreter(cases: list[Case], options: argparse.Namespace, runner: Runner) -> list[Case]:
    """The suite's sizes would take days there. A user's own are kept."""
    if not runner.interpreted or options.shape:
        return cases
    return list(dict.fromkeys(suite.shrink(case) for case in cases))
