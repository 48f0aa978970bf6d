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
