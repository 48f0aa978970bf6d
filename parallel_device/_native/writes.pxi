# Writes on the eager path, which go in place. Each body gives true if it wrote. The caller holds the dispatch lock.
#
# An array may be written in place if reference counts show that only its tensor, and perhaps the lazy graph, can see
# it. Otherwise the tensor is given a copy first, and the others keep the old values.

cdef object own_array(Attempt attempt, object array, Py_ssize_t holders):
    """An array if it has no holders but those that are known; or else a copy if it is small; or else `None`."""
    if type(array) is not ndarray:
        return None
    if is_private(array, holders + attempt.graph.holds(array)):
        return array
    if attempt.graph.ops:
        attempt.graph.flush()
        if is_private(array, holders):
            return array
    if cnp.PyArray_SIZE(array) > attempt.limit():
        return None
    return attempt.call(python.copy_with_layout, (array,), None, cnp.PyArray_SIZE(array))


cdef bint own_parts(Attempt attempt, list parts, bint is_replicated) except -1:
    """Make the arrays in a list that nothing else holds private. Equal arrays of a replicated value become one."""
    cdef Py_ssize_t index, count = len(parts)
    if is_replicated:
        for index in range(1, count):
            parts[index] = parts[0]
    for index in range(1 if is_replicated else count):
        array = parts[index]
        if (owned := own_array(attempt, array, 1 + (count if is_replicated else 1))) is None:
            return False
        if owned is not array:
            parts[index : count if is_replicated else index + 1] = [owned] * (count if is_replicated else 1)
        owned = None
    return True


cdef bint claim(Attempt attempt, TensorBase tensor) except -1:
    """Make a tensor's memory its own, to be written with no new value. False if the write needs a step.

    Call it before looking at the operands, whose arrays would look like outside references.
    """
    attempt.count(tensor)
    return not tensor._ref.is_read_only and claim_base(attempt, top_of(tensor._ref))


cdef bint claim_base(Attempt attempt, ReferenceBase top) except -1:
    if top.undecided is not None or top.has_mixed or top.waiting or top.is_ahead:
        return False
    if top.node or top.leases:
        return True
    if type(top.result) is list:
        top.result = list(top.result)
        return own_parts(attempt, top.result, False)
    if top.result is not None:
        array = top.result
        if (owned := own_array(attempt, array, 2)) is not None and top.result is array:
            top.result = owned
        return owned is not None and top.result is owned
    if top.finished is not None:
        storage, is_replicated = top.finished, top.is_replicated
    else:
        value = top.current if type(top) is python.reference_type else top.get()
        storage, is_replicated = value.storage, value.replicated
        if storage.step is not None or storage.failure is not None or value.path:
            return False
    in_flight = attempt.dispatcher.in_flight
    if storage.holds or (in_flight and storage.last_use >= in_flight[0].id):
        return False
    parts = storage.parts
    if Py_REFCNT(parts) > 2:
        storage.parts = parts = list(parts)
    return own_parts(attempt, parts, is_replicated)


cdef object writable(Attempt attempt, EagerOperand target):
    """A claimed target's array or parts, for NumPy to write, once the lazy graph has no more use for the old values."""
    if attempt.graph.ops and target.form == ARRAY and attempt.graph.holds(target.top.unwrap()):
        attempt.graph.flush()
    return target.unwrap()


cdef object all_or_none(Attempt attempt, object function, list arrays, list keys, list calls):
    """Make calls that change only ``array[key]``. If one raises, put back what was there for the full path."""
    cdef list saved = [] if attempt.gives_arrays() else [array[key].copy() for array, key in zip(arrays, keys)]
    try:
        for args, kwargs in calls:
            function(*args, **kwargs)
    except BaseException:
        for array, key, old in zip(arrays, keys, saved):
            array[key] = old
        raise
    attempt.dispatcher.last_id += 1
    return True


cdef object interpret_write(Attempt attempt, object function, tuple args, object tensor, object key):
    """``function(*args, out=tensor[key])`` for a basic index, by the interpreter. `None` if it cannot."""
    cdef EagerOperand target
    cdef Layout shape
    cdef list operands
    result = AGAIN
    while result is AGAIN:
        operands, target = operands_of(attempt, args), attempt.operand(tensor)
        if operands is None or target is None or attempt.has_parts or target.type == NO_TYPE:
            return None
        if target.form == NODE and key is not Ellipsis:
            target.unwrap()
        if attempt.is_stale():
            continue
        if key is not Ellipsis and select(&target.layout, key) != A_VIEW:
            return None
        if not (broadcast_all(&shape, operands) and broadcast_with(&shape, &target.layout)):
            return None
        result = interpret(attempt, target.type if function is None else function, operands, &shape, target)
    return result


cdef bint is_mask_of(Attempt attempt, object key, object tensor) except -1:
    """Whether an index is a boolean tensor of the same shape, and large enough for the lazy graph."""
    if not isinstance(key, TensorBase):
        return False
    cdef EagerOperand mask = attempt.operand(key), target = attempt.operand(tensor)
    if mask is None or target is None or mask.type != cnp.NPY_BOOL or target.type == cnp.NPY_BOOL:
        return False  # A target of booleans could be its own mask, which NumPy reads as it writes.
    return has_shape(&mask.layout, &target.layout) and size_of(&mask.layout) > limits.lazy


