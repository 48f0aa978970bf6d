# ``tensor[key]`` on the eager path. The caller holds the dispatch lock.

cdef object plain_bound(Attempt attempt, object bound):
    if bound is None or type(bound) is int:
        return bound
    found = attempt.unwrap(bound)
    return int(found) if is_integer(found) else DECLINED


cdef object plain_entry(Attempt attempt, object entry):
    if entry is None or entry is Ellipsis or type(entry) is int:
        return entry
    if type(entry) is slice:
        bounds = [plain_bound(attempt, each) for each in (entry.start, entry.stop, entry.step)]
        return DECLINED if DECLINED in bounds else slice(*bounds)
    if type(entry) is list and (numbers := attempt.numbers_in(entry)) is not None:
        entry = np.array(numbers)
    found = attempt.unwrap(entry)
    if is_integer(found):
        return int(found)
    if type(found) is list and all([type(part) is ndarray and part.ndim for part in found]):
        return Parts(found)
    return found if type(found) is ndarray and cnp.PyArray_NDIM(found) else DECLINED


cdef inline bint is_int_or_none(object bound) noexcept:
    return bound is None or type(bound) is int


cdef bint is_plain(object key) noexcept:
    """Whether an index is basic, and has only Python's own integers."""
    for entry in <tuple>key if type(key) is tuple else (key,):
        if type(entry) is slice:
            if not (is_int_or_none((<slice>entry).start) and is_int_or_none((<slice>entry).stop)):
                return False
            if not is_int_or_none((<slice>entry).step):
                return False
        elif not (is_int_or_none(entry) or entry is Ellipsis):
            return False
    return True


cdef object plain_key(Attempt attempt, object key):
    """An index as ints, slices, arrays and `Parts`, or `DECLINED`."""
    if is_plain(key):
        return key
    cdef list entries = []
    for entry in <tuple>key if type(key) is tuple else (key,):
        if (entry := plain_entry(attempt, entry)) is DECLINED:
            return DECLINED
        entries.append(entry)
    return tuple(entries)


cdef int axes_taken(object entry) noexcept:
    if type(entry) is ndarray and cnp.PyArray_TYPE(entry) == cnp.NPY_BOOL:
        return cnp.PyArray_NDIM(entry)
    return entry is not None and entry is not Ellipsis


cdef double selection_work(cnp.ndarray array, object key) except -1:
    """At most how many elements an index selects, halved: a copy fuses with nothing, and is soon over."""
    cdef tuple entries = key if type(key) is tuple else (key,)
    cdef Py_ssize_t start, stop, step
    cdef double size = 1, masked = 1
    cdef int axis = 0, spare = array.ndim
    for entry in entries:
        spare -= axes_taken(entry)
    if spare < 0:
        return 0  # NumPy raises.
    indices = []
    for entry in entries:
        if type(entry) is slice:
            PySlice_Unpack(entry, &start, &stop, &step)
            size *= PySlice_AdjustIndices(cnp.PyArray_DIM(array, axis), &start, &stop, step)
        elif entry is Ellipsis:
            for _ in range(spare):
                size *= cnp.PyArray_DIM(array, axis)
                axis += 1
            spare = 0
        elif type(entry) is ndarray and cnp.PyArray_TYPE(entry) == cnp.NPY_BOOL:
            masked = max(masked, cnp.PyArray_SIZE(entry))
        elif type(entry) is ndarray:
            indices.append(entry)
        axis += axes_taken(entry)
    for axis in range(axis, array.ndim):
        size *= cnp.PyArray_DIM(array, axis)
    return size * masked * broadcast_size(indices) / 2


cdef object index_parts(Attempt attempt, TensorBase tensor, object found, object key):
    cdef int count = attempt.dispatcher.count
    cdef list arrays = spread(found, count), keys = [on_device(key, index) for index in range(count)]
    if any([type(array) is not ndarray for array in arrays]):
        return None
    if not is_plain(key):
        if sum([selection_work(array, each) for array, each in zip(arrays, keys)]) > limits.eager_sharded:
            return None
        return attempt.wrap_parts([array[each] for array, each in zip(arrays, keys)])
    cdef list parts = [array[key] for array in arrays]
    if all([type(part) is ndarray for part in parts]):
        return indexed_view(attempt, tensor, key)
    return attempt.wrap_parts(parts) if all([type(part) in TYPES_OF_NUMBERS for part in parts]) else None


cdef object indexed_view(Attempt attempt, TensorBase base, object key):
    if base._ref.depth >= DEEPEST_VIEW:
        return None
    cdef TensorBase tensor = attempt.wrap_view(base)
    tensor._ref.key = key
    return tensor


