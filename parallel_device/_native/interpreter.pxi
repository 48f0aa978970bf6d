# The tile interpreter: it runs NumPy's own inner loops on a few thousand bytes at a time, without the GIL.
#
# A tile is a run of positions in the C order of the program's shape. Every loop gets dense or constant operands and a
# dense output, since some of NumPy's give wrong values for other strides. Other layouts go through scratch.

cdef struct Access:
    char* data
    npy_intp strides[MOST_AXES]
    bint is_dense, is_constant

cdef struct Instruction:
    double[2] constant
    Opcode opcode
    int type, itemsize, count
    int[3] args  # Earlier instructions.
    int loop  # Its place in `loop_functions`, if it is a ufunc.
    void* function
    void* data
    Access access  # What a load reads. For any other instruction, where its values are stored, if `data` is set.
    int slot  # Its place in scratch.
    int last_use
    int64_t flags  # The floating-point flags that it raised.
    const char* name
    PyObject* code  # With `offset`, the instruction of the user's code that made it.
    int offset

cdef struct Code:
    Instruction* instructions
    int count
    Layout loops  # The shape, and once planned its merged axes.
    npy_intp size, tile, chunk  # In elements. A chunk is what a thread claims at a time.
    int64_t chunks
    size_t slot_bytes, header_bytes

cdef struct Values:  # Where an instruction's values are, for the present tile.
    char* data
    npy_intp step

ctypedef fused Word:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    LONG_ROW = 256  # From this length, no tile spans two rows, so that a dense row needs no copy.
    GRAIN = 64  # Rows are cut at multiples of this, so that vector loops meet the same tail as on the whole array.


cdef inline void copy_items(
    char* target, npy_intp target_step, char* source, npy_intp source_step, npy_intp count, npy_intp size
) noexcept nogil:
    cdef char[16] item
    cdef npy_intp index
    if source_step == 0 and target_step == size:
        memcpy(item, source, size)
        for index in range(count):
            memcpy(target + index * size, item, size)
    else:
        for index in range(count):
            memcpy(target + index * target_step, source + index * source_step, size)


cdef inline void copy_run(
    char* target, npy_intp target_step, char* source, npy_intp source_step, npy_intp count, int size
) noexcept nogil:
    """Copy `count` elements. Each size has its own branch, in which the compiler knows it."""
    if source_step == size and target_step == size and count > 4:
        memmove(target, source, count * size)
    elif size == 8:
        copy_items(target, target_step, source, source_step, count, 8)
    elif size == 4:
        copy_items(target, target_step, source, source_step, count, 4)
    elif size == 1:
        copy_items(target, target_step, source, source_step, count, 1)
    elif size == 2:
        copy_items(target, target_step, source, source_step, count, 2)
    else:
        copy_items(target, target_step, source, source_step, count, 16)


cdef inline char* address_at(Access* access, Layout* loops, npy_intp position) noexcept nogil:
    cdef char* address = access.data
    cdef int axis
    for axis in range(loops.ndim - 1, 0, -1):
        address += position % loops.shape[axis] * access.strides[axis]
        position //= loops.shape[axis]
    return address + position * access.strides[0]


