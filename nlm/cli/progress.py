"""A progress bar on standard error."""

import sys
import time

WIDTH = 30


class Progress:
    """Redraws one line on a terminal. In a log it writes a line at every tenth."""

    def __init__(self, total: int) -> None:
        self.total, self.start = max(total, 1), time.monotonic()
        self.tenths = 0
        self.live = sys.stderr.isatty()

    def show(self, done: int, detail: str) -> None:
        before, self.tenths = self.tenths, done * 10 // self.total
        if self.live or done == 0 or self.tenths > before:
            bar = ("#" * (done * WIDTH // self.total)).ljust(WIDTH, "-")
            line = f"[{bar}] {done}/{self.total}  {time.monotonic() - self.start:.0f}s  {detail}"
            end = "\r" if self.live and done < self.total else "\n"
            print(line.ljust(79 * self.live), end=end, file=sys.stderr, flush=True)
