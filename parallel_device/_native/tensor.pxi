# The base type of tensors. Each operator tries the eager path, and then calls a method of the Python subclass.

cdef object NO_ARGUMENT = object()


cdef object operate(TensorBase tensor, tuple functions, object first, object second):
    """An operator. `functions` has its ufunc, its function in `operator`, and any that works in place."""
    args = (first,) if second is NO_ARGUMENT else (first, second)
    if (result := try_eager(elementwise, tensor._device, functions[0], functions[1], args)) is not None:
        return result
    return full_path(type(tensor)._operate, (tensor, functions[0], *args), functions[1], args, None)


cdef object operate_in_place(TensorBase tensor, tuple functions, object other):
    if isinstance(tensor._ref.result, cnp.generic):
        return NotImplemented  # Python then rebinds the name, as it does for NumPy's scalars.
    if try_eager(update, tensor._device, functions[0], tensor, (tensor, other)):
        return tensor
    return full_path(type(tensor)._operate_in_place, (tensor, functions[0], other), functions[2], (tensor, other), None)


cdef object multiply_matrices(TensorBase tensor, object first, object second):
    if (result := try_eager(call, tensor._device, MATRIX_PRODUCT, (first, second), None)) is not None:
        return result
    return full_path(type(tensor)._operate, (tensor, np.matmul, first, second), operator.matmul, (first, second), None)


cdef EagerOperand whole_operand(TensorBase tensor):
    """A replicated tensor's layout and type, if they can be told at once."""
    cdef DispatcherBase dispatcher = tensor._device._dispatcher
    cdef EagerOperand operand
    if traces or not dispatcher.allows_eager:
        return None
    dispatcher.lock.take()
    try:
        operand = operand_of(tensor._ref)
    finally:
        dispatcher.lock.give()
    return operand if operand is not None and operand.form != PARTS else None


cdef object transposed(Attempt attempt, object base, object unused, object unused_too):
    """The body for ``tensor.T``."""
    cdef EagerOperand operand = attempt.operand(base)
    if operand is None or operand.form == NUMBER or (<TensorBase>base)._ref.depth >= DEEPEST_VIEW:
        return None
    if operand.form != ARRAY:
        return view(attempt, TRANSPOSE, (base,), None)
    cdef TensorBase tensor = attempt.wrap_view(base)
    tensor._ref.view_call, tensor._ref.is_transposed = TRANSPOSE_CALL, True
    return tensor


cdef bint may_be_scalar(TensorBase tensor) except -1:
    cdef EagerOperand operand = whole_operand(tensor)
    return operand is None or operand.form == NUMBER


cdef bint is_own_view(TensorBase tensor, object key, object value) noexcept:
    """Whether an assignment is the one with which ``x[key] += y`` ends: of the view just written, to itself."""
    if not isinstance(value, TensorBase) or tensor._ref.is_read_only or not tensor._device._dispatcher.allows_eager:
        return False
    cdef ReferenceBase ref = (<TensorBase>value)._ref
    return ref.parent is tensor._ref and ref.key is key and not ref.is_opaque


cdef tuple ADD = (np.add, operator.add, operator.iadd)
cdef tuple SUB = (np.subtract, operator.sub, operator.isub)
cdef tuple MUL = (np.multiply, operator.mul, operator.imul)
cdef tuple TRUEDIV = (np.divide, operator.truediv, operator.itruediv)
cdef tuple FLOORDIV = (np.floor_divide, operator.floordiv, operator.ifloordiv)
cdef tuple MOD = (np.remainder, operator.mod, operator.imod)
cdef tuple LSHIFT = (np.left_shift, operator.lshift, operator.ilshift)
cdef tuple RSHIFT = (np.right_shift, operator.rshift, operator.irshift)
cdef tuple AND = (np.bitwise_and, operator.and_, operator.iand)
cdef tuple OR = (np.bitwise_or, operator.or_, operator.ior)
cdef tuple XOR = (np.bitwise_xor, operator.xor, operator.ixor)
cdef tuple POW = (np.power, operator.pow)
cdef tuple NEG = (np.negative, operator.neg)
cdef tuple POS = (np.positive, operator.pos)
cdef tuple ABS = (np.absolute, operator.abs)
cdef tuple INVERT = (np.invert, operator.invert)
cdef tuple COMPARISONS = (  # In the order of CPython's codes.
    (np.less, operator.lt),
    (np.less_equal, operator.le),
    (np.equal, operator.eq),
    (np.not_equal, operator.ne),
    (np.greater, operator.gt),
    (np.greater_equal, operator.ge),
)
cdef Rule MATRIX_PRODUCT = Rule(PRODUCT, np.matmul), TRANSPOSE = Rule(VIEW, np.transpose, np.ndarray.transpose)
cdef tuple TRANSPOSE_CALL = (np.transpose, (), NO_OPTIONS)


