"""`mma.sync` and `wgmma`. Layouts are those of the PTX manual's figures of matrix fragments."""

import numpy as np

from tests.emulator.decoding import decodes
from tests.emulator.formats import to_float
from tests.emulator.memory import swizzled
from tests.emulator.races import Fault

WARPGROUP = 128  # threads
SWIZZLE_BYTES = (0, 128, 64, 32)  # by a matrix descriptor's top two bits


def _blocks(registers: np.ndarray, type: str) -> np.ndarray:
    """(warps, register, 8, k): across a warp, one register holds 8 rows of 16 bytes."""
    count = registers.shape[1]
    by_register = registers.reshape(-1, 32, count).swapaxes(1, 2).copy()
    return to_float(by_register, type).reshape(len(by_register), count, 8, -1).astype(np.float64)


def _a_matrix(registers: np.ndarray, type: str) -> np.ndarray:
    """(warps, 16, K). The blocks go down, and then across."""
    blocks = _blocks(registers, type)
    warps, count, _, k = blocks.shape
    return blocks.reshape(warps, count // 2, 16, k).swapaxes(1, 2).reshape(warps, 16, -1)


def _accumulators(d: np.ndarray) -> np.ndarray:
    """From (warps, 16, N) to (threads, N / 2): a lane has pairs of columns, in rows 8 apart."""
    warps, _, N = d.shape
    # warp, half of the rows, row, block of 8 columns, pair, column
    pieces = d.reshape(warps, 2, 8, N // 8, 4, 2)
    return pieces.transpose(0, 2, 4, 3, 1, 5).reshape(32 * warps, N // 2)


@decodes(r"mma\.sync\.aligned\.m16n8k(?:8|16)\.row\.col\.f32\.(?P<type>b?f16|tf32)\.(?P=type)\.f32")
def mma(operands, type):
    d, a, b, c = operands.texts
    read_a, read_b = operands.vector_reader(a, "b32"), operands.vector_reader(b, "b32")
    read_c, write = operands.vector_reader(c, "f32"), operands.vector_writer(d)

    def execute(cta, active):
        blocks = _blocks(read_b(cta), type)
        product = _a_matrix(read_a(cta), type) @ blocks.swapaxes(2, 3).reshape(len(blocks), -1, 8)
        write(cta, (_accumulators(product) + read_c(cta)).astype(np.float32), active)

    return execute


def _piece_addresses(descriptor: int, rows: int, transposed: bool) -> np.ndarray:
    """Of each 16 bytes in a (rows, K) operand, or in a (K, rows) one if it is `transposed`."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = SWIZZLE_BYTES[descriptor >> 62]
    if descriptor >> 49 & 7 or not width:
        raise NotImplementedError("the emulator knows only swizzled operands with no base offset")
    if transposed:
        k, byte = np.arange(16)[:, None], np.arange(0, 2 * rows, 16)
        offsets = k // 8 * stride + k % 8 * width + byte // width * leading + byte % width
    else:
        row, byte = np.arange(rows)[:, None], np.arange(0, 32, 16)
        offsets = row // 8 * stride + row % 8 * width + byte
    return swizzled(start + offsets.ravel(), width)


def _from_shared(cta, descriptors: np.ndarray, rows: int, transposed: bool, type: str):
    """(warpgroups, rows, K). The memory stays in use until `wgmma.wait_group`."""
    matrices = []
    for group, own in enumerate(descriptors.reshape(-1, WARPGROUP)):
        if (own != own[0]).any():
            raise Fault("the threads of a warpgroup give different descriptors")
        addresses = _piece_addresses(int(own[0]), rows, transposed)
        warps = np.full(len(addresses), 0b1111 << 4 * group, np.uint32)
        data, transfer = cta.shared.start_load(cta, addresses, 16, warps)
        cta.groups["wgmma"][-1].append(transfer)
        numbers = to_float(data, type)
        matrices.append(numbers.reshape(-1, rows).T if transposed else numbers.reshape(rows, -1))
    return np.stack(matrices).astype(np.float64)


@decodes(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<N>\d+)k(?:8|16)\.f32\.(?P<type>b?f16|tf32)\.(?P=type)"
)
def wgmma(operands, N, type):
    d, a, b, accumulates, *immediates = operands.texts
    scales, flags = immediates[:2], [text == "1" for text in immediates[2:]]
    assert scales == ["1", "1"]
    # A has no flag when it is in registers, and TF32 has none at all.
    a_transposed, b_transposed = [False, False, *flags][-2:]
    in_registers = isinstance(a, tuple)
    read_a = operands.vector_reader(a, "b32") if in_registers else operands.reader(a, "u64")
    read_b, keeps = operands.reader(b, "u64"), operands.reader(accumulates, "pred")
    read_d, write = operands.vector_reader(d, "f32"), operands.vector_writer(d)

    def execute(cta, active):
        right = _from_shared(cta, read_b(cta), int(N), b_transposed, type)
        if in_registers:
            left = _a_matrix(read_a(cta), type).reshape(len(right), 64, -1)
        else:
            left = _from_shared(cta, read_a(cta), 64, a_transposed, type)
        product = _accumulators((left @ right.swapaxes(1, 2)).reshape(-1, 16, int(N)))
        product += np.where(keeps(cta)[:, None], read_d(cta), 0)
        write(cta, product.astype(np.float32), active)

    return execute


@decodes(r"wgmma\.fence\.sync\.aligned")
def fence_registers(operands):
    return lambda cta, active: None  # tests/kernels/hazards.py checks registers, in the SASS
