"""Refusing work that cannot fit, before it starts."""

import math
import os
from pathlib import Path

import torch

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class TooLargeError(MemoryError):
    pass


def capacity(device: torch.device) -> float:
    """Bytes. Infinite where they are not known, as on Windows."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return math.inf
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return installed if limit == "max" else min(installed, int(limit))


def require(what: str, needed: float, device: torch.device) -> None:
    if needed > capacity(device):
        raise TooLargeError(
            f"{what} needs about {needed / 2**30:,.1f} GiB of memory, "
            f"and {device} has {capacity(device) / 2**30:,.1f} GiB"
        )
