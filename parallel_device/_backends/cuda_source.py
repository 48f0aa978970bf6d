"""A plan as the source of a CuPy elementwise kernel."""

from typing import Any, NamedTuple

import numpy as np

from .._compiler.codegen import loop_dtypes
from .._compiler.plan import Node, Plan
from .._ops.call import Cast
from .._program.types import DType


class KernelSource(NamedTuple):
    inputs: str
    outputs: str
    body: str
    parameters: list[tuple[int, DType]]
    """The register behind each input, and the dtype that it is passed as."""


_C_TYPES = {
    **{"b1": "bool", "f4": "float", "f8": "double", "i1": "signed char", "i2": "short", "i4": "int", "i8": "long long"},
    **{"u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned int", "u8": "unsigned long long"},
}
_EXACT: dict[Any, str] = {
    **{np.add: "{0} + {1}", np.subtract: "{0} - {1}", np.multiply: "{0} * {1}", np.divide: "{0} / {1}"},
    **{np.negative: "-{0}", np.positive: "{0}", np.square: "{0} * {0}", np.reciprocal: "1 / {0}"},
    **{np.equal: "{0} == {1}", np.not_equal: "{0} != {1}", np.less: "{0} < {1}", np.less_equal: "{0} <= {1}"},
    **{np.greater: "{0} > {1}", np.greater_equal: "{0} >= {1}", np.where: "{0} ? {1} : {2}", Cast: "{0}"},
    **{np.bitwise_and: "{0} & {1}", np.bitwise_or: "{0} | {1}", np.bitwise_xor: "{0} ^ {1}"},
    **{np.logical_and: "{0} && {1}", np.logical_or: "{0} || {1}", np.logical_xor: "{0} != {1}", np.logical_not: "!{0}"},
    np.maximum: "{0} > {1} || {0} != {0} ? {0} : {1}",
    np.minimum: "{0} < {1} || {0} != {0} ? {0} : {1}",
}
_MATH = {
    np.absolute: "fabs",
    np.power: "pow",
    **{getattr(np, name): name for name in "sqrt cbrt exp exp2 expm1 log log2 log10 log1p hypot fabs".split()},
    **{getattr(np, name): name for name in "sin cos tan sinh cosh tanh floor ceil trunc rint copysign".split()},
    **{getattr(np, "arc" + name): "a" + name for name in "sin cos tan tan2 sinh cosh tanh".split()},
}


def _c_type(dtype: DType) -> str:
    return _C_TYPES[dtype.str[1:]]


def _expression(plan: Plan, node: Node) -> tuple[str, tuple[DType, ...]] | None:
    """A node's C expression, and the dtype that NumPy would convert each argument to."""
    kinds = [plan.type_of(arg) for arg in node.args]
    if node.function in _MATH:
        if node.dtype.char not in "fd" or any(np.dtype(kind).str[1:] not in _C_TYPES for kind in kinds):
            return None
        return f"{_MATH[node.function]}({', '.join(['{0}', '{1}'][: len(kinds)])})", (node.dtype,) * len(kinds)
    template = _EXACT.get(Cast if isinstance(node.function, Cast) else node.function)
    loop = loop_dtypes(node, kinds) if template else None
    return None if template is None or loop is None else (template, loop)


def source_of(plan: Plan) -> KernelSource | None:
    """The kernel, or `None` if the plan has a call that is not covered."""
    parameters: dict[tuple[int, DType], int] = {}
    lines = []
    for position, node in enumerate(plan.nodes):
        if (found := _expression(plan, node)) is None:
            return None
        args = []
        for arg, wanted in zip(node.args, found[1]):
            name = f"t{arg}"
            if arg < 0:  # A Python number has no dtype until it meets one.
                kind = plan.type_of(arg)
                name = (
                    f"a{parameters.setdefault((arg, kind if isinstance(kind, np.dtype) else wanted), len(parameters))}"
                )
            args.append(f"(({_c_type(wanted)}){name})")
        lines.append(f"const {_c_type(node.dtype)} t{position} = ({_c_type(node.dtype)})({found[0].format(*args)});")
    lines += [f"r{node} = t{node};" for node in plan.kept]
    inputs = ", ".join(f"{dtype.name} a{number}" for (_, dtype), number in parameters.items())
    outputs = ", ".join(f"{plan.nodes[node].dtype.name} r{node}" for node in plan.kept)
    return KernelSource(inputs, outputs, "\n".join(lines), list(parameters))
