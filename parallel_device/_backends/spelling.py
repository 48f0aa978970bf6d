"""Spelling a line on small NumPy arrays as Python source: the cheapest call that gives the same bits and warnings.

Source holds only names that are made here. Every constant and function is an entry in the namespace that it runs in.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._ops.call import Cast, Method, as_component, identity, scalar_power
from .._ops.record import Kind, functions_of, op_of
from .._program.program import Instruction, Path, View
from .._program.spec import Spec
from .._program.template import Operand, fill, leaves_of
from .._program.types import Args, DType, Function, Kwargs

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
"""These only hand their arguments to the array's method, if there are so many."""
_SEARCHES: dict[Function | None, tuple[str, str]] = {
    np.maximum: ("argmax", "biuf"),
    np.minimum: ("argmin", "biuf"),
    np.logical_or: ("argmax", "b"),
    np.logical_and: ("argmin", "b"),
}
"""The folds that give one of their entries: the method that finds it, and the kinds of dtype that it does so for."""
_KEYWORD_OUT = (np.maximum, np.minimum)
"""NumPy deprecates a third positional argument for these."""
_COPY = Method("copy")
_NUMBERS = (int, float, complex)
_EXACT_INTEGERS = 2**53
_LONGEST_SEARCH = 2**10


class Term(NamedTuple):
    """An operand."""

    variable: str
    path: Path = ()
    spec: Spec | None = None
    """Of what the path gives."""
    constant: Any = None
    is_spare: bool = False
    """Nothing else can see its memory, or will read it."""

    @property
    def dtype(self) -> DType | type | None:
        """The type, for a Python number that takes the dtype that it meets."""
        if self.constant is not None:
            return type(self.constant) if type(self.constant) in _NUMBERS else np.asarray(self.constant).dtype
        return self.spec.dtype if self.spec else None

    @property
    def is_scalar(self) -> bool:
        return self.constant is not None or (self.spec is not None and all(form.scalar for form in self.spec.forms))

    @property
    def is_array(self) -> bool:
        return self.spec is not None and not self.spec.scalar

    def is_scalar_of(self, kinds: str) -> bool:
        return self.is_scalar and np.dtype(self.dtype).kind in kinds


def _is_numpys(function: Function) -> bool:
    return isinstance(function, np.ufunc) and function.nout == 1 and getattr(np, function.__name__, None) is function


def _is_elementwise(function: Function) -> bool:
    return _is_numpys(function) and op_of(function).kind is Kind.MAP


def _spare(ufunc: Function, terms: Sequence[Term], result: Term) -> str | None:
    """An operand that can take the result, if the ufunc is exact and so has the same bits in place."""
    spec = result.spec
    if spec is None or not spec.row_major or spec.dtype.kind not in "biuf" or not op_of(ufunc).formula:
        return None
    if any(term.path and term.is_spare for term in terms) or any(math.prod(shape) < 2 for shape in spec.shapes):
        return None
    return next((term.variable for term in terms if term.is_spare and term.spec is spec), None)


def is_sure_view(path: Path) -> bool:
    """Whether it shares memory with its base in any layout."""
    return all(view.function in (operator.getitem, np.transpose) for view in path)


def is_fresh(instruction: Instruction) -> bool:
    """Whether its result is sure to be one of NumPy's own arrays or scalars, sharing no memory with its operands."""
    function = instruction.function
    if _is_numpys(function) or isinstance(function, Cast) or op_of(function).fold:
        return True
    return function in _METHODS or function in (np.where, np.copy, np.concatenate, _COPY, scalar_power)


def _converted(ufunc: np.ufunc, terms: Sequence[Term]) -> list[Any]:
    """Each constant as the 0-d array that NumPy would make of it at every call, unless that warns or raises."""
    dtypes = [term.dtype for term in terms]
    if all(term.constant is None for term in terms) or any(dtype is None for dtype in dtypes):
        return [None] * len(terms)
    try:
        loop = ufunc.resolve_dtypes((*dtypes, None))
        with np.errstate(all="raise"):
            arrays = [
                np.array(term.constant, dtype if isinstance(term.dtype, type) else None)
                if term.constant is not None and dtype.kind in "biufc" and not abs(term.constant) > _EXACT_INTEGERS
                else None
                for term, dtype in zip(terms, loop)
            ]
        after = [dtype if array is None else array.dtype for dtype, array in zip(dtypes, arrays)]
        is_same = loop[0].kind != "b" and ufunc.resolve_dtypes((*after, None)) == loop
    except (ArithmeticError, TypeError, ValueError):
        is_same = False
    return arrays if is_same else [None] * len(terms)


