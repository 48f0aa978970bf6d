"""Workers plan their batches at the same time."""

import threading

import numpy as np
from support import PATIENCE

from parallel_device._ir.affine import into
from parallel_device._ir.index_expressions import Filled, Joined, Moved

ZERO = Filled((1,), np.dtype(float), np.float64(0))


def moved(source):
    return Moved(ZERO.shape, ZERO.dtype, source, into((range(1),)))


def joined(source):
    return Joined(ZERO.shape, ZERO.dtype, 0, (source,))


def test_threads_that_visit_expressions_in_opposite_orders_do_not_deadlock():
    both_are_inside, found = threading.Barrier(2), []

    class Meeting:
        def __init__(self, source):
            self.source = source

        @property
        def work(self):
            both_are_inside.wait(PATIENCE)
            return self.source.work

    roots = moved(Meeting(joined(ZERO))), joined(Meeting(moved(ZERO)))
    threads = [threading.Thread(target=lambda root=root: found.append(root.work), daemon=True) for root in roots]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert found == [frozenset(), frozenset()]
