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
    cdef public tuple libraries


cdef CoreThresholds limits
cdef Hooks python = Hooks()
cdef dict recorders = {}
cdef set traces = set()
cdef object NO_INDEX = object()

hooks, open_recorders, open_traces, NO_KEY = python, recorders, traces, NO_INDEX
