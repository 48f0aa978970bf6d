"""Run plain NumPy code on many devices at once."""

import importlib.util as _importing
import typing as _typing

if _importing.find_spec(f"{__name__}._native.core") is None:
    raise ImportError(
        f"The compiled core is missing from {__path__[0]}. If that is a clone, it hides the installed package: "
        "run Python from another folder, or build the core in place with pip install --editable ."
    )

from ._api.default import default_device, set_default_device
from ._api.device import ParallelDevice
from ._runtime.imports import load as _load
from ._status import (
    CancelledError,
    CheckpointError,
    CollectiveMismatchError,
    DeadlineExceededError,
    DeviceClosedError,
    DeviceLostError,
    NotReplicatedError,
    ParallelDeviceError,
    QueueClosedError,
    Status,
    StatusCode,
    TracingError,
)
from ._tensor.array import Array
from ._tensor.tensor import ParallelTensor

if _typing.TYPE_CHECKING:
    from ._api.collectives import (
        all_gather,
        all_reduce,
        all_to_all,
        barrier,
        broadcast,
        collective_permute,
        global_reduce,
        halo,
        reduce_scatter,
    )
    from ._api.functions import check_cancelled, device_count, device_index, op
    from ._api.variable import Variable, assign
    from ._autodiff.forward import ForwardAccumulator
    from ._autodiff.tape import GradientTape
    from ._autodiff.transforms import custom_gradient, register_gradient, stop_gradient, value_and_grad
    from ._checkpoint.tree import CheckpointReader, load, save
    from ._runner.redirection import install
    from ._runner.reporting import report
    from ._tensor.pending import PendingOp
    from ._tracing.function import function
    from ._tracing.loop import while_loop

__version__ = "0.2.0"

__all__ = [
    "Array",
    "CancelledError",
    "CheckpointError",
    "CheckpointReader",
    "CollectiveMismatchError",
    "DeadlineExceededError",
    "DeviceClosedError",
    "DeviceLostError",
    "ForwardAccumulator",
    "GradientTape",
    "NotReplicatedError",
    "ParallelDevice",
    "ParallelDeviceError",
    "ParallelTensor",
    "PendingOp",
    "QueueClosedError",
    "Status",
    "StatusCode",
    "TracingError",
    "Variable",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "assign",
    "barrier",
    "broadcast",
    "check_cancelled",
    "collective_permute",
    "custom_gradient",
    "default_device",
    "device_count",
    "device_index",
    "function",
    "global_reduce",
    "halo",
    "install",
    "load",
    "op",
    "reduce_scatter",
    "register_gradient",
    "report",
    "save",
    "set_default_device",
    "stop_gradient",
    "value_and_grad",
    "while_loop",
]

_ON_FIRST_USE = {
    "._api.collectives": (
        "all_gather all_reduce all_to_all barrier broadcast collective_permute global_reduce halo reduce_scatter"
    ),
    "._api.functions": "check_cancelled device_count device_index op",
    "._api.variable": "Variable assign",
    "._autodiff.forward": "ForwardAccumulator",
    "._autodiff.tape": "GradientTape",
    "._autodiff.transforms": "custom_gradient register_gradient stop_gradient value_and_grad",
    "._checkpoint.tree": "CheckpointReader load save",
    "._runner.redirection": "install load_ipython_extension unload_ipython_extension",
    "._runner.reporting": "report",
    "._tensor.pending": "PendingOp",
    "._tracing.function": "function",
    "._tracing.loop": "while_loop",
}
"""The modules that most programs never need, each with its public names."""

if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name for valid.

    def __getattr__(name: str) -> object:
        for module, names in _ON_FIRST_USE.items():
            if name in names.split():
                found = getattr(_load(module, __name__), name)
                return globals().setdefault(name, found) if name in __all__ else found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