class Speller:
    """For the slot at one index."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.namespace: dict[str, Any] = {"__name__": __name__}
        self._names: dict[int, str] = {}
        self.holders: dict[DType, str] = {}
        """The variables that source expects to be 0-d arrays of its own, by dtype."""

    def name(self, value: object) -> str:
        """What source calls an object."""
        name = self._names.setdefault(id(value), f"k{len(self._names)}")
        self.namespace[name] = value
        return name

    def _viewed(self, source: str, view: View) -> str:
        args, kwargs = fill((view.args, view.kwargs), (), self._index) if view.varies else (view.args, view.kwargs)
        if view.function is operator.getitem:
            key = args[0]
            is_single = type(key) is tuple and len(key) == 1 and type(key[0]) in (int, slice)
            return f"{source}[{self.name(key[0] if is_single else key)}]"
        if view.function in (np.reshape, np.transpose) and len(args) <= 1 and not kwargs:
            return f"{source}.{view.function.__name__}({', '.join(map(self.name, args))})"
        return f"{self.name(view.function)}({', '.join([source, *self._arguments(args, kwargs, ())])})"

    def operand(self, term: Term) -> str:
        source = term.variable
        for view in term.path:
            source = self._viewed(source, view)
        return source

    def _filled(self, template: Any, sources: Sequence[str]) -> str:
        if type(template) is Operand:
            return sources[template.position]
        if Operand not in map(type, leaves_of(template)):
            return self.name(fill(template, (), self._index))
        if type(template) in (tuple, list):
            items = "".join([f"{self._filled(item, sources)}, " for item in template])
            return f"({items})" if type(template) is tuple else f"[{items}]"
        return f"{self.name(fill)}({self.name(template)}, [{', '.join(sources)}], {self._index})"

    def _arguments(self, args: Args, kwargs: Kwargs, sources: Sequence[str]) -> list[str]:
        named = [f"{name}={self._filled(value, sources)}" for name, value in kwargs.items()]
        return [*[self._filled(arg, sources) for arg in args], *named]

    def _on_scalars(self, function: Function, terms: Sequence[Term]) -> str | None:
        """An operator, which takes a tenth of the ufunc's time."""
        sources = list(map(self.operand, terms))
        if function in _SIGNS and all(term.is_scalar_of("biuf") for term in terms):
            return f"{sources[0]} {_SIGNS[function]} {sources[1]}"
        if function in _ON_ONE_FLOAT and terms[0].is_scalar_of("f"):
            return f"{_ON_ONE_FLOAT[function]}({sources[0]})"
        return None

    def _mapped(self, ufunc: Any, terms: Sequence[Term], out: str | None, result: str = "") -> str:
        """Statements that call an elementwise ufunc with no options."""
        before, sources = "", list(map(self.operand, terms))
        for place, (term, array) in enumerate(zip(terms, _converted(ufunc, terms))):
            if array is not None:
                sources[place] = self.name(array)
            elif (
                term.spec and term.is_scalar_of("biufc") and sum(not each.is_array for each in terms) < len(terms) == 2
            ):
                # Filling a 0-d array costs less than having NumPy make one.
                holder = self.holders.setdefault(term.spec.dtype, f"z{len(self.holders)}")
                before, sources[place] = f"{holder}[()] = {sources[place]}; ", holder
        if out is not None:
            sources.append(f"out={out}" if ufunc in _KEYWORD_OUT else out)
        return f"{before}{result and f'{result} = '}{self.name(ufunc)}({', '.join(sources)})"

    def assignment(self, instruction: Instruction, terms: Sequence[Term], result: Term) -> str | None:
        """For a line with one result. `None` if the slot has to apply it."""
        function, args = instruction.function, instruction.args
        if not instruction.is_data or instruction.results is not None:
            return None
        given = [terms[arg.position] for arg in args if type(arg) is Operand]
        is_plain = 0 < len(given) == len(args) and not instruction.kwargs
        is_operator = instruction.on_scalars is not None or any(term.is_scalar_of("f") for term in given)
        expression = (
            self._on_scalars(function, given) if is_plain and (is_operator or function is scalar_power) else None
        )
        if instruction.on_scalars is not None and not expression:
            return None
        if is_plain and not expression and _is_elementwise(function):
            return self._mapped(function, given, _spare(function, given, result), result.variable)
        expression = expression or self._expression(instruction, terms)
        if expression and (searched := self._searched(instruction, given, result, expression)):
            return searched
        return expression and f"{result.variable} = {expression}"

    def _searched(self, instruction: Instruction, given: Sequence[Term], result: Term, fold: str) -> str | None:
        """A fold of a whole array as a search, which starts in a quarter of the time."""
        method, kinds = _SEARCHES.get(op_of(instruction.function).fold, ("", ""))
        is_plain = len(given) == len(instruction.args) == 1 and instruction.kwargs.keys() <= {"axis", "keepdims"}
        if not (is_plain and result.is_scalar and (spec := given[0].spec) and spec.dtype.kind in kinds):
            return None
        if not (given[0].is_array and all(map(math.prod, spec.shapes)) and spec.size <= _LONGEST_SEARCH):
            return None
        flat, found = self.operand(given[0]) + ".ravel()" * any(len(each) != 1 for each in spec.shapes), result.variable
        search = f"view = {flat}; {found} = view[view.{method}()]; del view"
        # Only the fold knows which zero or NaN it picks.
        return f"{search}; {found} = {found} if abs({found}) > 0 else {fold}" if spec.dtype.kind == "f" else search

    def _expression(self, instruction: Instruction, terms: Sequence[Term]) -> str | None:
        function, args, kwargs = instruction.function, instruction.args, instruction.kwargs
        op, given = op_of(function), [terms[arg.position] for arg in args if type(arg) is Operand]
        sources = list(map(self.operand, terms))
        if function is identity and given and given[0].is_scalar_of("biufc"):
            return self.operand(given[0])
        spelled = self._arguments(args, kwargs, sources)
        if args and type(args[0]) is Operand and given[0].is_array:
            if op.fold and len(args) == 1 and kwargs.keys() <= {"axis", "keepdims"}:
                dtype = np.dtype(bool) if function in (np.any, np.all) else None
                options = (kwargs.get("axis"), dtype, None, kwargs.get("keepdims", False))
                return f"{self.name(op.fold.reduce)}({', '.join(self._arguments((args[0], *options), {}, sources))})"
            if function == _COPY or (_METHODS.get(function) == len(args) and kwargs.keys() <= {"axis", "keepdims"}):
                return f"{spelled[0]}.{function.__name__}({', '.join(spelled[1:])})"
            if isinstance(function, Cast):
                return f"{spelled[0]}.astype({self.name(function.dtype)})"
            if function is operator.getitem:
                return f"{self.name(as_component)}({spelled[0]}[{spelled[1]}])"
        if op.infer is None:
            return None
        call = f"{self.name(function)}({', '.join(spelled)})"
        return call if is_fresh(instruction) else f"{self.name(as_component)}({call})"

    def statement(self, instruction: Instruction, terms: Sequence[Term]) -> str | None:
        """For a write whose base may be changed. `None` if the slot has to make it."""
        function, args, kwargs = instruction.function, instruction.args, instruction.kwargs
        target = terms[instruction.targets[0]]
        if not (instruction.is_data and len(instruction.targets) == 1 and is_sure_view(target.path)):
            return None
        given = [terms[arg.position] for arg in args if type(arg) is Operand]
        if op_of(function).kind is Kind.MAP and len(given) == len(args) and kwargs.keys() == {"out"}:
            if isinstance(function, Cast):
                return f"{self._assigned(target, given[0])} = {self.operand(given[0])}"
            if _is_elementwise(function) and target.path:  # Given one view twice, NumPy need not look for overlap.
                given = [Term("view", (), each.spec) if each[:2] == target[:2] else each for each in given]
                return f"view = {self.operand(target)}; {self._mapped(function, given, 'view')}; del view"
            if _is_elementwise(function):
                return self._mapped(function, given, target.variable)
        return f"{self.name(function)}({', '.join(self._arguments(args, kwargs, list(map(self.operand, terms))))})"

    def _assigned(self, target: Term, value: Term) -> str:
        """The left side of an assignment, which makes no view if it can."""
        if not target.path or (last := target.path[-1]).function is not operator.getitem:
            return f"{self.operand(target)}[...]"
        key, is_element = last.args[0], target.spec is not None and not any(target.spec.shapes)
        if type(key) is tuple and key[-1:] == (...,):
            # Into one element, NumPy converts a value of another dtype by other rules.
            if not is_element or (value.is_scalar_of("biufc") and value.dtype is target.dtype):
                last = View(operator.getitem, (key[:-1],), {}, last.varies)
        return self.operand(target._replace(path=(*target.path[:-1], last)))