cdef object getitem(Attempt attempt, object tensor, object key, object unused):
    """The body for ``tensor[key]``."""
    cdef EagerOperand operand = attempt.operand(tensor)
    if operand is None or operand.form == NUMBER:
        return None
    if operand.form == NODE:
        operand.unwrap()
    if is_array(key) and operand.form == ARRAY and type(index := attempt.unwrap(key)) is ndarray:
        if cnp.PyArray_NDIM(index) and not attempt.has_parts:
            return select_from(attempt, operand.unwrap(), index)
    cdef Layout layout = operand.layout
    cdef Selection selection = select(&layout, key) if operand.form == ARRAY else NOT_BASIC
    if selection != AN_ELEMENT:
        if (key := plain_key(attempt, key)) is DECLINED:
            return None
        if attempt.has_parts:
            return index_parts(attempt, tensor, operand.unwrap(), key)
        if selection == NOT_BASIC:
            selection = select(&layout, key)
    if selection == A_VIEW:
        return indexed_view(attempt, tensor, key)
    if selection == AN_ELEMENT:
        if not cnp.PyTypeNum_ISNUMBER(cnp.PyArray_TYPE(operand.data)):
            return None
        operand.top.catch_up()
        return attempt.wrap(PyArray_Scalar(layout.data, <cnp.dtype>cnp.PyArray_DESCR(operand.data), operand.data))
    array = operand.unwrap()
    if is_plain(key):
        array[key]  # It raises, unless the view has too many axes.
        return None
    return select_from(attempt, array, key)


cdef object select_from(Attempt attempt, cnp.ndarray array, object key):
    """``array[key]`` for an index with arrays. A plain tensor's caller would rather not wait for a large one."""
    cdef npy_intp size = cnp.PyArray_SIZE(key) * cnp.PyArray_SIZE(array) if type(key) is ndarray else -1
    is_mask = type(key) is ndarray and cnp.PyArray_TYPE(key) == cnp.NPY_BOOL
    cdef double work = cnp.PyArray_SIZE(array) / 2
    if not is_mask:
        work = size if 0 < size < 4096 else selection_work(array, key)
    result = None
    if work < SMALLEST_POOLED // 16:
        result = select_items(attempt.graph.pool, array, key)
    elif work <= attempt.limit() or attempt.gives_arrays():
        result = attempt.dispatcher.call_pooled(select_items, (attempt.graph.pool, array, key), None)
    if result is None and work <= attempt.limit():
        result = attempt.call(get_item, (array, key), None, <npy_intp>work)
    return None if result is None else attempt.wrap(result)


cdef object idle_array(TensorBase tensor):
    """The array of an `Array` that is a finished base, if no op is under way. It then needs no lock."""
    cdef ReferenceBase ref = tensor._ref
    cdef DispatcherBase dispatcher = tensor._device._dispatcher
    if not is_array(tensor) or not dispatcher.allows_eager or dispatcher.lock.depth or recorders or traces:
        return None
    if ref.parent is not None or ref.is_written or (ref.result is None and ref.finished is None):
        return None
    array = ref.result if ref.result is not None else ref.unwrap()
    return array if type(array) is ndarray and type_of_array(array) != NO_TYPE else None


cdef char* element_at(cnp.ndarray array, object key) noexcept:
    """The address of the element that an index picks, if it is an int for each axis, all in range."""
    cdef char* address = cnp.PyArray_BYTES(array)
    cdef bint is_tuple = type(key) is tuple
    cdef Py_ssize_t axis, index
    if array.ndim != (len(<tuple>key) if is_tuple else 1):
        return NULL
    for axis in range(array.ndim):
        entry = (<tuple>key)[axis] if is_tuple else key
        if type(entry) is not int and type(entry) is not int64:
            return NULL
        index = clipped_index(entry, NULL)
        index += cnp.PyArray_DIM(array, axis) if index < 0 else 0
        if not 0 <= index < cnp.PyArray_DIM(array, axis):
            return NULL
        address += index * cnp.PyArray_STRIDE(array, axis)
    return address


cdef object get_element(TensorBase tensor, object key):
    """``tensor[key]`` for a loop in Python that reads one element at a time, or `None`."""
    if (array := idle_array(tensor)) is None:
        return None
    cdef char* address = element_at(array, key)
    return PyArray_Scalar(address, <cnp.dtype>cnp.PyArray_DESCR(array), array) if address else None


cdef object int64 = np.int64, get_item = operator.getitem, set_item = operator.setitem
