"""Pytrees: nested dicts, tuples and lists."""

import itertools
from collections.abc import Callable
from typing import Any

import optree

_NUMBERS = (int, float, complex)
PARTS = "parallel_device"
"""The namespace in which a split `Array` is a node, whose one leaf is the tensor of its parts."""


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool] | None = None, namespace: str = ""
) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves and the structure of a pytree. `None` is part of the structure, not a leaf."""
    try:
        return optree.tree_flatten(tree, is_leaf, namespace=namespace)
    except RecursionError:
        raise _too_deep() from None


def _too_deep() -> ValueError:
    return ValueError(
        f"A tree can be at most {optree.MAX_RECURSION_DEPTH} levels deep, and this one is deeper or contains itself. "
        "Flatten it first."
    )


def is_number_list(node: Any) -> bool:
    """Whether `node` is a list of Python numbers, or of such lists, which placement treats as one array."""
    if type(node) is not list:
        return False
    level = [node]
    # NumPy would follow a list that contains itself twice until memory runs out.
    for _ in range(optree.MAX_RECURSION_DEPTH):
        inner = {}
        for item in itertools.chain.from_iterable(level):
            if type(item) is list:
                inner[id(item)] = item
            elif not isinstance(item, _NUMBERS):
                return False
        if not inner:
            return True
        level = list(inner.values())
    raise _too_deep()
