"""PTX's types as numpy arrays. bfloat16, which numpy lacks, is held as its bits."""

import numpy as np

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
DTYPES = {
    f"{kind}{8 * size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size}")
    for kind in "bus"
    for size in UNSIGNED
}
DTYPES |= {f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)}
DTYPES |= {"bf16": UNSIGNED[2], "bf16x2": UNSIGNED[4], "f16x2": UNSIGNED[4], "f32x2": UNSIGNED[8]}
DTYPES |= {"pred": np.dtype(bool)}


def to_float(values: np.ndarray, type: str) -> np.ndarray:
    """The numbers in `values`, in at least float32. A packed register gives two."""
    type = type.removesuffix("x2")
    if type == "bf16":
        return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if type == "tf32":  # tensor cores ignore the last 13 bits
        return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    values = values.view(DTYPES[type])
    return values.astype(np.float32) if type == "f16" else values


def from_float(numbers: np.ndarray, type: str) -> np.ndarray:
    """Round to nearest even, and pack neighbours if `type` is a pair."""
    if type.startswith("bf16"):
        bits = numbers.astype(np.float32).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        values = np.where(np.isnan(numbers), 0x7FFF, rounded).astype(np.uint16)
    else:
        values = numbers.astype(DTYPES[type.removesuffix("x2")], copy=False)
    return values.view(DTYPES[type])


def flush_subnormals(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.abs(numbers) < np.finfo(np.float32).tiny, numbers * 0, numbers)
