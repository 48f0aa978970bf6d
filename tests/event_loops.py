"""trio and asyncio behind one face, so that an async test runs under both."""

import asyncio
import contextlib
import functools
import types

import pytest
import trio
import trio.testing
from support import PATIENCE


class Trio:
    Cancelled = trio.Cancelled
    sleep = staticmethod(trio.sleep)
    settle = staticmethod(trio.testing.wait_all_tasks_blocked)

    def run(self, function):
        async def main():
            with trio.fail_after(PATIENCE):
                return await function()

        return trio.run(main)

    @contextlib.asynccontextmanager
    async def group(self):
        async with trio.open_nursery() as nursery:
            yield types.SimpleNamespace(
                start=nursery.start_soon, cancel=nursery.cancel_scope.cancel, count=lambda: len(nursery.child_tasks)
            )

    @contextlib.contextmanager
    def scope(self):
        """Gives a function that cancels the block."""
        with trio.CancelScope() as scope:
            yield scope.cancel


class Asyncio:
    Cancelled = asyncio.CancelledError
    sleep = staticmethod(asyncio.sleep)

    async def settle(self):
        for _ in range(20):
            await asyncio.sleep(0)

    def run(self, function):
        async def main():
            async with asyncio.timeout(PATIENCE):
                return await function()

        return asyncio.run(main(), debug=True)

    @contextlib.asynccontextmanager
    async def group(self):
        tasks = []
        async with asyncio.TaskGroup() as group:
            yield types.SimpleNamespace(
                start=lambda function, *args: tasks.append(group.create_task(function(*args))),
                cancel=lambda: [task.cancel() for task in tasks],
                count=lambda: sum(not task.done() for task in tasks),
            )

    @contextlib.contextmanager
    def scope(self):
        task = asyncio.current_task()
        try:
            yield task.cancel
        except asyncio.CancelledError:
            if task.uncancel():
                raise


LIBRARIES = {"trio": Trio(), "asyncio": Asyncio()}
each_library = pytest.mark.parametrize("lib", LIBRARIES.values(), ids=LIBRARIES)


def under_both(test):
    """Run an async test under each library, which it gets as `lib`."""

    @functools.wraps(test)
    def run(**arguments):
        arguments["lib"].run(functools.partial(test, **arguments))

    return each_library(run)
