"""Instructions from registers to registers. Approximate ones, such as ex2, are exact here."""

import functools

import numpy as np

from tests.emulator.decoding import decodes
from tests.emulator.formats import DTYPES, UNSIGNED, flush_subnormals, from_float, to_float

INTEGER = r"(?P<type>[bus](?:8|16|32|64))"
FLOAT = r"(?P<type>f64|(?:f32|b?f16)(?:x2)?)"


def _same_types(operands, function, type):
    return operands.compute(function, *[type] * (len(operands.texts) - 1))


@decodes(r"(?:mov|cvta\.param|cvta\.global)\.(?P<type>pred|[busf]\d+)")
def move(operands, type):
    """Either side may be a vector of the other's parts."""
    to, source = operands.texts
    if isinstance(to, tuple):
        read, write = operands.reader(source, type), operands.vector_writer(to)
        part = UNSIGNED[DTYPES[type].itemsize // len(to)]
        return lambda cta, active: write(cta, read(cta).view(part).reshape(-1, len(to)), active)
    if isinstance(source, tuple):
        read = operands.vector_reader(source, f"b{8 * DTYPES[type].itemsize // len(source)}")
        write = operands.writer(to)
        return lambda cta, active: write(cta, read(cta).view(DTYPES[type]).ravel(), active)
    return operands.compute(lambda value: value, type)


@decodes(r"selp\.(?P<type>[busf]\d+)")
def select(operands, type):
    return operands.compute(lambda a, b, chosen: np.where(chosen, a, b), type, type, "pred")


ON_INTEGERS = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "popc": lambda a: np.bitwise_count(a).astype(np.uint32),
}


@decodes(rf"(?P<name>{'|'.join(ON_INTEGERS)})\.{INTEGER}")
@decodes(r"(?P<name>and|or|xor|not)\.(?P<type>pred)")
def on_integers(operands, name, type):
    return _same_types(operands, ON_INTEGERS[name], type)


@decodes(r"(?P<name>min|max)\.relu\.(?P<type>s32)")
def clamped_at_zero(operands, name, type):
    return _same_types(operands, lambda a, b: np.maximum(ON_INTEGERS[name](a, b), 0), type)


@decodes(r"(?:mul|mad)\.wide\.(?P<type>[us](?:16|32))")
def wide_multiply(operands, type):
    wide = f"{type[0]}{2 * int(type[1:])}"
    types = (type, type, wide)[: len(operands.texts) - 1]
    return operands.compute(lambda a, b, c=0: a.astype(DTYPES[wide]) * b + c, *types)


@decodes(rf"mul\.hi\.{INTEGER}")
def high_multiply(operands, type):
    def high_half(a, b):
        return (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)

    return _same_types(operands, high_half, type)


@decodes(rf"sh(?P<side>[lr])\.{INTEGER}")
def shift(operands, side, type):
    """In numpy as in PTX, a shift by the whole width or more leaves only zeros, or the sign."""
    function = np.left_shift if side == "l" else np.right_shift
    return operands.compute(
        lambda a, n: function(a, np.minimum(n, 64).astype(a.dtype)), type, "u32"
    )


@decodes(r"shf\.(?P<side>[lr])\.(?P<mode>wrap|clamp)\.b32")
def funnel_shift(operands, side, mode):
    def shifted(low, high, count):
        count = (count & 31 if mode == "wrap" else np.minimum(count, 32)).astype(np.uint64)
        both = high.astype(np.uint64) << 32 | low
        return (both << count >> 32 if side == "l" else both >> count).astype(np.uint32)

    return _same_types(operands, shifted, "b32")


@decodes(r"bfe\.(?P<type>[us](?:32|64))")
def extract_bits(operands, type):
    def extracted(a, start, length):
        width, start = 8 * a.itemsize, start.astype(a.dtype)
        length = np.minimum(length.astype(a.dtype), width - start)
        return a << width - start - length >> width - length

    return operands.compute(extracted, type, "u32", "u32")


