# Other NumPy calls on the eager path: unwrap the arguments, guess the work, make the call, and wrap the result.

cpdef enum RuleKind:
    ELEMENTWISE, CALL, PRODUCT, VIEW, FILL, ASTYPE, CALL_OR_ALIAS, ATTRIBUTE, ONLY_SHORTCUT, COSTLY_CALL, MUTATION

cdef enum:
    MULTIPLIES_A_UNIT = 64
    DEEPEST_VIEW = 32  # As `DEEPEST` in reference.py.
    DEEPEST_NESTING = 8  # Of lists among arguments. One may hold itself.

cdef frozenset EFFECTS = frozenset({"out", "overwrite_input", "copy", "device", "like"})
cdef frozenset CONSTANTS = frozenset({*TYPES_OF_NUMBERS, str, type(None), type})
cdef dict REDUCERS = {
    np.sum: np.add.reduce, np.prod: np.multiply.reduce, np.min: np.minimum.reduce, np.max: np.maximum.reduce
}
# Below about a million elements, these are over before a second thread could help: the reductions, if given no axis.
cdef frozenset QUICK = frozenset({np.round, np.around, np.nan_to_num, np.isclose, np.tile})
cdef frozenset QUICK_REDUCTIONS = frozenset({
    np.max, np.min, np.amax, np.amin, np.argmax, np.argmin, np.any, np.all, np.count_nonzero, np.nanmax, np.nanmin,
    np.nansum, np.linalg.norm,
})
cdef object DECLINED = object()


@cython.final
cdef class Rule:
    """How a function takes the eager path. `core.pyi` describes the fields."""

    cdef readonly RuleKind kind
    cdef readonly object function, own, cost
    cdef readonly double passes
    cdef readonly Py_ssize_t positional
    cdef object key, reducer, shortcut
    cdef frozenset shortcut_keywords
    cdef Py_ssize_t shortcut_least, shortcut_most
    cdef bint needs_array

    def __init__(self, RuleKind kind, function, own=None, Py_ssize_t positional=64, double passes=0, cost=None):
        self.kind, self.function, self.own, self.key = kind, function, own or function, loop_key(function)
        self.positional, self.passes, self.cost = positional, passes, cost
        self.needs_array = getattr(own, "__objclass__", None) is ndarray
        self.reducer = REDUCERS.get(function)

    def add_shortcut(self, shortcut, Py_ssize_t least, Py_ssize_t most, frozenset keywords):
        self.shortcut, self.shortcut_least, self.shortcut_most, self.shortcut_keywords = shortcut, least, most, keywords

    cdef object try_shortcut(self, DeviceBase device, tuple args, dict kwargs):
        if not self.shortcut_least <= len(args) <= self.shortcut_most or not is_array(args[0]):
            return None
        if not device._dispatcher.allows_eager or recorders or traces:
            return None
        if not kwargs:
            return self.shortcut(*args)
        return self.shortcut(*args, **kwargs) if self.shortcut_keywords.issuperset(kwargs) else None

    cdef inline object function_for(self, tuple args):
        return self.function if self.needs_array and not (args and type(args[0]) is ndarray) else self.own


