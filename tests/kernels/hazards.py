"""Two ways in which Triton 3.6 miscompiles a pipelined `tl.dot`, found in what it compiled.

The emulator sees neither. The first arises in ptxas, and the second on a GPU that it lacks.
"""

import re

from nlm.kernels.runtime.offline import Compiled, disassemble

SASS_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\S+) ?(.*?) ?;")
FIRST_REGISTER = re.compile(r"(?:P\w+, )?R(\d+)")


def hazards_in(kernel: Compiled) -> list[str]:
    takes_a_from_registers = re.search(r"wgmma\.mma_async[^;]*\},\s*\{", kernel.assembly)
    found = overwritten_operands(disassemble(kernel)) if takes_a_from_registers else []
    return found + unawaited_accumulators(kernel.gpu_ir)


def _written_registers(opcode: str, operands: str) -> set[int]:
    first = FIRST_REGISTER.match(operands)
    if first is None or opcode.startswith(("R2UR", "ST", "BRX", "WARPSYNC")):  # these only read it
        return set()
    if re.search(r"\.128|LDSM.*\.4", opcode):
        count = 4
    else:
        count = 2 if re.search(r"\.64|\.WIDE|CS2R|LDSM.*\.2", opcode) else 1
    return set(range(int(first[1]), int(first[1]) + count))


def _with_loops_taken_once(code: list[tuple[str, str, str]]):
    places = {int(address, 16): place for place, (address, _, _) in enumerate(code)}
    taken, place = set(), 0
    while place < len(code):
        yield code[place]
        _, opcode, operands = code[place]
        target = places.get(int(operands.split()[-1], 16)) if opcode.startswith("BRA") else None
        if target is not None and target < place and place not in taken:
            taken.add(place)
            place = target
        else:
            place += 1


def overwritten_operands(sass: str) -> list[str]:
    """On sm_90: writes to the registers that a running wgmma reads A from (triton 9433)."""
    found, committed, uncommitted = [], [], set()
    for address, opcode, operands in _with_loops_taken_once(SASS_LINE.findall(sass)):
        if opcode.startswith("HGMMA"):
            if a := re.match(r"R\d+, R(\d+),", operands):
                uncommitted |= set(range(int(a[1]), int(a[1]) + 4))
            if "gsb0" in operands:  # the last of its group
                committed, uncommitted = [*committed, uncommitted], set()
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            still_running = int(operands.split()[-1], 16)
            committed = committed[max(len(committed) - still_running, 0) :]
        elif _written_registers(opcode, operands) & uncommitted.union(*committed):
            found.append(f"{opcode} at {address} overwrites an operand of a running wgmma")
    return found


def unawaited_accumulators(gpu_ir: str) -> list[str]:
    """On sm_100: reads of an accumulator with no wait since its last MMA began (triton 10821)."""
    found, running = [], set()
    for op, operands in re.findall(r"ttng\.(tc_gen5_mma|wait_barrier|tmem_load) (.*)", gpu_ir):
        values = re.findall(r"%[\w.#]+", operands)
        if op == "wait_barrier":
            running.clear()
        elif op == "tc_gen5_mma":
            _, _, accumulator, *_ = values
            running.add(accumulator)
        elif values[0] in running:
            found.append(f"{values[0]} is read while an MMA still writes it")
    return found
