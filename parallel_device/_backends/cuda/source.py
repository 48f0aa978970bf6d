"""A kernel as the source of a CuPy elementwise kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._compiler.kernel import Access, Kernel, Node, is_primitive
from ..._ops.terms import ARGUMENTS, INFINITY, ONE, ZERO, Term, exact
from ..._program.program import Path
from ..._program.types import DType, Function


class KernelSource(NamedTuple):
    inputs: str
    outputs: str
    """One for each of the kernel's `stores`."""
    body: str
    parameters: list[tuple[int, Path, DType]]
    """For each input: its register, the views through which that is seen, and the dtype that it is passed as."""


_C_TYPES = {
    **{"b1": "bool", "f4": "float", "f8": "double", "i1": "signed char", "i2": "short", "i4": "int", "i8": "long long"},
    **{"u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned int", "u8": "unsigned long long"},
}
_CONSTANTS = {ZERO: "0", ONE: "1", INFINITY: "(1.0 / 0.0)"}
_ARITHMETIC = {"add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}", "negate": "-{}"}
_OPERATORS = {
    **_ARITHMETIC,
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}", "select": "{} ? {} : {}"},
    **{"equal": "{} == {}", "less": "{} < {}", "less_equal": "{} <= {}"},
}
_MATH: dict[Function, str] = {
    np.power: "pow",
    **{getattr(np, name): name for name in "cbrt exp exp2 expm1 log log2 log10 log1p hypot".split()},
    **{getattr(np, name): name for name in "sin cos tan sinh cosh tanh".split()},
    **{getattr(np, "arc" + name): "a" + name for name in "sin cos tan tan2 sinh cosh tanh".split()},
}
"""The functions that have no formula, since their last bit varies. CuPy calls these for them too."""


def _c_type(dtype: DType) -> str:
    return _C_TYPES[dtype.str[1:]]


def _spell(term: Term, args: Sequence[str], dtype: DType) -> tuple[str, bool]:
    """A C expression, and whether it is a boolean, for a map whose last argument has `dtype`."""
    if term in ARGUMENTS:
        return args[ARGUMENTS.index(term)], dtype.kind == "b"
    if term in _CONSTANTS:
        return f"(({_c_type(dtype)}){_CONSTANTS[term]})", dtype.kind == "b"
    name, (values, booleans) = term.primitive, zip(*[_spell(each, args, dtype) for each in term.args])
    if name not in _OPERATORS:
        return f"{name}({', '.join(values)})", False
    if name in _ARITHMETIC and dtype.kind in "iu":  # Only unsigned arithmetic wraps around in C.
        unsigned = "unsigned long long" if dtype.itemsize == 8 else "unsigned int"
        return f"(({_c_type(dtype)})({_ARITHMETIC[name].format(*[f'({unsigned}){each}' for each in values])}))", False
    template = "!{}" if name == "not" and booleans[0] else _OPERATORS[name]
    return f"({template.format(*values)})", name in ("equal", "less", "less_equal") or booleans[-1]


def _term_of(node: Node) -> Term | None:
    if node.function in _MATH and node.loop[-1].kind == "f":
        return exact(_MATH[node.function], *ARGUMENTS[: len(node.args)])
    return node.term


def source_of(kernel: Kernel) -> KernelSource | None:
    """The source of a kernel of maps, or `None` if it has one that is not covered."""
    parameters: dict[tuple[int, Path, DType], int] = {}
    lines = []
    for position, node in enumerate(kernel.nodes):
        if (term := _term_of(node)) is None or not is_primitive(node.dtype):
            return None
        args = []
        for arg, wanted in zip(node.args, node.loop):
            dtype = kernel.dtype_of(arg)
            dtype = wanted if isinstance(dtype, type) else dtype  # A Python number has no dtype until it meets one.
            if not is_primitive(wanted) or not is_primitive(dtype) or (dtype.kind == "f" and wanted.kind in "iu"):
                return None  # A float that does not fit an integer is undefined in C.
            name = f"t{arg}"
            if arg < 0:
                load = kernel.loads[~arg]
                key = load.register, load.path if isinstance(load, Access) else (), dtype
                name = f"a{parameters.setdefault(key, len(parameters))}"
            args.append(f"(({_c_type(wanted)}){name})")
        kind = _c_type(node.dtype)
        lines.append(f"const {kind} t{position} = ({kind}){_spell(term, args, node.loop[-2])[0]};")
    lines += [f"r{node} = t{node};" for node, _ in kernel.outputs]
    inputs = ", ".join(f"{dtype.name} a{number}" for (_, _, dtype), number in parameters.items())
    outputs = ", ".join(f"{access.dtype.name} r{node}" for node, access in kernel.outputs)
    return KernelSource(inputs, outputs, "\n".join(lines), list(parameters))
