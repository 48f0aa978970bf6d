# Reading and writing through a mask or index arrays, on the thread pool. Each function leaves other cases to NumPy.
#
# An *item* is what one entry of the index selects: an element, or a dense block of the array's later axes.

cdef enum:
    MOST_MASK_TILES = 64
    MOST_INDICES = 3

cdef uint64_t EIGHT_TRUE = 0x0101010101010101
cdef cnp.dtype INDEX = np.dtype(np.intp)

cdef struct MaskJob:
    uint8_t* mask
    char* spread  # The array that the mask is for.
    char* packed  # The selected items, one after another.
    npy_intp count, step, size
    npy_intp ends[MOST_MASK_TILES + 1]  # How many items come before each tile.
    int64_t tiles
    bint is_write

cdef struct IndexJob:
    npy_intp* indices[MOST_INDICES]
    npy_intp lengths[MOST_INDICES]
    npy_intp strides[MOST_INDICES]
    char* spread
    char* packed
    npy_intp count, size
    int64_t tiles
    int axes
    int type  # Of the elements, if they are added.
    npy_intp packed_step  # If they are added: 1, or 0 for one number.

ctypedef fused Number:
    float
    double
    uint64_t  # For int64, whose sums wrap around.

cdef enum Move:
    CHECK, READ, WRITE, ADD_FLOATS, ADD_DOUBLES, ADD_INTEGERS


cdef inline void move_masked(MaskJob* job, int64_t tile, npy_intp size, bint is_write) noexcept nogil:
    """Eight items at a time: none, all at once, or each with no branch. The last few go one by one."""
    cdef npy_intp place = job.count * tile // job.tiles, stop = job.count * (tile + 1) // job.tiles, step = job.step
    cdef char* packed = job.packed + job.ends[tile] * size
    cdef char* end = job.packed + job.ends[tile + 1] * size
    cdef char* spread = job.spread
    cdef char* item
    cdef uint8_t* mask = job.mask
    cdef uint64_t eight
    cdef int _
    while size <= 16 and place + 8 <= stop and packed + 8 * size <= end:
        memcpy(&eight, mask + place, 8)
        item = spread + place * step
        if eight == EIGHT_TRUE and step == size:
            memcpy(item if is_write else packed, packed if is_write else item, 8 * size)
            packed += 8 * size
        elif eight:
            for _ in range(8):
                if is_write:
                    memmove(item, <char*>either(<uintptr_t>packed, <uintptr_t>item, mask[place + _]), size)
                else:
                    memcpy(packed, item, size)
                packed, item = packed + size * (mask[place + _] != 0), item + step
        place += 8
    while packed < end and place < stop:
        if mask[place]:
            memcpy(spread + place * step if is_write else packed, packed if is_write else spread + place * step, size)
            packed += size
        place += 1


cdef inline uintptr_t either(uintptr_t chosen, uintptr_t other, uint8_t flag) noexcept nogil:
    return other ^ ((chosen ^ other) & -<uintptr_t>(flag != 0))


cdef inline void move_masked_items(MaskJob* job, int64_t tile, bint is_write) noexcept nogil:
    """Each size has its own branch, in which the compiler knows it."""
    if job.size == 8:
        move_masked(job, tile, 8, is_write)
    elif job.size == 4:
        move_masked(job, tile, 4, is_write)
    elif job.size == 1:
        move_masked(job, tile, 1, is_write)
    elif job.size == 16:
        move_masked(job, tile, 16, is_write)
    else:
        move_masked(job, tile, job.size, is_write)


