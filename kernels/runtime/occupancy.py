"""How many programs of a kernel fit on one SM of an NVIDIA GPU.

The limits are those of the CUDA programming guide's table of compute capabilities.
"""

from typing import NamedTuple

from nlm.kernels.runtime.gpus import KIB, GPUSpec

REGISTERS = 65_536
REGISTER_STEP = 256  # a warp is given registers in multiples of this
SCHEDULERS = 4  # each has a quarter of the registers
RESERVED = KIB  # of shared memory, for each program
# The most warps and programs.
LIMITS = {
    "sm_75": (32, 16),
    "sm_80": (64, 32),
    "sm_86": (48, 16),
    "sm_90": (64, 32),
    "sm_100": (64, 32),
    "sm_120": (48, 24),
}


class Occupancy(NamedTuple):
    programs: int
    share: float  # of the warps that an SM can hold
    limit: str


def occupancy(gpu: GPUSpec, warps: int, registers: int, shared_memory: int) -> Occupancy | None:
    if gpu.arch not in LIMITS:
        return None
    most_warps, most_programs = LIMITS[gpu.arch]
    per_warp = -(-32 * registers // REGISTER_STEP) * REGISTER_STEP
    fits = {
        "warps": most_warps // warps,
        "programs": most_programs,
        "registers": REGISTERS // SCHEDULERS // per_warp * SCHEDULERS // warps,
        "shared memory": (gpu.shared_memory + RESERVED) // (shared_memory + RESERVED),
    }
    limit = min(fits, key=fits.__getitem__)
    return Occupancy(fits[limit], fits[limit] * warps / most_warps, limit)
