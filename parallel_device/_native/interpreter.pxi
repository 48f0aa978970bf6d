# The tile interpreter: it runs NumPy's own inner loops on a few thousand bytes at a time, without the GIL.
#
# A tile is a run of positions in the C order of the program's shape: part of a row, or several rows. NumPy's loops get
# dense or constant operands and a dense output, since some give wrong values for other strides. Other layouts go
# through scratch, unless only loops of our own meet them.

cdef struct Access:
    char* data
    npy_intp strides[MOST_AXES]
    npy_intp shifts[MOST_AXES]  # If it is rolled: how far its elements are moved round along each axis.
    bint is_dense, is_constant, is_rolled

cdef struct Instruction:
    double[2] constant
    Opcode opcode
    int type, itemsize, count
    int[3] args  # Earlier instructions.
    int loop  # Its place in `loop_functions`, if it is a ufunc.
    void* function
    void* data
    int arithmetic  # Its place in `ROW_LOOPS`, if a loop of our own gives the same, or else -1.
    int end  # The instruction after the superinstruction that it is in, or after itself.
    bint is_spilled  # In a superinstruction, its values are needed when the accumulator no longer has them.
    Access access  # What a load reads. For any other instruction, where its values are stored, if `data` is set.
    bint is_in_place  # Its rows are used where they lie.
    bint repeats  # Its values are the same in every row, so one tile's will do for the next.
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
    bint by_rows  # Each tile is some whole rows, a fixed distance apart.
    size_t slot_bytes, header_bytes
    int reported  # The floating-point flags that must be put down to the instruction that raised them.

cdef struct Tile:
    Values* values  # For each instruction. They are at the start of scratch.
    npy_intp start, rows, length
    npy_intp index[MOST_AXES]  # Of its first element.
    bint is_repeat  # Scratch still has the values that are the same in every row.

ctypedef fused Word:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    SHORT_ROW = 12  # Shorter rows are copied together.
    LONG_ROW = 256  # From this length, a dense row is never copied.
    GRAIN = 64  # Rows are cut at multiples of this, so that vector loops meet the same tail as on the whole array.


cdef inline void copy_items(
    char* target, npy_intp target_step, char* source, npy_intp source_step, npy_intp count, npy_intp size
) noexcept nogil:
    cdef char[16] item
    cdef npy_intp index, done, lane
    if source_step == 0 and target_step == size:
        memcpy(item, source, size)
        for index in range(count):
            memcpy(target + index * size, item, size)
        return
    for done in range(0, count - 7, 8):  # The compiler unrolls the inner loop.
        for lane in range(8):
            memcpy(target + (done + lane) * target_step, source + (done + lane) * source_step, size)
    for index in range(count - count % 8, count):
        memcpy(target + index * target_step, source + index * source_step, size)


cdef inline void copy_run(
    char* target, npy_intp target_step, char* source, npy_intp source_step, npy_intp count, int size
) noexcept nogil:
    """Copy `count` elements. Each size has its own branch, in which the compiler knows it."""
    if source_step == size and target_step == size and count > 4:
        memmove(target, source, count * size)
    elif size == 8 and target_step == 8:
        copy_items(target, 8, source, source_step, count, 8)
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


cdef inline char* address_at(Access* access, int ndim, npy_intp* index) noexcept nogil:
    cdef char* address = access.data
    cdef int axis
    for axis in range(ndim):
        address += index[axis] * access.strides[axis]
    return address


cdef inline void locate(npy_intp* index, Layout* loops, npy_intp position) noexcept nogil:
    cdef int axis
    for axis in range(loops.ndim - 1, 0, -1):
        index[axis], position = position % loops.shape[axis], position // loops.shape[axis]
    index[0] = position


cdef inline npy_intp* unrolled(Access* access, Layout* loops, npy_intp* index, npy_intp* moved) noexcept nogil:
    """The index in an array of the element that an access has at `index`."""
    cdef int axis
    if not access.is_rolled:
        return index
    for axis in range(loops.ndim):
        moved[axis] = index[axis] - access.shifts[axis]
        if moved[axis] < 0:
            moved[axis] += loops.shape[axis]
    return moved


