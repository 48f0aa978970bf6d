"""A kernel as the source of a CUDA function. Numbers, lengths and strides are arguments, so one source serves many.

Elements are numbered in the order of the kernel's loops. A `group` of threads shares a `span` of them, and each thread
takes every `group`-th, so that neighbouring threads touch neighbouring memory.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._compiler.kernel import Access, Kernel, Scalar
from ..._ir.types import DType, Strides
from .formulas import NoCudaFormula, c_type, expression_of
from .reductions import ThreadReduction

NAME = "parallel_device_fused"
BLOCK = 256
"""The threads in a block."""

_LOADS_IN_FLIGHT = 16
_MOST_AT_ONCE = 4
"""A thread loads for several elements before it computes any. One load at a time cannot keep the memory busy."""
_LONG_KERNEL = 64
"""With more expressions, arithmetic hides the wait for memory, and copies of the code would only slow compiling."""
_SHORT_INDEX = 2**29
"""Below this many elements, indices have 32 bits, which divide several times faster."""
_MOST_PARAMETERS = 4096 // 8

_TEMPLATE = """
extern "C" __global__ void __launch_bounds__({block}) {name}({parameters}) {{
    typedef {index} Index;
    const Index thread = (Index)blockIdx.x * {block} + threadIdx.x, group = {group}, span = {span};
    if (thread >= threads) return;
    const Index start = thread / group * span, first = start + thread % group;
    const Index end = start + span < total ? start + span : total;
    {before}
    for (Index next = first; next < end; next += {at_once} * group) {{
        {buffers}
        #pragma unroll
        for (int k = 0; k < {at_once}; k++) {{
            const Index i = next + k * group;
            if (i < end) {{
                {places}
                {loads}
            }}
        }}
        #pragma unroll
        for (int k = 0; k < {at_once}; k++) {{
            const Index i = next + k * group;
            if (i < end) {{
                {places}
                {body}
            }}
        }}
    }}
    {after}
}}
"""


class KernelSource(NamedTuple):
    """A CUDA function. It takes `arrays`, the outputs, a reduction's partial results, `numbers`, then `geometry`."""

    code: str
    blocks: int
    arrays: tuple[int, ...]
    """The registers that it reads from the GPU's memory."""
    numbers: tuple[tuple[int, DType], ...]
    """The registers that it takes by value, each with the dtype that it is passed as."""
    geometry: tuple[np.int64, ...]


class _SourceWriter:
    """Collects the parameters and statements of a CUDA function."""

    def __init__(self, kernel: Kernel, resident: frozenset[int]) -> None:
        self.kernel, self.resident = kernel, resident
        self.arrays: dict[int, int] = {}
        self.numbers: dict[tuple[int, DType], int] = {}
        self.geometry: dict[str, int] = {}
        self.walks: dict[Strides, int] = {}
        """Accesses with equal strides share the arithmetic of their addresses."""
        self.buffers: dict[int, str] = {}
        self.loads: list[str] = []

    def _element(self, array: str, name: str, dtype: DType, offset: int, strides: Strides) -> str:
        if any(each % dtype.itemsize for each in (offset, *strides)):
            raise NoCudaFormula("A GPU cannot reach an element that is not aligned.")
        self.geometry[f"offset_{name}"] = offset
        walk = f" + walk{self.walks.setdefault(strides, len(self.walks))}" if any(strides) else ""
        return f"*({c_type(dtype)} *)({array} + offset_{name}{walk})"

    def argument(self, arg: int, wanted: DType) -> str:
        if arg >= 0:
            return f"t{arg}"
        load = self.kernel.loads[~arg]
        if isinstance(load, Scalar) and load.register not in self.resident:
            if np.dtype(load.dtype).kind not in ("biu" if wanted.kind in "iu" else "biuf"):
                raise NoCudaFormula("NumPy checks this conversion of a number.")
            # A Python number has no dtype until it meets one.
            key = load.register, wanted if isinstance(load.dtype, type) else load.dtype
            return f"number{self.numbers.setdefault(key, len(self.numbers))}"
        name, dtype = f"a{~arg}", np.dtype(load.dtype)
        if arg not in self.buffers:
            array = f"in{self.arrays.setdefault(load.register, len(self.arrays))}"
            place = (load.offset, load.strides) if isinstance(load, Access) else (0, ())
            self.buffers[arg] = f"{c_type(dtype)} {name}"
            self.loads.append(f"{name}[k] = {self._element(array, name, dtype, *place)};")
        return f"{name}[k]"

    def body(self) -> list[str]:
        lines = []
        for position, expr in enumerate(self.kernel.exprs):
            value = expression_of(expr, list(map(self.argument, expr.args, expr.loop)))
            lines.append(f"const {c_type(expr.dtype)} t{position} = {value};")
        for position, (stored, access) in enumerate(self.kernel.outputs):
            name = f"out{position}"
            lines.append(f"{self._element(name, name, access.dtype, access.offset, access.strides)} = t{stored};")
        return lines

    def places(self) -> list[str]:
        """The statements that turn an element's number into a byte offset for each set of strides."""
        lines, loops = ["Index i0 = i;"], range(len(self.kernel.lengths))
        for loop in reversed(loops[1:]):
            self.geometry[f"length{loop}"] = self.kernel.lengths[loop]
            lines.append(f"const Index i{loop} = i0 % (Index)length{loop}; i0 /= (Index)length{loop};")
        for strides, walk in self.walks.items():
            self.geometry |= {f"stride{walk}_{loop}": strides[loop] for loop in loops}
            steps = " + ".join(f"(long long)i{loop} * stride{walk}_{loop}" for loop in loops)
            lines.append(f"const long long walk{walk} = {steps};")
        return lines


