"""The waiting calls as checkpoints of trio and asyncio."""

import asyncio
import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from event_loops import LIBRARIES, each_library, under_both
from paths import patient_window
from support import PATIENCE, assert_components, occupied

import parallel_device as pdev
from parallel_device._dispatch import lifecycle

WAITS = {
    "run": lambda dev: dev.run_async(int),
    "join": lambda dev: dev.start(int).join_async(),
    "tensor": lambda dev: (dev.device_ids + 1).wait_async(),
    "wait": lambda dev: dev.wait_async(),
    "close": lambda dev: dev.aclose(),
}
every_wait = pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)


@under_both
async def test_the_results_are_those_of_the_blocking_calls(lib):
    async with pdev.ParallelDevice(2) as dev:
        x = await dev.run_async(lambda a, by: a * by, dev.shard(np.arange(4)), by=2)
        assert await x.wait_async() is x
        assert_components(await dev.start(np.sum, x).join_async(), 2, 10)
    with pytest.raises(pdev.DeviceClosedError):
        await dev.run_async(int)


@every_wait
@under_both
async def test_each_is_a_checkpoint_on_an_idle_device(lib, dev, wait):
    with lib.scope() as cancel:
        cancel()
        await wait(dev)
        pytest.fail("It was not cancelled.")


@every_wait
@under_both
async def test_waiting_holds_no_thread_and_cancelling_ends_it(lib, dev, wait):
    with occupied(dev) as busy:
        threads = set(threading.enumerate())
        async with lib.group() as group:
            for _ in range(20):
                group.start(wait, dev)
            await lib.settle()
            assert group.count() == 20
            assert set(threading.enumerate()) <= threads
            group.cancel()
        assert not busy.done()


