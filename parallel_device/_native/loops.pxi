# Finding NumPy's inner loop for a function and the types of its operands.
#
# A *type* is NumPy's number for a dtype that the interpreter takes, or one of three for Python's own numbers.

cdef enum:
    NO_TYPE = -1
    PYTHON_INT = 24
    PYTHON_FLOAT = 25
    PYTHON_COMPLEX = 26
    CACHED_LOOPS = 512

cdef enum Opcode:
    CONSTANT, LOAD, UFUNC, CAST, COPY, SELECT

cdef dict DTYPES = {np.dtype(code).num: np.dtype(code) for code in "?bBhHiIlLqQefdFD"}
cdef dict TYPES_OF_NUMBERS = {dtype.type: number for number, dtype in DTYPES.items()} | {
    bool: cnp.NPY_BOOL,
    int: PYTHON_INT,
    float: PYTHON_FLOAT,
    complex: PYTHON_COMPLEX,
    np.longdouble: NO_TYPE,
    np.clongdouble: NO_TYPE,
}
cdef dict PYTHON_NUMBERS = {PYTHON_INT: int, PYTHON_FLOAT: float, PYTHON_COMPLEX: complex}
cdef object np_where = np.where, np_clip = np.clip, np_power = np.power
cdef frozenset EXACT = frozenset(
    """absolute add ceil conjugate copysign divide equal fabs floor greater greater_equal isfinite isinf isnan less
    less_equal logical_and logical_not logical_or logical_xor maximum minimum multiply negative not_equal positive
    reciprocal rint sign signbit sqrt square subtract trunc""".split()
)
cdef int[PYTHON_INT] ITEMSIZES = [DTYPES[number].itemsize if number in DTYPES else 0 for number in range(PYTHON_INT)]
cdef list ROW_LOOP_NAMES = "add subtract multiply divide square negative positive sqrt".split()
cdef list CAST_ORDER = "b1 i1 u1 i2 u2 i4 u4 i8 u8 f4 f8 c8 c16 f2".split()
cdef int[PYTHON_INT] CAST_POSITIONS = [
    CAST_ORDER.index(DTYPES[number].str[1:]) if number in DTYPES else 0 for number in range(PYTHON_INT)
]


cdef inline int type_of_dtype(cnp.dtype dtype) noexcept:
    cdef int number = dtype.type_num
    is_plain = number < PYTHON_INT and cnp.PyArray_IsNativeByteOrder(dtype.byteorder) and not PyDataType_METADATA(dtype)
    return number if is_plain and ITEMSIZES[number] else NO_TYPE


cdef inline int type_of_array(cnp.ndarray array) noexcept:
    return type_of_dtype(<cnp.dtype>cnp.PyArray_DESCR(array)) if cnp.PyArray_ISALIGNED(array) else NO_TYPE


cdef bint can_cast(int source, int target) noexcept:
    """False for float16, for a cast that warns, and if NumPy's own loops differ on values that do not fit."""
    if source == target:
        return True
    if source == cnp.NPY_FLOAT16 or target == cnp.NPY_FLOAT16:
        return False
    if cnp.PyTypeNum_ISCOMPLEX(source):
        return cnp.PyTypeNum_ISCOMPLEX(target)
    return not (cnp.PyTypeNum_ISFLOAT(source) and cnp.PyTypeNum_ISUNSIGNED(target) and ITEMSIZES[target] > 2)


cpdef tuple inner_loop_of(cnp.ufunc ufunc, str types):
    """The address of a ufunc's loop for types such as ``"dd->d"``, and of the data to pass it. Or `None`."""
    if types not in (<object>ufunc).types:
        return None
    cdef int position = (<object>ufunc).types.index(types)
    cdef uintptr_t function = <uintptr_t>ufunc.functions[position]
    return (function, <uintptr_t>ufunc.data[position] if ufunc.data else 0) if function else None


