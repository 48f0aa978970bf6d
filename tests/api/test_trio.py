"""The waiting calls as trio checkpoints."""

import threading

import numpy as np
import pytest
import trio
from support import PATIENCE, assert_components, occupied
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

import parallel_device as pdev

WAITS = {
    "run": lambda dev: dev.run_async(int),
    "join": lambda dev: dev.start(int).join_async(),
    "tensor": lambda dev: (dev.device_ids + 1).wait_async(),
    "wait": lambda dev: dev.wait_async(),
    "close": lambda dev: dev.aclose(),
}
every_wait = pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)


async def test_the_results_are_those_of_the_blocking_calls():
    async with pdev.ParallelDevice(2) as dev:
        x = await dev.run_async(lambda a, by: a * by, dev.shard(np.arange(4)), by=2)
        assert await x.wait_async() is x
        assert_components(await dev.start(np.sum, x).join_async(), 2, 10)
    with pytest.raises(pdev.DeviceClosedError):
        await dev.run_async(int)


@every_wait
async def test_each_is_a_checkpoint_on_an_idle_device(dev, wait):
    with assert_checkpoints():
        await wait(dev)


@every_wait
async def test_waiting_holds_no_thread_and_cancelling_ends_it(dev, wait):
    with occupied(dev) as busy:
        threads = set(threading.enumerate())
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(wait, dev)
            await wait_all_tasks_blocked()
            assert len(nursery.child_tasks) == 20
            assert set(threading.enumerate()) <= threads
            nursery.cancel_scope.cancel()
        assert not busy.done()


async def test_errors_are_raised_and_reported(dev):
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


async def test_cancelling_cancels_the_op_of_run_async_only(dev):
    ran = []
    with occupied(dev):
        pending = dev.start(lambda: ran.append("joined"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pending.join_async)
            nursery.start_soon(dev.run_async, lambda: ran.append("run"))
            await wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
    await dev.wait_async()
    assert ran == ["joined"] * 2


async def test_run_async_in_a_cancelled_scope_dispatches_nothing(dev):
    with trio.CancelScope() as scope:
        scope.cancel()
        await dev.run_async(int)
    assert dev.stats()["ops_dispatched"] == 0


async def test_a_cancelled_aclose_still_closes(dev):
    with occupied(dev):
        queued = dev.start(int)
        with trio.CancelScope() as scope:
            scope.cancel()
            await dev.aclose()
        assert scope.cancelled_caught
        with pytest.raises(pdev.DeviceClosedError):
            dev.start(int)
    with pytest.raises(pdev.CancelledError):
        await queued.join_async()


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_the_exception_of_the_body_propagates(is_cancelled):
    with pytest.raises(KeyError), trio.CancelScope() as scope:
        async with pdev.ParallelDevice(2) as dev:
            pending = dev.start(dev.queue("empty").get)
            if is_cancelled:
                scope.cancel()
            raise KeyError
    with pytest.raises(pdev.CancelledError):
        pending.join(PATIENCE)


async def test_run_async_awaits_its_turn_in_order_with_its_arguments_snapshotted():
    order, host = [], np.zeros(1)
    async with pdev.ParallelDevice(1, in_flight_limit=1) as dev, trio.open_nursery() as nursery:
        with occupied(dev):
            with trio.move_on_after(0.01):
                await dev.run_async(lambda: order.append("gave up"))
            for _ in range(10):
                nursery.start_soon(dev.run_async, lambda array: order.append(array.item()), host)
                await wait_all_tasks_blocked()
                host += 1
            assert dev.stats()["ops_dispatched"] == 1
    assert order == list(range(10))


async def test_closing_fails_the_tasks_that_await_their_turn():
    async def refused():
        with pytest.raises(pdev.DeviceClosedError):
            await dev.run_async(int)

    dev = pdev.ParallelDevice(1, in_flight_limit=1)
    async with trio.open_nursery() as outer:
        with occupied(dev):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(refused)
                nursery.start_soon(refused)
                await wait_all_tasks_blocked()
                outer.start_soon(dev.aclose)


async def test_run_async_does_not_block_on_a_device_that_is_not_async():
    async with pdev.ParallelDevice(1, is_async=False) as dev, trio.open_nursery() as nursery:
        gate = threading.Event()
        nursery.start_soon(dev.run_async, gate.wait, PATIENCE)
        await wait_all_tasks_blocked()
        assert dev.stats()["ops_in_flight"] == 1
        gate.set()


def test_a_device_outlives_an_event_loop(dev):
    async def give_up():
        with trio.move_on_after(0.001):
            await pending.join_async()

    with occupied(dev):
        pending = dev.start(pdev.device_index)
        trio.run(give_up)
    assert_components(trio.run(pending.join_async), 0, 1)
    assert_components(trio.run(dev.run_async, pdev.device_count), 2, 2)