class Parts(list):
    """Among a call's arguments: an array for each device."""


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Arguments:
    """A call's arguments, with each tensor as its array or its `Parts`."""

    cdef tuple args
    cdef dict kwargs
    cdef list arrays, given  # The arrays and scalars, and the tensor or host array behind each.
    cdef double elements  # In all the arrays.
    cdef double pairs  # As if every element met every other, and each integer were a number of repeats.

    cdef bint read(self, Attempt attempt, tuple args, dict kwargs) except -1:
        """False if an argument needs the full path."""
        self.arrays, self.given, self.pairs = [], [], 1
        found = self.unwrap(attempt, args)
        if kwargs:
            self.kwargs = {}
            for name, value in kwargs.items():
                self.kwargs[name] = value = self.unwrap(attempt, value)
                if value is DECLINED:
                    return False
        self.args = None if found is DECLINED else found
        return found is not DECLINED

    cdef object unwrap(self, Attempt attempt, object arg, int depth=DEEPEST_NESTING):
        cdef npy_intp size = 1
        if type(arg) is tuple or type(arg) is list:
            if len(arg) > limits.eager or not depth:
                return DECLINED
            items = []
            for item in arg:
                if (item := self.unwrap(attempt, item, depth - 1)) is DECLINED:
                    return DECLINED
                items.append(item)
            self.elements += len(items) if type(arg) is list else 0
            return items if type(arg) is list else tuple(items)
        if not is_array(arg) and (type(arg) in CONSTANTS or isinstance(arg, (type, cnp.dtype))):
            self.pairs *= max(fabs(clipped_index(arg, NULL)), 1) if is_integer(arg) else 1
            return arg
        if (found := attempt.unwrap(arg)) is None:
            return DECLINED
        if type(found) is list:
            found = Parts(found)
            size = total_size(list(found))
        elif type(found) is ndarray:  # Reducing an empty array gives as many results as its other axes hold.
            for axis in range(cnp.PyArray_NDIM(found)):
                size *= max(cnp.PyArray_DIM(found, axis), 1)
        self.arrays.append(found)
        self.given.append(arg)
        self.elements += size
        self.pairs *= size
        return found

    cdef double work(self, Rule rule, int count) except -1:
        """A guess at the work on `count` devices, in additions of one element. A wrong one costs only time."""
        if rule.kind == FILL:
            return self.pairs / 2
        if rule.passes and not (self.kwargs and "shape" in self.kwargs):
            return self.elements * rule.passes
        if rule.kind == PRODUCT and count == 1:
            return product_work(None, self.args, None)
        if rule.cost is None and rule.kind != PRODUCT:
            return 2 * self.pairs
        cost = product_work if rule.kind == PRODUCT else rule.cost
        if count == 1:
            return cost(self.arrays, self.args, self.kwargs or {})
        return sum([cost(on_device(self.arrays, index), *self.on_device(index)) for index in range(count)])

    cdef tuple on_device(self, int index):
        kwargs = {name: on_device(value, index) for name, value in self.kwargs.items()} if self.kwargs else {}
        return on_device(self.args, index), kwargs


cdef object on_device(object arg, int index):
    """One device's share of an unwrapped argument."""
    if type(arg) is Parts:
        return arg[index]
    return type(arg)([on_device(item, index) for item in arg]) if type(arg) is tuple or type(arg) is list else arg


cpdef double product_work(arrays, args, kwargs) except -1:
    """The work of a matrix product."""
    cdef cnp.ndarray first = cnp.PyArray_FROM_O(args[0]), second = cnp.PyArray_FROM_O(args[1])
    cdef double shared = max(cnp.PyArray_DIM(first, first.ndim - 1), 1) if first.ndim and second.ndim else 1
    cdef double left = 1, right = 1
    for axis in range(first.ndim):
        left *= max(cnp.PyArray_DIM(first, axis), 1)
    for axis in range(second.ndim):
        right *= max(cnp.PyArray_DIM(second, axis), 1)
    return max(left * right / shared / MULTIPLIES_A_UNIT, (left + right + left * right / shared / shared) / 4)


cdef bint is_private(object array, Py_ssize_t holders) noexcept:
    """Whether an array has so many references, and is the only way to memory that may be written."""
    cdef PyObject* base = base_of(array)
    if Py_REFCNT(array) != holders or not cnp.PyArray_ISWRITEABLE(array):
        return False
    return owns_data(array) if base == NULL else owns_data(<object>base) and Py_REFCNT(<object>base) == 1


cdef object detached(Attempt attempt, object result, Arguments arguments):
    """A result, or a copy if it may be a view of a host array among the arguments, which could change."""
    if attempt.has_host_array and type(result) is ndarray:
        if base_of(result) != NULL or any([result is array for array in arguments.arrays]):
            return result.copy("K")
    return result


cdef object like(object model, list items):
    return tuple(items) if type(model) is tuple else model._make(items)


