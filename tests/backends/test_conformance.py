"""One suite for every back end, and the ways in which a back end is chosen.

Functions here are local, so that they travel to a cluster by value, and use only what every back end's arrays have.
"""

import collections
import contextlib

import numpy as np
import pytest
from cluster import cluster_client
from collective_cases import DEFINITIONS, Case, random_case
from numpy.testing import assert_allclose, assert_array_equal
from strict_backend import StrictArray, StrictDevice
from support import PATIENCE

import parallel_device as pdev
import parallel_device.dask
from parallel_device import extend
from parallel_device._backends import registry

BACKENDS = ["cpu", "nested", "cpu+nested", "strict", "cpu+strict", "dask", "cuda+cuda", "cpu+cuda"]
DATA = np.random.default_rng(0).uniform(0.5, 2, (7, 4))
COMMON_DTYPES = [np.dtype(code) for code in "?iqBfdD"]


def require_gpu():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("There is no GPU.")


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    with contextlib.ExitStack() as stack:

        def slot(kind, number):
            if kind == "nested":
                return stack.enter_context(pdev.ParallelDevice(2))
            if kind == "cuda":
                require_gpu()
            return StrictDevice(number) if kind == "strict" else f"{kind}:0"

        if request.param == "dask":
            slots = pdev.dask.devices(stack.enter_context(cluster_client(3)))
        else:
            kinds = request.param.split("+") if "+" in request.param else [request.param] * 3
            slots = [slot(kind, number) for number, kind in enumerate(kinds)]
        yield stack.enter_context(pdev.ParallelDevice(slots))


@pytest.fixture
def dev(backend):
    yield backend
    backend.wait(PATIENCE)


def on_host(x):
    """Each component as a NumPy array."""

    def convert(part):
        if isinstance(part, StrictArray):
            return part._owner.to_host(part)
        return part.get() if hasattr(part, "get") else np.asarray(part)

    return [convert(part) for part in x.device.unpack(x)]


def assert_close(x, expected):
    for part, wanted in zip(on_host(x), map(np.asarray, expected), strict=True):
        assert_allclose(part, wanted, rtol=1e-6 if wanted.dtype == np.float32 else 1e-11, strict=True)


def test_placement(dev):
    host = DATA.copy()
    placed = dev.shard(host), dev.replicate(host), dev.shard(host.T, 1), dev.shard(host[:1])
    host[:] = 0
    assert_close(placed[0], np.array_split(DATA, len(dev)))
    assert_array_equal(placed[1], DATA)
    assert_array_equal(dev.gather(placed[2], 1), DATA.T)
    assert_array_equal(dev.gather(placed[3]), DATA[:1])
    assert_array_equal(dev.gather(dev.device_ids), np.arange(len(dev)))
    assert_array_equal(dev.numpy.arange(4) + dev.numpy.ones(4), np.arange(1.0, 5))
    assert_array_equal(dev.gather(dev.shard(placed[1])), DATA)
    assert dev.devices[-1] in repr(placed[0])


OPS = {
    "arithmetic": lambda x: (x + 1) * x / 3 - DATA[0],
    "transcendental": lambda x: np.tanh(x) + np.log(x) ** 2,
    "where": lambda x: np.where(x > 1, x, 0.0),
    "clip": lambda x: np.clip(x, 0.8, 1.5),
    "astype": lambda x: (x * 10).astype(np.int32) // 3,
    "sum": lambda x: x.sum() + x.mean(axis=0),
    "argmax": lambda x: x.argmax(axis=1),
    "matmul": lambda x: x.T @ x @ DATA[0],
    "einsum": lambda x: np.einsum("ij,kj->ik", x, x),
    "reshape": lambda x: x.reshape(-1, 2).T[::-1],
    "entry": lambda x: x[0, 1] * 2,
    "fancy": lambda x: x[:, [3, 0, 0]],
    "mask": lambda x: x[x > 1] + 1,
    "concatenate": lambda x: np.concatenate([x, DATA[:1]]),
    "sort": lambda x: np.cumsum(np.sort(x, axis=1), axis=0),
    "divmod": lambda x: np.divmod(x, 0.3)[0],
    "like": lambda x: np.zeros_like(x) + np.full_like(x, 2),
    "solve": lambda x: np.linalg.solve(x.T @ x + np.eye(4), DATA[0]),
}


