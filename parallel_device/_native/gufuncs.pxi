# Fourier transforms and matrix products on the thread pool. Each tile calls the inner loop of NumPy's own gufunc.
#
# They take aligned arrays with the dtypes of a loop, and return the floating-point flags, as NumPy's bits.

cdef enum:
    LINE_BATCH = 16  # Tiles hold whole batches, so the same lines share NumPy's vectors as in one call.
    NO_MEMORY = 16  # Among the flags.

cdef struct GufuncLoop:
    InnerLoop function
    void* data

cdef struct ProductJob:
    GufuncLoop loop
    Layout left, right, out
    npy_intp strip
    int64_t tiles
    int axis

cdef struct TransformJob:
    GufuncLoop loop
    char* factor
    Layout source, target  # The transformed axis is last.
    npy_intp batches
    int64_t tiles


cdef GufuncLoop loop_of(object gufunc, cnp.ndarray first, cnp.ndarray second, cnp.ndarray out) except *:
    function, data = inner_loop_of(gufunc, f"{first.dtype.char}{second.dtype.char}->{out.dtype.char}")
    return GufuncLoop(<InnerLoop><uintptr_t>function, <void*><uintptr_t>data)


cdef int call_loop(GufuncLoop* loop, char** arrays, npy_intp* lengths, npy_intp* steps) noexcept nogil:
    take_flags()
    errno.errno = 0
    loop.function(arrays, lengths, steps, loop.data)
    if errno.errno != errno.ENOMEM:
        return take_flags()
    with gil:
        PyErr_Clear()  # The loop may have set an exception on this thread.
    return NO_MEMORY


cdef int run_gufunc(NativePool pool, TileFunction function, void* job, int64_t tiles, double seconds) except -1:
    pool.ensure_started()
    cdef int flags = pool.run_tiles(function, job, tiles, max(seconds, GIL_SECONDS))
    if flags & NO_MEMORY:
        raise MemoryError("One of NumPy's loops could not allocate its buffers.")
    return flags


cdef char* line_at(Layout* layout, npy_intp plane, npy_intp line) noexcept nogil:
    cdef char* address = layout.data + line * layout.strides[layout.ndim - 2]
    cdef int axis
    for axis in range(layout.ndim - 3, -1, -1):
        address, plane = address + plane % layout.shape[axis] * layout.strides[axis], plane // layout.shape[axis]
    return address


cdef int transform_tiles(void* args, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef TransformJob* job = <TransformJob*>args
    cdef int last = job.source.ndim - 1
    cdef npy_intp lines = job.source.shape[last - 1], each = (lines + LINE_BATCH - 1) // LINE_BATCH, line, count
    cdef npy_intp batch = job.batches * first // job.tiles, stop = job.batches * end // job.tiles
    cdef npy_intp[3] lengths = [0, job.source.shape[last], job.target.shape[last]]
    cdef npy_intp* reads = job.source.strides
    cdef npy_intp* writes = job.target.strides
    cdef npy_intp[5] steps = [reads[last - 1], 0, writes[last - 1], reads[last], writes[last]]
    cdef char* arrays[3]
    cdef int flags = 0
    while batch < stop:
        line, count = batch % each * LINE_BATCH, min(stop - batch, each - batch % each)
        arrays = [line_at(&job.source, batch // each, line), job.factor, line_at(&job.target, batch // each, line)]
        lengths[0], batch = min(count * LINE_BATCH, lines - line), batch + count
        flags |= call_loop(&job.loop, arrays, lengths, steps)
    return flags


def transform_lines(NativePool pool, gufunc, cnp.ndarray source, cnp.ndarray factor, cnp.ndarray target):
    """``gufunc(source, factor, out=target)`` for arrays with two axes or more."""
    cdef TransformJob job
    job.loop, job.factor = loop_of(gufunc, source, factor, target), factor.data
    read_layout(&job.source, source)
    read_layout(&job.target, target)
    cdef npy_intp lines = source.shape[source.ndim - 2], planes = source.size // lines // source.shape[source.ndim - 1]
    cdef double seconds = 3e-9 * size_of(&job.target)
    job.batches = planes * ((lines + LINE_BATCH - 1) // LINE_BATCH)
    job.tiles = pool.tiles_for(seconds, min(job.batches, max(size_of(&job.target) >> 15, pool.size)))
    return run_gufunc(pool, transform_tiles, &job, job.tiles, seconds)


cdef int product_tiles(void* args, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef ProductJob* job = <ProductJob*>args
    cdef npy_intp[4] lengths = [1, job.out.shape[0], job.left.shape[1], job.out.shape[1]]
    cdef npy_intp[9] steps = [0, 0, 0, 0, 0, 0, 0, 0, 0]
    cdef npy_intp start, stop, length = job.out.shape[job.axis]
    cdef char* arrays[3]
    cdef int64_t tile
    cdef int flags = 0
    memcpy(&steps[3], job.left.strides, 2 * sizeof(npy_intp))
    memcpy(&steps[5], job.right.strides, 2 * sizeof(npy_intp))
    memcpy(&steps[7], job.out.strides, 2 * sizeof(npy_intp))
    for tile in range(first, end):
        start, stop = length * tile // job.tiles, length * (tile + 1) // job.tiles
        while start < stop:
            arrays = [job.left.data, job.right.data, job.out.data + start * job.out.strides[job.axis]]
            arrays[job.axis] += start * (job.right.strides[1] if job.axis else job.left.strides[0])
            lengths[1 + 2 * job.axis], start = min(job.strip, stop - start), start + job.strip
            flags |= call_loop(&job.loop, arrays, lengths, steps)
    return flags


def multiply_in_tiles(NativePool pool, cnp.ndarray left, cnp.ndarray right, cnp.ndarray out, int axis, tiles, strip):
    """``np.matmul(left, right, out)`` for matrices. A tile takes its part of an axis of `out` a `strip` at a time."""
    cdef ProductJob job
    job.loop, job.axis, job.tiles, job.strip = loop_of(np.matmul, left, right, out), axis, tiles, strip
    read_layout(&job.left, left)
    read_layout(&job.right, right)
    read_layout(&job.out, out)
    return run_gufunc(pool, product_tiles, &job, job.tiles, WAKING_SECONDS)
