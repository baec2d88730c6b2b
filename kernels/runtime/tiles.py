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
from nlm.kernels.runtime.events import listeners, tell
from nlm.kernels.runtime.gpus import GPUSpec, gpu_of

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
    epilogue_subtiles: int = 1  # in the head
    split_k: int = 1  # across the warps of a recurrent matmul
    persistent: int = 0  # programs that stay on each SM; 0 launches one for each tile

    @property
    def by_cublas(self) -> bool:
        return self.block_k == 0

    def __str__(self) -> str:
        if self.by_cublas:
            return f"cuBLAS, then {self.block_m}x{self.block_n}, {self.num_warps} warps"
        words = [f"{self.block_m}x{self.block_n}x{self.block_k}", f"{self.num_warps} warps"]
        splits = self.epilogue_subtiles * self.split_k
        words += [f"{self.num_stages} stages", *[f"{splits} splits"] * (splits > 1)]
        return ", ".join(words + ["persistent"] * (self.persistent > 0))

    def as_json(self) -> dict[str, int]:
        return compat.stored_tile(asdict(self))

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

    def take(self) -> Tile:
        """For a launch. Listeners are told, which is how the tuner learns of the problem."""
        if listeners:
            tell(self)
        return self.tile


Table = dict[str, dict[str, Tile]]  # GPU name -> Problem.key() -> tile
Rule = Callable[[GPUSpec, Problem], tuple[Tile, ...]]

_forced: list[tuple[Tile, Problem | None]] = []
_tables_version = 0


def row_class(rows: int) -> int:
    return 16 if rows <= 16 else 64 if rows <= 64 else 0


class Settings(NamedTuple):
    """What decides a tile besides its problem. It is in the key of every cached route."""

    gpu: GPUSpec
    tables_version: int
    forced: tuple


def settings(device: torch.device) -> Settings:
    return Settings(gpu_of(device), _tables_version, tuple(_forced))


def choose(rule: Rule, gpu: GPUSpec, problem: Problem) -> Choice:
    choice = _unforced(rule, gpu, problem)
    return choice._replace(tile=tile) if _forced and (tile := _forced_on(problem)) else choice


@functools.cache
def _unforced(rule: Rule, gpu: GPUSpec, problem: Problem) -> Choice:
    """Only candidates are known to compile with every option, so no table can bring another."""
    candidates, tuned = rule(gpu, problem), tuned_for(gpu).get(problem.key())
    if tuned is not None and tuned not in candidates:
        warnings.warn(
            f"nlm ignores the tuned tile for {problem.key()}: {tuned!r} is no candidate here",
            stacklevel=2,
        )
    return Choice(problem, tuned if tuned and tuned in candidates else candidates[0], candidates)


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
    global _tables_version
    _tables_version += 1
    _tuned.cache_clear()
    _unforced.cache_clear()


def _read_tile(key: str, fields: dict[str, int]) -> Tile:
    if not all(type(value) is int for value in fields.values()):
        raise TypeError(f"{fields} has a field that is not a whole number")
    return Tile(**compat.tile_fields(key, fields))


def load_table(path: Path) -> Table:
    saved = json.loads(path.read_text(encoding="utf-8-sig"))
    try:
        if saved["format"] != FORMAT:
            raise ValueError(f"it has format {saved['format']!r}, and this nlm reads {FORMAT}")
        return {
            name: {key: _read_tile(key, fields) for key, fields in entries.items()}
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