cdef void transfer(Instruction* instruction, Layout* loops, npy_intp start, npy_intp count, char* tile) noexcept nogil:
    """Gather a load's elements into a dense tile, or scatter another instruction's from one."""
    cdef Access* access = &instruction.access
    cdef int inner = loops.ndim - 1, size = instruction.itemsize
    cdef npy_intp length = loops.shape[inner], step = access.strides[inner], run, rows, straight, _
    cdef npy_intp[MOST_AXES] index, moved
    cdef npy_intp* own
    cdef char* row
    while count:
        locate(index, loops, start)
        own = unrolled(access, loops, index, moved)
        row, run, rows = address_at(access, loops.ndim, own), min(count, length - index[inner]), 1
        straight = min(run, length - own[inner])  # The rest of a rolled row comes from its start.
        if run == length and inner:
            rows = min(count // length, loops.shape[inner - 1] - max(index[inner - 1], own[inner - 1]))
        for _ in range(rows):
            if instruction.opcode != LOAD:
                copy_run(row, step, tile, size, run, size)
            else:
                copy_run(tile, size, row, step, straight, size)
            if straight < run:
                copy_run(tile + straight * size, size, row - own[inner] * step, step, run - straight, size)
            tile += run * size
            row += access.strides[inner - 1] if inner else 0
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


cdef inline void compute_run(Instruction* instruction, Values* args, char* out, npy_intp count) noexcept nogil:
    cdef char* arrays[4]
    cdef npy_intp steps[4]
    cdef int position, size = instruction.itemsize
    if instruction.opcode == UFUNC:
        for position in range(instruction.count):
            arrays[position], steps[position] = args[position].data, args[position].step
        arrays[instruction.count], steps[instruction.count] = out, size
        (<InnerLoop>instruction.function)(arrays, &count, steps, instruction.data)
    elif instruction.opcode == SELECT:
        run_select(out, &args[0], &args[1], &args[2], count, size)
    elif instruction.opcode == COPY:
        copy_run(out, size, args[0].data, args[0].step, count, size)
    else:
        (<CastLoop>instruction.function)(args[0].data, out, count if args[0].step else 1)
        if not args[0].step:
            copy_run(out + size, size, out, 0, count - 1, size)


cdef inline void compute(
    Instruction* instruction, Values* values, Values* out, npy_intp rows, npy_intp length
) noexcept nogil:
    cdef Values[3] args
    cdef int position, size = instruction.itemsize
    cdef npy_intp row
    cdef bint is_one_run = rows == 1 or out.row_step == out.step * length
    cdef bint is_strided = out.step != size
    for position in range(instruction.count):
        args[position] = values[instruction.args[position]]
        is_one_run &= rows == 1 or args[position].row_step == args[position].step * length
        is_strided |= args[position].step != 0 and args[position].step != size
    if instruction.opcode == CAST and is_one_run and not args[0].step and not instruction.access.data:
        rows, length, out.step, out.row_step = 1, 1, 0, 0  # One value stays one value.
    if is_one_run:
        rows, length = 1, rows * length
    if instruction.arithmetic >= 0 and (HAS_WIDE_LOOPS or is_strided or not is_one_run):
        ROW_LOOPS[instruction.arithmetic][size == 8](&args[0], &args[instruction.count - 1], out, rows, length)
        return
    for row in range(rows):
        compute_run(instruction, args, out.data + row * out.row_step, length)
        for position in range(instruction.count):
            args[position].data += args[position].row_step


cdef inline bint point_at(
    Values* own, Access* access, Layout* loops, npy_intp* index, npy_intp rows, npy_intp length
) noexcept nogil:
    """Have a tile's values be those in the array itself. False if they do not lie in rows of even steps."""
    cdef npy_intp[MOST_AXES] moved
    cdef int inner = loops.ndim - 1
    index = unrolled(access, loops, index, moved)
    if index[inner] + length > loops.shape[inner] or (rows > 1 and index[inner - 1] + rows > loops.shape[inner - 1]):
        return False
    own.data, own.step = address_at(access, loops.ndim, index), access.strides[inner]
    own.row_step = access.strides[inner - 1] if inner else 0
    return True


cdef inline bint place(Code* code, int number, Tile* tile) noexcept nogil:
    """Say where an instruction's values are, and gather those of a load. True if they are in scratch."""
    cdef Instruction* instruction = &code.instructions[number]
    cdef Values* own = &tile.values[number]
    cdef Access* access = &instruction.access
    own.step, own.row_step = instruction.itemsize, instruction.itemsize * tile.length
    if instruction.opcode == CONSTANT:
        own.data, own.step, own.row_step = <char*>instruction.constant, 0, 0
    elif access.is_constant:
        own.data, own.step, own.row_step = access.data, 0, 0
    elif access.is_dense:
        own.data = access.data + tile.start * own.step
    elif not (instruction.is_in_place and point_at(own, access, &code.loops, tile.index, tile.rows, tile.length)):
        own.data = <char*>tile.values + code.header_bytes + instruction.slot * code.slot_bytes
        if instruction.opcode == LOAD:
            transfer(instruction, &code.loops, tile.start, tile.rows * tile.length, own.data)
        return True
    return False


cdef inline void note_flags(Instruction* instruction, int flags) noexcept nogil:
    if flags & ~atomic_read(&instruction.flags):
        atomic_or(&instruction.flags, flags)


cdef inline void run_instruction(Code* code, int number, Tile* tile) noexcept nogil:
    cdef Instruction* instruction = &code.instructions[number]
    cdef bint is_in_scratch = place(code, number, tile)
    if not instruction.count:
        return
    compute(instruction, tile.values, &tile.values[number], tile.rows, tile.length)
    note_flags(instruction, take_flags())  # After each loop, since some of them clear the flags.
    if is_in_scratch and instruction.access.data:
        transfer(instruction, &code.loops, tile.start, tile.rows * tile.length, tile.values[number].data)


cdef void run_tile(
    Code* code, npy_intp start, npy_intp rows, npy_intp length, char* scratch, bint is_repeat
) noexcept nogil:
    cdef Tile tile
    cdef int first = 0, end, number
    tile.values, tile.start, tile.rows, tile.length, tile.is_repeat = <Values*>scratch, start, rows, length, is_repeat
    locate(tile.index, &code.loops, start)
    while first < code.count:
        end = code.instructions[first].end
        if end == first + 1 or not run_superinstruction(code, first, &tile):
            for number in range(first, end):
                if not (is_repeat and code.instructions[number].repeats):
                    run_instruction(code, number, &tile)
        first = end


cdef void run_span(Code* code, npy_intp start, npy_intp stop, char* scratch) noexcept nogil:
    """Compute the positions from `start` to `stop`. A short remainder joins the tile before it."""
    cdef int inner = code.loops.ndim - 1
    cdef npy_intp row = code.loops.shape[inner], count, rows, plane, filled = 0
    take_flags()
    while start < stop:
        if code.by_rows and not start % row and stop - start >= row:
            plane = code.loops.shape[inner - 1]
            rows = min(min(stop - start, code.tile) // row, plane - start // row % plane)
            run_tile(code, start, rows, row, scratch, 1 < rows <= filled)
            start, filled = start + rows * row, max(rows, filled) if rows > 1 else 0
            continue
        count = min(stop - start, row - start % row) if row >= LONG_ROW or code.by_rows else stop - start
        if count > code.tile + code.tile // 4:
            count = code.tile
        run_tile(code, start, 1, count, scratch, False)
        start, filled = start + count, 0


cdef npy_intp chunk_start(Code* code, int64_t number) noexcept nogil:
    cdef npy_intp row = code.loops.shape[code.loops.ndim - 1], start = number * code.chunk, column
    if number == code.chunks:
        return code.size
    if row < LONG_ROW:  # With `by_rows`, a chunk is whole rows anyway.
        return start
    column = start % row
    return start - (column if row <= code.chunk or row - column < GRAIN else column % GRAIN)


cdef int run_chunks(void* code, int64_t first, int64_t end, char* scratch) noexcept nogil:
    """The `TileFunction` of a planned program."""
    run_span(<Code*>code, chunk_start(<Code*>code, first), chunk_start(<Code*>code, end), scratch)
    return 0