cdef void transfer(Instruction* instruction, Layout* loops, npy_intp start, npy_intp count, char* tile) noexcept nogil:
    """Gather a load's elements into a dense tile, or scatter another instruction's from one."""
    cdef int inner = loops.ndim - 1, size = instruction.itemsize
    cdef npy_intp length = loops.shape[inner], step = instruction.access.strides[inner], run, rows, _
    cdef char* row
    while count:
        row, run, rows = address_at(&instruction.access, loops, start), min(count, length - start % length), 1
        if run == length and inner:
            rows = min(count // length, loops.shape[inner - 1] - start // length % loops.shape[inner - 1])
        for _ in range(rows):
            if instruction.opcode == LOAD:
                copy_run(tile, size, row, step, run, size)
            else:
                copy_run(row, step, tile, size, run, size)
            tile += run * size
            row += instruction.access.strides[inner - 1] if inner else 0
        start += rows * run
        count -= rows * run


cdef inline void choose(
    Word* out, uint8_t* mask, Word* first, npy_intp first_step, Word* second, npy_intp second_step, npy_intp count
) noexcept nogil:
    cdef npy_intp index
    cdef Word chosen, other, bits
    for index in range(count):
        chosen, other, bits = first[index * first_step], second[index * second_step], -<Word>(mask[index] != 0)
        out[index] = chosen & bits | other & ~bits


cdef void select_words(Word* out, uint8_t* mask, Values* first, Values* second, npy_intp count) noexcept nogil:
    """Each pair of steps has its own branch, which the compiler can vectorize."""
    cdef Word chosen = (<Word*>first.data)[0], other = (<Word*>second.data)[0]
    if first.step and second.step:
        choose(out, mask, <Word*>first.data, 1, <Word*>second.data, 1, count)
    elif first.step:
        choose(out, mask, <Word*>first.data, 1, &other, 0, count)
    elif second.step:
        choose(out, mask, &chosen, 0, <Word*>second.data, 1, count)
    else:
        choose(out, mask, &chosen, 0, &other, 0, count)


cdef void run_select(char* out, Values* mask, Values* first, Values* second, npy_intp count, int size) noexcept nogil:
    cdef Values* source
    cdef npy_intp index
    if not mask.step:
        source = first if mask.data[0] else second
        copy_run(out, size, source.data, source.step, count, size)
    elif size == 8:
        select_words(<uint64_t*>out, <uint8_t*>mask.data, first, second, count)
    elif size == 4:
        select_words(<uint32_t*>out, <uint8_t*>mask.data, first, second, count)
    elif size == 2:
        select_words(<uint16_t*>out, <uint8_t*>mask.data, first, second, count)
    elif size == 1:
        select_words(<uint8_t*>out, <uint8_t*>mask.data, first, second, count)
    else:
        for index in range(count):
            source = first if mask.data[index] else second
            memmove(out + 16 * index, source.data + source.step * index, 16)


cdef inline void compute(Instruction* instruction, Values* values, Values* out, npy_intp count) noexcept nogil:
    cdef Values* first = &values[instruction.args[0]]
    cdef char* arrays[4]
    cdef npy_intp steps[4]
    cdef int position, size = instruction.itemsize
    if instruction.opcode == UFUNC:
        for position in range(instruction.count):
            arrays[position] = values[instruction.args[position]].data
            steps[position] = values[instruction.args[position]].step
        arrays[instruction.count], steps[instruction.count] = out.data, size
        (<InnerLoop>instruction.function)(arrays, &count, steps, instruction.data)
    elif instruction.opcode == SELECT:
        run_select(out.data, first, &values[instruction.args[1]], &values[instruction.args[2]], count, size)
    elif instruction.opcode == COPY:
        copy_run(out.data, size, first.data, first.step, count, size)
    else:
        (<CastLoop>instruction.function)(first.data, out.data, count if first.step else 1)
        if not first.step and instruction.access.data:
            copy_run(out.data + size, size, out.data, 0, count - 1, size)
        elif not first.step:
            out.step = 0


cdef void run_tile(Code* code, npy_intp start, npy_intp count, char* scratch) noexcept nogil:
    cdef Layout* loops = &code.loops
    cdef int inner = loops.ndim - 1, number, flags
    cdef bint is_in_one_row = start % loops.shape[inner] + count <= loops.shape[inner], is_in_scratch
    cdef Values* values = <Values*>scratch
    cdef Values* own
    cdef Instruction* instruction
    cdef Access* access
    for number in range(code.count):
        instruction, own = &code.instructions[number], &values[number]
        access, own.step, is_in_scratch = &instruction.access, instruction.itemsize, False
        if instruction.opcode == CONSTANT:
            own.data, own.step = <char*>instruction.constant, 0
            continue
        if access.is_dense:
            own.data = access.data + start * own.step
        elif access.is_constant or (access.data and is_in_one_row and access.strides[inner] in (0, own.step)):
            own.data, own.step = address_at(access, loops, start), access.strides[inner]
        else:
            own.data, is_in_scratch = scratch + code.header_bytes + instruction.slot * code.slot_bytes, True
        if instruction.opcode != LOAD:
            compute(instruction, values, own, count)
            flags = take_flags()  # After each loop, since some of them clear the flags.
            if flags & ~atomic_read(&instruction.flags):
                atomic_or(&instruction.flags, flags)
        if is_in_scratch and access.data:
            transfer(instruction, loops, start, count, own.data)


cdef void run_span(Code* code, npy_intp start, npy_intp stop, char* scratch) noexcept nogil:
    """Compute the positions from `start` to `stop`. A short remainder joins the tile before it."""
    cdef npy_intp row = code.loops.shape[code.loops.ndim - 1], count
    take_flags()
    while start < stop:
        count = min(stop - start, row - start % row) if row >= LONG_ROW else stop - start
        if count > code.tile + code.tile // 4:
            count = code.tile
        run_tile(code, start, count, scratch)
        start += count


cdef npy_intp chunk_start(Code* code, int64_t number) noexcept nogil:
    cdef npy_intp row = code.loops.shape[code.loops.ndim - 1], start = number * code.chunk, column
    if number == code.chunks:
        return code.size
    if row < LONG_ROW:
        return start
    column = start % row
    return start - (column if row <= code.chunk or row - column < GRAIN else column % GRAIN)


cdef int run_chunks(void* code, int64_t first, int64_t end, char* scratch) noexcept nogil:
    """The `TileFunction` of a planned program."""
    run_span(<Code*>code, chunk_start(<Code*>code, first), chunk_start(<Code*>code, end), scratch)
    return 0
