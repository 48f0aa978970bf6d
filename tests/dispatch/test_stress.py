"""Threads and trio tasks do everything at once on shared devices. SOAK_OPS sets how many ops, SOAK_SEED which."""

import contextlib
import faulthandler
import gc
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import trio
from numpy.testing import assert_array_equal
from paths import forced, open_with_threads
from support import PATIENCE, assert_components

import parallel_device as pdev

OPS = int(os.environ.get("SOAK_OPS", 50_000))
SEED = int(os.environ.get("SOAK_SEED", 0))
OPS_PER_ROUND = min(OPS // 40, 40_000)
THREADS, TASKS = 4, 3
ALONE = 4
"""After each round, one thread does this many times as many ops by itself."""
SMALL, LARGE = 6, 40_000
SETTINGS = [
    {"devices": 2},
    {"devices": 3, "fusion": "blocked", "in_flight_limit": 5},
    {"devices": 2, "fusion": "off", "in_flight_bytes": 2**16},
    {"devices": 3, "is_async": False},
    {"devices": 8},
    {"devices": 1},
]


class Injected(Exception):
    pass


def fail_on(x, device, tag):
    if pdev.device_index() == device:
        raise Injected(tag)
    return pdev.all_reduce(x)


def traced_step(x, whole, variable):
    x += 1
    variable.assign_add(1)
    return pdev.all_reduce(x * 2) + whole.max(), np.cumsum(whole)


class Round:
    """A spell of work on one device, and what its users share."""

    def __init__(self, number, dev, whole_sizes):
        self.whole_sizes = whole_sizes
        self.seed = f"{SEED} {number}"
        self.dev = dev
        self.ops_before = dev.stats()["ops_dispatched"]
        self.counters = [dev.pack([np.zeros(size)] * len(dev)) for size in (SMALL, LARGE)]
        self.variable = pdev.Variable(dev.replicate(0.0))
        self.increments = [], [], []
        self.writing = threading.Lock()
        self.is_closing = False
        self.is_spent = threading.Event()

    def ops(self):
        return self.dev.stats()["ops_dispatched"] - self.ops_before

    @contextlib.contextmanager
    def until_closed(self):
        try:
            yield
        except pdev.DeviceClosedError:
            assert self.is_closing
        finally:
            self.is_spent.set()


class User:
    """Does random things to tensors of its own, and the same to NumPy arrays. Whole numbers keep them exact."""

    def __init__(self, shared, name):
        self.shared, self.dev = shared, shared.dev
        self.random = random.Random(f"{shared.seed} {name}")
        self.rng = np.random.default_rng(self.random.getrandbits(32))
        self.unchecked = []
        self.step = pdev.function(traced_step)
        self.renew()

    def renew(self):
        size = self.random.choice([SMALL, SMALL, LARGE])
        self.host = self.rng.integers(-9, 9, (len(self.dev), size)).astype(float)
        self.x = self.dev.pack(list(self.host))

    def expect(self, tensor, rows):
        self.unchecked.append((tensor, np.array(rows)))
        if len(self.unchecked) > 4:
            self.check()

    def check(self):
        while self.unchecked:
            tensor, rows = self.unchecked.pop()
            assert_array_equal(self.dev.unpack(tensor), rows, strict=True)

    def total(self):
        return [self.host.sum(axis=0)] * len(self.dev)

    def chain(self):
        x, host, k = self.x, self.host, self.random.randrange(9)
        self.expect(np.maximum(x * k - x, 1) + abs(x), np.maximum(host * k - host, 1) + abs(host))
        self.expect((x * x + k).sum(), (host * host + k).sum(axis=1))

    def write(self):
        self.expect(self.x + 0, self.host)
        lent, before = (self.dev.unpack(self.x), self.host.copy()) if self.random.random() < 0.2 else ([], [])
        view, delta = self.x[1::2], self.rng.integers(3, size=self.host.shape[1])
        self.x += delta
        self.host += delta
        view[...] = view * 2 % 7
        self.host[:, 1::2] = self.host[:, 1::2] * 2 % 7
        self.expect(self.x.copy(), self.host)
        assert_array_equal(lent, before)

    def whole(self):
        host = self.rng.integers(-9, 9, self.random.choice(self.shared.whole_sizes)).astype(float)
        whole = self.dev.replicate(host) * 2 + 1
        host = host * 2 + 1
        parts = self.dev.shard(whole)
        self.expect(self.x * whole.max(), self.host * host.max())
        self.expect(pdev.all_gather(parts), [host] * len(self.dev))
        for each in (whole, host):
            each[1:] += np.sort(each)[:-1]
            each[0] = each[-1]
        self.expect(np.cumsum(whole), [np.cumsum(host)] * len(self.dev))

    def write_shared(self):
        which = self.random.randrange(3)
        if which == 2:
            self.shared.variable.assign_add(1)
        else:
            counter = self.shared.counters[which]
            with self.shared.writing:  # As in NumPy, += is not atomic. Readers need no lock.
                counter += 1
            assert np.ptp(self.dev.gather(counter * 2 if self.random.random() < 0.5 else counter)) == 0
        self.shared.increments[which].append(1)

    def burst(self):
        """Small ops, which change paths as other threads make the devices busy and idle."""
        host = self.rng.integers(0, 9, SMALL).astype(float)
        whole = self.dev.replicate(host)
        for each in (whole, host):
            for turn in range(OPS_PER_ROUND // 60):
                each[turn % SMALL] = (each[turn % 5] * 3 + each[-1] + 1) % 7
                each[:2] = np.maximum(each[2:4] - each.min(), 1)
        self.expect(whole, [host] * len(self.dev))

    def traced(self):
        host = self.rng.integers(-9, 9, self.shared.whole_sizes[0 if self.x.size == SMALL else -1]).astype(float)
        total, sums = self.step(self.x, self.dev.replicate(host), self.shared.variable)
        self.host += 1
        self.shared.increments[2].append(1)
        self.expect(total, np.multiply(self.total(), 2) + host.max())
        self.expect(sums, [np.cumsum(host)] * len(self.dev))

    def loop(self):
        turns = self.random.randrange(4)
        start = self.x, self.dev.replicate(0)
        x, _ = pdev.while_loop(
            lambda s: s[1] < turns, lambda s: (s[0] + pdev.all_reduce(s[0][0] * 0 + 1), s[1] + 1), start
        )
        self.expect(x, self.host + turns * len(self.dev))

    def collective(self):
        self.expect(pdev.all_reduce(self.x), self.total())
        self.expect(pdev.all_gather(self.x[:2]), [self.host[:, :2].ravel()] * len(self.dev))
        self.expect(pdev.op(pdev.all_reduce)(self.x), self.total())

    def gradient(self):
        w = self.dev.replicate(3.0)
        with pdev.GradientTape() as tape:
            tape.watch(w)
            loss = pdev.all_reduce((w * w * self.x).sum())
        expected = [6 * self.host.sum()] * len(self.dev)
        self.x += 1
        self.host += 1
        self.expect(tape.gradient(loss, w), expected)

    def failure(self):
        tag, device = self.random.random(), self.random.randrange(len(self.dev))
        with pytest.raises(Injected) as caught:
            pdev.all_reduce(pdev.op(fail_on)(self.x, device, tag) + self.x).wait()
        assert caught.value.args == (tag,)
        with pytest.raises(FloatingPointError), np.errstate(divide="raise"):
            ((self.x * self.x + 1) / (self.x - self.x) * 2).wait()

    def cancellation(self):
        pending = self.dev.start(pdev.all_reduce, self.x)
        pending.cancel()
        with contextlib.suppress(pdev.CancelledError):
            self.expect(pending.join(), self.total())

    def timeout(self):
        gate = threading.Event()
        pending = self.dev.start(gate.wait)
        try:
            with pytest.raises(pdev.DeadlineExceededError):
                pending.join(self.random.choice([0, 1e-4]))
        finally:
            gate.set()
        self.expect(pending.join(), [True] * len(self.dev))

    def work(self):
        actions = [self.chain, self.write, self.write_shared, self.whole, self.traced] * 2
        actions += [self.loop, self.burst]
        actions += [self.renew, self.collective, self.gradient, self.failure, self.cancellation, self.timeout]
        with self.shared.until_closed():
            while self.goes_on():
                self.random.choice(actions)()
        self.check()

    def goes_on(self):
        if self.shared.ops() >= OPS_PER_ROUND:
            self.shared.is_spent.set()
        return not self.shared.is_spent.is_set() or self.shared.is_closing

    async def work_async(self):
        with self.shared.until_closed():
            while self.goes_on():
                self.random.choice([self.chain, self.write, self.gradient, self.renew])()
                with trio.move_on_after(self.random.choice([0, 0.002, float("inf")])):
                    self.expect(await self.dev.run_async(pdev.all_reduce, self.x), self.total())
                    self.expect(await (self.x + 1).wait_async(), self.host + 1)
                if self.random.random() < 0.2:
                    with pytest.raises(Injected):
                        await self.dev.start(fail_on, self.x, 0, "async").join_async()
        self.check()


async def run_tasks(users):
    async with trio.open_nursery() as nursery:
        for user in users:
            nursery.start_soon(user.work_async)


def play(number, lasting, whole_sizes=(SMALL, LARGE, 4 * LARGE)):
    """One round, on the device that lasts or on a new one. Returns how many ops it dispatched."""
    dev = lasting if number % 3 == 0 else pdev.ParallelDevice(**SETTINGS[number % len(SETTINGS)])
    shared = Round(number, dev, whole_sizes)
    users = [User(shared, name) for name in range(THREADS + TASKS)]
    shared.is_closing = closes_early = number % 3 == 2
    pool = ThreadPoolExecutor(THREADS + 1)
    jobs = [pool.submit(user.work) for user in users[:THREADS]] + [pool.submit(trio.run, run_tasks, users[THREADS:])]
    shared.is_spent.wait(2 * PATIENCE)
    if closes_early:  # It may report an error whose owner is yet to read it.
        with contextlib.suppress(Injected, FloatingPointError):
            dev.close()
    if wait(jobs, 2 * PATIENCE).not_done:
        faulthandler.dump_traceback(sys.__stderr__)
        pytest.fail(f"round {number} hangs")
    pool.shutdown()
    for job in jobs:
        job.result()
    if not closes_early:
        for counter, increments in zip([*shared.counters, shared.variable], shared.increments):
            assert_components(counter, *[np.full(counter.shape, float(len(increments)))] * len(dev))
        dev.wait()  # Each failure was read, and so reported.
        dev.start(fail_on, 0, len(dev) - 1, "unread")
        with pytest.raises(Injected, match="unread"):
            dev.wait() if dev is lasting else dev.close()
    return shared.ops()


def play_alone(number, dev):
    """Only a thread that has the devices to itself finds them idle, and so takes the quickest paths."""
    shared = Round(number, dev, (SMALL, LARGE, 4 * LARGE))
    user = User(shared, "alone")
    while shared.ops() < ALONE * OPS_PER_ROUND:
        user.random.choice([user.chain, user.write, user.whole, user.traced, user.loop, user.burst, user.renew])()
    user.check()
    return shared.ops()


def footprint():
    """Live objects that belong to ops, all live objects, and resident bytes where the system tells."""
    gc.collect()
    kinds = [type(each).__name__ for each in gc.get_objects()]
    of_ops = sum(kind in ("Step", "Cell", "Value", "Failure", "Status", "Dispatcher") for kind in kinds)
    try:
        with open("/proc/self/statm") as file:
            resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        resident = 0
    return np.array([of_ops, len(kinds), resident])


def test_everything_at_once(dev):
    (dev.numpy.ones(2**20) + 1).wait()  # The team starts on first use.
    threads, interval = set(threading.enumerate()), sys.getswitchinterval()
    ops, number, warm = 0, 0, None
    try:
        while ops < OPS or number <= len(SETTINGS):
            # Switching threads this often finds more races, but is slow, so a soak does it in only some rounds.
            sys.setswitchinterval(1e-5 if number <= len(SETTINGS) or number % 11 == 0 else interval)
            ops += play(number, dev) + play_alone(number, dev)
            number += 1
            if number % 10 == 0:
                print(f"{ops} ops", flush=True)
            assert {each for each in threading.enumerate() if "compil" not in each.name} <= threads
            if number == len(SETTINGS):
                warm = footprint()
    finally:
        sys.setswitchinterval(interval)
    of_ops, objects, resident = footprint() - warm
    print(f"{ops} ops in {number} rounds; growth: {objects} objects, {resident / 2**20:.0f} MiB")
    assert of_ops < 50
    assert objects < 100_000  # The caches of plans fill slowly, up to their limits.
    assert resident < 2**28


@pytest.mark.parametrize(("path", "count"), [("queued", 1), ("parallel", 3), ("fused", 8), ("compiled", 2)])
def test_everything_at_once_above_each_threshold(path, count, monkeypatch):
    monkeypatch.setitem(globals(), "LARGE", 600)
    with forced(path), open_with_threads(count) as dev:
        assert play(0, dev, (SMALL, LARGE, 4 * LARGE)) >= OPS_PER_ROUND
