"""A barrier among the programs that share a batch tile, on a counter that only grows.

Every store before `arrive` is visible to every load after the next `wait`. The two halves are
apart so that a program can do other work between them. All the programs must be resident at once,
which a cooperative launch guarantees. Without a counter only the program's own warps meet.
"""

import triton
import triton.language as tl

SPACING = tl.constexpr(16)  # counters of 8 bytes, each in a cache line of its own


@triton.jit
def arrive(
    counters: tl.tensor | None, team: tl.tensor, due: tl.tensor, SHARES: tl.constexpr
) -> tl.tensor:
    """Announce this program's stores. Gives the count at which all have done so."""
    if counters is not None:
        tl.debug_barrier()  # one thread adds, and its release has to cover the others' stores
        tl.atomic_add(counters + team * SPACING, 1, sem="release", scope="gpu")
    return due + SHARES


@triton.jit
def wait(counters: tl.tensor | None, team: tl.tensor, due: tl.tensor) -> None:
    if counters is not None:
        while tl.atomic_add(counters + team * SPACING, 0, sem="acquire", scope="gpu") < due:
            pass
    tl.debug_barrier()