def source_of(kernel: Kernel, reducer: ThreadReduction | None, resident: frozenset[int]) -> KernelSource:
    """A kernel's CUDA source. Raises `NoCudaFormula` if there is none. `resident` names the scalars in GPU memory."""
    writer, total = _SourceWriter(kernel, resident), math.prod(kernel.lengths)
    body, places = writer.body(), writer.places()
    at_once = min(max(_LOADS_IN_FLIGHT // max(len(writer.loads), 1), 1), _MOST_AT_ONCE)
    at_once = at_once if len(kernel.exprs) <= _LONG_KERNEL else 1
    parameters = [f"const char *in{position}" for position in writer.arrays.values()]
    parameters += [f"char *out{position}" for position in range(len(kernel.outputs))]
    if reducer and kernel.reduction:
        kind, value = c_type(reducer.expr.dtype), f"t{kernel.reduction.expr}"
        parameters.append(f"{kind} *partials")
        body.append(f"partial = i == first ? ({kind}){value} : {expression_of(reducer.expr, ['partial', value])};")
        writer.geometry |= {"reduce_group": reducer.lanes * reducer.inner, "reduce_span": reducer.width * reducer.inner}
        threads, group, span = reducer.threads, "reduce_group", "reduce_span"
        before, after = f"{kind} partial = 0;", "partials[thread] = partial;"
    else:
        threads, group, span = -(-total // (BLOCK * at_once)) * BLOCK, str(BLOCK), str(BLOCK * at_once)
        before = after = ""
    writer.geometry |= {"threads": threads, "total": total}
    parameters += [f"{c_type(dtype)} number{position}" for (_, dtype), position in writer.numbers.items()]
    parameters += [f"long long {name}" for name in writer.geometry]
    if len(parameters) > _MOST_PARAMETERS:
        raise NoCudaFormula("A launch takes 4 KiB of arguments.")
    code = _TEMPLATE.format(
        name=NAME,
        block=BLOCK,
        parameters=", ".join(parameters),
        index="unsigned int" if total < _SHORT_INDEX else "unsigned long long",
        group=group,
        span=span,
        at_once=at_once,
        before=before,
        buffers=" ".join(f"{buffer}[{at_once}];" for buffer in writer.buffers.values()),
        places="\n".join(places),
        loads="\n".join(writer.loads),
        body="\n".join(body),
        after=after,
    )
    geometry = tuple(map(np.int64, writer.geometry.values()))
    return KernelSource(code, -(-threads // BLOCK), tuple(writer.arrays), tuple(writer.numbers), geometry)
