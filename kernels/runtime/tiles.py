"""Tile choice: a tuned table's entry if there is one, else the first candidate of a rule."""

import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from nlm.kernels.runtime.chips import Chip

FORMAT = 1
SHIPPED = Path(__file__).parent / "tuned"


@dataclass(frozen=True)
class Tile:
    """One program's share of a matrix product, and how it is scheduled."""

    rows: int
    columns: int
    depth: int  # how much of the reduced axis one step loads
    warps: int
    stages: int
    parts: int = 1  # column strips that the epilogue takes in turn, to stay within registers
    resident: int = 0  # persistent programs on each multiprocessor; 0 launches one for each tile

    def options(self, chip: Chip) -> dict[str, int]:
        """Triton's launch options.

        Unless given a limit, ptxas spills a thin tile's registers to make room for more programs
        than shared memory holds.
        """
        options = {"num_warps": self.warps, "num_stages": self.stages}
        if self.rows <= 16 and self.warps <= 8 and not chip.is_amd:
            options["maxnreg"] = 255
        return options


class Problem(NamedTuple):
    """The class of shapes that share a tile. A new batch size falls into one of a few classes."""

    kernel: str
    dtype: torch.dtype
    rows: int  # the class's largest row count, from `row_class`; 0 for no limit
    depth: int
    softcap: bool = False

    def key(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        suffix = "/softcap" if self.softcap else ""
        return f"{self.kernel}/{dtype}/rows={self.rows or 'any'}/depth={self.depth}{suffix}"


Table = dict[str, dict[str, Tile]]  # chip name -> Problem.key() -> tile
Rule = Callable[[Chip, Problem], tuple[Tile, ...]]

_forced: list[Tile] = []


def row_class(rows: int) -> int:
    return 16 if rows <= 16 else 64 if rows <= 64 else 0


def choose(rule: Rule, chip: Chip, problem: Problem) -> Tile:
    return _forced[-1] if _forced else _choose(rule, chip, problem)


@functools.cache
def _choose(rule: Rule, chip: Chip, problem: Problem) -> Tile:
    return preferred(chip, problem) or rule(chip, problem)[0]


def preferred(chip: Chip, problem: Problem) -> Tile | None:
    return _forced[-1] if _forced else tuned_for(chip).get(problem.key())


def tuned_for(chip: Chip) -> dict[str, Tile]:
    return _tuned().get(chip.name, {})


@contextmanager
def force(tile: Tile) -> Iterator[None]:
    """Make every launcher take `tile`, to test, compile or time it."""
    _forced.append(tile)
    try:
        yield
    finally:
        _forced.pop()


@functools.cache
def _tuned() -> Table:
    """The shipped tables, then the file that NLM_TILES names."""
    paths = sorted(SHIPPED.glob("*.json"))
    if own := os.environ.get("NLM_TILES"):
        paths.append(Path(own))
    merged: Table = {}
    for path in paths:
        try:
            table = load_table(path)
        except (OSError, ValueError) as error:
            warnings.warn(f"nlm ignores the tuned table {path}: {error}", stacklevel=2)
            continue
        for name, entries in table.items():
            merged.setdefault(name, {}).update(entries)
    return merged


def forget_tables() -> None:
    """Read the tuned tables again at the next launch."""
    _tuned.cache_clear()
    _choose.cache_clear()


def load_table(path: Path) -> Table:
    saved = json.loads(path.read_text(encoding="utf-8-sig"))
    try:
        if saved["format"] != FORMAT:
            raise ValueError(f"it has format {saved['format']!r}, and this nlm reads {FORMAT}")
        return {
            name: {key: Tile(**fields) for key, fields in entries.items()}
            for name, entries in saved["chips"].items()
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not a table of tiles ({error!r})") from error


def table_as_json(table: Table) -> dict[str, object]:
    chips = {
        name: {key: asdict(tile) for key, tile in sorted(entries.items())}
        for name, entries in table.items()
    }
    return {"format": FORMAT, "chips": chips}