cdef class TensorBase:
    """A device, and a mutable reference to a value on it."""

    cdef public DeviceBase _device
    cdef public ReferenceBase _ref
    cdef object __weakref__

    def __dealloc__(self):
        recycle(self)

    @property
    def shape(self):
        """The components' shape, with `None` on axes where they differ."""
        cdef EagerOperand operand = whole_operand(self)
        return self._shape() if operand is None else shape_of(&operand.layout)

    @shape.setter
    def shape(self, shape):
        self._set_shape(shape)

    @property
    def dtype(self):
        cdef EagerOperand operand = whole_operand(self)
        if operand is None or operand.form == NUMBER:
            return self._spec().dtype
        return DTYPES[operand.type] if operand.form == NODE else <object>cnp.PyArray_DESCR(operand.data)

    @dtype.setter
    def dtype(self, dtype):
        self._set_dtype(dtype)

    @property
    def ndim(self):
        cdef EagerOperand operand = whole_operand(self)
        return self._ndim() if operand is None else operand.layout.ndim

    @property
    def size(self):
        """The number of elements in a component, or `None` if their shapes differ."""
        cdef EagerOperand operand = whole_operand(self)
        return self._size() if operand is None else size_of(&operand.layout)

    @property
    def _is_scalar(self):
        cdef EagerOperand operand = whole_operand(self)
        return self._spec().scalar if operand is None else operand.form == NUMBER

    @property
    def T(self):
        if (result := try_eager(transposed, self._device, self, None, None)) is not None:
            return result
        return self.transpose()

    def __len__(self):
        cdef EagerOperand operand = whole_operand(self)
        return self._length() if operand is None or not operand.layout.ndim else operand.layout.shape[0]

    def __getitem__(self, key):
        if (result := get_element(self, key)) is not None:
            return result
        if (result := try_eager(getitem, self._device, self, key, None)) is not None:
            return result
        return full_path(type(self)._getitem, (self, key), get_item, (self, key), None)

    def __setitem__(self, key, value):
        if set_element(self, key, value) or is_own_view(self, key, value):
            return
        if not try_eager(setitem, self._device, self, key, value):
            full_path(type(self)._setitem, (self, key, value), set_item, (self, key, value), None)

    def __delitem__(self, key):
        raise ValueError("cannot delete array elements. Use np.delete(x, index) for a copy without them.")

    def __array_ufunc__(self, ufunc, method, /, *inputs, **kwargs):
        numpys = ufunc if method == "__call__" else getattr(ufunc, method)
        cdef Rule rule = rule_for(numpys)
        if rule is not None and rule.kind == ELEMENTWISE and len(kwargs) == 1 and "out" in kwargs:
            out = kwargs["out"][0]
            if isinstance(out, TensorBase) and try_eager(update, (<TensorBase>out)._device, ufunc, out, inputs):
                return out
        if ufunc is ADD[0] and method == "at" and len(inputs) == 3 and inputs[0] is self:
            if try_eager(add_at, self._device, self, inputs[1], inputs[2]):
                return None
        # One of NumPy's scalars passes its operators on as ufunc calls, which differ from them on a scalar tensor.
        if rule is not None and not (isinstance(inputs[0], cnp.number) and may_be_scalar(self)):
            if (result := try_call(self._device, rule, inputs, kwargs)) is not None:
                return result
        return full_path(type(self)._call_ufunc, (self, ufunc, method, *inputs), numpys, inputs, kwargs)

    def __array_function__(self, func, types, args, kwargs):
        cdef Rule rule = rule_for(func)
        if (result := try_call(self._device, rule, tuple(args), kwargs)) is not None:
            return None if rule.kind == MUTATION else result
        return full_path(type(self)._call_function, (self, func, *args), func, tuple(args), kwargs)

    def __richcmp__(self, other, int code):
        return operate(self, <tuple>COMPARISONS[code], self, other)

    def __neg__(self):
        return operate(self, NEG, self, NO_ARGUMENT)

    def __pos__(self):
        return operate(self, POS, self, NO_ARGUMENT)

    def __abs__(self):
        return operate(self, ABS, self, NO_ARGUMENT)

    def __invert__(self):
        return operate(self, INVERT, self, NO_ARGUMENT)

    def __add__(self, other):
        return operate(self, ADD, self, other)

    def __radd__(self, other):
        return operate(self, ADD, other, self)

    def __iadd__(self, other):
        return operate_in_place(self, ADD, other)

    def __sub__(self, other):
        return operate(self, SUB, self, other)

    def __rsub__(self, other):
        return operate(self, SUB, other, self)

    def __isub__(self, other):
        return operate_in_place(self, SUB, other)

    def __mul__(self, other):
        return operate(self, MUL, self, other)

    def __rmul__(self, other):
        return operate(self, MUL, other, self)

    def __imul__(self, other):
        return operate_in_place(self, MUL, other)

    def __truediv__(self, other):
        return operate(self, TRUEDIV, self, other)

    def __rtruediv__(self, other):
        return operate(self, TRUEDIV, other, self)

    def __itruediv__(self, other):
        return operate_in_place(self, TRUEDIV, other)

    def __floordiv__(self, other):
        return operate(self, FLOORDIV, self, other)

    def __rfloordiv__(self, other):
        return operate(self, FLOORDIV, other, self)

    def __ifloordiv__(self, other):
        return operate_in_place(self, FLOORDIV, other)

    def __mod__(self, other):
        return operate(self, MOD, self, other)

    def __rmod__(self, other):
        return operate(self, MOD, other, self)

    def __imod__(self, other):
        return operate_in_place(self, MOD, other)

    def __lshift__(self, other):
        return operate(self, LSHIFT, self, other)

    def __rlshift__(self, other):
        return operate(self, LSHIFT, other, self)

    def __ilshift__(self, other):
        return operate_in_place(self, LSHIFT, other)

    def __rshift__(self, other):
        return operate(self, RSHIFT, self, other)

    def __rrshift__(self, other):
        return operate(self, RSHIFT, other, self)

    def __irshift__(self, other):
        return operate_in_place(self, RSHIFT, other)

    def __and__(self, other):
        return operate(self, AND, self, other)

    def __rand__(self, other):
        return operate(self, AND, other, self)

    def __iand__(self, other):
        return operate_in_place(self, AND, other)

    def __or__(self, other):
        return operate(self, OR, self, other)

    def __ror__(self, other):
        return operate(self, OR, other, self)

    def __ior__(self, other):
        return operate_in_place(self, OR, other)

    def __xor__(self, other):
        return operate(self, XOR, self, other)

    def __rxor__(self, other):
        return operate(self, XOR, other, self)

    def __ixor__(self, other):
        return operate_in_place(self, XOR, other)

    def __pow__(self, other, modulus):
        return operate(self, POW, self, other) if modulus is None else NotImplemented

    def __rpow__(self, other, modulus):
        return operate(self, POW, other, self) if modulus is None else NotImplemented

    def __ipow__(self, other, modulus):
        if try_eager(write, self._device, operator.ipow, self, ((self, other), {})):
            return self
        return full_path(type(self)._operate_in_place, (self, np_power, other), operator.ipow, (self, other), None)

    def __matmul__(self, other):
        return multiply_matrices(self, self, other)

    def __rmatmul__(self, other):
        return multiply_matrices(self, other, self)
