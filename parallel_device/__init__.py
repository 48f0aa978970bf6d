"""Run plain NumPy code on many devices at once."""

from ._frontend.collectives import (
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
from ._frontend.device import ParallelDevice
from ._frontend.pending import PendingOp, check_cancelled, device_count, device_index, op
from ._frontend.tensor import ParallelTensor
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
)
from ._training.checkpoint import CheckpointReader, load, save
from ._training.forward import ForwardAccumulator
from ._training.tape import GradientTape
from ._training.transforms import custom_gradient, register_gradient, stop_gradient, value_and_grad
from ._training.variable import Variable, assign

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
    "device_count",
    "device_index",
    "global_reduce",
    "halo",
    "load",
    "op",
    "reduce_scatter",
    "register_gradient",
    "save",
    "stop_gradient",
    "value_and_grad",
]
