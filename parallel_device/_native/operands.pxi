# Unwrapping tensors for an eager op, and wrapping its result. The caller holds the dispatch lock.

cdef enum Form:
    NUMBER  # Python's, or one of NumPy's scalars.
    ARRAY
    NODE  # A result of the lazy graph.
    PARTS  # A list with an array or a scalar for each device.


cdef inline bint owns_data(object thing) noexcept:
    return type(thing) is ndarray and cnp.PyArray_CHKFLAGS(thing, cnp.NPY_ARRAY_OWNDATA)


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class EagerOperand:
    cdef Form form
    cdef object data  # For an array: the ndarray in whose memory `layout` lies.
    cdef ReferenceBase top  # The base that holds it, if it is a tensor's.
    cdef Layout layout
    cdef int type
    cdef bint is_view  # `layout` is not that of `data`.
    cdef double[2] constant  # A number, converted for a loop.

    cdef bint take(self, object data) except -1:
        """Become an array, a scalar or a list. False for an array with too many axes."""
        self.data, self.is_view, self.layout.ndim, self.type = data, False, 0, NO_TYPE
        if type(data) is ndarray:
            if cnp.PyArray_NDIM(data) > MOST_AXES:
                return False
            self.form, self.type = ARRAY, type_of_array(data)
            read_layout(&self.layout, data)
        elif type(data) is list:
            self.form = PARTS
        else:
            self.form, self.type = NUMBER, PYTHON_FLOAT if type(data) is float else type_of_number(data)
        return True

    cdef inline bint is_pending(self) noexcept:
        return self.top is not None and (self.top.node or self.top.is_written)

    cdef object unwrap(self):
        """The array, scalar or list, with whatever the lazy graph had to do for it done."""
        if self.top is not None:
            self.top.catch_up()
        if self.form == NODE:
            self.take(self.top.result)
        return view_of(self.data, &self.layout) if self.is_view else self.data

    cdef bint is_shared(self) noexcept:
        """Whether its memory can change behind the library's back: a host array's, an alias's, a mapped file's."""
        if self.form != ARRAY or self.top is None or self.top.leases:
            return self.form == ARRAY
        cdef PyObject* base = base_of(self.data)
        return not owns_data(self.data) and (base == NULL or not owns_data(<object>base))


cdef inline bint holds_objects(cnp.ndarray array) noexcept:
    return PyDataType_REFCHK(<cnp.dtype>cnp.PyArray_DESCR(array))


cdef EagerOperand operand_of(ReferenceBase ref):
    """What a reference holds, or `None` if that is unfinished, failed or not simple to follow."""
    cdef EagerOperand operand
    if ref.parent is None:
        operand = EagerOperand.__new__(EagerOperand)
        operand.top = ref
        if ref.node:
            operand.form, operand.layout = NODE, ref.dispatcher.graph.shape
            operand.type = ref.dispatcher.graph.program.at(ref.node - 1).type
            return operand
        data = ref.result if ref.result is not None else ref.unwrap()
        return operand if data is not None and operand.take(data) else None
    if ref.is_opaque or (operand := operand_of(ref.parent)) is None:
        return None
    if operand.form == ARRAY and ref.is_transposed:
        transpose(&operand.layout)
    elif not (operand.form == ARRAY and ref.key is not NO_INDEX and select(&operand.layout, ref.key) == A_VIEW):
        data = take_view(ref, operand.unwrap())
        return operand if data is not None and operand.take(data) else None
    operand.is_view = True
    return operand


cdef object take_view(ReferenceBase ref, object base):
    """NumPy's own view op of a reference, on its parent's array or parts."""
    if type(base) is list:
        return [take_part_view(ref, part, index) for index, part in enumerate(base)]
    return None if ref.view is not None and ref.view.varies else take_part_view(ref, base, 0)


