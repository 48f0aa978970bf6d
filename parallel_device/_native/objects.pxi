# The fields of tensors, references, devices and dispatchers that the core reads. Python classes derive from each.

cdef class DispatcherBase:
    """`core.pyi` describes the fields."""

    cdef public DispatchLock lock
    cdef public LazyGraph graph
    cdef public bint allows_eager, can_be_lazy, is_watched
    cdef public int64_t last_id
    cdef public int count
    cdef public object in_flight
    cdef public bint is_forked

    def locked(self, function, /, *args):
        """``function(*args)`` while no step is being published or retired."""
        cdef DispatchLock lock = self.lock
        lock.take()
        try:
            return function(*args)
        finally:
            lock.give()

    cdef object call_pooled(self, object function, tuple args, dict kwargs):
        """A NumPy call with memory from the pool, which the housekeeping thread empties once the device is idle."""
        if not self.is_watched:
            self.locked(self.watch)
        return self.graph.allocator.call_with(function, args, kwargs)

    cpdef flush_graph(self):
        """Compute the ops of the lazy graph."""
        if self.graph.ops and self.is_forked:
            self.check_open()
        self.lock.take()
        try:
            self.graph.flush()
        finally:
            self.lock.give()


cdef class DeviceBase:
    cdef public DispatcherBase _dispatcher


cdef class ReferenceBase:
    """What a tensor holds now: a node of the lazy graph, NumPy's own result, a value, or a view of a parent."""

    cdef object result  # A finished array or scalar if it is replicated, and else a list with one for each device.
    cdef object current  # Its value.
    cdef object finished  # The storage of that value, once it is known to have succeeded.
    cdef int node  # One more than its instruction in the lazy graph, or 0.
    cdef bint is_written  # The lazy graph has a store into its array.
    cdef bint is_read_only, is_transposed, is_replicated
    cdef object __weakref__
    cdef public ReferenceBase parent
    cdef public DispatcherBase dispatcher
    cdef public object key, view, view_call, undecided, waiting, mixed, stamp, owner, snapshot
    cdef readonly object memory
    cdef readonly Py_ssize_t leases
    cdef readonly bint is_ahead
    cdef public int depth
    cdef public bint is_opaque, has_mixed, is_array

    def __cinit__(self):
        self.key = NO_INDEX

    cdef inline int catch_up(self) except -1:
        if self.node or self.is_written:
            self.dispatcher.flush_graph()
        return 0

    @property
    def value(self):
        self.catch_up()
        if (self.leases and not self.is_ahead) or self.snapshot is not None:
            return self.dispatcher.locked(self._take_snapshot)
        return self._first_value() if self.current is None else self.current

    @value.setter
    def value(self, value):
        self.current, self.finished, self.result, self.snapshot = value, None, None, None
        self.is_ahead = self.leases > 0

    @property
    def is_exposed(self):
        return top_of(self).leases > 0

    @property
    def finished_shape(self):
        if self.node:
            return shape_of(&self.dispatcher.graph.shape)
        if self.result is None and (self.current.storage.step is not None or self.current.storage.deferred):
            return None
        return array.shape if type(array := self.unwrap()) is ndarray else None

    def hold_only(self, array):
        """Drop a base's value, and hold this array, which has the same contents."""
        self.current, self.finished, self.result, self.is_ahead = None, None, array, False

    def finished_array(self):
        """The array of a replicated base, or `None` unless it has succeeded."""
        self.catch_up()
        return self.unwrap()

    @property
    def ndarray(self):
        self.catch_up()
        return self.result

    @property
    def writable(self):
        return not self.is_read_only

    @writable.setter
    def writable(self, bint allowed):
        self.is_read_only = not allowed

    @property
    def lazy_meta(self):
        if not self.node:
            return None
        cdef TileProgram program = self.dispatcher.graph.program
        return shape_of(&self.dispatcher.graph.shape), DTYPES[program.at(self.node - 1).type]

    cdef object unwrap(self):
        """For a base that is not lazy: its array, scalar or list of parts. `None` unless it has succeeded."""
        if self.result is not None:
            return self.result
        is_plain = type(self) is python.reference_type  # A variable has a history to consult.
        if self.finished is not None:
            parts = self.finished.parts
            return (<list>parts)[0] if self.is_replicated else parts
        value = self.current if is_plain else self.get()
        storage = value.storage
        if storage.step is not None or storage.failure is not None or (storage.deferred and storage.is_deferred()):
            return None
        if is_plain and not value.path:
            self.finished, self.is_replicated = storage, value.replicated
        parts = value.parts()
        return parts[0] if value.replicated else parts


cdef inline ReferenceBase top_of(ReferenceBase ref):
    while ref.parent is not None:
        ref = ref.parent
    return ref


cdef list spare_references = [None] * 64  # Making and freeing one costs as much as a small op does.
cdef Py_ssize_t spare_count = 0


cdef TensorBase new_tensor(DeviceBase device, bint is_array):
    """A tensor whose reference is still empty."""
    global spare_count
    cdef TensorBase tensor = <TensorBase>new_instance(python.array_type if is_array else python.tensor_type, ())
    if spare_count:
        spare_count -= 1
        tensor._ref, spare_references[spare_count] = <ReferenceBase>spare_references[spare_count], None
    else:
        tensor._ref = <ReferenceBase>new_instance(python.reference_type, ())
    tensor._device, tensor._ref.dispatcher, tensor._ref.is_array = device, device._dispatcher, is_array
    return tensor


cdef void recycle(TensorBase tensor) noexcept:
    """Keep the reference of a tensor that is being freed, if it is the last holder and only the core has used it."""
    global spare_count
    cdef ReferenceBase ref = tensor._ref
    if ref is None or Py_REFCNT(ref) > 2 or ref.current is not None or ref.dispatcher is None:
        return
    if ref.waiting is not None or ref.has_mixed or has_weak_references(ref) or ref.leases or ref.snapshot is not None:
        return
    ref.is_read_only, ref.is_transposed, ref.depth, ref.key = False, False, 0, NO_INDEX
    ref.result = ref.view_call = ref.owner = None
    ref.parent, ref.dispatcher, tensor._ref = None, None, None
    # The collector may be freeing a cycle that held the tensor, and would go on to clear the reference.
    PyObject_GC_UnTrack(<PyObject*>ref)
    PyObject_GC_Track(<PyObject*>ref)
    if spare_count < len(spare_references):
        spare_references[spare_count] = ref
        spare_count += 1


cdef inline bint is_array(object thing) noexcept:
    return type(thing) is python.array_type
