# Where the elements of an array lie, so that a view costs no ndarray until NumPy needs one.

cdef enum:
    MOST_AXES = 8

cdef struct Layout:
    char* data
    int ndim
    npy_intp shape[MOST_AXES]
    npy_intp strides[MOST_AXES]

cdef enum Selection:
    NOT_BASIC  # Or not valid.
    A_VIEW
    AN_ELEMENT

cdef type ndarray = np.ndarray
cdef frozenset INTEGERS = frozenset([int, *[np.dtype(code).type for code in np.typecodes["AllInteger"]]])


cdef inline void read_layout(Layout* layout, cnp.ndarray array) noexcept:
    cdef int axis
    layout.data, layout.ndim = cnp.PyArray_BYTES(array), cnp.PyArray_NDIM(array)
    for axis in range(layout.ndim):
        layout.shape[axis], layout.strides[axis] = cnp.PyArray_DIM(array, axis), cnp.PyArray_STRIDE(array, axis)


cdef inline npy_intp size_of(Layout* layout) noexcept nogil:
    cdef npy_intp size = 1
    cdef int axis
    for axis in range(layout.ndim):
        size *= layout.shape[axis]
    return size


cdef tuple shape_of(Layout* layout):
    return tuple([layout.shape[axis] for axis in range(layout.ndim)])


cdef bint has_shape(Layout* layout, Layout* other) noexcept:
    return layout.ndim == other.ndim and not memcmp(layout.shape, other.shape, layout.ndim * sizeof(npy_intp))


cdef void transpose(Layout* layout) noexcept:
    cdef int axis, other
    for axis in range(layout.ndim // 2):
        other = layout.ndim - 1 - axis
        layout.shape[axis], layout.shape[other] = layout.shape[other], layout.shape[axis]
        layout.strides[axis], layout.strides[other] = layout.strides[other], layout.strides[axis]


cdef inline bint is_integer(object thing) noexcept:
    return type(thing) is int or (isinstance(thing, cnp.integer) and type(thing) in INTEGERS)


cdef inline bint is_bound(object thing) noexcept:
    return thing is None or is_integer(thing)


cdef inline bint add_axis(Layout* layout, npy_intp length, npy_intp stride) noexcept:
    if layout.ndim == MOST_AXES:
        return False
    layout.shape[layout.ndim], layout.strides[layout.ndim] = length, stride
    layout.ndim += 1
    return True


cdef Selection select(Layout* layout, object key) except? NOT_BASIC:
    """Apply a basic index to a layout, which stays as it is for any other index."""
    cdef tuple entries = key if type(key) is tuple else (key,)
    cdef Layout result
    cdef Py_ssize_t start, stop, step, length
    cdef int axis = 0, spare = layout.ndim, ellipses = 0
    for entry in entries:
        ellipses += entry is Ellipsis
        spare -= entry is not Ellipsis and entry is not None
    if spare < 0 or ellipses > 1:
        return NOT_BASIC
    result.data, result.ndim = layout.data, 0
    for entry in entries:
        if type(entry) is slice:
            if not (is_bound((<slice>entry).start) and is_bound((<slice>entry).stop) and is_bound((<slice>entry).step)):
                return NOT_BASIC
            PySlice_Unpack(entry, &start, &stop, &step)
            length = PySlice_AdjustIndices(layout.shape[axis], &start, &stop, step)
            if length == 0:
                start, step = 0, 1
            if not add_axis(&result, length, layout.strides[axis] * (step if length > 1 else 1)):
                return NOT_BASIC
        elif entry is None:
            if not add_axis(&result, 1, 0):
                return NOT_BASIC
            continue
        elif entry is Ellipsis:
            for _ in range(spare):
                if not add_axis(&result, layout.shape[axis], layout.strides[axis]):
                    return NOT_BASIC
                axis += 1
            continue
        elif is_integer(entry):
            start = clipped_index(entry, NULL)
            start += layout.shape[axis] if start < 0 else 0
            if not 0 <= start < layout.shape[axis]:
                return NOT_BASIC
        else:
            return NOT_BASIC
        result.data += start * layout.strides[axis]
        axis += 1
    for axis in range(axis, layout.ndim):
        if not add_axis(&result, layout.shape[axis], layout.strides[axis]):
            return NOT_BASIC
    layout[0] = result
    return A_VIEW if result.ndim or ellipses else AN_ELEMENT


cdef bint broadcast_with(Layout* whole, Layout* layout) noexcept:
    """Widen the shape of `whole` to take in another. False if the two do not broadcast."""
    cdef int axis, added = layout.ndim - whole.ndim
    cdef npy_intp length
    if added > 0:
        memmove(whole.shape + added, whole.shape, whole.ndim * sizeof(npy_intp))
        memcpy(whole.shape, layout.shape, added * sizeof(npy_intp))
        whole.ndim = layout.ndim
    for axis in range(1, layout.ndim + 1):
        length = layout.shape[layout.ndim - axis]
        if whole.shape[whole.ndim - axis] == 1:
            whole.shape[whole.ndim - axis] = length
        elif length != 1 and length != whole.shape[whole.ndim - axis]:
            return False
    return True


cdef void spread_strides(npy_intp* strides, Layout* layout, int ndim) noexcept:
    """The strides of a layout that is broadcast to `ndim` axes. An axis of length one gets 0."""
    cdef int axis, own
    for axis in range(ndim):
        own = axis - ndim + layout.ndim
        strides[axis] = layout.strides[own] if own >= 0 and layout.shape[own] != 1 else 0


cdef bint is_in_c_order(Layout* layout) noexcept:
    """Whether its strides never grow from one axis to the next. If no operand's do, NumPy's result is C-contiguous."""
    cdef npy_intp stride, last = 0
    cdef int axis
    for axis in range(layout.ndim):
        stride = layout.strides[axis] if layout.strides[axis] > 0 else -layout.strides[axis]
        if layout.shape[axis] != 1 and stride:
            if last and stride > last:
                return False
            last = stride
    return True


cdef bint has_negative_stride(Layout* layout) noexcept:
    cdef int axis
    for axis in range(layout.ndim):
        if layout.strides[axis] < 0 and layout.shape[axis] > 1:
            return True
    return False


cdef bint repeats_elements(Layout* layout, Layout* whole) noexcept:
    """Whether a layout stands still along some axis, once it is broadcast to the shape of `whole`."""
    cdef npy_intp strides[MOST_AXES]
    cdef int axis
    spread_strides(strides, layout, whole.ndim)
    for axis in range(whole.ndim):
        if strides[axis] == 0 and whole.shape[axis] > 1:
            return True
    return False


cdef cnp.ndarray new_array(Layout* layout, cnp.dtype dtype):
    """Like ``np.empty`` with a layout's shape."""
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(ndarray, dtype, layout.ndim, layout.shape, NULL, NULL, 0, NULL)


cdef cnp.ndarray view_of(cnp.ndarray base, Layout* layout):
    cdef cnp.dtype dtype = <cnp.dtype>cnp.PyArray_DESCR(base)
    cdef int flags = cnp.PyArray_FLAGS(base) & cnp.NPY_ARRAY_WRITEABLE
    Py_INCREF(dtype)
    view = PyArray_NewFromDescr(ndarray, dtype, layout.ndim, layout.shape, layout.strides, layout.data, flags, NULL)
    cnp.set_array_base(view, base)
    return view
