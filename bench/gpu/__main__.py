"""Test, tune and benchmark on a GPU within a time limit. Works offline, from a plain checkout."""

import argparse
import os
import sys
import time
from pathlib import Path

import torch

import nlm
from nlm.bench.cases import GPU_CASES, OPS, select, shrink
from nlm.bench.gpu.stages import FILES, Run
from nlm.bench.results_file import Results, describe_environment

# Each stage's share of the time. What one leaves goes to those after it.
SHARES = {"compile": 1.0, "test": 3.5, "tune": 1.5, "benchmark": 4.0}
REHEARSED = ("word-lm", "decode-1", "nucleus-1-graph", "step-1x256-graph")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nlm.bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for " + ", ".join(FILES))
    parser.add_argument("--op", choices=OPS, help="only this op")
    parser.add_argument("--stage", choices=SHARES, action="append", help="only these stages")
    parser.add_argument("--minutes", type=float, default=9.0, help="the time limit (default: 9)")
    parser.add_argument(
        "--tiny", action="store_true", help="rehearse at tiny sizes, interpreted if there is no GPU"
    )
    options = parser.parse_args()
    end = time.monotonic() + 60 * options.minutes

    if not options.minutes > 0:
        parser.error(f"--minutes is {options.minutes}, and must be positive")
    if torch.cuda.is_available():
        device = torch.device("cuda", 0)
    elif options.tiny:
        device, os.environ["TRITON_INTERPRET"] = torch.device("cpu"), "1"
    else:
        parser.error(f"torch {torch.__version__} finds no GPU; --tiny rehearses without one")
    if earlier := [name for name in FILES if (options.out / name).exists()]:
        parser.error(f"{options.out} already holds {earlier[0]}; choose another folder")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        with nlm.backend("triton"):
            results = Results(describe_environment(device))
    except (OSError, RuntimeError) as error:
        parser.error(str(error))

    cases = select(GPU_CASES, options.op)
    if options.tiny:
        cases = [shrink(case) for case in cases if case.name in REHEARSED]
    run = Run(options.out.resolve(), device, options.op, cases, results, options.tiny)
    shares = {stage: SHARES[stage] for stage in SHARES if stage in (options.stage or SHARES)}
    for stage in list(shares):
        now = time.monotonic()
        getattr(run, stage)(now + (end - now) * shares[stage] / sum(shares.values()))
        del shares[stage]
    print("\n" + run.save_summary())
    return 1 if run.problems else 0


if __name__ == "__main__":
    sys.exit(main())
