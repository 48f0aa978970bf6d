"""What is public stays public, with these signatures, and nothing else becomes public by accident."""

import inspect
import pkgutil

import numpy as np
import pytest
from support import ROOT, needs_quick_mypy, run_python

import parallel_device as pdev
import parallel_device.dask
import parallel_device.extend
import parallel_device.numpy

SIGNATURES = """
ParallelDevice(devices=None, *, is_async=True, fusion='auto', in_flight_limit=1024, in_flight_bytes=1073741824, \
collective_timeout=None, prompt_errors=False)
ParallelDevice.pack(self, components, *, copy=True)
ParallelDevice.shard(self, x, axis=0, *, copy=True)
ParallelDevice.replicate(self, x, *, copy=True)
ParallelDevice.join(self, parts, axis=0)
ParallelDevice.unpack(self, x)
ParallelDevice.gather(self, x, axis=0)
ParallelDevice.wait(self, timeout=None)
ParallelDevice.wait_status(self, timeout=None)
ParallelDevice.wait_async(self)
ParallelDevice.close(self)
ParallelDevice.aclose(self)
ParallelDevice.default_rng(self, seed=None)
ParallelDevice.run(self, fn, /, *args, **kwargs)
ParallelDevice.run_async(self, fn, /, *args, **kwargs)
ParallelDevice.start(self, fn, /, *args, **kwargs)
ParallelDevice.queue(self, name, capacity=16)
ParallelDevice.prefetch(self, batches, depth=2, axis=0)
ParallelDevice.stats(self)
ParallelDevice.profile(self, path)
ParallelTensor.is_ready(self)
ParallelTensor.wait(self, timeout=None)
ParallelTensor.wait_async(self)
ParallelTensor.to_numpy(self)
function(fn)
while_loop(condition, body, state, *, max_iterations=None)
PendingOp.join(self, timeout=None)
PendingOp.join_async(self)
PendingOp.cancel(self)
PendingOp.done(self)
op(fn=None, *, outputs=1)
default_device()
set_default_device(dev)
device_index()
device_count()
check_cancelled()
all_reduce(x, op='sum')
all_gather(x, axis=0)
broadcast(x, root=0)
reduce_scatter(x, op='sum', axis=0)
all_to_all(x, split_axis, concat_axis)
collective_permute(x, pairs)
halo(x, width, axis=0, mode='constant', constant_values=0)
global_reduce(x, op, axis=None, *, keepdims=False, shard_axis=0)
barrier()
Variable(tensor)
Variable.assign(self, value)
Variable.assign_add(self, delta)
Variable.assign_sub(self, delta)
assign(variables, values)
GradientTape(persistent=False)
GradientTape.watch(self, tree)
GradientTape.gradient(self, target, sources, output_gradients=None, unconnected='none')
value_and_grad(fn, has_aux=False)
stop_gradient(x)
custom_gradient(fn)
register_gradient(function_or_op, backward)
ForwardAccumulator(primals, tangents)
ForwardAccumulator.jvp(self, y)
save(path, tree)
load(path, dev, *, reshard_axis=None)
CheckpointReader(path)
CheckpointReader.read(self, name)
install(*packages)
report()
dask.devices(client)
dask.to_dask(x)
extend.register_backend(kind, factory)
extend.Device.activate(self)
extend.Device.to_device(self, array)
extend.Device.to_host(self, array)
extend.Device.from_peer(self, array, peer)
extend.Device.synchronize(self, arrays)
""".strip().splitlines()

ATTRIBUTES = """
ParallelDevice.devices ParallelDevice.device_ids ParallelDevice.numpy PendingOp.step_id ParallelTensor.shapes
ParallelTensor.is_replicated Status StatusCode ParallelDeviceError CancelledError DeadlineExceededError
CollectiveMismatchError DeviceClosedError QueueClosedError DeviceLostError CheckpointError NotReplicatedError
TracingError Array
""".split()

NAMES = {line.partition("(")[0] for line in SIGNATURES} | set(ATTRIBUTES)


def resolve(name):
    return pkgutil.resolve_name(f"parallel_device:{name}")


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize("line", SIGNATURES)
def test_signature(line):
    name = line.partition("(")[0]
    parameters = inspect.signature(resolve(name)).parameters.values()
    assert name + str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])) == line


def test_the_modules_export_these_names_only():
    top = {name.split(".")[0] for name in NAMES}
    assert public(pdev) == top | {"numpy"}
    assert set(pdev.__all__) == top - {"dask", "extend"}
    assert public(pdev.numpy) == public(np)
    assert public(pdev.dask) == {"devices", "to_dask"}
    assert public(pdev.extend) == {"Device", "register_backend"}


@pytest.mark.parametrize("owner", sorted({name.rpartition(".")[0] for name in NAMES} - {"", "dask", "extend"}))
def test_a_class_has_these_members_only(owner):
    inherited = {"ParallelTensor": public(np.ndarray), "Variable": public(pdev.ParallelTensor)}.get(owner, set())
    assert public(resolve(owner)) - inherited == {
        name.rpartition(".")[2] for name in NAMES if name.rpartition(".")[0] == owner
    }


def test_what_a_device_hands_out_has_these_members_only(dev):
    assert public(dev) == public(pdev.ParallelDevice)
    assert public(dev.start(pdev.barrier)) == public(pdev.PendingOp)
    assert public(dev.queue("jobs")) == {"put", "get", "put_async", "get_async", "close"}
    assert public(dev.prefetch([])) == set()
    assert public(dev.default_rng(0)) <= public(np.random.Generator)
    assert public(dev.numpy) <= public(np)


@needs_quick_mypy
@pytest.mark.slow
def test_editors_see_useful_types(tmp_path):
    (program := tmp_path / "typed.py").write_text("""
from typing import assert_type
import numpy as np
import parallel_device as pdev

def double(a: np.ndarray) -> np.ndarray:
    return np.tile(a, 2)

with pdev.ParallelDevice() as dev:
    x = dev.shard(double(np.ones(3)))
    assert_type(x, pdev.ParallelTensor)
    assert_type(x + 1, pdev.ParallelTensor)
    assert_type((2 * x[1:].T).sum(), pdev.ParallelTensor)
    assert_type(pdev.all_reduce(x), pdev.ParallelTensor)
    assert_type(dev.run(double, x), pdev.ParallelTensor)
    assert_type(dev.start(double, x), pdev.PendingOp)
""")
    result = run_python("-m", "mypy", "--follow-imports=silent", program, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
