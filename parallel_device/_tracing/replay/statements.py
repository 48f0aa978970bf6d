"""Python source for a node on small NumPy arrays: the cheapest call that gives the same bits and warnings.

The source holds only generated names. Every constant and function is an entry in the namespace that it runs in.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._ir.metadata import TensorSpec
from ..._ir.program import Instruction, Path, View
from ..._ir.template import Operand, fill, leaves_of
from ..._ir.types import Args, DType, Function, Kwargs
from ..._ops.callables import Cast, Method, as_component, identity, scalar_power
from ..._ops.record import Kind, functions_of, op_of

_SIGNS: dict[Function, str] = dict(
    zip(
        functions_of(
            "add subtract multiply divide floor_divide remainder left_shift right_shift bitwise_and bitwise_or "
            "bitwise_xor less less_equal greater greater_equal equal not_equal"
        ),
        "+ - * / // % << >> & | ^ < <= > >= == !=".split(),
        strict=True,
    )
) | {scalar_power: "**"}
_ON_ONE_FLOAT: dict[Function, str] = {np.negative: "-", np.absolute: "abs"}
_METHODS: dict[Function, int] = {
    **dict.fromkeys([np.mean, np.var, np.std, np.argmin, np.argmax, np.cumsum, np.cumprod, np.argsort], 1),
    **{np.dot: 2, np.clip: 3},
}
"""Functions that, given this many positional arguments, only forward to the array's method."""
_SEARCHES: dict[Function | None, tuple[str, str]] = {
    np.maximum: ("argmax", "biuf"),
    np.minimum: ("argmin", "biuf"),
    np.logical_or: ("argmax", "b"),
    np.logical_and: ("argmin", "b"),
}
"""Reductions that return one of their elements: the method that finds it, and the dtype kinds that it works for."""
_KEYWORD_OUT = (np.maximum, np.minimum)
"""NumPy deprecates a third positional argument for these."""
_COPY = Method("copy")
_NUMBERS = (int, float, complex)
_EXACT_INTEGERS = 2**53
_LONGEST_SEARCH = 2**10


class Argument(NamedTuple):
    """An operand or result in generated source: a variable, and views of it."""

    variable: str
    path: Path = ()
    spec: TensorSpec | None = None
    """The spec of the operand after its views."""
    constant: Any = None
    is_spare: bool = False
    """True if nothing else can see the operand's memory, or will read it."""

    @property
    def dtype(self) -> DType | type | None:
        """The operand's dtype, or the type of a Python number, which takes the dtype that it meets."""
        if self.constant is not None:
            return type(self.constant) if type(self.constant) in _NUMBERS else np.asarray(self.constant).dtype
        return self.spec.dtype if self.spec else None

    @property
    def is_scalar(self) -> bool:
        return self.constant is not None or (self.spec is not None and all(meta.scalar for meta in self.spec.metas))

    @property
    def is_array(self) -> bool:
        return self.spec is not None and not self.spec.scalar

    def is_scalar_of(self, kinds: str) -> bool:
        return self.is_scalar and np.dtype(self.dtype).kind in kinds


def _is_numpys(function: Function) -> bool:
    return isinstance(function, np.ufunc) and function.nout == 1 and getattr(np, function.__name__, None) is function


def _is_elementwise(function: Function) -> bool:
    return _is_numpys(function) and op_of(function).kind is Kind.ELEMENTWISE


def _spare(ufunc: Function, arguments: Sequence[Argument], result: Argument) -> str | None:
    """The variable of an operand that can take the result, if the ufunc is exact and so has the same bits in place."""
    spec = result.spec
    if spec is None or not spec.row_major or spec.dtype.kind not in "biuf" or not op_of(ufunc).formula:
        return None
    if any(argument.path and argument.is_spare for argument in arguments) or any(
        math.prod(shape) < 2 for shape in spec.shapes
    ):
        return None
    return next((argument.variable for argument in arguments if argument.is_spare and argument.spec is spec), None)


def is_sure_view(path: Path) -> bool:
    """Whether the views in `path` share memory with their base in any layout."""
    return all(view.function in (operator.getitem, np.transpose) for view in path)


def is_fresh(instruction: Instruction) -> bool:
    """Whether an instruction is sure to give a NumPy array or scalar that shares no memory with its operands."""
    function = instruction.function
    if _is_numpys(function) or isinstance(function, Cast) or op_of(function).reducer:
        return True
    return function in _METHODS or function in (np.where, np.copy, np.concatenate, _COPY, scalar_power)


