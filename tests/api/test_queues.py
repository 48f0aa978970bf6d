import gc
import pickle
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import PATIENCE, assert_components, occupied

import parallel_device as pdev

DATA = np.arange(12.0).reshape(4, 3)


@pytest.fixture
def background():
    """Runs a call on another thread, and returns its future."""
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def drained(queue):
    queue.close()
    return [item.device.gather(item).tolist() for item in queue]


def test_a_name_stands_for_one_queue(dev):
    dev.queue("a", 1).put(1)
    gc.collect()
    queue = dev.queue("a", 5)
    assert queue is dev.queue("a")
    assert queue is not dev.queue("b")
    assert repr(queue) == "<Queue 'a'>"
    with pytest.raises(pdev.DeadlineExceededError, match=r"'a' timed out .* full"):
        queue.put(2, timeout=0)
    assert int(queue.get()) == 1
    with pytest.raises(pdev.DeadlineExceededError, match="empty"):
        queue.get(timeout=0.01)


def test_bad_arguments_are_refused(dev):
    for arguments, kind in [((1,), TypeError), (("a", 0), ValueError), (("a", 1.5), TypeError)]:
        with pytest.raises(kind):
            dev.queue(*arguments)
    queue = dev.queue("a")
    with pdev.ParallelDevice(2) as other, pytest.raises(TypeError, match="ParallelDevice"):
        queue.put(other.device_ids)
    with pytest.raises(TypeError, match="Python objects"):
        queue.put(object())
    with pytest.raises(RuntimeError, match="only inside a function"):
        pickle.loads(pickle.dumps(queue)).get()
    assert drained(queue) == []


def test_the_host_moves_whole_trees_while_the_workers_are_busy(dev):
    queue, x, host = dev.queue("q"), dev.shard(DATA), DATA.copy()
    with occupied(dev):
        queue.put({"x": x, "view": x[:, 1], "host": host, "list": [1, 2], "later": x + 1, "none": None})
        host[:] = 0
        item = queue.get(PATIENCE)
        assert_array_equal(dev.gather(item["x"]), DATA)
        assert_array_equal(dev.gather(item["view"].wait(PATIENCE)), DATA[:, 1])
        assert_array_equal(item["host"], DATA)
        assert (item["list"].tolist(), item["none"], item["later"].is_ready()) == ([1, 2], None, False)
    assert_array_equal(dev.gather(item["later"]), DATA + 1)


@pytest.mark.parametrize("is_ready", [True, False])
@pytest.mark.parametrize("key", [..., np.s_[:, 1]])
def test_an_item_is_a_snapshot(dev, key, is_ready):
    queue = dev.queue("q")
    with occupied(dev) as pending:
        x = dev.shard(DATA) + 0
        if not is_ready:
            queue.put(x if key is ... else x[key])
            first = queue.get()
    pending.join()
    if is_ready:
        queue.put(x.wait() if key is ... else x[key].wait())
        first = queue.get()
    queue.put(first)
    x += 100
    first -= 1
    assert_array_equal(dev.gather(queue.get()), DATA[key])
    assert_array_equal(dev.gather(first), DATA[key] - 1)
    assert_array_equal(dev.gather(x), DATA + 100)


def test_a_stream_through_a_function_keeps_its_order(dev, background):
    inbox, outbox = dev.queue("in", 2), dev.queue("out", 1)

    def serve():
        buffer = np.zeros(1)
        for item in inbox:
            assert not item.flags.writeable
            buffer[:] = pdev.all_reduce(item) + pdev.device_index()
            outbox.put(buffer)
        outbox.close()

    def feed():
        for step in range(100):
            inbox.put(dev.pack([step, 1000]))
        inbox.close()

    pending, feeding = dev.start(serve), background(feed)
    assert [dev.gather(item).tolist() for item in outbox] == [[step + 1000, step + 1001] for step in range(100)]
    feeding.result(PATIENCE)
    pending.join(PATIENCE)


