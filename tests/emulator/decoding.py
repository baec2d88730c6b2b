"""From an instruction to a Python function that executes it for all of a CTA's threads at once.

A module in `instructions/` registers a decoder for each family of opcodes. Its pattern must match
the whole opcode, so a modifier that nobody has thought about is an error, and never ignored.
"""

import functools
import re
from collections.abc import Callable

import numpy as np

from tests.emulator.formats import DTYPES, UNSIGNED
from tests.emulator.ptx import Entry

EVERY_THREAD = slice(None)  # in place of a mask of active threads
UNINITIALISED = 0x7FC5A5A57FC5FFA5  # its low 16 and 32 bits are NaNs

_decoders: dict[re.Pattern, Callable] = {}


class UnknownInstruction(NotImplementedError):
    pass


def decodes(pattern: str) -> Callable:
    """The decoder takes `Operands` and the pattern's named groups, and gives
    `execute(cta, active)`. If that returns True, other CTAs get a turn."""
    return lambda decoder: _decoders.setdefault(re.compile(pattern), decoder)


@functools.cache
def decoder_for(opcode: str) -> Callable:
    for pattern, decoder in _decoders.items():
        if match := pattern.fullmatch(opcode):
            return functools.partial(decoder, **match.groupdict())
    raise UnknownInstruction(f"the emulator does not know {opcode}")


def as_vector(operand: str | tuple[str, ...]) -> tuple[str, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


class Operands:
    """An instruction's operands, and functions that read and write them. A value is an array with
    an entry for each thread."""

    def __init__(self, entry: Entry, threads: int, texts: tuple) -> None:
        self.entry, self.threads, self.texts = entry, threads, texts

    def _filled(self, bits: int, dtype: np.dtype) -> np.ndarray:
        return _filled(self.threads, bits, dtype)

    def _constant(self, text: str) -> int | None:
        if text in self.entry.parameters:  # its address, which only a TMA descriptor needs
            return self.entry.parameters.index(text)
        if text.startswith("global_smem"):
            return int(text.removeprefix("global_smem") or 0)
        if text in self.entry.strings:
            return list(self.entry.strings).index(text)
        if text.startswith(("0f", "0d")):
            return int(text[2:], 16)
        return int(text.rstrip("U"), 0) if text[0] in "-0123456789" else None

    def reader(self, text: str, type: str) -> Callable:
        dtype = DTYPES[type]
        if text.startswith("!"):
            plain = self.reader(text[1:], type)
            return lambda cta: ~plain(cta)
        if (bits := self._constant(text)) is not None:
            constant = self._filled(bits, dtype)
            return lambda cta: constant
        if not re.fullmatch(r"%(tid\.x|laneid|n?ctaid\.[xyz])", text):
            self.entry.type_of(text)  # raises for a special register that is not emulated
        unset = self._filled(UNINITIALISED, dtype)

        def read(cta):
            values = cta.registers.get(text, unset)
            if values.itemsize != dtype.itemsize:
                values = values.astype(UNSIGNED[dtype.itemsize])
            return values.view(dtype)

        return read

    def writer(self, text: str) -> Callable:
        if text == "_":
            return lambda cta, values, active: None
        dtype = DTYPES[self.entry.type_of(text)]
        dtype = dtype if dtype.kind == "b" else UNSIGNED[dtype.itemsize]
        unset = self._filled(UNINITIALISED, dtype)

        def write(cta, values, active):
            # A load into a wider register extends as its type says.
            values = (
                values.view(dtype) if values.itemsize == dtype.itemsize else values.astype(dtype)
            )
            if active is not EVERY_THREAD:
                values = np.where(active, values, cta.registers.get(text, unset))
            cta.registers[text] = values

        return write

    def vector_reader(self, operand: str | tuple[str, ...], type: str) -> Callable:
        """Gives (threads, length)."""
        readers = [self.reader(text, type) for text in as_vector(operand)]
        return lambda cta: np.stack([read(cta) for read in readers], 1)

    def vector_writer(self, operand: str | tuple[str, ...]) -> Callable:
        writers = [self.writer(text) for text in as_vector(operand)]

        def write_each(cta, values, active):
            for write, column in zip(writers, values.T.copy(), strict=True):
                write(cta, column, active)

        return write_each

    def address(self, text: str, space: str) -> Callable:
        base, _, offset = re.sub(r"[\[\] ]", "", text).partition("+")
        read = self.reader(base, "s64" if space == "global" else "s32")
        return lambda cta: read(cta).astype(np.int64) + int(offset or "0", 0)

    def compute(self, function: Callable, *types: str) -> Callable:
        """The first operand becomes `function` of the others, which have these types."""
        write = self.writer(self.texts[0])
        readers = [self.reader(*each) for each in zip(self.texts[1:], types, strict=True)]
        return lambda cta, active: write(cta, function(*[read(cta) for read in readers]), active)


@functools.cache
def _filled(threads: int, bits: int, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return np.full(threads, bits != 0)
    return np.full(threads, bits % 256**dtype.itemsize, UNSIGNED[dtype.itemsize]).view(dtype)