cdef int mask_tiles(void* job, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t tile
    for tile in range(first, end):
        if (<MaskJob*>job).is_write:
            move_masked_items(<MaskJob*>job, tile, True)
        else:
            move_masked_items(<MaskJob*>job, tile, False)
    return 0


cdef npy_intp item_bytes(cnp.ndarray array, int axes, Layout* shape) noexcept:
    """The size of what an index on the first axes selects, if that is dense, or else 0. Adds its axes to `shape`."""
    cdef npy_intp size = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    if type_of_array(array) == NO_TYPE or not 0 < axes <= array.ndim or not cnp.PyArray_SIZE(array):
        return 0
    for axis in range(axes, array.ndim):
        if not add_axis(shape, array.shape[axis], 0):
            return 0
    for axis in range(array.ndim - 1, axes - 1, -1):
        if array.shape[axis] != 1 and array.strides[axis] != size:
            return 0
        size *= array.shape[axis]
    return size


cdef bint plan_mask(MaskJob* job, NativePool pool, cnp.ndarray array, cnp.ndarray mask, Layout* shape) except -1:
    """Count what each tile selects, and set the shape of the selection."""
    cdef int64_t tile
    cdef npy_intp start, found
    if cnp.PyArray_TYPE(mask) != cnp.NPY_BOOL or not cnp.PyArray_IS_C_CONTIGUOUS(mask):
        return False
    shape.ndim, job.size = 1, 0
    size = item_bytes(array, mask.ndim, shape)
    if not size or memcmp(mask.shape, array.shape, mask.ndim * sizeof(npy_intp)):
        return False
    if array.ndim > 1 and not cnp.PyArray_IS_C_CONTIGUOUS(array):
        return False
    job.mask, job.spread, job.count, job.size = <uint8_t*>mask.data, array.data, cnp.PyArray_SIZE(mask), size
    job.step, job.ends[0] = array.strides[0] if array.ndim == 1 else job.size, 0
    job.tiles = pool.tiles_for(seconds_to_move(job.count, job.size), MOST_MASK_TILES)
    for tile in range(job.tiles):
        start = job.count * tile // job.tiles
        count_true(job.mask + start, job.count * (tile + 1) // job.tiles - start, &found)
        job.ends[tile + 1] = job.ends[tile] + found
    shape.shape[0] = job.ends[job.tiles]
    return True


cdef inline double seconds_to_move(npy_intp count, npy_intp size) noexcept:
    return count * (2e-10 + 4e-11 * size)


cdef bint is_apart(cnp.ndarray one, cnp.ndarray other) noexcept:
    """Whether two arrays lie in different stretches of memory."""
    cdef char* bounds[2][2]
    cdef cnp.ndarray array
    cdef int axis, side
    for side in range(2):
        array = other if side else one
        bounds[side][0], bounds[side][1] = array.data, array.data + cnp.PyArray_ITEMSIZE(array)
        for axis in range(array.ndim):
            bounds[side][array.strides[axis] > 0] += array.strides[axis] * (array.shape[axis] - 1)
    return bounds[0][1] <= bounds[1][0] or bounds[1][1] <= bounds[0][0]


cdef bint fits(object values, cnp.ndarray target) noexcept:
    """Whether `values` is a dense array that can be copied into `target` byte for byte."""
    if type(values) is not ndarray or type_of_array(values) != type_of_array(target):
        return False
    return cnp.PyArray_IS_C_CONTIGUOUS(values) and cnp.PyArray_ISWRITEABLE(target) and is_apart(values, target)


cdef bint is_shaped(cnp.ndarray array, Layout* shape) noexcept:
    return array.ndim == shape.ndim and not memcmp(array.shape, shape.shape, shape.ndim * sizeof(npy_intp))


cdef inline void add_item(Number* item, IndexJob* job, npy_intp place, npy_intp size) noexcept nogil:
    cdef npy_intp count = size // sizeof(Number), element
    for element in range(count):
        item[element] += (<Number*>job.packed)[(place * count + element) * job.packed_step]


cdef inline bint move_indexed(
    IndexJob* job, npy_intp start, npy_intp stop, int axes, npy_intp size, Move way
) noexcept nogil:
    """False for an index out of range."""
    cdef IndexJob own = job[0]
    cdef npy_intp place, index
    cdef char* item
    cdef int axis
    for place in range(start, stop):
        item = own.spread
        for axis in range(axes):
            index = own.indices[axis][place]
            if <size_t>index >= <size_t>own.lengths[axis]:
                index += own.lengths[axis]
                if <size_t>index >= <size_t>own.lengths[axis]:
                    return False
            item += index * own.strides[axis]
        if way == READ:
            memcpy(own.packed + place * size, item, size)
        elif way == WRITE:
            memcpy(item, own.packed + place * size, size)
        elif way == ADD_FLOATS:
            add_item(<float*>item, &own, place, size)
        elif way == ADD_DOUBLES:
            add_item(<double*>item, &own, place, size)
        elif way == ADD_INTEGERS:
            add_item(<uint64_t*>item, &own, place, size)
    return True


cdef inline bint move_indexed_items(IndexJob* job, npy_intp start, npy_intp stop, Move way) noexcept nogil:
    """The usual sizes and numbers of axes have their own branches."""
    if job.axes == 1 and job.size == 8:
        return move_indexed(job, start, stop, 1, 8, way)
    if job.axes == 1 and job.size == 4:
        return move_indexed(job, start, stop, 1, 4, way)
    if job.axes == 2 and job.size == 8:
        return move_indexed(job, start, stop, 2, 8, way)
    if job.axes == 2 and job.size == 4:
        return move_indexed(job, start, stop, 2, 4, way)
    if job.size == 1:
        return move_indexed(job, start, stop, job.axes, 1, way)
    return move_indexed(job, start, stop, job.axes, job.size, way)


cdef int gather_tiles(void* args, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef IndexJob* job = <IndexJob*>args
    return not move_indexed_items(job, job.count * first // job.tiles, job.count * end // job.tiles, READ)


cdef int scatter_all(void* args, int64_t first, int64_t end, char* scratch) noexcept nogil:
    """It is one tile, since equal indices must come in order."""
    cdef IndexJob* job = <IndexJob*>args
    take_flags()
    if job.type == cnp.NPY_DOUBLE:
        move_indexed_items(job, 0, job.count, ADD_DOUBLES)
    elif job.type == cnp.NPY_FLOAT:
        move_indexed_items(job, 0, job.count, ADD_FLOATS)
    elif job.type == cnp.NPY_INT64:
        move_indexed_items(job, 0, job.count, ADD_INTEGERS)
    else:
        move_indexed_items(job, 0, job.count, WRITE)
    return take_flags()


cdef int check_tiles(void* args, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef IndexJob* job = <IndexJob*>args
    return not move_indexed_items(job, job.count * first // job.tiles, job.count * end // job.tiles, CHECK)


cdef bint scatter(NativePool pool, IndexJob* job) except -1:
    """Write or add every item. False, with nothing written, if an index is out of range."""
    cdef double seconds = 3 * seconds_to_move(job.count, 0)
    job.tiles = pool.tiles_for(seconds, job.count)
    if pool.run_tiles(check_tiles, job, job.tiles, seconds):
        return False
    if flags := pool.run_tiles(scatter_all, job, 1, 3 * seconds_to_move(job.count, job.size)):
        PyUFunc_GiveFloatingpointErrors("at", flags)
    return True


cdef bint plan_indices(IndexJob* job, cnp.ndarray array, tuple indices, Layout* shape) noexcept:
    """Set the shape of the selection. The indices must be dense arrays of one shape."""
    cdef cnp.ndarray index
    job.axes, job.spread = 0, array.data
    if not 0 < len(indices) <= min(MOST_INDICES, array.ndim):
        return False
    for each in indices:
        if type(each) is not ndarray or type_of_array(each) != cnp.NPY_INTP or not cnp.PyArray_IS_C_CONTIGUOUS(each):
            return False
        index = each
        if not 0 < index.ndim <= MOST_AXES or not cnp.PyArray_SAMESHAPE(index, indices[0]):
            return False
        job.indices[job.axes], job.lengths[job.axes] = <npy_intp*>index.data, array.shape[job.axes]
        job.strides[job.axes], job.count = array.strides[job.axes], cnp.PyArray_SIZE(index)
        job.axes += 1
    read_layout(shape, index)
    job.size = item_bytes(array, job.axes, shape)
    return job.size > 0 and job.count > 0


cdef tuple leading_arrays(cnp.ndarray array, object key):
    """The entries of an index, without any whole slices at its end."""
    cdef tuple entries = key if type(key) is tuple else (key,)
    cdef Py_ssize_t count = len(entries)
    for entry in entries:
        if type(entry) is ndarray and cnp.PyArray_TYPE(entry) == cnp.NPY_BOOL:
            count += cnp.PyArray_NDIM(entry) - 1
    if count > array.ndim:
        return ()
    while entries and type(entries[len(entries) - 1]) is slice and entries[len(entries) - 1] == WHOLE:
        entries = entries[: len(entries) - 1]
    return entries


cpdef object select_items(NativePool pool, cnp.ndarray array, object key):
    """``array[key]`` for a mask or index arrays on the first axes, or `None`."""
    cdef MaskJob masked
    cdef IndexJob indexed
    cdef Layout shape
    cdef cnp.ndarray result
    cdef tuple entries = leading_arrays(array, key)
    if len(entries) == 1 and type(entries[0]) is ndarray and plan_mask(&masked, pool, array, entries[0], &shape):
        result = new_array(&shape, <cnp.dtype>cnp.PyArray_DESCR(array))
        masked.packed, masked.is_write = result.data, False
        pool.run_tiles(mask_tiles, &masked, masked.tiles, seconds_to_move(masked.count, masked.size))
        return result
    if not plan_indices(&indexed, array, entries, &shape):
        return None
    result = new_array(&shape, <cnp.dtype>cnp.PyArray_DESCR(array))
    cdef double seconds = 3 * seconds_to_move(indexed.count, indexed.size)
    indexed.packed, indexed.tiles = result.data, pool.tiles_for(seconds, indexed.count)
    return None if pool.run_tiles(gather_tiles, &indexed, indexed.tiles, seconds) else result


cpdef bint assign_items(NativePool pool, cnp.ndarray array, object key, object values) except -1:
    """``array[key] = values`` for such an index, and a value for each element. False if it has written nothing."""
    cdef MaskJob masked
    cdef IndexJob indexed
    cdef Layout shape
    cdef tuple entries = leading_arrays(array, key)
    if not fits(values, array) or not all([type(each) is ndarray and is_apart(each, array) for each in entries]):
        return False
    if len(entries) == 1 and plan_mask(&masked, pool, array, entries[0], &shape):
        if not is_shaped(values, &shape) or not masked.step:
            return False
        masked.packed, masked.is_write = cnp.PyArray_BYTES(values), True
        pool.run_tiles(mask_tiles, &masked, masked.tiles, seconds_to_move(masked.count, masked.size))
        return True
    if not plan_indices(&indexed, array, entries, &shape) or not is_shaped(values, &shape):
        return False
    indexed.packed, indexed.type = cnp.PyArray_BYTES(values), NO_TYPE
    return scatter(pool, &indexed)


cdef bint add_items(NativePool pool, cnp.ndarray array, object key, object values) except -1:
    """``np.add.at(array, key, values)`` for index arrays, and one number or one for each element. False as above."""
    cdef IndexJob job
    cdef Layout shape
    cdef double[2] number
    cdef tuple entries = leading_arrays(array, key)
    job.type, job.packed, job.packed_step = type_of_array(array), <char*>number, type(values) is ndarray
    if job.type not in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE, cnp.NPY_INT64) or not plan_indices(&job, array, entries, &shape):
        return False
    if not cnp.PyArray_ISWRITEABLE(array) or not all([is_apart(each, array) for each in entries]):
        return False
    if job.packed_step:
        job.packed = cnp.PyArray_BYTES(values)
        return fits(values, array) and is_shaped(values, &shape) and scatter(pool, &job)
    # NumPy adds a Python number to floats as a double.
    cdef int source = NO_TYPE if job.type == cnp.NPY_FLOAT else type_of_number(values)
    return source != NO_TYPE and convert_number(number, values, source, job.type) and scatter(pool, &job)


cdef slice WHOLE = slice(None)
