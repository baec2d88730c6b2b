"""Result files: what was measured, where and with what."""

import datetime
import importlib.metadata
import json
import platform
import shutil
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

import nlm
from nlm.bench.cases import Case
from nlm.bench.measure import Row
from nlm.functional.backends import describe

FORMAT = 1
PEERS = ("liger-kernel", "cut-cross-entropy", "fla-core", "quack-kernels", "trl")
LIBRARIES = ("torch", "triton", *PEERS)
CHECKOUT = Path(__file__).resolve().parents[1]


@dataclass
class Results:
    environment: dict[str, Any]
    cases: dict[Case, list[Row]] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        cases = [
            {"case": asdict(case), "rows": [asdict(row) for row in rows]}
            for case, rows in self.cases.items()
        ]
        return {"format": FORMAT, "environment": self.environment, "cases": cases}


def load_results(path: Path) -> Results:
    saved = json.loads(path.read_text(encoding="utf-8-sig"))
    if saved.get("format") != FORMAT:
        raise ValueError(f"{path} has format {saved.get('format')!r}, and this nlm reads {FORMAT}")
    cases = {Case(**each["case"]): [Row(**row) for row in each["rows"]] for each in saved["cases"]}
    return Results(saved["environment"], cases)


def save_json(path: Path, content: object) -> None:
    """Replace `path` in one step, so that a kill at any moment leaves a whole file."""
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def describe_environment(device: torch.device) -> dict[str, Any]:
    installed = {
        found.name.replace("_", "-"): found for found in importlib.metadata.distributions()
    }
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        capability = torch.backends.cpu.get_cpu_capability()
        name = f"{platform.machine()} CPU ({capability}), {torch.get_num_threads()} threads"
    return {
        "device": name,
        "backend": describe(device, torch.float32),
        "date": datetime.date.today().isoformat(),
        "commit": _commit(),
        "versions": {"nlm": nlm.__version__}
        | {library: installed[library].version for library in LIBRARIES if library in installed},
    }


def _commit() -> str | None:
    if not (CHECKOUT / ".git").exists() or shutil.which("git") is None:
        return None
    command = ["git", "-C", str(CHECKOUT), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
