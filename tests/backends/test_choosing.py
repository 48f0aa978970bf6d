"""Nested devices, and the ways in which a back end is chosen."""

import numpy as np
import pytest
from collective_cases import DEFINITIONS, random_case
from strict_backend import StrictDevice

import parallel_device as pdev
import parallel_device.dask
from parallel_device import extend
from parallel_device._backends import registry


@pytest.fixture
def nest():
    with pdev.ParallelDevice(2) as a, pdev.ParallelDevice(2) as b, pdev.ParallelDevice([a, b]) as outer:
        yield outer, (a, b)


@pytest.mark.parametrize("is_uneven", [False, True])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_an_outer_collective_acts_on_each_inner_component(nest, name, is_uneven):
    outer, inners = nest
    for seed in range(8):
        first = random_case(np.random.default_rng(seed), name, 2, dtypes=[np.dtype(float)])
        others = [np.kron(c, np.full((1 + is_uneven,) * c.ndim, 2.0)) for c in first.components]
        second = first._replace(components=others)
        x = outer.pack([inner.pack(pair) for inner, pair in zip(inners, zip(first.components, others))])
        results = [inner.unpack(part) for inner, part in zip(inners, outer.unpack(first.call(x)))]
        for case, column in zip((first, second), zip(*results)):
            case.check(column)


def test_inner_shapes_that_do_not_fit_are_not_broadcast(nest):
    outer, (a, b) = nest
    x = outer.pack([a.pack([np.ones(1), np.ones(2)]), b.pack([np.ones(3), np.ones(2)])])
    with pytest.raises(ValueError, match="same shape"):
        pdev.all_reduce(x).wait()


def test_inner_replication_survives_beside_uneven_leaves(nest):
    outer, inners = nest
    uneven = outer.pack([inner.shard(np.arange(3)) for inner in inners])
    total = outer.unpack(pdev.all_reduce([uneven, outer.device_ids]))[1]
    assert (inners[1].gather(total[0]).tolist(), int(total[1])) == ([0, 2, 4], 1)


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))


def test_a_registered_kind_becomes_a_name(own_registry):
    extend.register_backend("Strict", StrictDevice)
    with pdev.ParallelDevice([" STRICT:3 ", "strict"]) as dev:
        assert dev.devices == ("strict:3", "strict:0")
        assert int(pdev.all_reduce(dev.device_ids)) == 1


def test_an_entry_point_becomes_a_name(tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[parallel_device.backends]\nplugged = strict_backend:StrictDevice\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pdev.ParallelDevice("plugged:4") as dev:
        assert dev.devices == ("strict:4",)
    with pytest.raises(ValueError, match=r"Kinds: cpu, cuda, .*plugged"):
        pdev.ParallelDevice("unplugged:0")


def test_bad_plug_ins_are_refused(own_registry):
    class Nameless(StrictDevice):
        def __init__(self):
            pass

    class Broken(StrictDevice):
        def activate(self):
            raise OSError("no driver")

    for kind in ("cpu", "a:b", "", 3):
        with pytest.raises(ValueError, match="kind of device"):
            extend.register_backend(kind, StrictDevice)
    with pytest.raises(TypeError, match="factory"):
        extend.register_backend("odd", None)
    extend.register_backend("odd", str)
    with pytest.raises(TypeError, match="must return"):
        pdev.ParallelDevice("odd:0")
    with pytest.raises(TypeError, match="Nameless does not set one"):
        pdev.ParallelDevice(Nameless())
    with pytest.raises(OSError, match="no driver"):
        pdev.ParallelDevice([working := StrictDevice(0), Broken(1)])
    assert working.thread is None


@pytest.mark.parametrize(
    ("devices", "kind"), [(0, ValueError), ([], ValueError), (1025, ValueError), (1.5, TypeError), ([1], TypeError)]
)
def test_bad_lists_of_devices_are_refused(devices, kind):
    with pytest.raises(kind, match="got"):
        pdev.ParallelDevice(devices)


def test_nested_devices_must_have_one_length():
    with pdev.ParallelDevice(1) as a, pdev.ParallelDevice(2) as b, pytest.raises(ValueError, match="same length"):
        pdev.ParallelDevice([a, b])
