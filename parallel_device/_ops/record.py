"""The `Op` record, which holds all that is known of a function, and its registry. A function with none still runs."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType

import numpy as np

from .._ir.metadata import ArrayMeta
from .._ir.types import Args, Array, DType, Function, Kwargs, Shape, Strides
from .._runtime.imports import load
from .dummy_arrays import small_dummy
from .formulas import Formula

ShapeRule = Callable[[Function, Args, Kwargs], list[ArrayMeta] | None]
"""Takes a call with metadata for arrays, and returns its results' metadata or `None`. Raises what NumPy would."""


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    """Each entry of the op's one result depends only on the matching entries of its operands."""
    REDUCTION = enum.auto()
    """The op reduces its first argument along ``axis``, and by default along all axes."""
    PRODUCT = enum.auto()
    VIEW = enum.auto()
    """The op returns a view of its first argument, at least for some layouts."""
    WRITE = enum.auto()
    """The op writes its first argument."""
    JOIN = enum.auto()
    """The op's first argument is a sequence of arrays."""
    HOST = enum.auto()
    """The op needs one value on the host, so it takes replicated tensors."""
    METADATA = enum.auto()
    """The op reads only shapes and dtypes."""
    OTHER = enum.auto()
    """The op returns new arrays, and has no side effects."""
    UNKNOWN = enum.auto()
    """Nothing is known of the function, so it may do anything."""


_STRUCTURAL = frozenset(
    "axis axes axis1 axis2 keepdims shape new_shape reps pad_width shift n s k offset ord decimals num ddof "
    "full_matrices compute_uv indices_or_sections retstep return_index return_inverse return_counts returned".split()
)


@dataclass(frozen=True)
class Op:
    """What is known of one function: its kind, its shape rule, and how to compile it."""

    kind: Kind = Kind.OTHER
    infer: ShapeRule | None = None
    has_several_results: bool = False
    """True if the op may return a tuple, whose structure does not depend on the data."""
    can_fail: bool | None = None
    """Whether the op can raise on some data, floating-point errors aside. With `None`, its kind decides."""
    only_reads: bool = False
    """True if the op may get writable arrays though it has no shape rule. NumPy copies some read-only operands."""
    arrays: int | None = 0
    """How many leading arguments the op converts to arrays. `None` for all."""
    converts_numbers: bool = False
    """True if the op converts Python numbers to arrays too, so they do not take the dtype of the other operands."""
    structural: frozenset[str] = _STRUCTURAL
    """The parameters that decide the shape or structure of a result. Arrays given for them are read on the host."""
    sample: Callable[[Shape, DType, Strides], Array] = small_dummy
    """Makes a small dummy operand that the op accepts, for abstract evaluation."""
    trial: Callable[[Args, Kwargs], tuple[Args, Kwargs] | None] | None = None
    """Rewrites the arguments for evaluation on dummy arrays. It returns `None` if the op must not run on them."""
    copied: Callable[[Array, Kwargs], ArrayMeta | None] | None = None
    """For a layout-dependent view op: takes a source and keywords, and returns the copy's metadata, or `None`."""
    formula: Mapping[str, Formula] | None = None
    """An elementwise op's formulas, keyed by the dtype kinds for which each holds, such as ``"iu"``."""
    loop: Callable[[Sequence[DType | type], DType], tuple[DType, ...]] | None = None
    """For an elementwise op that is no ufunc: takes the operand and result dtypes, and returns each operand's cast."""
    into: Function | None = None
    """For an elementwise op that takes no ``out``: an equivalent function that does."""
    reducer: np.ufunc | None = None
    """The ufunc whose ``reduce`` this reduction is, if any."""


_records: dict[object, Op] = {}
_define_transforms = functools.cache(lambda: load(".fft", __package__))


_PLAIN, _UNKNOWN = Op(), Op(Kind.UNKNOWN)
_PLAIN_MODULES = {"numpy", "numpy.linalg", "numpy.fft", "numpy.lib.scimath", "numpy.random", "_operator"}
"""Modules whose functions return one new array, unless a record says otherwise or they are newer than these tables."""
_OWN_MODULES = ("parallel_device._ops.", "parallel_device._collectives.", "parallel_device._numpy.random.routines")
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
    """The record of a function, or a default one if it has none."""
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
    if module == "numpy.fft":
        _define_transforms()
        if function in _records:
            return _records[function]
    if module.startswith("numpy") and isinstance(function, type(np.sum) | FunctionType):
        return _PLAIN if module in _PLAIN_MODULES and function.__name__ in _PLAIN_NAMES else _UNKNOWN
    return _PLAIN if module in _PLAIN_MODULES or module.startswith(_OWN_MODULES) else _UNKNOWN


def define(op: Op, *functions: object) -> None:
    """Make `op` the record of some functions.

    A class stands for its instances. ``"ufunc"``, ``"gufunc"`` and ``"ufunc.reduce"`` stand for those of any ufunc.
    """
    _records.update(dict.fromkeys(functions, op))


def functions_of(names: str, module: object = np) -> list[Function]:
    """The functions of `module` with these space-separated names."""
    return [getattr(module, name) for name in names.split()]
