"""Loads, stores and atomics, and the call that a failed assertion makes."""

import numpy as np

from tests.emulator.decoding import as_vector, decodes
from tests.emulator.formats import DTYPES
from tests.emulator.races import Fault

SPACE = r"(?P<space>global|shared)(?:::cta)?"
VALUES = r"(?:\.v[248])?\.(?P<type>[busf]\d+)"


@decodes(r"ld\.param\.(?P<type>[busf]\d+)")
def load_parameter(operands, type):
    to, source = operands.texts
    write, index = operands.writer(to), operands.entry.parameters.index(source.strip("[]"))

    def execute(cta, active):
        value = np.frombuffer(cta.launch.parameters[index], DTYPES[type], count=1)
        write(cta, value.repeat(operands.threads), active)

    return execute


@decodes(rf"ld\.{SPACE}(?:\.ca|\.cg)?{VALUES}")
def load(operands, space, type):
    to, source = operands.texts
    write, address = operands.vector_writer(to), operands.address(source, space)
    dtype, length = DTYPES[type], len(as_vector(to))

    def execute(cta, active):
        memory, values = cta.memory(space), np.zeros((operands.threads, length), dtype)
        data = memory.load(cta, address(cta)[active], length * dtype.itemsize, cta.warps[active])
        values[active] = data.view(dtype)
        write(cta, values, active)

    return execute


@decodes(rf"st\.{SPACE}{VALUES}")
def store(operands, space, type):
    to, source = operands.texts
    address, read = operands.address(to, space), operands.vector_reader(source, type)

    def execute(cta, active):
        data = read(cta)[active].view(np.uint8)
        cta.memory(space).store(cta, address(cta)[active], data, cta.warps[active])

    return execute


ORDERING = r"global\.gpu\.(?P<order>relaxed|acquire|release|acq_rel)"


@decodes(rf"(?P<name>ld)\.{ORDERING}\.(?P<type>[bus]\d+)")
@decodes(rf"(?P<name>atom|red)\.{ORDERING}\.add\.(?P<type>[us]\d+)")
def atomic(operands, name, order, type):
    """`ld` only reads, `red` only adds, and `atom` does both."""
    to, where, *added = ("_", *operands.texts) if name == "red" else operands.texts
    write, address = operands.writer(to), operands.address(where, "global")
    read = operands.reader(added[0] if added else "0", type)

    def execute(cta, active):
        memory, old = cta.launch.memory, np.zeros(operands.threads, DTYPES[type])
        addresses, addends = address(cta), read(cta)
        for thread in cta.thread[active]:
            word = memory.word(addresses[thread], DTYPES[type])
            old[thread] = word[0]
            word += addends[thread]
            if order in ("acquire", "acq_rel"):
                cta.clock.acquire(memory.published[addresses[thread]])
            if order in ("release", "acq_rel"):
                cta.clock.release(memory.published[addresses[thread]])
        memory.atomics += name != "ld"
        write(cta, old, active)
        return True

    return execute


@decodes(r"st\.param\.b\d+")
def pass_argument(operands):
    """Only `__assertfail` is ever called, and its arguments are not needed."""
    return lambda cta, active: None


@decodes(r"call(?:\.uni)?")
def call(operands):
    assert operands.texts[0] == "__assertfail"
    messages = [text for name, text in operands.entry.strings.items() if "assertMessage" in name]

    def execute(cta, active):
        raise Fault(f"device assertion failed ({' or '.join(messages)})")

    return execute


@decodes("trap")
def trap(operands):
    def execute(cta, active):
        raise Fault("trap")

    return execute
