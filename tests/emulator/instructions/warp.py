"""Instructions in which the lanes of a warp exchange values."""

import numpy as np

from tests.emulator.decoding import as_vector, decodes


@decodes(r"bar\.warp\.sync")
def synchronise_lanes(operands):
    return lambda cta, active: None  # they run in step already


@decodes(r"elect\.sync")
def elect(operands):
    write = operands.writer(operands.texts[0].partition("|")[2])
    return lambda cta, active: write(cta, cta.thread % 32 == 0, active)


@decodes(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32")
def shuffle(operands, mode):
    thread = np.arange(operands.threads)
    lane = thread % 32

    def shuffled(values, by, limits, members):
        by, segment = by & 31, limits >> 8 & 31
        first = lane & segment
        bound = first | limits & 31 & ~segment
        source = {"up": lane - by, "down": lane + by, "bfly": lane ^ by}.get(mode)
        source = first | by & ~segment if source is None else source
        inside = source >= bound if mode == "up" else source <= bound
        return values[thread - lane + np.where(inside, source, lane)]

    return operands.compute(shuffled, "b32", "s32", "s32", "b32")


@decodes(r"redux\.sync\.(?P<name>add|min|max)\.(?P<type>[us]32)")
def reduce(operands, name, type):
    function = {"add": np.add, "min": np.minimum, "max": np.maximum}[name]

    def reduced(values, members):
        neutral = {"add": 0, "min": values.max(), "max": values.min()}[name]
        included = members[:, None] >> np.arange(32, dtype=np.uint32) & 1 == 1
        lanes = values.reshape(-1, 32).repeat(32, 0)
        return function.reduce(lanes, 1, values.dtype, where=included, initial=neutral)

    return operands.compute(reduced, type, "u32")


# Lanes 8i to 8i + 7 each give the address of a row of matrix i. In registers, lane l holds
# entries 2(l % 4) and 2(l % 4) + 1 of row l // 4.
MATRICES = r"matrix\.sync\.aligned\.m8n8\.x[124](?P<transposed>\.trans)?\.shared\.b16"


def _gives_a_row(operands, count):
    return np.arange(operands.threads) % 32 < 8 * count


@decodes(f"ld{MATRICES}")
def load_matrices(operands, transposed):
    to, source = operands.texts
    write, address = operands.vector_writer(to), operands.address(source, "shared")
    count = len(as_vector(to))
    rows = _gives_a_row(operands, count)

    def execute(cta, active):
        data = cta.shared.load(cta, address(cta)[rows], 16, cta.warps[rows])
        matrices = data.view(np.uint16).reshape(-1, count, 8, 8)
        matrices = matrices.swapaxes(2, 3).copy() if transposed else matrices
        by_lane = matrices.view(np.uint32).reshape(-1, count, 32).swapaxes(1, 2)
        write(cta, by_lane.reshape(-1, count), active)

    return execute


@decodes(f"st{MATRICES}")
def store_matrices(operands, transposed):
    to, source = operands.texts
    address, read = operands.address(to, "shared"), operands.vector_reader(source, "b32")
    count = len(as_vector(source))
    rows = _gives_a_row(operands, count)

    def execute(cta, active):
        by_matrix = read(cta).reshape(-1, 32, count).swapaxes(1, 2).copy()
        matrices = by_matrix.view(np.uint16).reshape(-1, count, 8, 8)
        matrices = matrices.swapaxes(2, 3).copy() if transposed else matrices
        chosen = np.isin(cta.thread[rows], cta.thread[active])
        data = matrices.view(np.uint8).reshape(-1, 16)[chosen]
        cta.shared.store(cta, address(cta)[rows][chosen], data, cta.warps[rows][chosen])

    return execute
