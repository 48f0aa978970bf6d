# The eager path as Python calls it. Each ``try_`` function gives `None` if the op is left to the full path.

cdef dict rules = {}


cpdef Rule rule_for(object function):
    """The rule of one of NumPy's functions or ufuncs, or `None`."""
    rule = rules.get(function, DECLINED)
    if rule is DECLINED:
        rule = python.rule_of(function)
        if rule is not None or len(rules) < 4096:
            rules[function] = rule
    return rule


def try_elementwise(DeviceBase device not None, function, own, tuple args):
    """``own(*args)``, where `own` is an elementwise `function` or its operator."""
    return try_eager(elementwise, device, loop_key(function), own, args)


def try_getitem(TensorBase tensor not None, key):
    return try_eager(getitem, tensor._device, tensor, key, None)


def try_setitem(TensorBase tensor not None, key, value):
    return try_eager(setitem, tensor._device, tensor, key, value)


def try_update(function, tuple args, TensorBase tensor not None):
    """``function(*args, out=tensor)`` for a ufunc."""
    return try_eager(update, tensor._device, function, tensor, args)


def try_select(TensorBase tensor not None, mask, value):
    """``tensor[...] = np.where(mask, value, tensor)``."""
    return try_eager(overlay, tensor._device, tensor, mask, value)


def try_write(function, tuple args, dict kwargs, TensorBase tensor not None):
    """Any call that writes `tensor`, which is among its arguments."""
    return try_eager(write, tensor._device, function, tensor, (args, kwargs))


cdef object unwrap(Attempt attempt, object tensor, object unused, object unused_too):
    return attempt.unwrap(tensor)


def try_unwrap(TensorBase tensor not None):
    """A finished tensor's array or scalar if it is replicated, and else a list of its components. Never write them."""
    return try_eager(unwrap, tensor._device, tensor, None, None)


cdef TensorBase find_tensor(object things, bint wants_array, int depth=DEEPEST_NESTING):
    """A tensor, or only an `Array`, in nested tuples and lists."""
    for thing in things:
        if isinstance(thing, ArrayBase) or (not wants_array and isinstance(thing, TensorBase)):
            return thing
        if depth and (type(thing) is tuple or type(thing) is list):
            if (tensor := find_tensor(thing, wants_array, depth - 1)) is not None:
                return tensor
    return None


cpdef bint has_array(tuple args, dict kwargs) except -1:
    """Whether there is an `Array` among some arguments, or in their tuples and lists."""
    return find_tensor(args, True) is not None or (bool(kwargs) and find_tensor(kwargs.values(), True) is not None)


cdef object full_path(object function, tuple args, object numpys, tuple operands, dict kwargs):
    """``function(*args, **kwargs)``, which knows only plain tensors. `Array`s may go to ``numpys(*operands)``."""
    if not has_array(args, kwargs):
        return function(*args, **kwargs) if kwargs else function(*args)
    try:
        return python.call_on_arrays(function, args, numpys, operands, kwargs or {})
    except Exception as error:
        raise python.hide_frames(error)


cpdef bint is_host_data(object things, int depth=DEEPEST_NESTING) except -1:
    """Whether some arguments hold only numbers, strings, types, and numeric host arrays too small to divide."""
    for thing in things:
        if type(thing) is tuple or type(thing) is list:
            if not (depth and is_host_data(thing, depth - 1)):
                return False
        elif type(thing) is ndarray:
            if not cnp.PyTypeNum_ISNUMBER(cnp.PyArray_TYPE(thing)) or cnp.PyArray_SIZE(thing) > 2 * limits.eager:
                return False
        elif type(thing) not in CONSTANTS and not isinstance(thing, (type, cnp.dtype)):
            return False
    return True


cpdef object adopt(DeviceBase device, object array):
    """An `Array` that takes over a CPU device's array, which nobody else may reach."""
    cdef TensorBase tensor = new_tensor(device, True)
    tensor._ref.result = array
    return tensor


cdef double size_of_shape(object shape) except? -1:
    """The elements in an array of this shape, or 1 if NumPy will refuse it."""
    cdef double size = 1
    for length in shape if type(shape) is tuple or type(shape) is list else (shape,):
        size *= <double>length if is_integer(length) else 1
    return size


cdef object create(Rule rule, object function, tuple args, dict kwargs):
    """A function of the one import on host data, with a fresh array as an `Array`. `DECLINED` if it is not that."""
    cdef DeviceBase device = python.default_device
    cdef double size = 1
    if device is None or not device._dispatcher.allows_eager or recorders or traces:
        return DECLINED
    if not is_host_data(args) or (kwargs and not (EFFECTS.isdisjoint(kwargs) and is_host_data(kwargs.values()))):
        return DECLINED
    if is_plain_numpy():
        return DECLINED
    if rule is not None and rule.kind == FILL:
        if not args or (size := size_of_shape(args[0])) > limits.largest_lazy:
            return DECLINED
    try:
        if size >= SMALLEST_POOLED // 8:
            result = device._dispatcher.call_pooled(function, args, kwargs)
        else:
            result = function(*args, **kwargs) if kwargs else function(*args)
    except MemoryError:
        return DECLINED
    if type(result) is ndarray and type_of_array(result) != NO_TYPE and base_of(result) == NULL:
        return adopt(device, result) if is_private(result, 1) else result
    if type(result) in TYPES_OF_NUMBERS:
        return result
    box, result = [result], None
    return python.place(box)


cdef class EagerFunction:
    """Tries the eager path by a rule, and then `full`. It stands for NumPy's own function, `numpys`."""

    cdef readonly Rule rule
    cdef readonly object full
    cdef object numpys
    cdef bint creates  # Whether `numpys` may be called at once on host data. For a draw: that it takes a shape.
    cdef dict __dict__
    cdef object __weakref__

    def __init__(self, Rule rule, full, numpys=None, bint creates=False):
        self.rule, self.full, self.numpys, self.creates = rule, full, numpys, creates

    def __call__(self, *args, **kwargs):
        cdef TensorBase tensor
        if self.creates and not (args and is_array(args[0])):
            if (result := create(self.rule, self.numpys, args, kwargs)) is not DECLINED:
                return result
        if self.rule is not None and (tensor := find_tensor(args, False)) is not None:
            if (result := try_call(tensor._device, self.rule, args, kwargs)) is not None:
                return None if self.rule.kind == MUTATION else result
        return full_path(self.full, args, self.numpys, args, kwargs)

    def __eq__(self, other):
        """It equals the function that it wraps, since SciPy and others know some of NumPy's by comparing."""
        return self is other or other is getattr(self, "__wrapped__", self) or NotImplemented

    def __hash__(self):
        return hash(getattr(self, "__wrapped__", id(self)))

    def __reduce__(self):
        return self.__qualname__

    def __repr__(self):
        return f"<function {self.__name__}>"


cdef class EagerMethod(EagerFunction):
    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)
