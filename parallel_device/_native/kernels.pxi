# Running the compiler's kernels in the interpreter, until they have machine code.

cdef int type_of_number(object number) noexcept:
    return TYPES_OF_NUMBERS.get(type(number), NO_TYPE)


@cython.final
cdef class InterpretedKernel:
    """One launch of a kernel. A method that returns -1 or false has met what only NumPy's own call computes."""

    cdef TileProgram program
    cdef Job job

    def __init__(self, tuple lengths, int exprs):
        cdef Layout loops
        loops.ndim = min(len(lengths), MOST_AXES)
        for axis in range(loops.ndim):
            loops.shape[axis] = lengths[axis]
        self.program = TileProgram(9 * exprs + 2)  # Three loads and their casts, the op, a cast and a copy.
        self.program.begin(&loops)

    cdef bint locate(self, Layout* layout, tuple access) except -1:
        array, offset, dtype, strides = access
        layout[0] = self.program.code.loops
        layout.data = cnp.PyArray_BYTES(array) + <npy_intp>offset
        if len(strides) != layout.ndim or type_of_dtype(dtype) == NO_TYPE:
            return False
        for axis in range(layout.ndim):
            layout.strides[axis] = strides[axis]
        return not any([each % dtype.alignment for each in (<uintptr_t>layout.data, *strides)])

    def add(self, function, list args):
        """Add an op. An argument is an earlier op's number, a tuple (array, offset, dtype, strides), or a list of one
        number. Returns the op's number.
        """
        cdef int[3] types, numbers
        cdef double[2] constant
        cdef Layout layout
        if len(args) > 3:
            return -1
        for position, arg in enumerate(args):
            if type(arg) is list:
                types[position] = type_of_number(arg[0])
                continue
            if type(arg) is tuple and not self.locate(&layout, arg):
                return -1
            numbers[position] = self.program.add_load(&layout, arg[2].num, 0) if type(arg) is tuple else arg
            types[position] = self.program.at(numbers[position]).type
        cdef Loop loop = loop_for(loop_key(function), types, len(args))
        if loop is None:
            return -1
        for position, arg in enumerate(args):
            if type(arg) is list:
                if not convert_number(constant, arg[0], types[position], loop.inputs[position]):
                    return -1
                numbers[position] = self.program.add_constant(constant, loop.inputs[position])
        return self.program.add_loop(loop, numbers, len(args))

    def store(self, int number, tuple access):
        """Have an op's values stored, and cast if the target has another dtype."""
        cdef Layout layout
        if not self.locate(&layout, access) or not can_cast(self.program.at(number).type, access[2].num):
            return False
        self.program.set_access(self.program.add_cast(number, access[2].num, "cast"), &layout)
        return True

    def run(self, NativePool pool):
        """Compute every element. Returns the floating-point flags that were raised, as NumPy's bits."""
        pool.ensure_started()
        return self.program.execute(pool, self.program.plan(pool.size))

    def keep(self, int number):
        """Have `run_span` give the values of an op, which it may then do on several threads at once."""
        self.program.add_copy(number)
        self.job = self.program.plan(1)
        self.program.at(self.program.code.count - 1).repeats = False

    def run_span(self, npy_intp start, npy_intp stop, cnp.ndarray kept):
        """Compute some positions, and put the kept values at the start of `kept`. Returns the flags."""
        cdef Code code = self.program.code
        size = code.count * sizeof(Instruction) + self.job.scratch_bytes + 2 * ALIGNMENT
        cdef cnp.ndarray memory = np.empty(size, np.uint8)
        cdef int number, flags = 0
        code.instructions = <Instruction*>aligned(cnp.PyArray_BYTES(memory))
        memcpy(code.instructions, self.program.code.instructions, code.count * sizeof(Instruction))
        cdef Instruction* copy = &code.instructions[code.count - 1]
        copy.access.data, copy.access.is_dense = cnp.PyArray_BYTES(kept) - start * copy.itemsize, True
        with nogil:
            run_span(&code, start, stop, aligned(<char*>(code.instructions + code.count)))
        for number in range(code.count):
            flags |= <int>code.instructions[number].flags
        return flags


def copy_in_tiles(NativePool pool, cnp.ndarray target, cnp.ndarray source):
    """``target[...] = source``, for arrays of one shape that do not overlap. False if NumPy has to do it."""
    cdef Layout to, start
    cdef int wanted = type_of_array(target), given = type_of_array(source)
    if NO_TYPE in (wanted, given) or not (wanted == given or can_cast(given, wanted)):
        return False
    if target.ndim > MOST_AXES or cnp.PyArray_SIZE(target) < 2:
        return False
    read_layout(&to, target)
    read_layout(&start, source)
    cdef TileProgram program = TileProgram(3)
    program.begin(&to)
    cdef int load = program.add_load(&start, given, 0)
    program.set_access(program.add_copy(load) if wanted == given else program.add_cast(load, wanted, "cast"), &to)
    pool.ensure_started()
    give_flags("cast", program.execute(pool, program.plan(pool.size)))
    return True
