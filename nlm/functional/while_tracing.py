"""Functions that `torch.compile` runs as it traces, and leaves out of its graph.

Marking them loads the compiler, so this module is imported only from code that is being traced.
"""

from collections.abc import Callable

import torch

from nlm import torch_private


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Older compilers trace `torch.compiler.is_exporting()` as true in `torch.compile` too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    return torch_private.may_break_graph()


@torch.compiler.assume_constant_result
def call(function: Callable[..., None], *constants: object) -> None:
    function(*constants)
