"""Refusing work that cannot fit, before it starts."""

import math
import os
from decimal import Decimal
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
    import resource

    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)  # `ulimit -v`
    limits = [int(limit)] if limit != "max" else []
    limits += [address_space] if address_space != resource.RLIM_INFINITY else []
    return min([installed, *limits])


def is_exhaustion(error: BaseException) -> bool:
    """PyTorch's CPU allocator raises a plain RuntimeError."""
    signs = ("can't allocate memory", "not enough memory", "std::bad_alloc")
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return typed or any(sign in str(error) for sign in signs)


def require(what: str, needed: float, device: torch.device) -> None:
    if needed > capacity(device):
        raise TooLargeError(
            f"{what} needs about {Decimal(needed) / 2**30:,.1f} GiB of memory, "
            f"and {device} has {capacity(device) / 2**30:,.1f} GiB"
        )
