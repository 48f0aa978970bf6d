"""Machine code from segments, through llvmlite. Any thread may call it."""

import ctypes
import functools

import numpy as np

from .._status import import_extra
from .codegen import DENSE, Input, Instruction, Segment, parameter_count, source_of

llvm = import_extra("llvmlite.binding", "jit")
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


class Kernel:
    """A compiled segment. Its code is freed with it."""

    def __init__(self, segment: Segment) -> None:
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=2, jit=True
        )
        self._context = llvm.create_context()
        module = llvm.parse_assembly(source_of(segment), self._context)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.py_object] * parameter_count(segment))
        self.function = prototype(self._engine.get_function_address("kernel"))
        """Calling it releases the GIL."""

    def __del__(self) -> None:
        self.__dict__.pop("_engine", None)  # Before the context that its module lives in.

    @staticmethod
    def flag_names(raised: int) -> list[str]:
        """The ``np.errstate`` names of what `function` returned."""
        return [name for name, bit in _FLAG_BITS.items() if raised & bit]


kernel_for = functools.lru_cache(maxsize=256)(Kernel)


def _measure_flag_bits() -> dict[str, int]:
    """The values of C's FE_* constants differ between platforms, so raise each and look."""
    double = np.dtype(np.float64)
    division = Instruction(np.divide, (~0, ~1), (double,) * 3, double)
    kernel = Kernel(Segment(1, (Input(double, DENSE),) * 2, (division,), ((0, DENSE),)))
    cases = {"divide": (1.0, 0.0), "invalid": (0.0, 0.0), "over": (1e300, 1e-300), "under": (1e-300, 1e300)}
    inexact = kernel.function(np.array([1.0]), np.array([3.0]), np.empty(1))
    return {
        name: kernel.function(np.array([a]), np.array([b]), np.empty(1)) & ~inexact for name, (a, b) in cases.items()
    }


_FLAG_BITS = _measure_flag_bits()
