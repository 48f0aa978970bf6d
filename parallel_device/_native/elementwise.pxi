# Elementwise ops on whole arrays: recorded in the lazy graph, or run at once by the interpreter or by NumPy.

cdef object AGAIN = object()  # The lazy graph was flushed, so the operands must be looked at anew.
cdef object float64 = np.float64, square = np.square, reciprocal = np.reciprocal, sqrt = np.sqrt


cdef bint has_axes(Attempt attempt, tuple args) except -1:
    """Whether some argument is a tensor with an axis. A list is an array beside one, but a scalar would repeat it."""
    cdef EagerOperand operand
    for arg in args:
        if isinstance(arg, TensorBase) and (operand := attempt.operand(arg)) is not None and operand.layout.ndim:
            return True
    return False


cdef list operands_of(Attempt attempt, tuple args):
    """`None` unless there are at most three, and the eager path can read them all."""
    attempt.flushes = attempt.graph.flushes
    cdef list operands = []
    for arg in args:
        if type(arg) is list and has_axes(attempt, args) and (numbers := attempt.numbers_in(arg)) is not None:
            arg = np.array(numbers)
        if (operand := attempt.operand(arg)) is None:
            return None
        operands.append(operand)
    if attempt.is_stale():
        return operands_of(attempt, args)
    return operands if len(operands) <= 3 else None


cdef object power_shortcut(list operands):
    """The ufunc with which NumPy computes ``array ** number``. If that takes no exponent, it is removed."""
    cdef EagerOperand base = operands[0], exponent = operands[1]
    is_inexact = cnp.PyTypeNum_ISFLOAT(base.type) or cnp.PyTypeNum_ISCOMPLEX(base.type)
    function = np_power
    if base.form != NUMBER and exponent.type == PYTHON_INT:
        function = square if exponent.data == 2 else reciprocal if exponent.data == -1 and is_inexact else np_power
    elif base.form != NUMBER and exponent.type == PYTHON_FLOAT and exponent.data == 0.5 and is_inexact:
        function = sqrt
    if function is not np_power:
        del operands[1]
    return function


cdef bint has_row_major_matrix(list operands, Layout* shape) noexcept:
    """Whether some operand is a whole matrix in C order. NumPy's result is then too, whatever the others are."""
    cdef EagerOperand operand
    for operand in operands:
        if shape.ndim == 2 and has_shape(&operand.layout, shape):
            if operand.form == NODE or operand.layout.strides[0] > operand.layout.strides[1] > 0:
                return True
    return False


cdef Loop checked_loop(object function, list operands, Layout* shape, EagerOperand target):
    """The loop for an op, with its numbers converted. `None` unless the interpreter gives NumPy's bits and layout."""
    cdef EagerOperand operand
    cdef int[3] types
    cdef int position, count = len(operands)
    for position in range(count):
        types[position] = (<EagerOperand>operands[position]).type
    cdef Loop loop = loop_for(function, types, count)
    if loop is None or size_of(shape) < 2:
        return None
    if function is np_clip and PYTHON_INT in (types[1], types[2]) and types[0] != loop.output:
        return None  # NumPy drops a bound that is beyond the range of the array's own dtype.
    if target is not None:
        if not (loop.is_exact and loop.output == target.type and has_shape(shape, &target.layout)):
            return None
        if not is_in_c_order(&target.layout) or repeats_elements(&target.layout, shape):
            return None
    for position in range(count):
        operand = <EagerOperand>operands[position]
        if operand.form == NUMBER:
            if loop.opcode == CAST and not cnp.PyArray_CanCastSafely(operand.type, loop.output):
                return None  # Assigning a scalar checks its range, where a cast would wrap around.
            if not convert_number(operand.constant, operand.data, operand.type, loop.inputs[position]):
                return None
        elif operand.form == ARRAY:
            if not loop.is_exact and has_negative_stride(&operand.layout):
                return None
            if not is_in_c_order(&operand.layout) and not (loop.is_exact and has_row_major_matrix(operands, shape)):
                return None
            if loop.has_shortcuts and position and operand.layout.ndim and repeats_elements(&operand.layout, shape):
                return None
    return loop