def _convert_constants(ufunc: np.ufunc, arguments: Sequence[Argument]) -> list[Any]:
    """Each constant as the 0-d array that NumPy makes of it. `None` for other operands, or if that warns or raises."""
    dtypes = [argument.dtype for argument in arguments]
    arrays: list[Any] = [None] * len(arguments)
    if all(argument.constant is None for argument in arguments) or any(dtype is None for dtype in dtypes):
        return arrays
    try:
        loop = ufunc.resolve_dtypes((*dtypes, None))
        with np.errstate(all="raise"):
            for place, (argument, dtype) in enumerate(zip(arguments, loop)):
                constant = argument.constant
                if constant is not None and dtype.kind in "biufc" and not abs(constant) > _EXACT_INTEGERS:
                    arrays[place] = np.array(constant, dtype if isinstance(argument.dtype, type) else None)
        after = [dtype if array is None else array.dtype for dtype, array in zip(dtypes, arrays)]
        is_same = loop[0].kind != "b" and ufunc.resolve_dtypes((*after, None)) == loop
    except (ArithmeticError, TypeError, ValueError):
        is_same = False
    return arrays if is_same else [None] * len(arguments)


class StatementWriter:
    """Generates statements for the slot at one index, and the namespace that they run in."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.namespace: dict[str, Any] = {"__name__": __name__}
        self._names: dict[int, str] = {}
        self.holders: dict[DType, str] = {}
        """The variables that the source expects to be scratch 0-d arrays, by dtype."""

    def name(self, value: object) -> str:
        """The name of an object in generated source. The object is added to the namespace."""
        name = self._names.setdefault(id(value), f"k{len(self._names)}")
        self.namespace[name] = value
        return name

    def _view_source(self, source: str, view: View) -> str:
        args, kwargs = fill((view.args, view.kwargs), (), self._index) if view.varies else (view.args, view.kwargs)
        if view.function is operator.getitem:
            key = args[0]
            is_single = type(key) is tuple and len(key) == 1 and type(key[0]) in (int, slice)
            return f"{source}[{self.name(key[0] if is_single else key)}]"
        if view.function in (np.reshape, np.transpose) and len(args) <= 1 and not kwargs:
            return f"{source}.{view.function.__name__}({', '.join(map(self.name, args))})"
        return f"{self.name(view.function)}({', '.join([source, *self._arguments(args, kwargs, ())])})"

    def operand(self, argument: Argument) -> str:
        source = argument.variable
        for view in argument.path:
            source = self._view_source(source, view)
        return source

    def _template_source(self, template: Any, sources: Sequence[str]) -> str:
        if type(template) is Operand:
            return sources[template.position]
        if Operand not in map(type, leaves_of(template)):
            return self.name(fill(template, (), self._index))
        if type(template) in (tuple, list):
            items = "".join([f"{self._template_source(item, sources)}, " for item in template])
            return f"({items})" if type(template) is tuple else f"[{items}]"
        return f"{self.name(fill)}({self.name(template)}, [{', '.join(sources)}], {self._index})"

    def _arguments(self, args: Args, kwargs: Kwargs, sources: Sequence[str]) -> list[str]:
        named = [f"{name}={self._template_source(value, sources)}" for name, value in kwargs.items()]
        return [*[self._template_source(arg, sources) for arg in args], *named]

    def _on_scalars(self, function: Function, arguments: Sequence[Argument]) -> str | None:
        """An op on scalars as a Python operator, which takes a tenth of the ufunc's time, or `None`."""
        sources = list(map(self.operand, arguments))
        if function in _SIGNS and all(argument.is_scalar_of("biuf") for argument in arguments):
            return f"{sources[0]} {_SIGNS[function]} {sources[1]}"
        if function in _ON_ONE_FLOAT and arguments[0].is_scalar_of("f"):
            return f"{_ON_ONE_FLOAT[function]}({sources[0]})"
        return None

    def _elementwise(self, ufunc: Any, arguments: Sequence[Argument], out: str | None, result: str = "") -> str:
        """Statements that call an elementwise ufunc with no options."""
        before, sources = "", list(map(self.operand, arguments))
        is_binary_on_array = len(arguments) == 2 and any(each.is_array for each in arguments)
        for place, (argument, array) in enumerate(zip(arguments, _convert_constants(ufunc, arguments))):
            if array is not None:
                sources[place] = self.name(array)
            elif argument.spec and argument.is_scalar_of("biufc") and is_binary_on_array:
                # Filling a 0-d array costs less than having NumPy make one.
                holder = self.holders.setdefault(argument.spec.dtype, f"z{len(self.holders)}")
                before, sources[place] = f"{holder}[()] = {sources[place]}; ", holder
        if out is not None:
            sources.append(f"out={out}" if ufunc in _KEYWORD_OUT else out)
        return f"{before}{result and f'{result} = '}{self.name(ufunc)}({', '.join(sources)})"

    def assignment(self, instruction: Instruction, arguments: Sequence[Argument], result: Argument) -> str | None:
        """The source for a node with one result, or `None` if the slot has to apply it."""
        function, args = instruction.function, instruction.args
        if not instruction.is_data or instruction.results is not None:
            return None
        given = [arguments[arg.position] for arg in args if type(arg) is Operand]
        is_plain = 0 < len(given) == len(args) and not instruction.kwargs
        is_operator = instruction.on_scalars is not None or any(argument.is_scalar_of("f") for argument in given)
        expression = (
            self._on_scalars(function, given) if is_plain and (is_operator or function is scalar_power) else None
        )
        if instruction.on_scalars is not None and not expression:
            return None
        if is_plain and not expression and _is_elementwise(function):
            return self._elementwise(function, given, _spare(function, given, result), result.variable)
        expression = expression or self._expression(instruction, arguments)
        if expression and (searched := self._as_search(instruction, given, result, expression)):
            return searched
        return expression and f"{result.variable} = {expression}"

    def _as_search(
        self, instruction: Instruction, given: Sequence[Argument], result: Argument, reduction: str
    ) -> str | None:
        """The source for a full reduction as a search, which starts in a quarter of the time, or `None`."""
        method, kinds = _SEARCHES.get(op_of(instruction.function).reducer, ("", ""))
        is_plain = len(given) == len(instruction.args) == 1 and instruction.kwargs.keys() <= {"axis", "keepdims"}
        if not (is_plain and result.is_scalar and (spec := given[0].spec) and spec.dtype.kind in kinds):
            return None
        if not (given[0].is_array and all(map(math.prod, spec.shapes)) and spec.size <= _LONGEST_SEARCH):
            return None
        flat, found = self.operand(given[0]) + ".ravel()" * any(len(each) != 1 for each in spec.shapes), result.variable
        search = f"view = {flat}; {found} = view[view.{method}()]; del view"
        # Only the reduction knows which zero or NaN it picks.
        return f"{search}; {found} = {found} if abs({found}) > 0 else {reduction}" if spec.dtype.kind == "f" else search

    def _expression(self, instruction: Instruction, arguments: Sequence[Argument]) -> str | None:
        function, args, kwargs = instruction.function, instruction.args, instruction.kwargs
        op, given = op_of(function), [arguments[arg.position] for arg in args if type(arg) is Operand]
        sources = list(map(self.operand, arguments))
        if function is identity and given and given[0].is_scalar_of("biufc"):
            return self.operand(given[0])
        written = self._arguments(args, kwargs, sources)
        if args and type(args[0]) is Operand and given[0].is_array:
            if op.reducer and len(args) == 1 and kwargs.keys() <= {"axis", "keepdims"}:
                dtype = np.dtype(bool) if function in (np.any, np.all) else None
                options = (kwargs.get("axis"), dtype, None, kwargs.get("keepdims", False))
                return f"{self.name(op.reducer.reduce)}({', '.join(self._arguments((args[0], *options), {}, sources))})"
            if function == _COPY or (_METHODS.get(function) == len(args) and kwargs.keys() <= {"axis", "keepdims"}):
                return f"{written[0]}.{function.__name__}({', '.join(written[1:])})"
            if isinstance(function, Cast):
                return f"{written[0]}.astype({self.name(function.dtype)})"
            if function is operator.getitem:
                return f"{self.name(as_component)}({written[0]}[{written[1]}])"
        if op.infer is None:
            return None
        call = f"{self.name(function)}({', '.join(written)})"
        return call if is_fresh(instruction) else f"{self.name(as_component)}({call})"

    def statement(self, instruction: Instruction, arguments: Sequence[Argument]) -> str | None:
        """The source for a write whose base may be changed, or `None` if the slot has to make it."""
        function, args, kwargs = instruction.function, instruction.args, instruction.kwargs
        target = arguments[instruction.targets[0]]
        if not (instruction.is_data and len(instruction.targets) == 1 and is_sure_view(target.path)):
            return None
        given = [arguments[arg.position] for arg in args if type(arg) is Operand]
        if op_of(function).kind is Kind.ELEMENTWISE and len(given) == len(args) and kwargs.keys() == {"out"}:
            if isinstance(function, Cast):
                return f"{self._target_source(target, given[0])} = {self.operand(given[0])}"
            if _is_elementwise(function) and target.path:  # Given one view twice, NumPy need not look for overlap.
                given = [Argument("view", (), each.spec) if each[:2] == target[:2] else each for each in given]
                return f"view = {self.operand(target)}; {self._elementwise(function, given, 'view')}; del view"
            if _is_elementwise(function):
                return self._elementwise(function, given, target.variable)
        return f"{self.name(function)}({', '.join(self._arguments(args, kwargs, list(map(self.operand, arguments))))})"

    def _target_source(self, target: Argument, value: Argument) -> str:
        """The left side of an assignment, which makes no view if it can."""
        if not target.path or (last := target.path[-1]).function is not operator.getitem:
            return f"{self.operand(target)}[...]"
        key, is_element = last.args[0], target.spec is not None and not any(target.spec.shapes)
        if type(key) is tuple and key[-1:] == (...,):
            # Into one element, NumPy converts a value of another dtype by other rules.
            if not is_element or (value.is_scalar_of("biufc") and value.dtype is target.dtype):
                last = View(operator.getitem, (key[:-1],), {}, last.varies)
        return self.operand(target._replace(path=(*target.path[:-1], last)))
