"""Tells Numba what an `Array` and the one import are. It runs once both have been imported."""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from .._native.core import EagerFunction
from .._tensor.array import Array

_ONE_IMPORT = "parallel_device.numpy"


def register() -> None:
    """Have compiled functions take an `Array` as its alias, and see NumPy itself behind the one import."""
    from numba.core import boxing, cgutils, pythonapi, types
    from numba.core.registry import cpu_target
    from numba.extending import typeof_impl

    type_of_module = typeof_impl.dispatch(ModuleType)

    def type_of_any_module(module: ModuleType, context: Any) -> Any:
        is_ours = (module.__name__ + ".").startswith(_ONE_IMPORT + ".")
        return type_of_module(sys.modules[module.__name__.partition(".")[2]] if is_ours else module, context)

    def type_of_function(function: Any, context: Any) -> Any:
        return cpu_target.typing_context.resolve_value_type(function.__wrapped__)

    def unbox_array(kind: Any, thing: Any, c: Any) -> Any:
        """Numba's own unboxing. Where that fails, it is tried on ``thing.__array__()``."""
        first = boxing.unbox_array(kind, thing, c)
        value, failed = (cgutils.alloca_once_value(c.builder, each) for each in (first.value, first.is_error))
        with c.builder.if_then(first.is_error, likely=False):
            c.pyapi.err_clear()
            alias = c.pyapi.call_method(thing, "__array__")
            with c.builder.if_then(cgutils.is_not_null(c.builder, alias)):
                second = boxing.unbox_array(kind, alias, c)
                c.builder.store(second.value, value)
                c.builder.store(second.is_error, failed)
                c.pyapi.decref(alias)
        return pythonapi.NativeValue(c.builder.load(value), is_error=c.builder.load(failed))

    typeof_impl.register(Array, lambda array, context: typeof_impl(np.asarray(array), context))
    typeof_impl.register(ModuleType, type_of_any_module)
    typeof_impl.register(EagerFunction, type_of_function)
    pythonapi._unboxers.functions[types.Array] = unbox_array