cdef object call_parts(Attempt attempt, Rule rule, Arguments arguments):
    cdef list results = []
    for index in range(attempt.dispatcher.count):
        args, kwargs = arguments.on_device(index)
        results.append(rule.function_for(args)(*args, **kwargs))
    if not isinstance(results[0], tuple):
        return attempt.wrap_parts([detached(attempt, each, arguments) for each in results])
    columns = [[detached(attempt, each, arguments) for each in parts] for parts in zip(*results, strict=True)]
    tensors = [attempt.wrap_parts(parts) for parts in columns]
    return None if any([each is None for each in tensors]) else like(results[0], tensors)


cdef object call_on_small_arrays(Attempt attempt, Rule rule, tuple args):
    """`call` for the commonest arguments, which need no list and no guess: one small array, or two in a product."""
    cdef bint is_product = rule.kind == PRODUCT
    if len(args) != 1 + is_product or not (is_product or (rule.kind == CALL and rule.passes)):
        return None
    first = attempt.unwrap(args[0])
    second = attempt.unwrap(args[1]) if is_product else first
    if type(first) is not ndarray or type(second) is not ndarray or attempt.has_host_array:
        return None
    if is_product and cnp.PyArray_NDIM(first) + cnp.PyArray_NDIM(second) > 3:
        return None
    if not 0 < max(cnp.PyArray_SIZE(first), cnp.PyArray_SIZE(second)) <= min(limits.eager // 256, limits.lazy):
        return None
    if rule.reducer is not None and cnp.PyTypeNum_ISNUMBER(cnp.PyArray_TYPE(first)):
        return attempt.wrap(rule.reducer(first, None))
    result = rule.own(first, second) if is_product else rule.own(first)
    return like(result, [attempt.wrap(each) for each in result]) if isinstance(result, tuple) else attempt.wrap(result)


cdef bint repays_dividing(Rule rule, Arguments arguments, double work) except -1:
    """Dividing a call takes a tenth of a millisecond. At these sizes, BLAS's own threads are quicker than ours."""
    if rule.kind == COSTLY_CALL:
        return arguments.elements >= 8 * limits.lazy
    if work < 2 * limits.eager:
        return False
    cdef bint has_no_axis = len(arguments.args) == 1 and not arguments.kwargs
    cdef bint is_quick = rule.function in QUICK or (has_no_axis and rule.function in QUICK_REDUCTIONS)
    return rule.kind != PRODUCT and arguments.elements > (8 if is_quick else 1) * limits.eager


cdef object call(Attempt attempt, object rule_object, object args, object kwargs):
    """The body for a function that only gives new arrays."""
    cdef Rule rule = rule_object
    if not kwargs and (result := call_on_small_arrays(attempt, rule, args)) is not None:
        return result
    cdef Arguments arguments = Arguments.__new__(Arguments)
    if not arguments.read(attempt, args, kwargs) or not (arguments.arrays or rule.kind == FILL):
        return None
    if attempt.has_parts:
        is_small = arguments.work(rule, attempt.dispatcher.count) <= limits.eager_sharded
        return call_parts(attempt, rule, arguments) if is_small and rule.kind != CALL_OR_ALIAS else None
    cdef double work = arguments.work(rule, 1)
    if work > attempt.limit():
        return None
    result = NotImplemented
    if repays_dividing(rule, arguments, work):
        result = attempt.dispatcher.try_with_pool(rule.function, arguments.args, arguments.kwargs or {})
    if result is NotImplemented:
        result = attempt.call(rule.function_for(arguments.args), arguments.args, arguments.kwargs, <npy_intp>work)
    if rule.kind == CALL_OR_ALIAS and type(result) is ndarray:
        for array, given in zip(arguments.arrays, arguments.given):
            if result is array:
                return given if isinstance(given, TensorBase) else None
        if base_of(result) != NULL and Py_REFCNT(<object>base_of(result)) > 1:
            return None
    if isinstance(result, tuple):
        return like(result, [attempt.wrap(detached(attempt, each, arguments)) for each in result])
    return attempt.wrap(detached(attempt, result, arguments))


cdef object plain_axes(object arg, int depth=2):
    """Axes or shapes, as tuples of Python's own integers. `DECLINED` if they only equal some, as 1.0 does."""
    if depth and (type(arg) is tuple or type(arg) is list):
        items = tuple([plain_axes(item, depth - 1) for item in arg])
        return DECLINED if DECLINED in items else items
    return None if arg is None else int(arg) if is_integer(arg) else DECLINED


cdef object view(Attempt attempt, object rule_object, object args, object kwargs):
    """The body for a function whose result may be a view of its first argument."""
    cdef Rule rule = rule_object
    if not isinstance(args[0], TensorBase) or (rest := plain_axes((<tuple>args)[1:])) is DECLINED:
        return None
    cdef dict options = {name: plain_axes(value) for name, value in kwargs.items()} if kwargs else NO_OPTIONS
    if kwargs and (rule.passes or DECLINED in options.values()):
        return None
    if rule.needs_array and len(rest) > 1 and (rule.function is np_reshape or rule.function is np_transpose):
        rest = (rest,)  # These two methods also take a tuple's items.
    cdef TensorBase base = args[0], tensor
    if base._ref.depth >= DEEPEST_VIEW or (found := attempt.unwrap(base)) is None:
        return None
    cdef list results = [], arrays = found if type(found) is list else [found]
    cdef int copies = 0
    for array in arrays:
        if type(array) is not ndarray:
            return None
        may_copy = rule.passes and not cnp.PyArray_IS_C_CONTIGUOUS(array)
        if may_copy and total_size(arrays) * rule.passes > attempt.limit():
            return None
        result = attempt.call(rule.own, (array, *args[1:]), kwargs, cnp.PyArray_SIZE(array) if may_copy else 0)
        if type(result) is not ndarray or (rule.function is np_imag and owns_data(result)):
            return None
        results.append(result)
        copies += may_copy and not np.may_share_memory(result, array)
    if copies:
        if copies < len(arrays):
            return None
        return attempt.wrap_parts(results) if type(found) is list else attempt.wrap(results[0])
    tensor = attempt.wrap_view(base)
    tensor._ref.view_call = rule.function, rest, options
    tensor._ref.is_transposed = rule.function is np_transpose and not kwargs and (not rest or rest[0] is None)
    tensor._ref.is_read_only |= rule.function in READ_ONLY_VIEWS
    return tensor


cdef object np_transpose = np.transpose, np_reshape = np.reshape, np_imag = np.imag, np_asarray = np.asarray
cdef frozenset READ_ONLY_VIEWS = frozenset({np.diagonal, np.linalg.diagonal, np.broadcast_to})
cdef dict NO_OPTIONS = {}


cpdef object try_call(DeviceBase device, Rule rule, tuple args, dict kwargs):
    """``rule.function(*args, **kwargs)`` on each device, or once if every tensor is replicated. Or `None`."""
    cdef EagerOperand operand
    if rule is None:
        return None
    if rule.shortcut is not None and (result := rule.try_shortcut(device, args, kwargs)) is not None:
        return result
    if rule.kind == ONLY_SHORTCUT or len(args) > rule.positional or (kwargs and not EFFECTS.isdisjoint(kwargs)):
        return None
    if rule.kind == ELEMENTWISE:
        is_plain = len(args) == rule.positional and not kwargs
        return try_eager(elementwise, device, rule.key, rule.own, args) if is_plain else None
    if rule.kind == MUTATION:
        is_small = args and is_array(args[0]) and (operand := whole_operand(args[0])) is not None
        is_small = is_small and operand.layout.ndim and size_of(&operand.layout) <= 2 * limits.eager
        return try_eager(write, device, rule.own, args[0], (args, kwargs or NO_OPTIONS)) if is_small else None
    if rule.kind == ATTRIBUTE:
        return rule.own(args[0]) if len(args) == 1 and not kwargs and is_array(args[0]) else None
    if rule.function is np_asarray and len(args) == 1 and not kwargs and is_array(args[0]):
        return args[0] if args[0].ndim else None
    if rule.kind == ASTYPE:
        if len(args) < 2 or kwargs or (target := type_of_dtype(np.dtype(args[1]))) == NO_TYPE:
            return None
        return try_eager(elementwise, device, target, operator.methodcaller("astype", args[1]), args[:1])
    if rule.kind == VIEW:
        return try_eager(view, device, rule, args, kwargs) if args else None
    return try_eager(call, device, rule, args, kwargs) if rule.kind != PRODUCT or len(args) == 2 else None
