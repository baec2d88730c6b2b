"""What a stage has to say."""

from typing import NamedTuple


class Report(NamedTuple):
    text: str
    failed: bool = False
    left: int = 0  # jobs that there was no time for

    def section(self, stage: str) -> str:
        verdict = "FAILED" if self.failed else "incomplete" if self.left else "passed"
        left = f", {self.left:,} not run" if self.left else ""
        return f"## {stage}: {verdict}{left}\n\n{self.text.strip()}\n"