def test_a_device_that_closes_first_does_not_cut_off_its_peers(dev):
    queue, closed = dev.queue("q"), threading.Event()

    def produce():
        if pdev.device_index():
            assert closed.wait(PATIENCE)
            with pytest.raises(pdev.DeadlineExceededError):
                queue.get(0)
        queue.put(pdev.device_index())
        queue.close()
        if not pdev.device_index():
            with pytest.raises(pdev.QueueClosedError):
                queue.put(5)
        closed.set()

    pending = dev.start(produce)
    assert [dev.gather(item).tolist() for item in queue] == [[0, 1]]
    pending.join(PATIENCE)


def test_a_queue_that_only_one_device_closed_is_closed_when_the_function_ends(dev):
    queue = dev.queue("q")
    queue.put(1)
    dev.run(lambda: queue.close() if pdev.device_index() else None)
    with pytest.raises(pdev.QueueClosedError):
        queue.put(2)
    assert [int(item) for item in queue] == [1]


def test_items_pass_from_one_function_to_the_next(dev):
    queue = dev.queue("q")
    dev.start(lambda: queue.put({"a": [1, pdev.device_index()]}))
    assert_components(dev.run(lambda: dev.queue("q").get()["a"]), [1, 0], [1, 1])


def test_to_another_devices_function_a_queue_is_the_hosts(dev):
    queue = dev.queue("q")
    with pdev.ParallelDevice(1) as other:
        other.run(queue.put, 5)
    assert int(queue.get(0)) == 5


def test_many_threads_lose_and_split_no_item(dev, background):
    queue = dev.queue("q", 2)
    consumers = [background(lambda: [dev.gather(item).tolist() for item in queue]) for _ in range(3)]
    producers = [
        background(lambda first: [queue.put(dev.pack([n, -n])) for n in range(first, 120, 2)], n) for n in (0, 1)
    ]
    for producer in producers:
        producer.result(PATIENCE)
    queue.close()
    assert sorted(item for each in consumers for item in each.result(PATIENCE)) == [[n, -n] for n in range(120)]


def test_a_closed_queue_refuses_items_and_drains(dev):
    queue = dev.queue("q")
    queue.put(1), queue.put(2)
    queue.close(), queue.close()
    for put in (queue.put, lambda x: dev.run(queue.put, x)):
        with pytest.raises(pdev.QueueClosedError, match="'q'"):
            put(3)
    assert int(queue.get()) == 1
    assert_components(dev.run(lambda: sum(queue)), 2, 2)
    with pytest.raises(pdev.QueueClosedError):
        queue.get()


@pytest.mark.parametrize("closing", ["queues", "device"])
def test_closing_releases_the_host_and_the_workers(dev, background, closing):
    full, empty = dev.queue("full", 1), dev.queue("empty")
    full.put(1)

    def wait():
        with pytest.raises(pdev.QueueClosedError):
            full.put(2) if pdev.device_index() else empty.get()

    pending, waiting = dev.start(wait), [background(full.put, 3), background(empty.get)]
    for each in [dev] if closing == "device" else [full, empty]:
        each.close()
    pending.join(PATIENCE)
    assert [type(each.exception(PATIENCE)) for each in waiting] == [pdev.QueueClosedError] * 2
    assert int(full.get()) == 1


def test_a_closed_device_makes_no_streams(dev):
    dev.close()
    for make in (lambda: dev.queue("q"), lambda: dev.prefetch([])):
        with pytest.raises(pdev.DeviceClosedError):
            make()


@pytest.mark.parametrize("verb", ["put", "get"])
@pytest.mark.parametrize("fault", ["failure", "cancellation"])
def test_a_fault_releases_the_host_and_the_workers(dev, background, verb, fault):
    queue, entered = dev.queue("q", 1), threading.Event()
    use = queue.get if verb == "get" else lambda: queue.put(2)
    if verb == "put":
        queue.put(1)

    def serve():
        if pdev.device_index() and fault == "failure":
            entered.wait(PATIENCE)
            raise KeyError("on purpose")
        with pytest.raises(pdev.DeadlineExceededError):
            queue.get(0) if verb == "get" else queue.put(2, 0)
        entered.set()
        use()

    pending = dev.start(serve)
    if fault == "failure":
        assert type(background(use).exception(PATIENCE)) is KeyError
    else:
        assert entered.wait(PATIENCE)
        pending.cancel()
    with pytest.raises(KeyError if fault == "failure" else pdev.CancelledError):
        pending.join(PATIENCE)
    assert drained(queue) == ([1] if verb == "put" else [])