@pytest.mark.parametrize("name", OPS)
def test_ops(dev, name):
    assert_close(OPS[name](dev.shard(DATA)), map(OPS[name], np.array_split(DATA, len(dev))))


def test_writes_and_views(dev):
    def program(x):
        before, column, turned = x * 1, x[:, 1], x.T
        x[0] = 5
        column += 10
        turned[2:] *= DATA[:2, :1]
        x[x > 11] = -1
        x[:, [0, 3]] = 0.5
        x[1:] = x[:-1]
        np.multiply(x, 2, out=x)
        x.reshape(-1)[::3] -= 1
        in_fortran_order = x.T.copy("K")
        in_fortran_order.T.reshape(-1)[0] = 77
        return x, before, column, turned, in_fortran_order

    expected = [program(part.copy()) for part in np.array_split(DATA, len(dev))]
    for result, wanted in zip(program(dev.shard(DATA)), zip(*expected)):
        assert_close(result, wanted)


def test_unpacked_components_never_change(dev):
    x = dev.shard(DATA) + 0
    parts = dev.unpack(x)
    x += 1
    x.wait()
    if not any(isinstance(part, StrictArray) for part in parts):
        assert_array_equal(dev.gather(dev.pack(parts)), DATA)
    assert_array_equal(dev.gather(x), DATA + 1)


def test_a_chain_large_enough_to_fuse(dev):
    def chain(a, b):
        kept = np.sqrt(a * a + b * b)
        result = kept * 0.5 + (a - b) / (b + 2.0)
        result -= kept
        return kept, result, (result * result).sum()

    a, b = np.random.default_rng(1).uniform(1, 2, (2, 300_001))
    expected = map(chain, np.array_split(a, len(dev)), np.array_split(b, len(dev)))
    for result, wanted in zip(chain(dev.shard(a), dev.shard(b)), zip(*expected)):
        assert_close(result, wanted)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_collectives(dev, name):
    for seed in range(6):
        case = random_case(np.random.default_rng(seed), name, len(dev), is_large=seed > 3, dtypes=COMMON_DTYPES)
        x, collective, options = dev.pack(case.components), getattr(pdev, name), case.options
        case.check(on_host(collective(x, **options)))
        case.check(on_host(dev.run(collective, x, **options)))


def test_a_large_all_reduce_in_a_tree(dev):
    arrays = list(np.random.default_rng(0).normal(size=(len(dev), 101, 103)))
    result = pdev.all_reduce({"large": dev.pack(arrays), "small": dev.device_ids}, "mean")
    Case("all_reduce", arrays, {"op": "mean"}).check(on_host(result["large"]))
    assert float(result["small"]) == (len(dev) - 1) / 2


def test_functions(dev):
    Pair = collections.namedtuple("Pair", "total index")

    def function(x, *, scale):
        pdev.barrier()
        return {"pair": Pair(pdev.all_reduce(np.sum(x)) * scale, pdev.device_index()), "x": x, "nothing": None}

    x = dev.shard(DATA)
    result = dev.run(function, x, scale=2)
    assert_close(result["pair"].total, [2 * DATA.sum()] * len(dev))
    assert_close(result["pair"].index, range(len(dev)))
    assert result["nothing"] is None
    assert_array_equal(dev.gather(result["x"]), DATA)
    low, high = pdev.op(lambda a: (a - 1, a + 1), outputs=2)(x)
    assert_array_equal(dev.gather(pdev.all_gather(high - low)), (DATA + 1) - (DATA - 1))


def test_a_function_cannot_change_its_arguments(dev):
    def scribble(x):
        with contextlib.suppress(ValueError):
            x[...] = 0

    x = dev.shard(DATA) + 0
    dev.run(scribble, x)
    assert_array_equal(dev.gather(x), DATA)


