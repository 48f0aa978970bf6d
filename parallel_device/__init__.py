"""Run plain NumPy code on many devices at once."""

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
from ._api.default import default_device, set_default_device
from ._api.device import ParallelDevice
from ._api.functions import check_cancelled, device_count, device_index, op
from ._api.variable import Variable, assign
from ._autodiff.forward import ForwardAccumulator
from ._autodiff.tape import GradientTape
from ._autodiff.transforms import custom_gradient, register_gradient, stop_gradient, value_and_grad
from ._checkpoint.tree import CheckpointReader, load, save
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
from ._tensor.pending import PendingOp
from ._tensor.tensor import ParallelTensor
from ._tracing.function import function
from ._tracing.loop import while_loop

__all__ = [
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
    "load",
    "op",
    "reduce_scatter",
    "register_gradient",
    "save",
    "set_default_device",
    "stop_gradient",
    "value_and_grad",
    "while_loop",
]