def test_cancelling_a_function_releases_a_host_that_was_waiting_for_it(dev, background):
    inbox, outbox, waiting = dev.queue("in"), dev.queue("out"), threading.Event()
    pending, block = dev.start(inbox.get), dev._dispatcher.block
    dev._dispatcher.block = lambda *args: waiting.set() or block(*args)
    host = background(outbox.get)
    assert waiting.wait(PATIENCE)
    pending.cancel()
    assert type(host.exception(PATIENCE)) is pdev.CancelledError


@pytest.mark.parametrize("stream", ["queue", "prefetch"])
def test_ctrl_c_on_the_host_releases_queues_and_collectives(dev, stream):
    never, unstuck = dev.queue("never"), threading.Event()
    wait = never.get if stream == "queue" else dev.prefetch(iter(unstuck.wait, True)).__next__
    pending = dev.start(lambda: never.get() if pdev.device_index() else pdev.barrier())
    dev._dispatcher.flush = lambda *_: signal.default_int_handler(signal.SIGINT, None)  # Each wait begins with it.
    with pytest.raises(KeyboardInterrupt):
        wait()
    del dev._dispatcher.flush
    unstuck.set()
    with pytest.raises(pdev.CancelledError):
        pending.join(PATIENCE)


def test_iteration_does_not_mistake_a_failure_for_the_end(dev):
    inbox, outbox = dev.queue("in"), dev.queue("out")
    inbox.close()
    dev.start(lambda: outbox.put(inbox.get()))
    with pytest.raises(pdev.QueueClosedError, match="'in'"):
        list(outbox)


def test_a_failure_drops_the_items_that_only_some_devices_moved(dev):
    inbox, outbox, moved = dev.queue("in"), dev.queue("out"), threading.Barrier(2)
    for step in range(4):
        inbox.put(dev.pack([step, step + 10]))

    def serve():
        for _ in range(3 if pdev.device_index() else 1):
            outbox.put(inbox.get())
        moved.wait(PATIENCE)
        raise KeyError

    failed, following = dev.start(serve), dev.start(lambda: outbox.put(inbox.get()))
    with pytest.raises(KeyError):
        failed.join(PATIENCE)
    following.join(PATIENCE)
    assert (drained(inbox), drained(outbox)) == ([], [[0, 10], [3, 13]])


def test_a_function_cannot_wait_for_an_op_that_is_behind_it(dev):
    queue = dev.queue("q")
    pending = dev.start(queue.get)
    queue.put(dev.device_ids + 1)
    with pytest.raises(RuntimeError, match="waits behind it"):
        pending.join(PATIENCE)
    assert_components(dev.run(queue.get), 1, 2)


def test_a_failed_item_fails_whoever_reads_it(dev):
    queue, failed = dev.queue("q"), pdev.op(lambda x: x[5])(dev.device_ids)
    for item in (failed, failed, 1):
        queue.put(item)
    for read in (lambda: dev.run(queue.get), lambda: queue.get().wait()):
        with pytest.raises(IndexError):
            read()
    assert drained(queue) == [1]


@pytest.mark.parametrize(("items", "kind"), [((1, 1.5), TypeError), ((1, (1,)), ValueError)])
def test_entries_that_make_no_tensor_are_refused(dev, items, kind):
    queue = dev.queue("q")
    dev.run(lambda: queue.put(items[pdev.device_index()]))
    with pytest.raises(kind, match="'q'"):
        queue.get()


