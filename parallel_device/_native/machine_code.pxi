# Running a flush of the lazy graph as machine code, once the same program has kept the interpreter busy for long.
#
# Machine code reports the flags of all its ops together. So it is used only where the interpreter can run the program
# again to tell whose they are. `_compiler/launch/native.py` describes its block of arguments.

cdef enum Motion:  # Along the innermost loop.
    NO_ACCESS, DENSE, STRIDED, STILL

cdef enum:
    SIGNATURE_WORDS = 7  # For each instruction: its opcode, type, motion, function, and three arguments.
    SHORTEST_COMPILED_ROW = 64
    MOST_KNOWN_PROGRAMS = 256

cdef int[4] C_FLAGS = [FE_DIVBYZERO, FE_OVERFLOW, FE_UNDERFLOW, FE_INVALID]  # In the order of NumPy's own bits.
FLAG_BITS = dict(zip(("divide", "over", "under", "invalid"), C_FLAGS))


@cython.final
@cython.no_gc
cdef class KnownProgram:
    cdef bytes signature
    cdef double seconds, work  # What the interpreter has spent on it since Python was last asked for its code.
    cdef TileFunction function
    cdef size_t scratch_bytes
    cdef object owner

    cdef int ask_for_code(self, object find_code) except -1:
        work, self.seconds, self.work = self.work, 0, 0
        words = np.frombuffer(self.signature, np.intc)
        instructions = [describe(row) for row in words[1:].reshape(-1, SIGNATURE_WORDS).tolist()]
        if (code := find_code(int(words[0]), instructions, work)) is not None:
            self.owner, self.scratch_bytes = code, code.scratch_bytes
            self.function = <TileFunction><uintptr_t>code.address
        return 0

    cdef bint run(self, TileProgram program, NativePool pool, int reported) except -1:
        """Run a planned program. False if the interpreter has to run it again."""
        cdef Layout* loops = &program.code.loops
        cdef npy_intp rows = loops.shape[0], unit = GRAIN if loops.ndim == 1 else 1
        cdef int64_t tiles = max(min(program.code.chunks, rows // unit, pool.size * CHUNKS_EACH), 1), tile
        cdef int axis, flag, raised = 0
        cdef bytes memory = bytes(8 * (2 * tiles * loops.ndim + 2 + program.code.count * (1 + loops.ndim)))
        cdef int64_t* bounds = <int64_t*><char*>memory
        cdef int64_t* args = bounds + 2 * tiles * loops.ndim
        for tile in range(tiles):
            for axis in range(1, loops.ndim):
                bounds[2 * (tile * loops.ndim + axis) + 1] = loops.shape[axis]
            bounds[2 * tile * loops.ndim] = rows // unit * tile // tiles * unit
            bounds[2 * tile * loops.ndim + 1] = rows // unit * (tile + 1) // tiles * unit
        bounds[2 * (tiles - 1) * loops.ndim + 1] = rows
        args[0] = <int64_t><uintptr_t>bounds
        write_operands(program, args + 2)
        cdef Job job = Job(self.function, args, tiles, self.scratch_bytes)
        pool.run_job(&job, program.seconds * program.code.size / 2, &raised)
        for flag in range(4):
            if reported >> flag & 1 and raised & C_FLAGS[flag]:
                return False
        return raised >= 0


cdef inline bint is_input(Instruction* instruction) noexcept:
    return instruction.opcode == CONSTANT or instruction.opcode == LOAD


cdef void write_operands(TileProgram program, int64_t* words) noexcept:
    """Write a word for each input and then each output, and after those their strides. `words` starts as zeros."""
    cdef Instruction* instruction
    cdef int number, axis, wanted, count = 0, ndim = program.code.loops.ndim
    for number in range(program.code.count):
        count += is_input(program.at(number)) or program.at(number).access.data != NULL
    cdef int64_t* strides = words + count
    for wanted in range(1, -1, -1):
        for number in range(program.code.count):
            instruction = program.at(number)
            if is_input(instruction) != wanted or not (wanted or instruction.access.data):
                continue
            if instruction.opcode == CONSTANT:
                memcpy(words, instruction.constant, min(instruction.itemsize, 8))
            else:
                words[0] = <int64_t><uintptr_t>instruction.access.data
                for axis in range(ndim):
                    strides[axis] = instruction.access.strides[axis]
            words, strides = words + 1, strides + ndim


cdef bytes signature_of(TileProgram program):
    """All that the machine code of a planned program depends on."""
    cdef bytes signature = bytes(sizeof(int) * (1 + SIGNATURE_WORDS * program.code.count))
    cdef int* words = <int*><char*>signature
    cdef Instruction* instruction
    cdef int number, position, inner = program.code.loops.ndim - 1
    words[0] = inner + 1
    words += 1
    for number in range(program.code.count):
        instruction = program.at(number)
        words[0], words[1], words[3] = instruction.opcode, instruction.type, instruction.loop
        if instruction.access.data:
            step = instruction.access.strides[inner]
            words[2] = DENSE if step == instruction.itemsize else STRIDED if step else STILL
        for position in range(3):
            words[4 + position] = instruction.args[position] if position < instruction.count else -1
        words += SIGNATURE_WORDS
    return signature


cdef KnownProgram known_program(dict known, TileProgram program):
    """The record of a planned program, or `None` if machine code would not pay for it. It runs no Python."""
    cdef Layout* loops = &program.code.loops
    if program.seconds * program.code.size < 2 * limits.shared_seconds:
        return None
    if loops.shape[loops.ndim - 1] < SHORTEST_COMPILED_ROW:
        return None
    for number in range(program.code.count):
        if program.at(number).access.is_rolled:
            return None
    signature = signature_of(program)
    cdef KnownProgram found = known.get(signature)
    if found is None and len(known) < MOST_KNOWN_PROGRAMS:
        found = known[signature] = KnownProgram.__new__(KnownProgram)
        found.signature = signature
    return found


cdef tuple describe(list row):
    """A row of a signature as its function, its dtype, its motion and its arguments. A cast has no function."""
    opcode, type_number, motion, loop, *args = row
    function = np_where if opcode == SELECT else loop_functions[loop] if opcode == UFUNC else None
    return function, DTYPES[type_number], motion, [arg for arg in args if arg >= 0]


def address_of(cnp.ndarray array not None):
    """The address of an array's first element. ``array.ctypes.data`` is much slower."""
    return <uintptr_t>cnp.PyArray_DATA(array)
