"""What nlm does for tools that take a model out of Python."""

import sys
from typing import Any

import torch

REVERT = "nlm.revert(model) gives back plain PyTorch, where that has an equal"


def is_exporting() -> bool:
    """Whether `torch.export`, `jit.trace` or ONNX export is at work. Theirs run without nlm."""
    if torch.compiler.is_dynamo_compiling():
        import nlm.functional.while_tracing as while_tracing

        return while_tracing.is_exporting()
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _in_onnx_export() -> bool:
    onnx: Any = sys.modules.get("torch.onnx")
    return onnx is not None and onnx.is_in_onnx_export()


def would_fix(length: int) -> bool:
    """Whether `torch.export` was asked to leave a length free, which torch.nn's layers refuse."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if torch.jit.is_tracing() or has_static_value(length):
        return False
    return torch.compiler.is_dynamo_compiling() or not _in_onnx_export()


def refuse_onnx(name: str) -> None:
    if _in_onnx_export():
        raise RuntimeError(f"ONNX has no op for nlm.{name} with these options; {REVERT}")


class NotScriptable:
    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(f"torch.jit.script cannot take nlm's {type(self).__name__}; {REVERT}")