cdef int add_op(TileProgram program, Loop loop, list operands, int earliest) noexcept:
    """Add an op's loads, constants and loop. Loads from instruction `earliest` on are shared."""
    cdef EagerOperand operand
    cdef int[3] args
    cdef int position
    for position in range(len(operands)):
        operand = <EagerOperand>operands[position]
        if operand.form == NUMBER:
            args[position] = program.add_constant(operand.constant, loop.inputs[position])
        elif operand.form == ARRAY:
            args[position] = program.add_load(&operand.layout, operand.type, earliest)
        else:
            args[position] = operand.top.node - 1
    return program.add_loop(loop, args, len(operands))


cdef bint overlaps_target(TileProgram single, list operands, Layout* shape, EagerOperand target) noexcept:
    """Whether a write changes elements that it reads at other positions."""
    cdef EagerOperand operand
    single.begin(shape)
    for operand in operands:
        if operand.form == ARRAY:
            single.add_load(&operand.layout, operand.type, 0)
    return single.conflicts(&target.layout, target.type, True)


cdef bint move_base(Attempt attempt, EagerOperand target) except -1:
    """Give a base new memory, if a write is to replace all of it but a border. The lazy graph keeps the old.

    A stencil's step then needs no temporary and no second pass.
    """
    cdef ReferenceBase top = target.top
    cdef cnp.ndarray old = target.data, new
    cdef Layout* region = &target.layout
    cdef Layout whole
    cdef npy_intp[MOST_AXES] corner
    if top.leases or top.is_written or top.result is not old or old.ndim != region.ndim or not owns_data(old):
        return False
    if not cnp.PyArray_IS_C_CONTIGUOUS(old) or memcmp(old.strides, region.strides, old.ndim * sizeof(npy_intp)):
        return False
    if 4 * size_of(region) < 3 * cnp.PyArray_SIZE(old):
        return False
    read_layout(&whole, old)
    context = attempt.graph.allocator.enter()
    try:
        new = new_array(&whole, <cnp.dtype>cnp.PyArray_DESCR(old))
    finally:
        PyContext_Exit(context)
    if attempt.is_stale() or top.result is not old:
        return False
    locate(corner, &whole, (region.data - old.data) // cnp.PyArray_ITEMSIZE(old))
    copy_border(new.data, old.data, &whole, region, corner, 0)
    region.data, target.data, top.result = new.data + (region.data - old.data), new, new
    return True


cdef void copy_border(char* new, char* old, Layout* whole, Layout* region, npy_intp* corner, int axis) noexcept:
    """Copy what lies outside a region of a dense array, from one axis on."""
    cdef npy_intp step = whole.strides[axis], before = corner[axis] * step, after = before + region.shape[axis] * step
    cdef npy_intp offset
    memcpy(new, old, before)
    memcpy(new + after, old + after, whole.shape[axis] * step - after)
    if axis + 1 < whole.ndim:
        for offset in range(region.shape[axis]):
            copy_border(new + before + offset * step, old + before + offset * step, whole, region, corner, axis + 1)


cdef object record(Attempt attempt, Loop loop, list operands, Layout* shape, EagerOperand target):
    """Add an op to the lazy graph. Returns its tensor, or true for a write, or `AGAIN`."""
    cdef LazyGraph graph = attempt.graph
    cdef EagerOperand operand
    cdef TensorBase tensor = new_tensor(attempt.device, attempt.gives_arrays()) if target is None else None
    cdef bint is_urgent = False
    if not attempt.dispatcher.is_watched:
        attempt.dispatcher.watch()
    graph.find_line()
    if attempt.is_stale():
        return AGAIN
    cdef bint can_join = graph.can_take(shape, loop.seconds)
    for operand in operands:
        if can_join and operand.form == ARRAY and operand.is_pending():
            can_join = not graph.program.conflicts(&operand.layout, operand.type, False)
    if can_join and graph.ops and target is not None and target.form == ARRAY:
        if graph.program.conflicts(&target.layout, target.type, True):
            can_join = all([operand.form != ARRAY for operand in operands]) and move_base(attempt, target)
            if attempt.is_stale():
                return AGAIN
    if not can_join:
        graph.flush()
        return AGAIN

    cdef int first = graph.begin_op(shape)
    for operand in operands:
        if operand.form == ARRAY:
            graph.hold(operand.data)
            is_urgent |= operand.is_shared()
    cdef int number = add_op(graph.program, loop, operands, graph.after_store)
    graph.end_op(first)
    if target is None:
        tensor._ref.node = number + 1
        graph.results.append(tensor._ref)
    elif target.form == NODE:  # It has no memory yet, so it can simply be this result instead.
        target.top.node = number + 1
    else:
        is_urgent |= target.top.leases > 0
        graph.hold(target.data)
        graph.written.append(target.top)
        graph.program.set_access(number, &target.layout)
        graph.after_store, target.top.is_written, target.top.dispatcher = number + 1, True, attempt.dispatcher
    attempt.dispatcher.last_id += 1
    if is_urgent:
        graph.flush()
    return tensor if target is None else True


cdef object run_now(Attempt attempt, Loop loop, list operands, Layout* shape, EagerOperand target):
    """Run an op whose operands are finished. Returns its tensor, or true for a write."""
    cdef TileProgram program = attempt.graph.single
    cdef cnp.ndarray result = None
    cdef Layout layout
    if target is None:
        result = new_array(shape, DTYPES[loop.output])
        read_layout(&layout, result)
    program.begin(shape)
    program.set_access(add_op(program, loop, operands, 0), &layout if target is None else &target.layout)
    cdef int flags = program.execute(attempt.graph.pool, program.plan(1))
    attempt.dispatcher.last_id += target is not None
    if flags:
        PyUFunc_GiveFloatingpointErrors(loop.name, flags)
    return attempt.wrap(result) if target is None else True


cdef object interpret(Attempt attempt, object function, list operands, Layout* shape, EagerOperand target):
    """`record` or `run_now`, or `None` if NumPy's own call has to make the op."""
    cdef LazyGraph graph = attempt.graph
    cdef npy_intp size = size_of(shape)
    cdef EagerOperand operand
    cdef Loop loop = checked_loop(function, operands, shape, target)
    if loop is None:
        return None
    if target is not None and target.form == ARRAY and overlaps_target(graph.single, operands, shape, target):
        return None
    if size > limits.lazy:
        if size <= limits.largest_lazy and attempt.dispatcher.can_be_lazy and graph.only_warns():
            return record(attempt, loop, operands, shape, target)
        return None
    if graph.ops:
        is_pending = target is not None and (target.is_pending() or graph.holds(target.top.unwrap()))
        for operand in operands:
            is_pending |= operand.is_pending()
        if is_pending:
            graph.flush()
    return AGAIN if attempt.is_stale() else run_now(attempt, loop, operands, shape, target)


cdef bint broadcast_all(Layout* shape, list operands) noexcept:
    cdef EagerOperand operand
    shape.ndim = 0
    for operand in operands:
        if not broadcast_with(shape, &operand.layout):
            return False
    return True


cdef bint is_text(EagerOperand operand) noexcept:
    """Whether it is a string scalar, whose operators are Python's, and give what no tensor holds."""
    first = operand.data[0] if operand.form == PARTS else operand.data
    return operand.form != ARRAY and isinstance(first, (str, bytes))


cdef object compute_parts(Attempt attempt, object function, list operands):
    cdef EagerOperand operand
    cdef int index
    cdef npy_intp size = 0
    cdef list found = [operand.unwrap() for operand in operands], calls = [], args
    for index in range(attempt.dispatcher.count):
        args = [(<list>each)[index] if type(each) is list else each for each in found]
        size += broadcast_size(args)
        calls.append(tuple(args))
    return attempt.wrap_parts([function(*each) for each in calls]) if size <= limits.eager_sharded else None


cpdef npy_intp broadcast_size(arrays) except -1:
    """The elements of some arrays and numbers, broadcast together."""
    cdef Layout whole, layout
    whole.ndim = 0
    for array in arrays:
        if type(array) is ndarray:
            if cnp.PyArray_NDIM(array) > MOST_AXES:
                return np.broadcast(*arrays).size
            read_layout(&layout, array)
            broadcast_with(&whole, &layout)
    return size_of(&whole)


cdef object run_dense(Attempt attempt, object function, tuple args):
    """One call of the inner loop, for what most small ops are: C-contiguous bases of one shape, and doubles.

    It gives `None` for anything else, having done nothing.
    """
    cdef char* arrays[4]
    cdef npy_intp steps[4]
    cdef int[3] types
    cdef double[3] numbers
    cdef cnp.ndarray array, first = None
    cdef int position, count = len(args)
    if count > 3:
        return None
    for position in range(count):
        arg = args[position]
        if type(arg) is float or type(arg) is float64 or (type(arg) is int and fabs(clipped_index(arg, NULL)) < 1e9):
            types[position] = PYTHON_FLOAT if type(arg) is float else PYTHON_INT if type(arg) is int else cnp.NPY_DOUBLE
            numbers[position] = arg
            arrays[position], steps[position] = <char*>&numbers[position], 0
            continue
        if not is_array(arg) or (<TensorBase>arg)._device is not attempt.device:
            return None
        if type((<TensorBase>arg)._ref.result) is not ndarray or (<TensorBase>arg)._ref.is_written:
            return None
        array = <cnp.ndarray>(<TensorBase>arg)._ref.result
        if not cnp.PyArray_IS_C_CONTIGUOUS(array) or not (first is None or cnp.PyArray_SAMESHAPE(first, array)):
            return None
        first, types[position] = array, type_of_array(array)
        arrays[position], steps[position] = cnp.PyArray_BYTES(array), cnp.PyArray_ITEMSIZE(array)
    cdef npy_intp size = 0 if first is None else cnp.PyArray_SIZE(first)
    cdef Loop loop = cached_loop(function, types, count) if 2 <= size <= limits.lazy else None
    if loop is None or not loop.needs_no_cast:
        return None
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(first.ndim, cnp.PyArray_DIMS(first), loop.output, False)
    arrays[count], steps[count], attempt.has_array = cnp.PyArray_BYTES(result), ITEMSIZES[loop.output], True
    take_flags()
    loop.inner(arrays, &size, steps, loop.data)
    if flags := take_flags():
        PyUFunc_GiveFloatingpointErrors(loop.name, flags)
    return attempt.wrap(result)


cdef object elementwise(Attempt attempt, object function, object own, object args):
    """The body for ``own(*args)``, where `own` is `function` or its operator."""
    cdef EagerOperand operand
    cdef Layout shape
    cdef list operands
    cdef bint is_power = function is np_power and own is not np_power
    if is_power and type(args[1]) is int and args[1] == 2:
        result = run_dense(attempt, square, (args[0],))
    else:
        result = run_dense(attempt, function, args)
    if result is not None:
        return result
    result = AGAIN
    while result is AGAIN:
        if (operands := operands_of(attempt, args)) is None:
            return None
        if is_text(operands[0]):
            return None
        if attempt.has_parts:
            return compute_parts(attempt, own, operands)
        if not broadcast_all(&shape, operands) or (function is np_clip and (<EagerOperand>operands[0]).form == NUMBER):
            shape.ndim, result = 0, None
        elif is_power:
            inputs = list(operands)
            result = interpret(attempt, power_shortcut(inputs), inputs, &shape, None)
        else:
            result = interpret(attempt, function, operands, &shape, None)
    if result is not None:
        return result
    cdef npy_intp work = size_of(&shape)
    if work * (SLOW_UNITS if work > limits.lazy and function in SLOW_UFUNCS else 1) > attempt.limit():
        return None
    return attempt.wrap(attempt.call(own, tuple([operand.unwrap() for operand in operands]), None, work))


cdef int SLOW_UNITS = 4  # The work in one element of `SLOW_UFUNCS`, where an addition is 1.
cdef frozenset SLOW_UFUNCS = frozenset([
    getattr(np, name)
    for name in """sin cos tan arcsin arccos arctan arctan2 hypot sinh cosh tanh arcsinh arccosh arctanh exp exp2 expm1
    log log2 log10 log1p logaddexp logaddexp2 float_power cbrt gcd lcm""".split()
])
