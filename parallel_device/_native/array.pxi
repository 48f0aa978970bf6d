# What `Array` adds to a tensor in the core: the buffer protocol, and quick conversions to Python's values.

cdef object finished(TensorBase array):
    return try_eager(unwrap, array._device, array, None, None)


cdef class ArrayBase(TensorBase):
    """It comes first among the bases of `Array`, and falls back on the methods of plain tensors."""

    @property
    def __class__(self):
        """See ``_tensor/protocols/libraries.py``."""
        if caller_is_in(python.packages_that_want_ndarrays) and self._hand_over(<object><PyObject*>PyEval_GetFrame()):
            return ndarray
        return type(self)

    def __iter__(self):
        cdef EagerOperand operand = whole_operand(self)
        if operand is None or not operand.layout.ndim:
            return python.tensor_type.__iter__(self)
        return map(get_item, repeat(self), range(operand.layout.shape[0]))

    def __bool__(self):
        return bool(found) if (found := finished(self)) is not None else python.tensor_type.__bool__(self)

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        if (alias := try_lend(self)) is None:
            try:
                alias = self.__array__()
            except KeyboardInterrupt:
                PyErr_SetInterrupt()  # NumPy ignores any error here, and tries another protocol.
                raise BufferError("Ctrl-C ended the wait for this Array.") from None
        if flags & PyBUF_FORMAT and type_of_array(alias) == NO_TYPE and not self._has_buffer_format():
            raise BufferError(f"A buffer's format cannot describe the dtype {alias.dtype}. Use x.to_numpy().")
        if flags & ~PyBUF_WRITABLE == PyBUF_ANY_CONTIGUOUS:  # ``ndarray(buffer=x)`` keeps only x and the address.
            self._pin(alias)
        PyBuffer_Release(buffer)  # Cython has filled in `None`.
        PyObject_GetBuffer(alias, buffer, flags)

    def __releasebuffer__(self, Py_buffer* buffer):
        """Without this, ``frombuffer`` would let go of the buffer at once."""