@under_both
async def test_errors_are_raised_and_reported(lib, dev):
    explode = pdev.op(lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await dev.run_async(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await explode(dev.device_ids).wait_async()
    await dev.wait_async()
    for wait in (dev.wait_async, dev.aclose):
        explode(dev.device_ids)
        with pytest.raises(ZeroDivisionError):
            await wait()


@under_both
async def test_cancelling_cancels_the_op_of_run_async_only(lib, dev):
    ran = []
    with occupied(dev):
        pending = dev.start(lambda: ran.append("joined"))
        async with lib.group() as group:
            group.start(pending.join_async)
            group.start(dev.run_async, lambda: ran.append("run"))
            await lib.settle()
            group.cancel()
    await dev.wait_async()
    assert ran == ["joined"] * 2


@under_both
async def test_run_async_in_a_cancelled_scope_dispatches_nothing(lib, dev):
    with lib.scope() as cancel:
        cancel()
        await dev.run_async(int)
    assert dev.stats()["ops_dispatched"] == 0


@under_both
async def test_a_cancelled_aclose_still_closes(lib, dev):
    with occupied(dev):
        queued = dev.start(int)
        with lib.scope() as cancel:
            cancel()
            await dev.aclose()
            pytest.fail("It was not cancelled.")
        with pytest.raises(pdev.DeviceClosedError):
            dev.start(int)
    with pytest.raises(pdev.CancelledError):
        await queued.join_async()


@pytest.mark.parametrize("is_cancelled", [False, True])
@under_both
async def test_the_exception_of_the_body_propagates(lib, is_cancelled):
    # asyncio raises a cancellation only once, so it must not be swallowed.
    is_replaced = is_cancelled and lib is LIBRARIES["asyncio"]
    with lib.scope() as cancel, pytest.raises(lib.Cancelled if is_replaced else KeyError):
        async with pdev.ParallelDevice(2) as dev:
            pending = dev.start(dev.queue("empty").get)
            if is_cancelled:
                cancel()
            raise KeyError
    with pytest.raises(pdev.CancelledError):
        pending.join(PATIENCE)


@under_both
async def test_run_async_awaits_its_turn_in_order_with_its_arguments_snapshotted(lib):
    order, host = [], np.zeros(1)
    async with pdev.ParallelDevice(1, in_flight_limit=1) as dev, lib.group() as group:
        with occupied(dev):
            async with lib.group() as impatient:
                impatient.start(dev.run_async, lambda: order.append("gave up"))
                await lib.settle()
                group.start(dev.run_async, lambda: order.append("next"))
                await lib.settle()
                impatient.cancel()
            for _ in range(10):
                group.start(dev.run_async, lambda array: order.append(array.item()), host)
                await lib.settle()
                host += 1
            assert dev.stats()["ops_dispatched"] == 1
    assert order == ["next", *range(10)]


@under_both
async def test_closing_fails_the_tasks_that_await_their_turn(lib):
    async def refused():
        with pytest.raises(pdev.DeviceClosedError):
            await dev.run_async(int)

    dev = pdev.ParallelDevice(1, in_flight_limit=1)
    async with lib.group() as outer:
        with occupied(dev):
            async with lib.group() as group:
                group.start(refused)
                group.start(refused)
                await lib.settle()
                outer.start(dev.aclose)


@under_both
async def test_run_async_does_not_block_on_a_device_that_is_not_async(lib):
    async with pdev.ParallelDevice(1, is_async=False) as dev, lib.group() as group:
        gate = threading.Event()
        group.start(dev.run_async, gate.wait, PATIENCE)
        await lib.settle()
        assert dev.stats()["ops_in_flight"] == 1
        gate.set()


@under_both
async def test_a_cancelled_block_does_not_wait_for_a_running_function(lib, monkeypatch):
    monkeypatch.setattr(lifecycle, "GRACE_SECONDS", 2 * PATIENCE)
    dev = pdev.ParallelDevice(2)
    with occupied(dev) as busy:
        with lib.scope() as cancel:
            async with dev:
                cancel()
                await lib.sleep(PATIENCE)
        assert not busy.done()
        with pytest.raises(pdev.DeviceClosedError):
            dev.start(int)


@under_both
async def test_a_failed_block_gives_up_on_a_running_function(lib, monkeypatch):
    monkeypatch.setattr(lifecycle, "GRACE_SECONDS", 0.001)
    dev = pdev.ParallelDevice(2)
    with occupied(dev) as busy:
        with pytest.raises(KeyError):
            async with dev:
                raise KeyError
        assert not busy.done()


@under_both
@pytest.mark.parametrize("call", ["tensor", "wait", "run", "put", "close"])
async def test_a_long_lazy_graph_is_flushed_by_the_housekeeping_thread(lib, call, monkeypatch):
    host, threads = np.linspace(0, 1, 2**18), []
    with warnings.catch_warnings(action="default"), patient_window():
        monkeypatch.setattr(warnings, "showwarning", lambda *_: threads.append(threading.current_thread()))
        async with pdev.ParallelDevice(2) as dev:
            x = await dev.replicate(host).wait_async()
            y = np.log(x) + 1  # Whoever computes it warns of the zero.
            assert dev._dispatcher.graph.ops == 2
            calls = {"tensor": y.wait_async, "wait": dev.wait_async, "close": dev.aclose}
            calls |= {"run": partial(dev.run_async, np.sum, y), "put": partial(dev.queue("q").put_async, y)}
            await calls[call]()
    assert ["housekeep" in each.name for each in threads] == [True], threads
    with np.errstate(divide="ignore"):
        assert np.array_equal(np.asarray(y), np.log(host) + 1)


@under_both
async def test_a_tape_hears_only_its_own_task(lib, dev):
    x, made = dev.replicate(np.arange(3.0)), []

    async def child():
        made.append(x * x)

    with pdev.GradientTape(persistent=True) as tape:
        tape.watch(x)
        async with lib.group() as group:
            group.start(child)
        own = await (x * x).wait_async()
    assert tape.gradient(made[0], x) is None
    assert np.array_equal(tape.gradient(own, x), [0, 2, 4])


def test_a_tape_around_asyncio_run_hears_its_tasks(dev):
    async def square():
        return await (x * x).wait_async()

    with pdev.GradientTape() as tape:
        tape.watch(x := dev.replicate(np.arange(3.0)))
        y = asyncio.run(square())
    assert np.array_equal(tape.gradient(y, x), [0, 2, 4])


@each_library
def test_a_device_outlives_an_event_loop(lib, dev):
    async def give_up():
        async with lib.group() as group:
            group.start(pending.join_async)
            await lib.settle()
            group.cancel()

    with occupied(dev):
        pending = dev.start(pdev.device_index)
        lib.run(give_up)
    assert_components(lib.run(pending.join_async), 0, 1)
    assert_components(lib.run(partial(dev.run_async, pdev.device_count)), 2, 2)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_that_is_closed_while_tasks_wait_is_harmless():
    async def own_device():
        async with pdev.ParallelDevice(1):
            await dev.wait_async()

    with pdev.ParallelDevice(1, in_flight_limit=1) as dev:
        queue, loop = dev.queue("q"), asyncio.new_event_loop()
        with occupied(dev):
            waits = [dev.run_async(int), dev.run_async(int), queue.get_async(), queue.get_async(), own_device()]
            tasks = [weakref.ref(loop.create_task(wait)) for wait in waits]
            loop.run_until_complete(LIBRARIES["asyncio"].settle())
            loop.close()
        del waits
        queue.put(7)
        assert int(asyncio.run(queue.get_async())) == 7
        assert_components(asyncio.run(dev.run_async(pdev.device_count)), 1)
    gc.collect()
    assert not any(task() for task in tasks)


def test_loops_on_several_threads_share_a_device_and_a_queue():
    async def serve(lib, first):
        async def one(number):
            await queue.put_async(await dev.run_async(lambda: number))
            got.append(int(dev.unpack(await queue.get_async())[0]))

        async with lib.group() as group:
            for number in range(first, first + 25):
                group.start(one, number)

    got = []
    with pdev.ParallelDevice(2, in_flight_limit=2) as dev, ThreadPoolExecutor(4) as pool:
        queue = dev.queue("q", 2)
        libs = [*LIBRARIES.values()] * 2
        for job in [pool.submit(lib.run, partial(serve, lib, 25 * at)) for at, lib in enumerate(libs)]:
            job.result()
    assert sorted(got) == list(range(100))


def test_awaiting_with_no_loop_is_refused(dev):
    with pytest.raises(RuntimeError, match="trio or asyncio"):
        dev.run_async(int).send(None)
