"""Every kernel that the source launches."""

import re
from pathlib import Path

KERNELS = {
    name
    for path in (Path(__file__).parents[2] / "kernels").rglob("*.py")
    for name in re.findall(r"\b(?:launch|launch_tiles|_run)\(\s*(\w+),", path.read_text("utf-8"))
} - {"kernel"}