@decodes(r"bfi\.(?P<type>b32|b64)")
def insert_bits(operands, type):
    def inserted(bits, into, start, length):
        mask = (np.ones_like(bits) << length) - 1 << start
        return into & ~mask | bits << start & mask

    return operands.compute(inserted, type, type, "u32", "u32")


@decodes(r"prmt\.b32")
def permute_bytes(operands):
    def permuted(a, b, selector):
        nibbles = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
        eight = np.stack([a, b], 1).view(np.uint8)
        chosen = np.take_along_axis(eight, (nibbles & 7).astype(int), 1)
        signs = (chosen.view(np.int8) >> 7).view(np.uint8)
        return np.where(nibbles & 8, signs, chosen).view(np.uint32).ravel()

    return _same_types(operands, permuted, "b32")


@decodes(r"lop3\.b32")
def truth_table(operands):
    def looked_up(a, b, c, table):
        result = np.zeros_like(a)
        for row in range(8):
            if table[0] >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return _same_types(operands, looked_up, "b32")


ON_FLOATS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "min": lambda *values: functools.reduce(np.fmin, values),  # these two drop a NaN
    "max": lambda *values: functools.reduce(np.fmax, values),
    "min.NaN": lambda *values: functools.reduce(np.minimum, values),
    "max.NaN": lambda *values: functools.reduce(np.maximum, values),
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a.astype(np.float64)),
}


@decodes(rf"(?P<name>{'|'.join(ON_FLOATS)})(?:\.rn|\.approx|\.full)?(?P<ftz>\.ftz)?\.{FLOAT}")
def on_floats(operands, name, ftz, type):
    flush = flush_subnormals if ftz else lambda numbers: numbers

    def result(*values):
        numbers = ON_FLOATS[name](*[flush(to_float(value, type)) for value in values])
        return from_float(flush(numbers), type)

    return _same_types(operands, result, type)


@decodes(r"(?P<name>add|sub|fma)(?:\.rn)?\.f32\.(?P<narrow>b?f16)")
def mixed_precision(operands, name, narrow):
    """The last operand and the result are float32, and the others have 16 bits."""
    types = [*[narrow] * (len(operands.texts) - 2), "f32"]

    def result(*values):
        return ON_FLOATS[name](*map(to_float, values, types)).astype(np.float32)

    return operands.compute(result, *types)


COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@decodes(rf"setp\.(?P<name>{'|'.join(COMPARISONS)})\.{INTEGER}")
def compare_integers(operands, name, type):
    return operands.compute(COMPARISONS[name], type, type)


@decodes(rf"setp\.(?P<name>(?:{'|'.join(COMPARISONS)})u?|nan|num)\.(?P<type>f32|f64|b?f16)")
def compare_floats(operands, name, type):
    """A NaN makes a comparison false, or true if its name ends in "u"."""

    def compared(a, b):
        a, b = to_float(a, type), to_float(b, type)
        unordered = np.isnan(a) | np.isnan(b)
        if name in ("nan", "num"):
            return unordered == (name == "nan")
        return np.where(unordered, name.endswith("u"), COMPARISONS[name[:2]](a, b))

    return operands.compute(compared, type, type)


@decodes(rf"cvt\.(?P<to>[us]\d+)\.{INTEGER}")
def convert_integer(operands, to, type):
    return operands.compute(lambda value: value.astype(DTYPES[to]), type)


@decodes(r"cvt(?:\.rn)?\.(?P<to>f32|f64|b?f16)\.(?P<type>[usf]\d+|bf16)")
def convert_to_float(operands, to, type):
    return operands.compute(lambda value: from_float(to_float(value, type), to), type)


@decodes(r"cvt\.rn\.(?P<to>b?f16x2)\.f32")
def convert_to_pair(operands, to):
    def packed(high, low):
        return from_float(np.stack([low, high], 1).ravel(), to)

    return operands.compute(packed, "f32", "f32")