cdef object take_part_view(ReferenceBase ref, object array, object index):
    if ref.key is not NO_INDEX:
        return array[ref.key]
    if ref.view is not None:
        return ref.view(array, index)
    function, args, kwargs = ref.view_call
    return array.reshape(*args) if function is np_reshape and len(args) == 1 else function(array, *args, **kwargs)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Attempt:
    """One op on the eager path."""

    cdef DeviceBase device
    cdef DispatcherBase dispatcher
    cdef LazyGraph graph
    cdef bint has_array, has_plain_tensor, has_host_array, has_parts
    cdef int64_t flushes  # Of the lazy graph, when the operands were looked at.

    cdef inline bint is_stale(self) noexcept:
        return self.flushes != self.graph.flushes

    cdef inline bint gives_arrays(self) noexcept:
        return self.has_array and not self.has_plain_tensor

    cdef inline npy_intp limit(self) noexcept:
        """The most work that the caller does itself. An `Array` would most often be waited for anyway."""
        return max(limits.eager, limits.largest_lazy) if self.gives_arrays() else limits.eager

    cdef EagerOperand operand(self, object thing):
        """A tensor of this device, a number or a numeric host array. `None` for anything else."""
        cdef EagerOperand operand
        if is_array(thing) or (type(thing) is not float and isinstance(thing, TensorBase)):
            if (<TensorBase>thing)._device is not self.device:
                return None
            self.count(thing)
            operand = operand_of((<TensorBase>thing)._ref)
            self.has_parts |= operand is not None and operand.form == PARTS
            return operand
        if type(thing) is ndarray and cnp.PyTypeNum_ISNUMBER(cnp.PyArray_TYPE(thing)):
            self.has_host_array = True
        elif type(thing) is not float and type(thing) not in TYPES_OF_NUMBERS:
            return None
        operand = EagerOperand.__new__(EagerOperand)
        return operand if operand.take(thing) else None

    cdef inline void count(self, object tensor) noexcept:
        self.has_array |= is_array(tensor)
        self.has_plain_tensor |= not is_array(tensor)

    cdef object unwrap(self, object thing):
        cdef EagerOperand operand = self.operand(thing)
        return None if operand is None else operand.unwrap()

    cdef object numbers_in(self, object items):
        """A short list or tuple of numbers and scalar tensors, as a list of numbers. `None` for any other."""
        cdef EagerOperand operand
        cdef list numbers = []
        if not 0 < len(items) <= limits.eager_sharded:
            return None
        for item in items:
            if type(item) not in TYPES_OF_NUMBERS:
                if (operand := self.operand(item)) is None or operand.form != NUMBER:
                    return None
                item = operand.data
            numbers.append(item)
        return numbers

    cdef object wrap(self, object result):
        """A new tensor for one of NumPy's results. For `Array`s, whatever is not an array of data stays NumPy's."""
        self.dispatcher.last_id += 1
        if type(result) is not ndarray or holds_objects(result):
            if self.gives_arrays():
                return result
            if not isinstance(result, cnp.number):
                result = python.as_component(result)
        cdef TensorBase tensor = new_tensor(self.device, self.gives_arrays())
        tensor._ref.result = result
        return tensor

    cdef object wrap_parts(self, list parts):
        """`wrap` for a result on each device. `None` if their dtypes differ, which the full path reports."""
        for index, part in enumerate(parts):
            if type(part) is not ndarray or holds_objects(part):
                parts[index] = python.as_component(part)
        dtype = parts[0].dtype
        for part in parts:
            if (type(part) is not ndarray or <object>cnp.PyArray_DESCR(part) is not dtype) and part.dtype != dtype:
                return None
        self.dispatcher.last_id += 1
        cdef TensorBase tensor = new_tensor(self.device, False)
        tensor._ref.result = parts
        return tensor

    cdef TensorBase wrap_view(self, TensorBase base):
        """A new tensor that is a view of `base`. It keeps no array, which would stand in the way of writes."""
        cdef TensorBase tensor = new_tensor(self.device, self.gives_arrays())
        cdef ReferenceBase ref = tensor._ref
        ref.parent, ref.depth, ref.is_read_only = base._ref, base._ref.depth + 1, base._ref.is_read_only
        ref.owner = base if base._ref.parent is None else base._ref.owner
        return tensor

    cdef object call(self, object function, tuple args, dict kwargs, npy_intp work):
        """NumPy's own call, with memory from the pool unless it is small."""
        if work >= SMALLEST_POOLED // 8:
            return self.dispatcher.call_pooled(function, args, kwargs)
        return function(*args, **kwargs) if kwargs else function(*args)


ctypedef object (*Body)(Attempt attempt, object first, object second, object third)


cdef object try_eager(Body body, DeviceBase device, object first, object second, object third):
    """`body` under the dispatch lock. `None` if the op is left to the full path.

    That includes an op on plain tensors that raises: the full path meets the error again, and reports it as it does all
    others. The errors of `Array`s come at the call anyway.
    """
    global eager_depth
    cdef DispatcherBase dispatcher = device._dispatcher
    if not dispatcher.allows_eager or recorders or traces:
        return None
    cdef Attempt attempt = Attempt.__new__(Attempt)
    cdef DispatchLock lock = dispatcher.lock
    attempt.device, attempt.dispatcher, attempt.graph = device, dispatcher, dispatcher.graph
    lock.take()
    eager_depth += 1
    try:
        return body(attempt, first, second, third) if dispatcher.allows_eager else None
    except MemoryError:
        return None
    except Exception as error:
        if attempt.gives_arrays():
            raise python.hide_frames(error)
        python.note_fallback(error)
        return None
    finally:
        eager_depth -= 1
        lock.give()


def is_in_eager_op():
    """Whether the calling thread is inside an eager op, which has no frame of its own."""
    return eager_depth > 0


cdef list spread(object found, int count):
    """An entry for each device."""
    return found if type(found) is list else [found] * count


cdef npy_intp total_size(list parts) noexcept:
    cdef npy_intp size = 0
    for part in parts:
        size += cnp.PyArray_SIZE(part) if type(part) is ndarray else 1
    return size
