"""Tile choice: a tuned table's entry if there is one, else the first candidate of a rule."""

import functools
import glob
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
from nlm.kernels.runtime.events import listeners, tell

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

    def __str__(self) -> str:
        size = f"{self.rows}x{self.columns}x{self.depth}, {self.warps} warps, {self.stages} stages"
        return (
            size + f", {self.parts} parts" * (self.parts > 1) + ", resident" * (self.resident > 0)
        )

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


class Choice(NamedTuple):
    problem: Problem
    tile: Tile
    candidates: tuple[Tile, ...]


Table = dict[str, dict[str, Tile]]  # chip name -> Problem.key() -> tile
Rule = Callable[[Chip, Problem], tuple[Tile, ...]]

_forced: list[tuple[Tile, Problem | None]] = []


def row_class(rows: int) -> int:
    return 16 if rows <= 16 else 64 if rows <= 64 else 0


def choose(rule: Rule, chip: Chip, problem: Problem) -> Tile:
    tile = (_forced and _forced_on(problem)) or _choose(rule, chip, problem)
    if listeners:
        tell(Choice(problem, tile, rule(chip, problem)))
    return tile


@functools.cache
def _choose(rule: Rule, chip: Chip, problem: Problem) -> Tile:
    """Only candidates are known to compile with every option, so no table can bring another."""
    candidates, tuned = rule(chip, problem), tuned_for(chip).get(problem.key())
    if tuned is not None and tuned not in candidates:
        warnings.warn(
            f"nlm ignores the tuned tile for {problem.key()}: {tuned!r} is no candidate here",
            stacklevel=2,
        )
    return candidates[candidates.index(tuned) if tuned in candidates else 0]


def _forced_on(problem: Problem) -> Tile | None:
    return next((tile for tile, only in reversed(_forced) if only in (None, problem)), None)


def preferred(chip: Chip, problem: Problem) -> Tile | None:
    return _forced_on(problem) or tuned_for(chip).get(problem.key())


def tuned_for(chip: Chip) -> dict[str, Tile]:
    return _tuned().get(chip.name, {})


@contextmanager
def force(tile: Tile, only: Problem | None = None) -> Iterator[None]:
    """Make every launcher take `tile`, or that of one problem, to test, compile or time it."""
    _forced.append((tile, only))
    try:
        yield
    finally:
        _forced.pop()


def cache_folder() -> Path:
    """Where `nlm tune` saves. Each entry is a file, so that no writer can undo another's."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("NLM_CACHE") or Path(shared, "nlm"), "tiles")


def table_paths() -> list[Path]:
    """The shipped tables, the user's cache, and the file that NLM_TILES names. The later win."""
    folders = (SHIPPED, cache_folder())
    names = [name for f in folders for name in sorted(glob.glob(f"{glob.escape(str(f))}/*.json"))]
    return [Path(name) for name in (*names, os.environ.get("NLM_TILES")) if name]


@functools.cache
def _tuned() -> Table:
    merged: Table = {}
    for path in table_paths():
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


def _read_tile(fields: dict[str, int]) -> Tile:
    if not all(type(value) is int for value in fields.values()):
        raise TypeError(f"{fields} has a field that is not a whole number")
    return Tile(**fields)


def load_table(path: Path) -> Table:
    saved = json.loads(path.read_text(encoding="utf-8-sig"))
    try:
        if saved["format"] != FORMAT:
            raise ValueError(f"it has format {saved['format']!r}, and this nlm reads {FORMAT}")
        return {
            name: {key: _read_tile(fields) for key, fields in entries.items()}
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
