# Fourier transforms on the thread pool. Each tile calls the inner loop of NumPy's own gufunc on some of the lines.

cdef enum:
    LINE_BATCH = 16  # Tiles hold whole batches, so the same lines share NumPy's vectors as in one call.

cdef struct TransformJob:
    InnerLoop loop
    void* data
    char* factor
    Layout source, target  # The transformed axis is last.
    npy_intp batches
    int64_t tiles


cdef char* line_at(Layout* layout, npy_intp plane, npy_intp line) noexcept nogil:
    cdef char* address = layout.data + line * layout.strides[layout.ndim - 2]
    cdef int axis
    for axis in range(layout.ndim - 3, -1, -1):
        address, plane = address + plane % layout.shape[axis] * layout.strides[axis], plane // layout.shape[axis]
    return address


cdef int transform_tiles(void* args, int64_t first, int64_t end, char* scratch) noexcept nogil:
    """Returns the floating-point flags, or all of them if memory ran out."""
    cdef TransformJob* job = <TransformJob*>args
    cdef int last = job.source.ndim - 1
    cdef npy_intp lines = job.source.shape[last - 1], each = (lines + LINE_BATCH - 1) // LINE_BATCH, line, count
    cdef npy_intp batch = job.batches * first // job.tiles, stop = job.batches * end // job.tiles
    cdef npy_intp[3] lengths = [0, job.source.shape[last], job.target.shape[last]]
    cdef npy_intp[5] steps = [
        job.source.strides[last - 1], 0, job.target.strides[last - 1], job.source.strides[last], job.target.strides[last]
    ]
    cdef char* arrays[3]
    take_flags()
    while batch < stop:
        line, count = batch % each * LINE_BATCH, min(stop - batch, each - batch % each)
        arrays = [line_at(&job.source, batch // each, line), job.factor, line_at(&job.target, batch // each, line)]
        lengths[0], errno.errno = min(count * LINE_BATCH, lines - line), 0
        job.loop(arrays, lengths, steps, job.data)
        if errno.errno == errno.ENOMEM:
            with gil:
                PyErr_Clear()  # The loop has set an exception on this thread.
            return 15
        batch += count
    return take_flags()


def transform_lines(NativePool pool, gufunc, cnp.ndarray source, cnp.ndarray factor, cnp.ndarray target):
    """``gufunc(source, factor, out=target)`` for aligned arrays with two axes or more, and the dtypes of a loop.

    Returns the floating-point flags, as NumPy's bits.
    """
    cdef TransformJob job
    cdef int flags = 0
    loop, data = inner_loop_of(gufunc, f"{source.dtype.char}{factor.dtype.char}->{target.dtype.char}")
    job.loop, job.data, job.factor = <InnerLoop><uintptr_t>loop, <void*><uintptr_t>data, factor.data
    read_layout(&job.source, source)
    read_layout(&job.target, target)
    cdef npy_intp lines = source.shape[source.ndim - 2], planes = source.size // lines // source.shape[source.ndim - 1]
    cdef double seconds = 3e-9 * size_of(&job.target)
    job.batches = planes * ((lines + LINE_BATCH - 1) // LINE_BATCH)
    job.tiles = pool.tiles_for(seconds, min(job.batches, max(size_of(&job.target) >> 15, pool.size)))
    cdef Job shared = Job(transform_tiles, &job, job.tiles, 0)
    pool.run_job(&shared, seconds, &flags)
    return flags