def test_a_queue_lets_go_of_what_was_taken(dev):
    queue, x = dev.queue("q"), dev.shard(DATA) + 1
    memory = weakref.ref(dev.unpack(x)[0].base)
    queue.put(x)
    del x
    assert memory() is not None
    queue.get()
    assert memory() is None


class Source:
    """Endless batches in one reused buffer. It tells how far it has been read, and when it is let go."""

    def __init__(self):
        self.count, self.read, self.released = 0, threading.Semaphore(0), threading.Event()

    def __iter__(self):
        buffer = np.zeros(2)
        try:
            while True:
                buffer[:] = self.count
                self.count += 1
                self.read.release()
                yield buffer
        finally:
            self.released.set()

    def is_let_go(self):
        # Without the GIL, the thread that made an object has to run for it to be freed.
        return any(self.released.wait(PATIENCE / 1000) for _ in range(1000))


def test_prefetch_shards_trees_in_order_without_the_workers(dev):
    with occupied(dev):
        stream = dev.prefetch(({"x": DATA + step, "y": (DATA.T,)} for step in range(5)), axis=1)
        batches = list(stream)
    assert len(batches) == 5
    for step, batch in enumerate(batches):
        assert_components(batch["x"], *np.array_split(DATA + step, 2, 1))
        assert batch["y"][0].shapes == ((3, 2), (3, 2))
    dev.close()
    assert list(stream) == []


@pytest.mark.parametrize("depth", [1, 3])
def test_prefetch_reads_exactly_depth_ahead(dev, depth):
    source = Source()
    stream = dev.prefetch(source, depth)
    assert [dev.gather(next(stream)).tolist() for _ in range(2)] == [[0, 0], [1, 1]]
    assert all(source.read.acquire(timeout=PATIENCE) for _ in range(depth + 2))
    stream._close()
    assert source.is_let_go()
    assert (source.count, list(stream)) == (depth + 2, [])


@pytest.mark.parametrize("ending", ["drop", "close"])
def test_prefetch_lets_go_of_its_source_however_deep_it_is(dev, ending):
    source = Source()
    stream = dev.prefetch(source, depth=10**12)
    next(stream)
    if ending == "drop":
        del stream
    else:
        dev.close()
        with pytest.raises(pdev.DeviceClosedError):
            next(stream)
    assert source.is_let_go()


@pytest.mark.parametrize("kind", [OSError, KeyboardInterrupt])
def test_the_sources_exception_surfaces_in_order(dev, kind):
    error = kind("unreadable")

    def source():
        yield from (DATA, DATA)
        raise error

    stream = dev.prefetch(source(), depth=5)
    assert [next(stream).shape for _ in range(2)] == [(2, 3)] * 2
    with pytest.raises(kind) as caught:
        next(stream)
    assert caught.value is error
    assert list(stream) == []


def test_prefetch_refuses_bad_arguments(dev):
    for arguments, kind in [((3,), TypeError), (([], 0), ValueError), (([], None), TypeError)]:
        with pytest.raises(kind):
            dev.prefetch(*arguments)
    with pytest.raises(ValueError, match="0-d"):
        next(dev.prefetch([1.0]))


@pytest.mark.parametrize(("closing", "kind"), [("stream", StopIteration), ("device", pdev.DeviceClosedError)])
def test_closing_releases_a_consumer_whose_source_is_stuck(dev, background, closing, kind):
    unstuck = threading.Event()
    stream = dev.prefetch(iter(unstuck.wait, True))
    waiting = background(next, stream)
    try:
        stream._close() if closing == "stream" else dev.close()
        assert type(waiting.exception(PATIENCE)) is kind
    finally:
        unstuck.set()


def test_a_finished_prefetch_does_not_keep_its_device():
    dev = pdev.ParallelDevice(1)
    before = set(threading.enumerate())
    stream = dev.prefetch([DATA])
    readers = set(threading.enumerate()) - before
    assert len(list(stream)) == 1
    for reader in readers:
        reader.join(PATIENCE)
    alive = weakref.ref(dev)
    del dev
    assert alive() is None