cdef bint set_element(TensorBase tensor, object key, object number) except -1:
    """``tensor[key] = number`` for a loop in Python that writes one element at a time. False if it is not that."""
    cdef ReferenceBase ref = tensor._ref
    cdef DispatcherBase dispatcher = tensor._device._dispatcher
    if type(number) is not float64 and type(number) not in TYPES_OF_NUMBERS:
        return False
    if ref.is_read_only or ref.undecided is not None or ref.has_mixed or ref.waiting is not None:
        return False
    if (array := idle_array(tensor)) is None:
        return False
    if ref.result is None and not ref.leases:
        if dispatcher.in_flight or ref.finished.holds or not is_only_holder(ref.finished, array):
            return False
    cdef char* address = element_at(array, key)
    if not address or not (ref.leases or is_private(array, 2 if ref.result is not None else 1 + dispatcher.count)):
        return False
    PyArray_Pack(<cnp.dtype>cnp.PyArray_DESCR(array), address, number)
    return True


cdef bint is_only_holder(object storage, object array) except -1:
    """Whether every part of a storage is this array, in a list that nothing else holds."""
    cdef list parts = storage.parts
    for part in parts:
        if part is not array:
            return False
    return Py_REFCNT(parts) == 2


cdef object setitem(Attempt attempt, object tensor, object key, object value):
    """The body for ``tensor[key] = value``."""
    cdef EagerOperand target
    cdef bint is_number = type(value) in TYPES_OF_NUMBERS
    if not claim(attempt, tensor) or (target := attempt.operand(tensor)) is None:
        return None
    if is_number and type(key) is not tuple and is_mask_of(attempt, key, tensor):
        if interpret_write(attempt, np_where, (key, value, tensor), tensor, ...):
            return True
    cdef Layout layout = target.layout
    cdef Selection selection = select(&layout, key) if target.form == ARRAY else NOT_BASIC
    if selection != NOT_BASIC and size_of(&layout) <= min(limits.lazy, limits.eager) and type(value) is not list:
        if (source := value if is_number else attempt.unwrap(value)) is None or attempt.has_parts:
            return None
        writable(attempt, target)[key] = source
        attempt.dispatcher.last_id += 1
        return True
    if (key := plain_key(attempt, key)) is DECLINED:
        return None
    # A cast that raises would leave a plain tensor half written, where the full path leaves an error.
    if is_plain(key) and (attempt.gives_arrays() or is_number or attempt.graph.only_warns()):
        if interpret_write(attempt, None, (value,), tensor, key):
            return True
    source = attempt.numbers_in(value) if type(value) is list else attempt.unwrap(value)
    if source is None:
        return None
    found = writable(attempt, target)
    if type(value) is list:  # Converted first, since NumPy would write the entries that come before a bad one.
        source = np.array(source, spread(found, 1)[0].dtype)
    if type(found) is list:
        keys = [on_device(key, index) for index in range(len(found))]
        if sum([selection_work(array, each) for array, each in zip(found, keys)]) > limits.eager_sharded:
            return None
        calls = [(args, {}) for args in zip(found, keys, spread(source, len(found)))]
        return all_or_none(attempt, set_item, found, keys, calls)
    if attempt.has_parts:  # It stops being replicated.
        return None
    if not (attempt.gives_arrays() and type(found) is ndarray and assign_items(attempt.graph.pool, found, key, source)):
        if selection_work(found, key) > attempt.limit():
            return None
        found[key] = source  # NumPy checks the index and the shapes first. Only a cast can fail later, and will again.
    attempt.dispatcher.last_id += 1
    return True


cdef object add_at(Attempt attempt, object tensor, object key, object value):
    """The body for ``np.add.at(tensor, key, value)``."""
    if not claim(attempt, tensor) or (target := attempt.operand(tensor)) is None:
        return None
    if (key := plain_key(attempt, key)) is DECLINED or (source := attempt.unwrap(value)) is None:
        return None
    found = writable(attempt, target)
    if not attempt.gives_arrays() or type(found) is not ndarray or attempt.has_parts:
        return None
    if cnp.PyArray_NDIM(found) == 1:  # NumPy has a loop of its own for this.
        np.add.at(found, key, source)
    elif not add_items(attempt.graph.pool, found, key, source):
        return None
    attempt.dispatcher.last_id += 1
    return True


cdef object overlay(Attempt attempt, object tensor, object mask, object value):
    """The body for ``tensor[...] = np.where(mask, value, tensor)``."""
    return interpret_write(attempt, np_where, (mask, value, tensor), tensor, ...) if claim(attempt, tensor) else None


cdef object update(Attempt attempt, object function, object tensor, object args):
    """The body for ``function(*args, out=tensor)``, where `function` is a ufunc."""
    if not claim(attempt, tensor):
        return None
    for arg in args:
        if isinstance(arg, TensorBase):
            attempt.count(arg)
    # A floating-point error is raised after the write, and the full path must then find the old values.
    if (attempt.gives_arrays() or attempt.graph.only_warns()) and interpret_write(attempt, function, args, tensor, ...):
        return True
    return write(attempt, function, tensor, (args, {"out": tensor}))


cdef object write(Attempt attempt, object function, object tensor, object call):
    """The body for any call that writes `tensor`, which is among its arguments."""
    cdef Arguments arguments = Arguments.__new__(Arguments)
    cdef EagerOperand target
    if not claim(attempt, tensor) or (target := attempt.operand(tensor)) is None:
        return None
    found = writable(attempt, target)
    if not arguments.read(attempt, call[0], call[1]) or (attempt.has_parts and type(found) is not list):
        return None
    cdef list arrays = spread(found, 1)
    largest = max([total_size(list(each) if type(each) is Parts else [each]) for each in arguments.arrays])
    if largest > (limits.eager_sharded if attempt.has_parts else attempt.limit()):
        return None
    calls = [arguments.on_device(index) for index in range(len(arrays))]
    return all_or_none(attempt, function, arrays, [...] * len(arrays), calls)