def test_an_error_frees_the_peers_and_spares_other_ops(dev):
    def fail(x):
        if pdev.device_index() == 1:
            raise KeyError("on purpose")
        return pdev.all_reduce(np.sum(x))

    x = dev.shard(DATA)
    dependent, unrelated = pdev.all_reduce(pdev.op(fail)(x) + 1), pdev.global_reduce(x, "max")
    status = dev.wait_status(PATIENCE)
    assert (type(status.error), status.device_index, status.op) == (KeyError, 1, "fail")
    with pytest.raises(KeyError, match="on purpose"):
        dependent.wait()
    assert float(unrelated) == DATA.max()


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda: pdev.broadcast(1, pdev.device_index() % 2), pdev.CollectiveMismatchError, "root=1"),
        (lambda: pdev.device_index() or pdev.barrier(), pdev.CollectiveMismatchError, "returned"),
        (lambda: pdev.all_reduce(np.ones(pdev.device_index())), ValueError, "same shape"),
        (lambda: [1] * pdev.device_index(), ValueError, "same structure"),
        (lambda: pdev.device_index() or 0.5, TypeError, "one dtype"),
        (lambda: "text", TypeError, "array or a number"),
    ],
)
def test_devices_that_disagree(dev, function, kind, message):
    with pytest.raises(kind, match=message):
        dev.start(function).join(PATIENCE)


def test_a_bad_view_of_an_unknown_shape_fails_by_itself(dev):
    x = dev.shard(DATA)
    with pytest.raises(IndexError):
        dev.gather(pdev.op(lambda a: a + 1)(x)[9])
    assert_array_equal(dev.gather(x + 0), DATA)


@pytest.mark.parametrize("fault", ["exception", "return", "other"])
def test_a_fault_at_any_moment_is_reported(dev, fault):
    def program(x, culprit, moment):
        for position, collective in enumerate([pdev.all_reduce, pdev.all_gather, pdev.broadcast]):
            if (pdev.device_index(), position) == (culprit, moment):
                if fault == "exception":
                    raise KeyError("injected")
                return None if fault == "return" else pdev.barrier()
            collective(x)

    x = dev.replicate(np.ones(10_000))
    for pending in [dev.start(program, x, culprit, moment) for culprit in (0, 1) for moment in range(3)]:
        with pytest.raises(KeyError if fault == "exception" else pdev.CollectiveMismatchError):
            pending.join(PATIENCE)
    assert float(pdev.all_reduce(x)[0]) == len(dev)


def test_queues(dev):
    inbox, outbox = dev.queue("inbox", 1), dev.queue("outbox")

    def serve():
        for item in inbox:
            outbox.put({"sum": pdev.all_reduce(np.sum(item)), "twice": item * 2})
        outbox.close()

    computed = dev.shard(DATA) + 1
    pending = dev.start(serve)
    for item, whole in [(computed, DATA + 1), (dev.shard(DATA), DATA), (computed[:, 1], DATA[:, 1] + 1)]:
        inbox.put(item, PATIENCE)
        answer = outbox.get(PATIENCE)
        assert_allclose(dev.gather(answer["sum"]), [whole.sum()] * len(dev))
        assert_array_equal(dev.gather(answer["twice"]), whole * 2)
    inbox.close()
    assert list(outbox) == []
    pending.join(PATIENCE)
    assert_array_equal(dev.gather(answer["twice"] + 1), whole * 2 + 1)


def test_lanes_that_a_function_left_uneven(dev):
    queue = dev.queue("uneven")
    queue.put(dev.device_ids + 10)
    queue.put(dev.device_ids + 20)
    dev.run(lambda: queue.get() is None if pdev.device_index() == 0 else False)
    assert dev.gather(queue.get(PATIENCE)).tolist() == [20, 11, 12][: len(dev)]


def test_a_view_goes_through_a_queue_while_a_function_is_running(dev):
    x, queue, gate = (dev.shard(DATA) + 0).wait(), dev.queue("views"), dev.queue("gate")
    column = x[:, 1].wait()
    pending = dev.start(gate.get)
    queue.put(column)
    item = queue.get().wait(PATIENCE)
    assert_array_equal(dev.gather(item), DATA[:, 1])
    gate.put(0)
    pending.join(PATIENCE)
    item += 1
    assert_array_equal(dev.gather(item), dev.gather(x)[:, 1] + 1)


