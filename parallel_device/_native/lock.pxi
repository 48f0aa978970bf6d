# The dispatch lock. Its fields are guarded by the GIL, so taking it costs a system call only when it is contended.

@cython.final
cdef class DispatchLock:
    """A reentrant lock. Nobody sleeps while holding it, so Ctrl-C need not end a wait for it."""

    cdef PyThread_type_lock gate
    cdef unsigned long owner
    cdef int depth, waiters

    def __cinit__(self):
        self.gate = new_gate()

    def __dealloc__(self):
        if self.gate:
            PyThread_free_lock(self.gate)

    cdef inline void take(self) noexcept:
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self.depth and self.owner == thread:
            self.depth += 1
            return
        if self.depth:
            self.waiters += 1
            with nogil:
                PyThread_acquire_lock(self.gate, WAIT_LOCK)
        self.owner, self.depth = thread, 1

    cdef inline void give(self) noexcept:
        if self.depth == 1 and self.waiters:  # It passes straight to a waiter, so a busy loop cannot starve one.
            self.waiters -= 1
            self.owner = 0
            PyThread_release_lock(self.gate)
        else:
            self.depth -= 1

    def is_owned(self):
        """Whether the calling thread holds it."""
        return self.depth > 0 and self.owner == <unsigned long>PyThread_get_thread_ident()

    def __enter__(self):
        self.take()

    def __exit__(self, *exception):
        self.give()


cdef PyThread_type_lock new_gate() except NULL:
    """A lock that is already held, for one thread to sleep on and another to release."""
    cdef PyThread_type_lock gate = PyThread_allocate_lock()
    if not gate:
        raise MemoryError("Could not allocate a lock.")
    PyThread_acquire_lock(gate, NOWAIT_LOCK)
    return gate
