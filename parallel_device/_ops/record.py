"""The record of an op: all that is known of one function. A function with no record still runs."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType

import numpy as np

from .._program.layout import miniature
from .._program.readings import Reading
from .._program.spec import Form
from .._program.types import Args, Array, DType, Function, Kwargs, Shape, Strides
from .._runtime.team import Team
from .terms import Term

ShapeRule = Callable[[Function, Args, Kwargs], list[Form] | None]
"""From a call on forms to the forms of its results, or `None` if they cannot be told. Raises what NumPy would."""


class Kind(enum.Enum):
    MAP = enum.auto()
    """Each entry of its one result depends only on the matching entries of its operands."""
    REDUCTION = enum.auto()
    """It reduces its first argument along ``axis``, and by default along all axes."""
    PRODUCT = enum.auto()
    VIEW = enum.auto()
    """It gives a view of its first argument, at least for some layouts."""
    WRITE = enum.auto()
    """It writes its first argument."""
    JOIN = enum.auto()
    """Its first argument is a sequence of arrays."""
    HOST = enum.auto()
    """It needs one value on the host, so it takes replicated tensors."""
    METADATA = enum.auto()
    """It looks only at shapes and dtypes."""
    OTHER = enum.auto()
    """It gives new arrays, and has no effects."""
    UNKNOWN = enum.auto()
    """Nothing is known of it, so it may do anything."""


_STRUCTURAL = frozenset(
    "axis axes axis1 axis2 keepdims shape new_shape reps pad_width shift n s k offset ord decimals num ddof "
    "full_matrices compute_uv indices_or_sections retstep return_index return_inverse return_counts returned".split()
)


@dataclass(frozen=True)
class Op:
    kind: Kind = Kind.OTHER
    infer: ShapeRule | None = None
    has_several_results: bool = False
    """It may return a tuple, whose structure does not depend on the data."""
    can_fail: bool | None = None
    """Whether it can raise on some data, floating-point errors aside. By default its kind says."""
    is_safe: Callable[..., bool] | None = None
    """From the spec of its first array, and its arguments: whether a call that `infer` has accepted cannot raise."""
    only_reads: bool = False
    """It is trusted with writable arrays, though it has no shape rule. NumPy copies some operands that are not."""
    arrays: int | None = 0
    """How many of its first arguments it converts to arrays. `None` for all."""
    converts_numbers: bool = False
    """It makes arrays of Python numbers too, so they do not take the dtype of the other operands."""
    structural: frozenset[str] = _STRUCTURAL
    """The parameters that decide the shape or structure of a result. Arrays given for them are read on the host."""
    sample: Callable[[Shape, DType, Strides], Array] = miniature
    """Makes a tiny operand that it accepts, for a trial."""
    trial: Callable[[Args, Kwargs], tuple[Args, Kwargs] | None] | None = None
    """The arguments with which to try it for the structure of its results, or `None` if it must not be tried."""
    copied: Callable[[Array, Kwargs], Form | None] | None = None
    """For a view that depends on the layout: from a source and named arguments, the form of the copy, if it is one."""
    formula: Mapping[str, Term] | None = None
    """A map's compiled form, by the kinds of dtype that it holds for, such as ``"iu"``."""
    loop: Callable[[Sequence[DType | type], DType], tuple[DType, ...]] | None = None
    """For a map that is no ufunc: from its operands' dtypes and its result's, what each operand is converted to."""
    into: Function | None = None
    """For a map that takes no ``out``: the same call with one."""
    divide: Callable[[Team, Function, Args, Kwargs], object] | None = None
    """Makes a call on NumPy's arrays with a team, and with NumPy's bits. Gives `NotImplemented` if it will not."""
    reads: Callable[..., Reading | None] | None = None
    """For an index map: from its result's form and its arguments, as readings, the reading of its result."""
    composite: Function | None = None
    """For a reduction: the same call in maps and simpler reductions. Raises NotImplementedError if it has none."""
    fold: np.ufunc | None = None
    """The ufunc that a reduction folds its entries with, if that is all it does."""


_records: dict[object, Op] = {}


_PLAIN, _UNKNOWN = Op(), Op(Kind.UNKNOWN)
_PLAIN_MODULES = {"numpy", "numpy.linalg", "numpy.fft", "numpy.lib.scimath", "numpy.random", "_operator"}
"""Their functions give one new array, unless a record says otherwise or they are newer than these tables."""
_PLAIN_NAMES = frozenset(
    """apply_along_axis apply_over_axes arange arccos arcsin arctanh argwhere array asanyarray asarray
    ascontiguousarray asfortranarray astype bartlett blackman busday_count busday_offset compress
    corrcoef cov cumulative_prod cumulative_sum datetime_as_string delete diagflat ediff1d
    eigvals empty empty_like extract eye fftfreq flatnonzero frombuffer fromfile fromfunction fromiter fromstring
    full genfromtxt geomspace hamming hanning histogram_bin_edges identity indices insert is_busday ix_ kaiser kron
    lexsort loadtxt log log10 log2 logspace may_share_memory meshgrid nanpercentile nanquantile ndim ones packbits
    piecewise poly polyadd polyder polyint polymul polysub power ravel_multi_index real_if_close require rfftfreq
    roots select setdiff1d setxor1d shape shares_memory size sort_complex sqrt tensorinv tensorsolve tri trim_zeros
    union1d unique_values unpackbits vander""".split()
)
"""NumPy's functions that need no record."""


def op_of(function: object) -> Op:
    """The record of a function."""
    try:
        if found := _records.get(function) or _records.get(type(function)):
            return found
    except TypeError:  # It is not hashable.
        return _UNKNOWN
    if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
        family = "gufunc" if ufunc.signature else "ufunc"
        found = _records.get(family if ufunc is function else f"ufunc.{getattr(function, '__name__', '')}", _PLAIN)
        return found if ufunc.nout == 1 else replace(found, kind=Kind.OTHER, has_several_results=True)
    module = str(getattr(function, "__module__", ""))
    if module.startswith("numpy") and isinstance(function, type(np.sum) | FunctionType):
        return _PLAIN if module in _PLAIN_MODULES and function.__name__ in _PLAIN_NAMES else _UNKNOWN
    return _PLAIN if module in _PLAIN_MODULES or module.startswith(f"{__package__}.") else _UNKNOWN


def define(op: Op, *functions: object) -> None:
    """Make `op` the record of some functions.

    A class stands for its instances. ``"ufunc"``, ``"gufunc"`` and ``"ufunc.reduce"`` stand for those of any ufunc.
    """
    _records.update(dict.fromkeys(functions, op))


def functions_of(names: str, module: object = np) -> list[Function]:
    """Some of a module's functions."""
    return [getattr(module, name) for name in names.split()]
