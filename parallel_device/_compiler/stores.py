"""Lowering a write: whether a kernel can end in it, and which memory it may use."""

import math
from collections.abc import Sequence

import numpy as np

from .._ops.call import Cast
from .._program.layout import overlaps_itself
from .._program.program import Line
from .._program.spec import Form
from .._program.types import DType
from .borders import box_of
from .flags import is_silent
from .forms import Seen, accepts_write
from .kernel import Node, Write


def _dtype(seen: Seen) -> DType | type:
    if isinstance(seen.form, Form):
        return seen.form.dtype
    return np.dtype(bool) if seen.form is bool else seen.form


def refuse_write(line: Line, operands: Sequence[Seen], args: Sequence[Seen], target: Seen) -> str | None:
    """Why no kernel can make a write, if none can."""
    forms = [form for form in (target.whole, target.form) if isinstance(form, Form)]
    if any(overlaps_itself(form.shape, form.strides or (), form.dtype.itemsize) for form in forms):
        return "the next write has a target that overlaps itself"
    is_complex = any(np.dtype(_dtype(seen)).kind == "c" for seen in args)
    if (is_complex and forms[-1].dtype.kind != "c") or not accepts_write(line, operands):
        return "the next write may warn or raise"
    return None


def write_for(
    nodes: Sequence[Node], loads: Sequence[Seen], node: Node, args: Sequence[Seen], target: Seen, is_last_read: bool
) -> Write | None:
    """How a kernel of `nodes` ends in a write by `node`. `loads` include those of the write's own `args`.

    A write may read its base only if it can do without a replay, or can leave the base intact at little cost.
    """
    assert isinstance(target.whole, Form) and isinstance(target.form, Form)
    # In bytes, since the real parts of an array are as many as its elements.
    covers = len({math.prod(form.shape) * form.dtype.itemsize for form in (target.form, target.whole)}) == 1
    box = None if covers else box_of(target.whole, target.form, target.offset)
    write = Write(target.register, is_last_read, covers, box=box)
    reads = [position for position, seen in enumerate(loads) if seen.register == target.register]
    if not reads:
        return write

    def dtype_of(arg: int) -> DType | type:
        return nodes[arg].dtype if arg >= 0 else _dtype(loads[~arg])

    # NumPy's inexact loops take another path, which rounds differently, if an operand partly overlaps the output.
    own = {(seen.form, seen.offset) for seen in args if seen.register == target.register}
    if own - {(target.form, target.offset)} and (node.term is None or node.loop[-1].kind == "c"):
        if not isinstance(node.function, Cast):
            return None
    is_aligned = [(loads[read].form, loads[read].offset) for read in reads] == [(target.form, target.offset)]
    # Machine code gives up on a float that fits no integer, which would be too late.
    conversions = zip([*map(_dtype, args), node.loop[-1]], [*node.loop[:-1], node.dtype])
    may_give_up = any(np.dtype(source).kind == "f" and wanted.kind in "iu" for source, wanted in conversions)
    if is_aligned and not may_give_up and all(is_silent(each, [*map(dtype_of, each.args)]) for each in nodes):
        return write._replace(updated=reads[0])
    return write._replace(needs_original=True) if covers or box else None
