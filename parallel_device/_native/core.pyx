# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, nonecheck=True, auto_pickle=False
"""The compiled core. It is one extension module, made of the files that are included below, lowest layer first.

Code that is not marked ``nogil`` relies on the GIL. Ctrl-C surfaces only where it calls Python code.
"""

include "externs.pxi"
include "settings.pxi"
include "lock.pxi"
include "buffer_pool.pxi"
include "thread_pool.pxi"
include "layout.pxi"
include "loops.pxi"
include "interpreter.pxi"
include "tile_program.pxi"
include "kernels.pxi"
include "machine_code.pxi"
include "objects.pxi"
include "lazy_graph.pxi"
include "operands.pxi"
include "elementwise.pxi"
include "calls.pxi"
include "indexing.pxi"
include "writes.pxi"
include "entry_points.pxi"
include "tensor.pxi"
include "leases.pxi"
