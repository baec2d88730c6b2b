"""Repairs that make Triton's interpreter compute what a GPU computes.

The interpreter holds bfloat16 as raw 16-bit integers. It multiplies those integers in `tl.dot`,
and truncates when it narrows to them, where hardware rounds to nearest even.
"""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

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


def repair() -> None:
    builder = interpreter.InterpreterBuilder
    plain_cast, plain_dot = builder.cast_impl, builder.create_dot
    plain_patch, plain_call = interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__
    plain_patch_language = interpreter._patch_lang
    patched: set[str] = set()

    def cast(self: Any, value: Handle, to: Any) -> Handle:
        if to.scalar == tl.bfloat16:
            return _round_to_bfloat16(_widen(value))
        return plain_cast(self, _widen(value) if value.dtype.scalar == tl.bfloat16 else value, to)

    def dot(self: Any, a: Handle, b: Handle, *rest: Any) -> Handle:
        if a.dtype.scalar in (tl.bfloat16, tl.float16):
            a, b = _widen(a), _widen(b)
        return plain_dot(self, a, b, *rest)

    def patch_tensor(tensor: Any, scope: Any) -> None:
        # Triton 3.6 takes int() of a one-element array for a loop bound, which numpy 2.4 refuses.
        plain_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_language(function: Any) -> Any:
        # Triton patches its whole language again at each call of a device function, which is most
        # of the interpreter's time. Once for each module in a launch has the same effect.
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return plain_patch_language(function)

    def call(self: Any, *args: Any, **kwargs: Any) -> None:
        patched.clear()
        # Hardware makes infinities and NaNs silently, and kernels rely on that in masked lanes.
        with np.errstate(all="ignore"):
            plain_call(self, *args, **kwargs)

    builder.cast_impl, builder.create_dot = cast, dot
    interpreter._patch_lang = patch_language
    interpreter._patch_lang_tensor, interpreter.GridExecutor.__call__ = patch_tensor, call
