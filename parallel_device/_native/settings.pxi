# What the core is told by the Python layers above it.

cdef class CoreThresholds:
    """The thresholds that the core reads. `Thresholds` derives from it, and explains them."""

    cdef public npy_intp eager, eager_sharded, lazy, largest_lazy, tile_bytes
    cdef public double shared_seconds, asking_seconds

    def __init__(self):
        global limits
        limits = self


@cython.final
cdef class Hooks:
    """Python's classes and functions, each set by the module that defines it. `core.pyi` describes them."""

    cdef public object tensor_type, array_type, reference_type, default_device, this_thread
    cdef public object as_component, call_on_arrays, copy_with_layout, note_fallback, place, rule_of
    cdef public object hide_frames, late_context, reported_flags, warning_filters, warn_late
    cdef public tuple libraries, packages_of_host_draws, packages_that_want_ndarrays


cdef CoreThresholds limits
cdef Hooks python = Hooks()
cdef dict recorders = {}
cdef set traces = set()
cdef object NO_INDEX = object()

hooks, open_recorders, open_traces, NO_KEY = python, recorders, traces, NO_INDEX


cdef bint is_plain_numpy() except -1:
    """Whether this thread is inside a device function or a callback, where the one import is plain NumPy."""
    return python.this_thread.slot is not None or python.this_thread.is_numpy


cdef bint caller_is_in(tuple packages) except -1:
    """Whether the innermost Python code is in a module whose name starts with one of these."""
    cdef PyObject* names = PyEval_GetGlobals()
    name = (<dict>names).get("__name__") if names else None
    if type(name) is str and name != "__main__":
        for package in packages:
            if (<str>name).startswith(<str>package):
                return True
    return False
