"""One warm step under Nsight Compute. Run as a program, this module is that step."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from nlm.bench.case import Case
from nlm.bench.ops import OPS


def run_ncu(
    ncu: str, case: Case, device: torch.device, report: Path
) -> subprocess.CompletedProcess:
    """Saves `report`, and gives ncu's own text."""
    options = ["--profile-from-start", "off", "--nvtx", "--set", "full", "--page", "details"]
    step = [sys.executable, "-m", __name__, json.dumps(asdict(case)), str(device)]
    command = [ncu, *options, "--export", str(report), "--force-overwrite", *step]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True)


def _one_step(case: Case, device: torch.device) -> None:
    torch.cuda.set_device(device)
    op = OPS[case.op]
    step = op.entrant(op.ours)(case, op.tensors(case, device))
    step()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx():
        step()


if __name__ == "__main__":
    _one_step(Case(**json.loads(sys.argv[1])), torch.device(sys.argv[2]))
