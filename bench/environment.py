"""Where, when and with what a run was made."""

import datetime
import importlib.metadata
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

import nlm
from nlm.functional.backends import describe

PEERS = ("liger-kernel", "cut-cross-entropy", "fla-core", "quack-kernels", "trl", "mambapy")
# The newest releases on which `make test-newest` has passed.
TESTED = {"torch": (2, 16), "triton": (3, 9)}
CHECKOUT = Path(__file__).resolve().parents[1]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU ({capability}), {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    found = {"nlm": nlm.__version__, "python": platform.python_version()}
    for library in ("torch", "triton", *PEERS):
        for distribution in importlib.metadata.distributions(name=library):
            found.setdefault(library, distribution.version)
    built = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    built["cudnn"] = torch.backends.cudnn.version() if torch.cuda.is_available() else None
    return found | {name: str(version) for name, version in built.items() if version}


def untested(found: dict[str, str]) -> list[str]:
    """A sentence for each of these `versions` that is newer than any that nlm was tested on."""
    return [
        f"{library} {found[library]} is newer than {major}.{minor}, the newest tested with this nlm"
        for library, (major, minor) in TESTED.items()
        if tuple(map(int, re.findall(r"\d+", found.get(library, ""))[:2])) > (major, minor)
    ]


def describe_environment(device: torch.device) -> dict[str, Any]:
    return {
        "device": device_name(device),
        "backend": describe(device, torch.float32, loss=True),
        "date": datetime.date.today().isoformat(),
        "commit": _commit(),
        "versions": versions(),
    }


def _commit() -> str | None:
    if not (CHECKOUT / ".git").exists() or shutil.which("git") is None:
        return None
    command = ["git", "-C", str(CHECKOUT), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
