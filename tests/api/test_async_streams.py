"""Queues and prefetch, awaited under trio and asyncio."""

import threading

import numpy as np
import pytest
from event_loops import under_both
from support import PATIENCE, assert_components, occupied

import parallel_device as pdev


@under_both
async def test_a_function_serves_tasks_through_queues(lib, dev):
    requests, answers = dev.queue("requests", 1), dev.queue("answers", 1)

    def double():
        for item in requests:
            answers.put(item * 2)
        answers.close()

    async def feed():
        for number in range(20):
            await requests.put_async(dev.shard(np.arange(2) + number))
        requests.close()

    dev.start(double)
    async with lib.group() as group:
        group.start(feed)
        got = [dev.gather(answer).tolist() async for answer in answers]
    assert got == [[2 * number, 2 * number + 2] for number in range(20)]
    for call in (answers.get_async, lambda: answers.put_async(1)):
        with pytest.raises(pdev.QueueClosedError):
            await call()


@under_both
async def test_puts_go_in_order_with_their_items_snapshotted(lib, dev):
    queue, host = dev.queue("q", 1), np.zeros(())
    threads = set(threading.enumerate())
    async with lib.group() as group:
        for _ in range(6):
            group.start(queue.put_async, host)
            await lib.settle()
            host += 1
        assert group.count() == 5 and set(threading.enumerate()) <= threads
        assert [int(await queue.get_async()) for _ in range(6)] == list(range(6))


@under_both
@pytest.mark.parametrize("turns", range(4))
async def test_cancelling_at_any_moment_loses_and_adds_nothing(lib, dev, turns):
    queue, got, put = dev.queue("q", 1), [], []

    async def get():
        got.append(int(await queue.get_async()))

    async def add():
        await queue.put_async(2)
        put.append(2)

    async def race(wait, release):
        async with lib.group() as group:
            group.start(wait)
            await lib.settle()
            release()
            for _ in range(turns):
                await lib.sleep(0)
            group.cancel()

    await race(get, lambda: queue.put(0))
    if got:
        queue.put(1)
    await race(add, lambda: got.append(int(queue.get())))
    queue.close()
    assert got[0] == 0
    assert [int(item) async for item in queue] == put


@under_both
async def test_the_failure_of_the_serving_function_is_raised(lib, dev):
    queue = dev.queue("q")
    dev.start(lambda: queue.put(1 / 0))
    with pytest.raises(ZeroDivisionError):
        await anext(queue)


@under_both
@pytest.mark.parametrize("limit", [2, 1024])
async def test_an_unfinished_view_stays_queued_while_its_copy_has_no_room(lib, limit):
    got = []

    async def get():
        got.append(await queue.get_async())

    async with pdev.ParallelDevice(2, in_flight_limit=limit) as dev, lib.group() as group:
        queue, x = dev.queue("q"), dev.shard(np.arange(4))
        with occupied(dev) as busy:
            await queue.put_async((x + 1)[1:])
            group.start(get)
            await lib.settle()
            assert not busy.done() and len(got) == (limit > 2)
    assert_components(got[0], np.array([2]), np.array([4]))


@under_both
async def test_awaiting_a_queue_inside_a_function_is_refused(lib, dev):
    queue = dev.queue("q")
    with pytest.raises(RuntimeError, match="Use put and get"):
        await dev.run_async(lambda: queue.get_async().send(None))


@under_both
async def test_prefetch_keeps_the_batch_of_a_cancelled_wait(lib, dev):
    gate = threading.Event()

    def source():
        gate.wait(PATIENCE)
        yield from np.arange(6).reshape(3, 2)

    async def take():
        await anext(batches)

    batches = dev.prefetch(source())
    async with lib.group() as group:
        group.start(take)
        await lib.settle()
        assert group.count() == 1
        gate.set()
        group.cancel()
    assert [dev.gather(batch).tolist() async for batch in batches] == [[0, 1], [2, 3], [4, 5]]
    assert await anext(batches, None) is None


@under_both
async def test_prefetch_raises_in_order_and_when_the_device_closes(lib, dev):
    batches, endless = dev.prefetch(np.full(2, 1 / n) for n in (1, 0)), dev.prefetch(iter(lambda: (np.ones(2),), None))
    assert dev.gather(await anext(batches)).tolist() == [1, 1]
    with pytest.raises(ZeroDivisionError):
        await anext(batches)
    await dev.aclose()
    with pytest.raises(pdev.DeviceClosedError):
        await anext(endless)