def test_cancelling_releases_a_queue(dev):
    started, never = dev.queue("started"), dev.queue("never")
    pending = dev.start(lambda: started.put(1) or never.get())
    started.get(PATIENCE)
    pending.cancel()
    with pytest.raises(pdev.CancelledError):
        pending.join(PATIENCE)


def test_prefetch(dev):
    batches = [DATA + step for step in range(4)]
    assert_allclose([float(pdev.global_reduce(x, "sum")) for x in dev.prefetch(batches)], np.sum(batches, (1, 2)))


def test_random_numbers(dev):
    streams = [np.random.default_rng(seed) for seed in np.random.SeedSequence(5).spawn(len(dev))]
    rng, x = dev.default_rng(5), dev.shard(DATA)
    assert_close(rng.normal(size=3), [stream.normal(size=3) for stream in streams])
    assert_close(rng.random(like=x), [stream.random(shape) for stream, shape in zip(streams, x.shapes)])


def test_training(dev, tmp_path):
    pytest.importorskip("safetensors")
    w, x, expected = pdev.Variable(dev.replicate(DATA[0] / 9)), dev.shard(DATA), DATA[0] / 9
    for _ in range(2):
        with pdev.GradientTape() as tape:
            loss = pdev.all_reduce((np.tanh(x @ w) ** 2).sum())
        w.assign_sub(0.1 * tape.gradient(loss, w))
        hidden = np.tanh(DATA @ expected)
        expected = expected - 0.1 * DATA.T @ (2 * hidden * (1 - hidden**2))
    w.assign(pdev.broadcast(pdev.op(lambda a: a[9])(w)))
    with pytest.raises(IndexError):
        dev.wait()
    pdev.save(tmp_path / "state", {"w": w, "x": x})
    state = pdev.load(tmp_path / "state", dev)
    assert isinstance(state["w"], pdev.Variable)
    assert_allclose(state["w"], expected)
    assert_array_equal(dev.gather(state["x"]), DATA)


def test_forward_mode(dev):
    x = dev.shard(DATA)
    with pdev.ForwardAccumulator(x, np.ones_like(x)) as accumulator:
        y = pdev.global_reduce(x * x, "sum")
    assert_allclose(accumulator.jvp(y), 2 * DATA.sum())


def shards():
    return np.random.default_rng(2).uniform(0.5, 2, (3, *DATA.shape))


def assert_same(got, wanted):
    for x, y in zip(got, wanted, strict=True):
        assert x.is_replicated == y.is_replicated
        for part, other in zip(on_host(x), on_host(y), strict=True):
            assert_array_equal(part, other, strict=True)


def test_traced_ops(dev):
    def program(x):
        return [op(x) for op in OPS.values()]

    traced = pdev.function(program)
    for data in shards():
        assert_same(traced(dev.shard(data)), program(dev.shard(data)))
    assert traced.traces == 1


SOURCES = {
    "argument": lambda x: x,
    "result": lambda x: x * 2,
    "transposed result": lambda x: (x * 2).T,
    "result in Fortran order": lambda x: x.T.copy("K"),
}


@pytest.mark.parametrize("place", ["shard", "replicate"])
@pytest.mark.parametrize("source", SOURCES)
def test_traced_writes_follow_views_and_spare_copies(dev, source, place):
    def program(x):
        base = SOURCES[source](x)
        flat, turned, other = base.reshape(-1), base.T, base.T.reshape(-1)
        pairs = flat.reshape(-1, 2)
        flat += 1
        turned *= 2
        np.add(other[::3], 10, out=other[::3])
        pairs -= 0.5
        base += 100
        return base, flat, turned, other, pairs, flat * 1, other * 1, base.ravel()

    def outcome(function, x):
        results = function(x)
        results[-1][:2] = -1
        results[3][-1] = -2
        return x, *results

    traced, placed = pdev.function(program), getattr(dev, place)
    for data in shards()[:2]:
        assert_same(outcome(traced, placed(data)), outcome(program, placed(data)))
    assert traced.traces == 1


