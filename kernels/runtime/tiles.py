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

from nlm import compat
from nlm.kernels.runtime import tape
from nlm.kernels.runtime.events import listeners, tell
from nlm.kernels.runtime.gpus import GPUSpec

FORMAT = 1
SHIPPED = Path(__file__).parent / "tuned"


@dataclass(frozen=True)
class Tile:
    """One program's share of a matmul, and how it is scheduled."""

    block_m: int
    block_n: int
    block_k: int  # 0 if cuBLAS does the matmul, and the program only its epilogue
    num_warps: int
    num_stages: int
    splits: int = 1  # in the head, epilogue subtiles; in a recurrent matmul, split-K across warps
    persistent: int = 0  # programs that stay on each SM; 0 launches one for each tile

    def __str__(self) -> str:
        if self.block_k == 0:
            return f"cuBLAS, then {self.block_m}x{self.block_n}, {self.num_warps} warps"
        words = [f"{self.block_m}x{self.block_n}x{self.block_k}", f"{self.num_warps} warps"]
        words += [f"{self.num_stages} stages", *[f"{self.splits} splits"] * (self.splits > 1)]
        return ", ".join(words + ["persistent"] * (self.persistent > 0))

    def as_json(self) -> dict[str, int]:
        return {compat.TILE_FIELDS[name]: value for name, value in asdict(self).items()}

    def options(self, gpu: GPUSpec) -> dict[str, int]:
        """Triton's launch options.

        Unless given a limit, ptxas spills a thin tile's registers to make room for more programs
        than shared memory holds.
        """
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages}
        if self.block_m <= 16 and self.num_warps <= 8 and not gpu.is_amd:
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
        """In tuned tables and JSON."""
        return str(self._replace(kernel=compat.table_name(self.kernel)))

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        suffix = "/softcap" if self.softcap else ""
        return f"{self.kernel}/{dtype}/rows={self.rows or 'any'}/depth={self.depth}{suffix}"


class Choice(NamedTuple):
    problem: Problem
    tile: Tile
    candidates: tuple[Tile, ...]


Table = dict[str, dict[str, Tile]]  # GPU name -> Problem.key() -> tile
Rule = Callable[[GPUSpec, Problem], tuple[Tile, ...]]

_forced: list[tuple[Tile, Problem | None]] = []


def row_class(rows: int) -> int:
    return 16 if rows <= 16 else 64 if rows <= 64 else 0


def look_up(rule: Rule, gpu: GPUSpec, problem: Problem) -> Tile:
    return (_forced and _forced_on(problem)) or _choose(rule, gpu, problem)


def choose(rule: Rule, gpu: GPUSpec, problem: Problem) -> Tile:
    """The tile of a launch. Listeners are told."""
    tile = look_up(rule, gpu, problem)
    if listeners:
        tell(Choice(problem, tile, rule(gpu, problem)))
    return tile


@functools.cache
def _choose(rule: Rule, gpu: GPUSpec, problem: Problem) -> Tile:
    """Only candidates are known to compile with every option, so no table can bring another."""
    candidates, tuned = rule(gpu, problem), tuned_for(gpu).get(problem.key())
    if tuned is not None and tuned not in candidates:
        warnings.warn(
            f"nlm ignores the tuned tile for {problem.key()}: {tuned!r} is no candidate here",
            stacklevel=2,
        )
    return candidates[candidates.index(tuned) if tuned in candidates else 0]


def _forced_on(problem: Problem) -> Tile | None:
    return next((tile for tile, only in reversed(_forced) if only in (None, problem)), None)


def preferred(gpu: GPUSpec, problem: Problem) -> Tile | None:
    return _forced_on(problem) or tuned_for(gpu).get(problem.key())


def tuned_for(gpu: GPUSpec) -> dict[str, Tile]:
    return _tuned().get(gpu.name, {})


@contextmanager
def force(tile: Tile, only: Problem | None = None) -> Iterator[None]:
    """Make every launcher take `tile`, or that of one problem, to test, compile or time it."""
    _forced.append((tile, only))
    try:
        with tape.suspended():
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
    tape.tapes.clear()


def _read_tile(fields: dict[str, int]) -> Tile:
    if not all(type(value) is int for value in fields.values()):
        raise TypeError(f"{fields} has a field that is not a whole number")
    names = {stored: name for name, stored in compat.TILE_FIELDS.items()}
    return Tile(**{names[stored]: value for stored, value in fields.items()})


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
        name: {key: tile.as_json() for key, tile in sorted(entries.items())}
        for name, entries in table.items()
    }
    return {"format": FORMAT, "chips": chips}
