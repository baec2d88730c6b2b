"""A call's arguments, through their tuples, lists and dicts. PyTorch's pytree module is private."""

from collections.abc import Callable
from typing import Any


def tree_leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, (tuple, list, dict)):
        return [tree]
    children = tree.values() if isinstance(tree, dict) else tree
    return [leaf for child in children for leaf in tree_leaves(child)]


def tree_map_only(kind: type, function: Callable, tree: Any) -> Any:
    """A sequence of any class, such as a named tuple, comes back as a plain one."""
    if isinstance(tree, dict):
        return {key: tree_map_only(kind, function, child) for key, child in tree.items()}
    if isinstance(tree, (tuple, list)):
        children = [tree_map_only(kind, function, child) for child in tree]
        return tuple(children) if isinstance(tree, tuple) else children
    return function(tree) if isinstance(tree, kind) else tree
