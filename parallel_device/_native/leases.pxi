# Sharing an `Array`'s memory with NumPy. Each ndarray that is handed out, an *alias*, has a lease as its base.
#
# While a base has a lease it is *exposed*: its memory stays where it is, writes go in place, and no op on it is held
# back. The full path, whose values never change, is given snapshots of it.

@cython.final
@cython.no_gc
cdef class Lease:
    """Keeps the memory of a base alive and exposed."""

    cdef ReferenceBase top  # `None` for a mapped file, which nobody can write and no op is held back for.
    cdef object memory

    def __dealloc__(self):
        if self.top is not None:
            self.top.leases -= 1
            if not self.top.leases:
                self.top.memory, self.top.is_ahead = None, False

    def keep_for_good(self):
        """Leave the base exposed for the rest of its life, since a bare address has been given out."""
        if self.top is not None:
            self.top.leases += 1


cdef object array_of(ReferenceBase ref, object memory):
    """The view of a base's array that a reference stands for."""
    cdef list chain = []
    while ref.parent is not None:
        chain.append(ref)
        ref = ref.parent
    for ref in reversed(chain):
        memory = take_part_view(ref, memory, 0)
    return memory


cdef bint expose(Attempt attempt, ReferenceBase top, bint may_copy) except -1:
    """Make a finished base's memory its own, and note it. Whatever else can see the old values keeps them."""
    if not claim_base(attempt, top):
        if not may_copy:
            return False
        old = top.unwrap()
        copy = attempt.call(python.copy_with_layout, (old,), None, cnp.PyArray_SIZE(old))
        if top.current is not None:
            top.snapshot = weakref.ref(top.current)
        top.current, top.finished, top.result = None, None, copy
    memory = top.unwrap()
    if attempt.graph.ops and attempt.graph.holds(memory):
        attempt.graph.flush()
    top.memory, top.dispatcher = memory, attempt.dispatcher
    return True


cdef object leased_alias(Attempt attempt, ReferenceBase ref, bint may_copy):
    cdef ReferenceBase top = top_of(ref)
    cdef Lease lease = Lease.__new__(Lease)
    if top.undecided is not None or top.waiting or top.is_ahead:
        return None
    if not top.leases:
        top.catch_up()
        if type(memory := top.unwrap()) is not ndarray:
            return None
        lease.memory = memory if top.is_read_only and not cnp.PyArray_ISWRITEABLE(memory) else None
        memory = None
        if lease.memory is None and not expose(attempt, top, may_copy):
            return None
    if lease.memory is None:
        lease.top, lease.memory = top, top.memory
        top.leases += 1
    cdef cnp.ndarray array = array_of(ref, lease.memory)
    cdef cnp.dtype dtype = <cnp.dtype>cnp.PyArray_DESCR(array)
    cdef int flags = 0 if ref.is_read_only else cnp.NPY_ARRAY_WRITEABLE
    Py_INCREF(dtype)
    alias = PyArray_NewFromDescr(ndarray, dtype, array.ndim, array.shape, array.strides, array.data, flags, NULL)
    cnp.set_array_base(alias, lease)
    return alias


cpdef object try_lend(TensorBase tensor, bint is_settled=False):
    """An alias of a finished `Array` on CPUs, or `None`. With `is_settled`, nothing is to be gained by waiting."""
    cdef DispatcherBase dispatcher = tensor._device._dispatcher
    cdef DispatchLock lock = dispatcher.lock
    if not is_settled and (not dispatcher.allows_eager or recorders or traces):
        return None
    cdef Attempt attempt = Attempt.__new__(Attempt)
    attempt.device, attempt.dispatcher, attempt.graph = tensor._device, dispatcher, dispatcher.graph
    lock.take()
    try:
        return leased_alias(attempt, tensor._ref, is_settled or not dispatcher.in_flight)
    finally:
        lock.give()


cpdef Lease lease_of(object array):
    """The lease behind an alias, or a view of one. `None` for any other array."""
    while isinstance(array, ndarray) and base_of(array) != NULL:
        array = <object>base_of(array)
    return array if type(array) is Lease else None
