"""Trees: nested dicts, tuples and lists."""

from collections.abc import Callable
from typing import Any

import optree


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves and the structure. `None` is part of the structure."""
    try:
        return optree.tree_flatten(tree, is_leaf)
    except RecursionError:
        raise ValueError(
            f"A tree can be at most {optree.MAX_RECURSION_DEPTH} levels deep, and this one is deeper or contains "
            "itself. Flatten it first."
        ) from None


def is_number_list(node: Any) -> bool:
    """Whether it is a list of Python numbers, or of such lists, which placement takes as one array."""
    pending, seen = [node], set()
    while pending:
        if type(node := pending.pop()) is not list:
            return False
        if id(node) not in seen:
            seen.add(id(node))
            pending += [item for item in node if not isinstance(item, int | float | complex)]
    return True
