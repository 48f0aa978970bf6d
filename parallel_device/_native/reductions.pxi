# Reductions of dense arrays along neighbouring axes, with NumPy's bits. NumPy's own spend long on each short row.

cpdef enum Reduction:
    SUM, MEAN, MAX, MIN

cdef enum:
    LONGEST_SEARCHED_ROW = 32  # On longer ones, NumPy's vector loops find an extreme sooner.
    MOST_SUBTOTALS = 16
    LEAST_COLUMNS = 256  # For one thread.

cdef struct ReductionJob:
    ReduceLoop loop
    char* source
    char* target
    npy_intp outer, length, width, itemsize
    int64_t tiles


cdef int reduce_tiles(void* args, int64_t first, int64_t end, char* scratch) noexcept nogil:
    """Tiles are blocks of the outer axis, or else of the columns, or else subtrees of a pairwise sum."""
    cdef ReductionJob* job = <ReductionJob*>args
    cdef npy_intp size = job.itemsize, block = job.length * job.width * size, start, stop, half
    cdef int64_t tile, bit
    take_flags()
    if job.outer > 1 or job.tiles == 1:
        start, stop = job.outer * first // job.tiles, job.outer * end // job.tiles
        job.loop(
            job.source + start * block, job.target + start * job.width * size, stop - start, job.length, job.width,
            job.width,
        )
    elif job.width > 1:
        start, stop = job.width * first // job.tiles, job.width * end // job.tiles
        job.loop(job.source + start * size, job.target + start * size, 1, job.length, job.width, stop - start)
    else:
        for tile in range(first, end):
            start, stop, bit = 0, job.length, job.tiles >> 1
            while bit:
                half = start + (stop - start) // 16 * 8
                start, stop, bit = half if tile & bit else start, stop if tile & bit else half, bit >> 1
            job.loop(job.source + start * size, job.target + tile * size, 1, stop - start, 1, 1)
    return take_flags()


cdef int add_subtotals(ReductionJob* job, char* total) noexcept:
    """Finish a pairwise sum. Returns the flags."""
    cdef int64_t count = job.tiles
    while count > 1:
        count >>= 1
        job.loop(job.target, job.target, count, 2, 1, 1)
    memcpy(total, job.target, job.itemsize)
    return take_flags()


cdef bint find_axes(Layout* layout, object axis, int* bounds) except -1:
    """Set the first reduced axis, and the one after the last. False unless they are valid and neighbours."""
    cdef long chosen = 0, place
    if axis is None:
        bounds[0], bounds[1] = 0, layout.ndim
        return layout.ndim > 0
    bounds[0], bounds[1] = MOST_AXES, 0
    for each in <tuple>axis if type(axis) is tuple else (axis,):
        if type(each) is not int or not -layout.ndim <= (place := clipped_index(each, NULL)) < layout.ndim:
            return False
        place += layout.ndim if place < 0 else 0
        if chosen >> place & 1:
            return False
        chosen, bounds[0], bounds[1] = chosen | 1 << place, min(bounds[0], place), max(bounds[1], place + 1)
    return chosen and chosen == (1 << bounds[1]) - (1 << bounds[0])


cdef bint has_zero(cnp.ndarray array, bint is_negative) noexcept:
    """Whether dense floats hold a zero, or with `is_negative` a negative one."""
    cdef npy_intp index
    cdef bint found = False
    cdef int shift = not is_negative
    if cnp.PyArray_TYPE(array) == cnp.NPY_DOUBLE:
        for index in range(cnp.PyArray_SIZE(array)):
            found |= (<uint64_t*>array.data)[index] << shift == <uint64_t>is_negative << 63
    else:
        for index in range(cnp.PyArray_SIZE(array)):
            found |= <uint32_t>((<uint32_t*>array.data)[index] << shift) == <uint32_t>is_negative << 31
    return found


cdef int divide_by_count(cnp.ndarray totals, double count) noexcept:
    """As ``mean`` does, in doubles. Returns the flags."""
    cdef npy_intp index
    if cnp.PyArray_TYPE(totals) == cnp.NPY_DOUBLE:
        for index in range(cnp.PyArray_SIZE(totals)):
            (<double*>totals.data)[index] /= count
    else:
        for index in range(cnp.PyArray_SIZE(totals)):
            (<float*>totals.data)[index] = <float>((<float*>totals.data)[index] / count)
    return take_flags()


cpdef object reduce_dense(NativePool pool, Reduction kind, cnp.ndarray array, object axis, bint keepdims):
    """The reduction of a C-contiguous array of floats, or the sum of booleans. `None` if NumPy has to make it."""
    cdef Layout layout, shape
    cdef ReductionJob job
    cdef int[2] bounds
    cdef int place, flags = 0, type = type_of_array(array)
    cdef double[MOST_SUBTOTALS] subtotals
    if array.ndim > MOST_AXES or not cnp.PyArray_IS_C_CONTIGUOUS(array) or not cnp.PyArray_SIZE(array):
        return None
    read_layout(&layout, array)
    if not find_axes(&layout, axis, bounds):
        return None
    job.outer = job.length = job.width = 1
    shape.ndim = 0
    for place in range(layout.ndim):
        if bounds[0] <= place < bounds[1]:
            job.length *= layout.shape[place]
        elif place < bounds[0]:
            job.outer *= layout.shape[place]
        else:
            job.width *= layout.shape[place]
        if keepdims or not bounds[0] <= place < bounds[1]:
            add_axis(&shape, 1 if bounds[0] <= place < bounds[1] else layout.shape[place], 0)
    if type == cnp.NPY_BOOL and kind == SUM and job.width == 1:
        return count_rows(array, &shape, job.outer, job.length)
    if type != cnp.NPY_DOUBLE and type != cnp.NPY_FLOAT:
        return None
    if kind >= MAX and job.width == 1 and job.length > LONGEST_SEARCHED_ROW:
        return None
    cdef cnp.ndarray result = new_array(&shape, <cnp.dtype>cnp.PyArray_DESCR(array))
    cdef double seconds = 2e-10 * cnp.PyArray_SIZE(array) + 2e-9 * job.outer
    job.loop, job.itemsize = REDUCE_LOOPS[<int>kind][type == cnp.NPY_DOUBLE], cnp.PyArray_ITEMSIZE(array)
    job.source, job.target = array.data, result.data
    job.tiles = pool.tiles_for(seconds, job.outer if job.outer > 1 else min(job.width // LEAST_COLUMNS, pool.size))
    if job.outer == job.width == 1 and kind < MAX and pool.tiles_for(seconds, job.length // (256 * MOST_SUBTOTALS)) > 1:
        job.tiles, job.target = MOST_SUBTOTALS, <char*>subtotals
    flags = pool.run_tiles(reduce_tiles, &job, job.tiles, seconds)
    if job.target != result.data:
        flags |= add_subtotals(&job, result.data)
    if kind >= MAX:
        flags = has_zero(result, False) and has_zero(array, True)  # NumPy's loops decide which zero is the extreme.
    elif kind == MEAN:
        flags |= divide_by_count(result, job.length)
    if flags:
        return None
    return result if shape.ndim else PyArray_Scalar(result.data, <cnp.dtype>cnp.PyArray_DESCR(result), result)


cdef object count_rows(cnp.ndarray mask, Layout* shape, npy_intp rows, npy_intp length):
    cdef cnp.ndarray counts = new_array(shape, INDEX)
    cdef npy_intp row
    for row in range(rows):
        count_true(<uint8_t*>mask.data + row * length, length, <npy_intp*>counts.data + row)
    return counts if shape.ndim else PyArray_Scalar(counts.data, INDEX, counts)
