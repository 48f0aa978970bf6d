# Quicker ways to make some of NumPy's calls on `Array`s. Each gives `None` for arguments that it does not take.

cdef object reduce_array(Attempt attempt, object kind, object tensor, object options):
    array = attempt.unwrap(tensor)
    if type(array) is not ndarray or (size := cnp.PyArray_SIZE(array)) > attempt.limit():
        return None
    axis, keepdims = <tuple>options
    if axis is None or size < SMALLEST_POOLED // 8:
        result = reduce_dense(attempt.graph.pool, kind, array, axis, keepdims)
    else:
        result = attempt.call(reduce_dense, (attempt.graph.pool, kind, array, axis, keepdims), None, size)
    return None if result is None else attempt.wrap(result)


def try_reduce(kind, TensorBase array not None, axis=None, *, keepdims=False):
    return try_eager(reduce_array, array._device, kind, array, (axis, keepdims)) if type(keepdims) is bool else None


cdef object fill_like(Attempt attempt, object tensor, object number, object unused):
    """A copy of a number with the shape and dtype of a tensor, whose values it does not wait for."""
    cdef EagerOperand model
    result = AGAIN
    while result is AGAIN:
        operands, model = operands_of(attempt, (number,)), attempt.operand(tensor)
        if model is None or model.form == NUMBER or model.form == PARTS or model.type == NO_TYPE:
            return None
        if model.form == ARRAY and (repeats_elements(&model.layout, &model.layout) or not is_in_c_order(&model.layout)):
            return None
        result = interpret(attempt, model.type, operands, &model.layout, None)
    return result


def try_fill_like(number, TensorBase array not None):
    return try_eager(fill_like, array._device, array, number, None)


cdef object roll_array(Attempt attempt, object tensor, object shifts, object axes):
    """Record a load whose elements are moved round along some axes."""
    cdef LazyGraph graph = attempt.graph
    cdef EagerOperand operand = attempt.operand(tensor)
    cdef npy_intp[MOST_AXES] moves
    cdef npy_intp size
    cdef int axis
    if operand is None or operand.form == NUMBER or operand.form == PARTS or operand.type == NO_TYPE:
        return None
    if not 1 < (size := size_of(&operand.layout)) <= limits.largest_lazy or not is_in_c_order(&operand.layout):
        return None
    if repeats_elements(&operand.layout, &operand.layout):
        return None
    if not (attempt.dispatcher.can_be_lazy and graph.only_warns()):
        return None
    memset(moves, 0, sizeof(moves))
    for shift, place in zip(shifts, axes):
        if not (is_integer(shift) and is_integer(place) and -operand.layout.ndim <= place < operand.layout.ndim):
            return None
        axis = place + operand.layout.ndim if place < 0 else place
        moves[axis] = (int(shift) + moves[axis]) % <object>operand.layout.shape[axis]
    cdef TensorBase result = new_tensor(attempt.device, True)
    if not attempt.dispatcher.is_watched:
        attempt.dispatcher.watch()
    graph.find_line()
    while (operand := attempt.operand(tensor)) is not None and (
        operand.is_pending() or not graph.can_take(&operand.layout, 0)
    ):
        graph.flush()
    if operand is None:
        return None
    cdef int first = graph.begin_op(&operand.layout)
    graph.hold(operand.data)
    result._ref.node = graph.program.add_rolled_load(&operand.layout, operand.type, moves) + 1
    graph.end_op(first)
    graph.results.append(result._ref)
    attempt.dispatcher.last_id += 1
    if size <= limits.lazy or operand.is_shared():
        graph.flush()
    return result


def try_roll(TensorBase array not None, shift, axis=None):
    if axis is None and array.ndim != 1:
        return None
    shifts = shift if type(shift) is tuple or type(shift) is list else (shift,)
    axes = axis if type(axis) is tuple or type(axis) is list else (0 if axis is None else axis,)
    return try_eager(roll_array, array._device, array, shifts, axes) if len(shifts) == len(axes) else None


cdef class EagerDraw(EagerFunction):
    """A function of ``numpy.random``. It calls NumPy's at once, unless a trace or a tensor is involved."""

    def __call__(self, *args, **kwargs):
        return self.draw(args, args, kwargs)

    cdef object draw(self, tuple args, tuple parameters, dict kwargs):
        global draw_depth
        cdef DeviceBase device = python.default_device
        if draw_depth:  # NumPy's methods call one another.
            return self.numpys(*args, **kwargs)
        if traces or not is_host_data(parameters) or (kwargs and not is_host_data(kwargs.values())):
            return self.full(*args, **kwargs)
        size = kwargs.get("size") if kwargs else parameters[len(parameters) - 1] if parameters else None
        cdef double count = size_of_shape(parameters if self.creates else size)
        if count > limits.largest_lazy or device is None or not device._dispatcher.allows_eager:
            return self.full(*args, **kwargs)
        draw_depth += 1
        try:
            if count >= SMALLEST_POOLED // 8:
                result = device._dispatcher.call_pooled(self.numpys, args, kwargs)
            else:
                result = self.numpys(*args, **kwargs) if kwargs else self.numpys(*args)
        finally:
            draw_depth -= 1
        if type(result) is not ndarray or is_plain_numpy() or caller_is_in(python.packages_of_host_draws):
            return result
        if type_of_array(result) != NO_TYPE and base_of(result) == NULL and is_private(result, 1):
            return adopt(device, result)
        box, result = [result], None
        return python.place(box)


cdef class EagerDrawMethod(EagerDraw):
    """The same for a method of a generator, whose state may be with a replay."""

    def __call__(self, *args, **kwargs):
        if not args or getattr(args[0], "_ahead", args) is not None:
            return self.full(*args, **kwargs)
        return self.draw(args, args[1:], kwargs)

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)
