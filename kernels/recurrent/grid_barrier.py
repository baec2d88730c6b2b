"""A barrier among the programs that share a batch tile, on a counter that only grows.

Every store before `arrive` is visible to every load after the next `wait`. The two halves are
apart so that a program can do other work between them. All the programs must be resident at once,
which a cooperative launch guarantees. Without a counter only the program's own warps meet.
"""

import triton
import triton.language as tl

from nlm.kernels.runtime.launch import WITH_ASSERTIONS

SPACING = tl.constexpr(16)  # counters of 8 bytes, each in a cache line of its own
# Each is a trip to L2 and back, so these take tens of seconds. Unlike a clock, a count stands still
# while the kernel is preempted.
MAX_POLLS = tl.constexpr(2**26)
TIMED_OUT = tl.constexpr(-(2**62))
OPTIONS = {"launch_cooperative_grid": True, **WITH_ASSERTIONS}


@triton.jit
def arrive(
    counters: tl.tensor | None, group: tl.tensor, expected: tl.tensor, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """Announce this program's stores. Gives the count at which all have done so."""
    if counters is not None:
        tl.debug_barrier()  # one thread adds, and its release has to cover the others' stores
        tl.atomic_add(counters + group * SPACING, 1, sem="release", scope="gpu")
    return expected + GROUP_SIZE


@triton.jit
def wait(counters: tl.tensor | None, group: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Gives `expected`, or TIMED_OUT if the others never came. Later waits then pass at once."""
    if counters is not None:
        polls = 0
        while tl.atomic_add(counters + group * SPACING, 0, sem="acquire", scope="gpu") < expected:
            polls += 1
            expected = tl.where(polls < MAX_POLLS, expected, TIMED_OUT)
    tl.debug_barrier()
    return expected


@triton.jit
def assert_no_timeout(counters: tl.tensor | None, expected: tl.tensor) -> None:
    """Call last. An assertion is a function call, which inside the time loop makes it spill."""
    if counters is not None:
        tl.device_assert(expected >= 0, "nlm gave up at a grid barrier; set NLM_MULTI_SM_RNN=0")
