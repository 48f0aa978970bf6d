# Superinstructions: consecutive arithmetic instructions of one type, which `accumulator.h` runs together.
#
# None of them writes what the program reads. So if they raise a flag, they can be run again singly to tell whose it is.

cdef enum:
    MOST_FUSED = 96  # The instructions in a superinstruction, its loads and constants included.
    SPILL_BYTES = MOST_FUSED * BLOCK_BYTES + ALIGNMENT
    SPILLED = -1  # The step of values that are kept for one block at a time.

cdef Place NOWHERE  # All zeros.


cdef inline Place place_of(Values* values) noexcept nogil:
    return Place(values.data, -1 if values.step > 0 else 0, values.row_step)


cdef MicroOp* emit(MicroOp* op, Instruction* instruction, Values* values, int held) noexcept nogil:
    """Emit what computes an instruction, given that the accumulator has the values of `held`. Returns the last op."""
    cdef int opcode = instruction.arithmetic
    cdef int first = instruction.args[0], last = instruction.args[instruction.count - 1]
    if first != held and (last == held or not values[first].step):
        opcode = SUBTRACT_REVERSED if opcode == SUBTRACT else DIVIDE_REVERSED if opcode == DIVIDE else opcode
        first, last = last, first
    if first != held and not values[first].step:
        op.opcode, op.has_scalar, op.first, op.second, op.out = FETCH, True, NOWHERE, place_of(&values[first]), NOWHERE
        op, held = op + 1, first
    op.opcode, op.has_scalar, op.out = opcode, not values[last].step, NOWHERE
    op.first = NOWHERE if first == held else place_of(&values[first])
    op.second = NOWHERE if instruction.count == 1 else place_of(&values[last])
    return op


cdef bint run_superinstruction(Code* code, int first, Tile* tile) noexcept nogil:
    """Compute a tile. False if the instructions have to be run one by one."""
    cdef MicroOp[2 * MOST_FUSED] ops
    cdef char[SPILL_BYTES] spills
    cdef bint[MOST_FUSED] is_in_scratch
    cdef Instruction* instruction
    cdef MicroOp* op = ops
    cdef char* spill = aligned(spills)
    cdef int number, held = -1, end = code.instructions[first].end
    for number in range(first, end):
        instruction = &code.instructions[number]
        if not (tile.is_repeat and instruction.repeats):
            is_in_scratch[number - first] = place(code, number, tile)
        if not instruction.count:
            continue
        op, held = emit(op, instruction, tile.values, held), number
        if instruction.access.data or instruction.last_use >= end:
            op.out = place_of(&tile.values[number])
        elif instruction.is_spilled:
            tile.values[number], spill = Values(spill, SPILLED, 0), spill + BLOCK_BYTES
            op.out = place_of(&tile.values[number])
        op += 1
    if not run_rows(ops, op - &ops[0], code.instructions[held].itemsize, tile):
        return False
    cdef int flags = take_flags()
    if flags & code.reported:
        return False
    note_flags(&code.instructions[held], flags)
    for number in range(first, end):
        instruction = &code.instructions[number]
        if instruction.count and instruction.access.data and is_in_scratch[number - first]:
            transfer(instruction, &code.loops, tile.start, tile.rows * tile.length, tile.values[number].data)
    return True


cdef inline bint has_no_gaps(Place* place, npy_intp row_bytes) noexcept nogil:
    return place.row_step == row_bytes & place.mask


cdef bint run_rows(MicroOp* ops, int count, int size, Tile* tile) noexcept nogil:
    """Run micro-ops on each row of a tile, or on all as one. False if that is shorter than a block."""
    cdef npy_intp rows = tile.rows, row_bytes = tile.length * size, _
    cdef bint is_one_run = True
    cdef int number
    cdef MicroOp* op
    for number in range(count if rows > 1 else 0):
        op = &ops[number]
        is_one_run &= has_no_gaps(&op.first, row_bytes) and has_no_gaps(&op.second, row_bytes)
        is_one_run &= has_no_gaps(&op.out, row_bytes)
    if is_one_run:
        rows, row_bytes = 1, rows * row_bytes
    if row_bytes < BLOCK_BYTES:
        return False
    for _ in range(rows):
        ACCUMULATORS[size == 8](ops, count, row_bytes)
        for number in range(count if rows > 1 else 0):
            op = &ops[number]
            op.first.data += op.first.row_step
            op.second.data += op.second.row_step
            op.out.data += op.out.row_step
    return True


cdef bint can_fuse(Code* code, Instruction* instruction) noexcept:
    """Whether an instruction is arithmetic that changes from row to row, and writes nothing that another accesses."""
    cdef Instruction* other
    cdef int number
    if instruction.arithmetic < 0 or instruction.repeats:
        return False
    for number in range(code.count if instruction.access.data else 0):
        other = &code.instructions[number]
        if other != instruction and other.access.data == instruction.access.data:
            return False
    return True


cdef int fuse_from(Code* code, int first) noexcept:
    """Return the end of the superinstruction that starts at `first`, or the next instruction if none does."""
    cdef Instruction* instruction
    cdef int number, position, arg, held = -1, end = first + 1, fused = 0
    for number in range(first, min(code.count, first + MOST_FUSED)):
        instruction = &code.instructions[number]
        if not instruction.count:
            continue
        if not can_fuse(code, instruction) or (fused and instruction.type != code.instructions[held].type):
            break
        for position in range(instruction.count):
            arg = instruction.args[position]
            code.instructions[arg].is_spilled |= arg != held or (position and instruction.args[0] == held)
        held, end, fused = number, number + 1, fused + 1
    return end if fused > 1 else first + 1


cdef void find_superinstructions(Code* code) noexcept:
    """Set each instruction's `end`. Rows that are used where they lie must be at least a block long."""
    cdef int first = 0, end, number
    cdef npy_intp row = code.loops.shape[code.loops.ndim - 1]
    cdef bint is_apt = ACCUMULATORS[0] != NULL and not (code.by_rows and SHORT_ROW <= row < BLOCK_BYTES // 8)
    while first < code.count:
        end = fuse_from(code, first) if is_apt else first + 1
        for number in range(first, end):
            code.instructions[number].end = end
        first = end