@cython.final
cdef class Loop:
    """How the interpreter computes one function on operands of certain types."""

    cdef object function
    cdef int key, number
    cdef bint exists
    cdef Opcode opcode
    cdef InnerLoop inner
    cdef int arithmetic  # As an instruction has it.
    cdef void* data
    cdef const char* name
    cdef int[3] inputs
    cdef int output
    cdef bint is_exact  # IEEE 754 fixes its results, whatever the strides and overlap of its operands.
    cdef bint has_shortcuts  # It rounds differently if an operand after the first is constant along the inner loop.
    cdef bint needs_no_cast  # It is a ufunc's, and takes the operands as they are, with Python's numbers as doubles.
    cdef double seconds  # For one element.

    cdef int resolve(self, list types) except -1:
        if NO_TYPE in types or self.function == NO_TYPE:
            return 0
        kinds = [PYTHON_NUMBERS.get(each) or DTYPES[each] for each in types]
        self.name, self.is_exact, self.seconds, self.arithmetic = "cast", True, 3e-10, -1
        if type(self.function) is int:
            source = self.function if types[0] >= PYTHON_INT else types[0]
            self.opcode, self.exists = COPY if source == self.function else CAST, can_cast(source, self.function)
            dtypes = [DTYPES[source], DTYPES[self.function]]
            if self.opcode == COPY and source in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE):
                self.arithmetic = ROW_LOOP_NAMES.index("positive")
        elif self.function is np_where:
            result = np.result_type(*[each(0) if isinstance(each, type) else each for each in kinds[1:]])
            self.opcode, self.exists, dtypes = SELECT, len(types) == 3, [np.dtype(bool), result, result, result]
        else:
            dtypes = self.resolve_ufunc(np._core.umath.clip if self.function is np_clip else self.function, kinds)
        if self.exists:
            for position, each in enumerate(types):
                self.inputs[position] = dtypes[position].num
                self.exists &= each >= PYTHON_INT or can_cast(each, self.inputs[position])
            self.output = dtypes[len(types)].num
            wanted = [each.num for each in dtypes[: len(types)]]
            given = [cnp.NPY_DOUBLE if each in (PYTHON_FLOAT, PYTHON_INT) else each for each in types]
            self.needs_no_cast = self.exists and self.opcode == UFUNC and given == wanted and not self.has_shortcuts
        return 0

    cdef list resolve_ufunc(self, function, list kinds):
        name = getattr(function, "__name__", "")
        if getattr(np._core.umath, name, None) is not function or type(function) is not np.ufunc:
            return []  # Other packages' ufuncs report errors in their own ways.
        if function.signature or function.nout > 1 or function.nin != len(kinds):
            return []
        try:
            dtypes = list(function.resolve_dtypes((*kinds, None)))
        except TypeError:
            return []
        codes = "".join([each.char for each in dtypes])
        signature, kind = f"{codes[:len(kinds)]}->{codes[len(kinds)]}", dtypes[0].kind
        addresses = inner_loop_of(function, signature)
        if addresses is None or any([each.num not in DTYPES for each in dtypes]):
            return []
        # An integer power can raise. The vector loop of fmax and its scalar tail pick different zeros.
        if (name == "power" and kind in "iu") or (name in ("fmax", "fmin") and kind == "f"):
            return []
        self.opcode, self.exists, self.name = UFUNC, True, <const char*>(<cnp.ufunc>function).name
        self.inner, self.data = <InnerLoop><uintptr_t>addresses[0], <void*><uintptr_t>addresses[1]
        if name in ROW_LOOP_NAMES and set(codes) in ({"f"}, {"d"}):
            self.arithmetic = ROW_LOOP_NAMES.index(name)
        self.is_exact = kind in "biu" or (kind == "f" and name in EXACT)
        self.has_shortcuts = name in ("power", "clip") and not self.is_exact
        self.seconds = 3e-10 if name in EXACT and kind != "c" else 1e-9 if name in EXACT else 4e-9
        return dtypes


cdef list cached_loops = [Loop() for _ in range(CACHED_LOOPS)]
cdef dict all_loops = {}
cdef list loop_functions = []


cdef object loop_key(object function):
    """What `loop_for` knows a function by. A cast is an object with the `dtype` that it gives."""
    return type_of_dtype(function.dtype) if hasattr(function, "dtype") else function


cdef inline int key_of(int* types, int count) noexcept:
    cdef int position, key = 0
    for position in range(count):
        key = 32 * key + types[position] + 2
    return key


cdef inline int cache_position(object function, int key) noexcept:
    return ((<uintptr_t><PyObject*>function >> 4) + 37 * key) % CACHED_LOOPS


cdef inline Loop cached_loop(object function, int* types, int count):
    """`loop_for` if it has been asked lately, and else `None`. It runs no Python."""
    cdef int key = key_of(types, count)
    cdef Loop loop = <Loop>cached_loops[cache_position(function, key)]
    return loop if loop.function is function and loop.key == key else None


cdef Loop loop_for(object function, int* types, int count):
    """The loop of a ufunc, of `np.where` or `np.clip`, or of a cast to the type that `function` is. Or `None`."""
    cdef Loop loop = cached_loop(function, types, count)
    if loop is None:
        key = key_of(types, count)
        if (loop := all_loops.get((function, key))) is None:
            loop = Loop()
            loop.function, loop.key = function, key
            loop.resolve([types[each] for each in range(count)])
            if loop.exists:  # No other function is kept alive for good.
                all_loops[function, key], loop.number = loop, len(loop_functions)
                loop_functions.append(function)
        cached_loops[cache_position(function, key)] = loop
    return loop if loop.exists else None


cdef bint convert_number(void* item, object number, int source, int target) except -1:
    """Store a number as an element of type `target`. False if NumPy might warn, raise or round it twice."""
    if target == cnp.NPY_DOUBLE and (source == PYTHON_FLOAT or source == cnp.NPY_DOUBLE):
        (<double*>item)[0] = number
        return True
    if source < PYTHON_INT:
        if not cnp.PyArray_CanCastSafely(source, target):
            return False
    elif cnp.PyTypeNum_ISINTEGER(target):
        if source != PYTHON_INT or not LOWEST[target] <= number <= HIGHEST[target]:
            return False
    elif source == PYTHON_COMPLEX and not cnp.PyTypeNum_ISCOMPLEX(target):
        return False
    elif source == PYTHON_INT and not -2**53 <= number <= 2**53:
        return False
    elif target in HIGHEST and (HIGHEST[target] < abs(number.real) < INFINITY or HIGHEST[target] < abs(number.imag)):
        return False
    PyArray_Pack(DTYPES[target], item, number)
    return True


cdef object INFINITY = float("inf")
cdef dict LOWEST = {number: np.iinfo(dtype).min for number, dtype in DTYPES.items() if dtype.kind in "iu"}
cdef dict HIGHEST = {number: np.iinfo(DTYPES[number]).max for number in LOWEST}
HIGHEST.update({np.dtype(code).num: float(np.finfo(code).max) for code in "efF"})
