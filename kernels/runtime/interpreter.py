"""Repairs that make Triton's interpreter compute what a GPU computes.

The interpreter holds bfloat16 as raw 16-bit integers. It multiplies those integers in `tl.dot`,
and truncates when it narrows to them, where hardware rounds to nearest even. It also gives a
comparison its operands' type, which makes a broadcast scalar condition useless as a mask.
In Triton 3.6 its `minimum` and `maximum` keep a NaN, which hardware drops.

The repairs hold only while one of our kernels runs. Other kernels meet the interpreter as it is.
"""

import dataclasses
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from nlm.kernels.runtime.schedule import Patch, cooperative_patches

Handle = Any  # interpreter.TensorHandle: an array in `.data`, its Triton type in `.dtype`


def _widen(value: Handle) -> Handle:
    if value.dtype.scalar == tl.bfloat16:
        data = (value.data.astype(np.uint32) << 16).view(np.float32)
    else:
        data = value.data.astype(np.float32, copy=False)
    return interpreter.TensorHandle(data, tl.float32)


def _round_to_bfloat16(value: Handle) -> Handle:
    rounded = torch.from_numpy(np.array(value.data)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _corrections() -> list[Patch]:
    builder = interpreter.InterpreterBuilder
    plain_cast, plain_binary = builder.cast_impl, builder.binary_op
    plain_patch = interpreter._patch_lang_tensor

    def cast(self: Any, value: Handle, to: Any) -> Handle:
        if to.scalar == tl.bfloat16:
            return _round_to_bfloat16(_widen(value))
        return plain_cast(self, _widen(value) if value.dtype.scalar == tl.bfloat16 else value, to)

    def dot(self: Any, a: Handle, b: Handle, total: Handle, *_: Any) -> Handle:
        # In float32, BLAS rounds a row according to its place in the tile. Hardware does not.
        product = np.matmul(_widen(a).data, _widen(b).data, dtype=np.float64)
        return interpreter.TensorHandle(product.astype(np.float32) + total.data, tl.float32)

    def binary(self: Any, *args: Any) -> Handle:
        result = plain_binary(self, *args)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    def patch_tensor(tensor: Any, scope: Any) -> None:
        # Triton 3.6 takes int() of a one-element array for a loop bound, which numpy 2.4 refuses.
        plain_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return [
        (builder, "cast_impl", cast),
        (builder, "create_dot", dot),
        (builder, "binary_op", binary),
        (builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin)),
        (builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax)),
        (interpreter, "_patch_lang_tensor", patch_tensor),
    ]


def _shortcuts() -> list[Patch]:
    """Skip work that changes no result, and is most of the interpreter's time."""
    plain_patch, plain_block = interpreter._patch_lang, tl.block_type.__init__
    block_types: dict[tuple[object, ...], dict[str, object]] = {}

    def patch_language(function: Any) -> Any:
        # Triton patches its whole language again at each call of a device function. Once for each
        # module in a launch has the same effect.
        if function.__module__ in _patched_modules:
            return None
        _patched_modules.add(function.__module__)
        return plain_patch(function)

    def block_type(self: Any, element: Any, shape: Any) -> None:
        key = (element.name, *map(int, shape))
        if key not in block_types:
            plain_block(self, element, shape)
            block_types[key] = dict(vars(self))
        vars(self).update(block_types[key])

    plain_dtype = functools.cache(interpreter._get_np_dtype)

    def numpy_dtype(kind: Any) -> Any:
        return plain_dtype(tl.uint64 if kind.scalar.is_ptr() else kind.scalar)

    # Each 32-bit sum is done again in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    return [
        (interpreter, "_patch_lang", patch_language),
        (interpreter, "_get_np_dtype", numpy_dtype),
        (tl.block_type, "__init__", block_type),
        (builder, "options", options),
    ]


_patched_modules: set[str] = set()  # in this launch
_patches = [*_corrections(), *_shortcuts(), *cooperative_patches()]
_one_launch = threading.Lock()  # the interpreter's state is global


@contextmanager
def repaired() -> Iterator[None]:
    """For the length of one launch."""
    # Hardware makes infinities and NaNs silently, and kernels rely on that in masked lanes.
    with _one_launch, np.errstate(all="ignore"):
        _patched_modules.clear()
        plain = [(owner, name, getattr(owner, name)) for owner, name, _ in _patches]
        try:
            for patch in _patches:
                setattr(*patch)
            yield
        finally:
            for patch in plain:
                setattr(*patch)