def test_traced_item_assignment(dev):
    def program(x):
        y = (x + 1).reshape(-1, 2).T
        y[0] = 5
        y[y > 2.5] = -1
        x[1:] = x[:-1]
        x.reshape(-1)[::3] -= y.sum()
        return x, y

    traced = pdev.function(program)
    for data in shards()[:2]:
        assert_same(traced(dev.shard(data)), program(dev.shard(data)))


@pytest.mark.parametrize("source", ["result", "transposed result"])
def test_traced_gradients_of_writes_through_reshapes(dev, source):
    def program(x):
        with pdev.GradientTape() as tape:
            tape.watch(x)
            base = SOURCES[source](x)
            flat = base.reshape(-1)
            flat *= x.ravel()
            base *= 3
            loss = pdev.all_reduce((base * base).sum() + np.sin(flat).sum())
        return tape.gradient(loss, x)

    assert_close(pdev.function(program)(dev.shard(DATA)), on_host(program(dev.shard(DATA))))


def test_a_traced_training_step(dev):
    def trainer():
        w, rng = pdev.Variable(dev.replicate(DATA[0] / 9)), dev.default_rng(3)
        clipped = pdev.op(lambda a: np.minimum(a, 1.5))

        def step(x, rate):
            with pdev.GradientTape() as tape:
                loss = pdev.all_reduce((np.tanh((x + rng.normal(size=4)) @ w) ** 2).sum())
            w.assign_sub(rate * tape.gradient(loss, w))
            return loss, w * 1, pdev.all_gather(clipped(x)), rng.random(like=x)

        return step

    eager, traced = trainer(), pdev.function(trainer())
    for data in shards():
        assert_same(traced(dev.shard(data), data[0] / 9), eager(dev.shard(data), data[0] / 9))
    assert traced.traces == 1


def test_an_error_in_a_replay_names_its_line_and_spares_variables(dev):
    w = pdev.Variable(dev.replicate(DATA[0]))

    @pdev.op
    def checked(a):
        if pdev.device_index() == 1 and np.sum(a) < 0:
            raise KeyError("on purpose")
        return a

    @pdev.function
    def step(x):
        w.assign_add(1.0)
        return pdev.all_reduce(checked(x).sum())

    step(dev.shard(DATA))
    with pytest.raises(KeyError, match="on purpose") as caught:
        step(dev.shard(-DATA)).wait(PATIENCE)
    line = step.__wrapped__.__code__.co_firstlineno + 3
    assert f"Raised by checked, recorded at {__file__}:{line}" in caught.value.__notes__
    assert_allclose(float(step(dev.shard(DATA))), DATA.sum())
    assert_array_equal(w, DATA[0] + 1 + 1)


@pytest.mark.parametrize("is_traced", [False, True])
def test_while_loop(dev, is_traced):
    def program(loop):
        rng, turns = dev.default_rng(4), pdev.Variable(dev.replicate(0))

        def body(state):
            x, _, count = state
            turns.assign_add(1)
            x = (x.T * 1.5).T + rng.random(4)
            x.reshape(-1)[0] += 1
            return x, pdev.all_reduce(x.sum()), count + 1

        return lambda x: (*loop(lambda state: state[1] < 1000, body, (x, x.device.replicate(0.0)[()], 0))[:2], turns)

    def in_python(condition, body, state):
        while condition(state):
            state = body(state)
        return state

    eager, looped = program(in_python), program(pdev.while_loop)
    looped = pdev.function(looped) if is_traced else looped
    for data in shards()[:2]:
        assert_same(looped(dev.shard(data)), eager(dev.shard(data)))


def test_a_loop_ends_at_its_limit_or_when_cancelled(dev):
    assert int(pdev.while_loop(lambda n: n >= 0, lambda n: n + 1, dev.replicate(0), max_iterations=5)) == 5
    entered = dev.queue("looping", 1)
    announce = pdev.op(lambda n: (entered.put(0) if n == 3 else None) or n)
    endless = pdev.while_loop(lambda n: n >= 0, lambda n: n + 1 + 0 * pdev.all_reduce(announce(n)), dev.replicate(0))
    entered.get(PATIENCE)
    dev._dispatcher.interrupt()  # As Ctrl-C does.
    with pytest.raises(pdev.CancelledError):
        endless.wait(PATIENCE)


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
