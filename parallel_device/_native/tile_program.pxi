# Building a program for the interpreter, planning its loops and scratch, and running it.

cdef enum:
    CHUNKS_EACH = 8  # With this many for each thread, one that starts late holds up the others little.
    MOST_TILES_A_CHUNK = 16


cdef inline bint is_repeated(Instruction* instruction, int position) noexcept:
    """Whether an argument is the same as an earlier one."""
    for earlier in range(position if position < instruction.count else 0):
        if instruction.args[earlier] == instruction.args[position]:
            return True
    return False


cdef npy_intp gcd(npy_intp first, npy_intp second) noexcept:
    while second:
        first, second = second, first % second
    return first if first > 0 else -first


@cython.final
cdef class TileProgram:
    """Elementwise ops on one shape. Each method that adds an instruction returns its number.

    It holds only addresses, so its builder keeps the arrays alive.
    """

    cdef Code code
    cdef int capacity
    cdef int* free_slots
    cdef double seconds  # For one element.

    def __cinit__(self, int capacity):
        self.code.instructions = <Instruction*>malloc(capacity * sizeof(Instruction))
        self.free_slots = <int*>malloc(capacity * sizeof(int))
        if not self.code.instructions or not self.free_slots:
            raise MemoryError(f"Could not allocate a program of {capacity} instructions.")
        self.capacity = capacity

    def __dealloc__(self):
        free(self.code.instructions)
        free(self.free_slots)

    cdef void begin(self, Layout* shape) noexcept:
        self.code.loops, self.code.size, self.code.count, self.seconds = shape[0], size_of(shape), 0, 0
        self.code.reported = 0

    cdef inline Instruction* at(self, int number) noexcept:
        return &self.code.instructions[number]

    cdef Instruction* append(self, Opcode opcode, int type) noexcept:
        cdef Instruction* instruction = self.at(self.code.count)
        self.code.count += 1
        instruction.opcode, instruction.type, instruction.itemsize = opcode, type, ITEMSIZES[type]
        instruction.count = instruction.loop = instruction.flags = 0
        instruction.access.data = instruction.code = NULL
        instruction.access.is_rolled, instruction.is_spilled, instruction.arithmetic = False, False, -1
        return instruction

    cdef int add_constant(self, double* value, int type) noexcept:
        memcpy(self.append(CONSTANT, type).constant, value, 2 * sizeof(double))
        return self.code.count - 1

    cdef int add_load(self, Layout* layout, int type, int earliest) noexcept:
        """A load, which may be an equal one from instruction `earliest` on."""
        cdef Instruction* load = self.append(LOAD, type)
        cdef int number
        self.set_access(self.code.count - 1, layout)
        for number in range(earliest, self.code.count - 1):
            if self.at(number).opcode == LOAD and self.at(number).type == type and self.is_same(self.at(number), load):
                self.code.count -= 1
                return number
        self.seconds += 1e-10
        return self.code.count - 1

    cdef int add_rolled_load(self, Layout* layout, int type, npy_intp* shifts) noexcept:
        cdef Access* access = &self.append(LOAD, type).access
        self.set_access(self.code.count - 1, layout)
        access.is_rolled = True
        memcpy(access.shifts, shifts, sizeof(access.shifts))
        self.seconds += 2e-10
        return self.code.count - 1

    cdef int add_copy(self, int arg) noexcept:
        cdef Instruction* copy = self.append(COPY, self.at(arg).type)
        copy.count, copy.args[0] = 1, arg
        self.seconds += 2e-10
        return self.code.count - 1

    cdef int add_cast(self, int arg, int type, const char* name) noexcept:
        cdef int source = self.at(arg).type
        if source == type:
            return arg
        cdef Instruction* cast = self.append(CAST, type)
        cast.count, cast.args[0], cast.name = 1, arg, name
        cast.function = <void*>CASTS[CAST_POSITIONS[type]][CAST_POSITIONS[source]]
        self.seconds += 3e-10
        return self.code.count - 1

    cdef int add_loop(self, Loop loop, int* args, int count) noexcept:
        cdef int position
        if loop.opcode == CAST:
            return self.add_cast(args[0], loop.output, loop.name)
        for position in range(count):
            args[position] = self.add_cast(args[position], loop.inputs[position], loop.name)
        cdef Instruction* instruction = self.append(loop.opcode, loop.output)
        memcpy(instruction.args, args, count * sizeof(int))
        instruction.count, instruction.name, instruction.loop = count, loop.name, loop.number
        instruction.function, instruction.data = <void*>loop.inner, loop.data
        instruction.arithmetic = loop.arithmetic
        self.seconds += loop.seconds
        return self.code.count - 1

    cdef void set_access(self, int number, Layout* layout) noexcept:
        """Say what a load reads, or where another instruction's values are stored."""
        self.at(number).access.data = layout.data
        spread_strides(self.at(number).access.strides, layout, self.code.loops.ndim)

    cdef inline bint is_same(self, Instruction* one, Instruction* other) noexcept:
        if one.access.data != other.access.data or one.itemsize != other.itemsize:
            return False
        if one.access.is_rolled or other.access.is_rolled:
            return False
        return not memcmp(one.access.strides, other.access.strides, self.code.loops.ndim * sizeof(npy_intp))

    cdef void bounds_of(self, Instruction* instruction, char** bounds) noexcept:
        cdef npy_intp reach
        cdef int axis
        bounds[0], bounds[1] = instruction.access.data, instruction.access.data + instruction.itemsize
        for axis in range(self.code.loops.ndim):
            reach = instruction.access.strides[axis] * (self.code.loops.shape[axis] - 1)
            bounds[reach > 0] += reach

    cdef bint conflicts(self, Layout* layout, int type, bint is_write) noexcept:
        """Whether an access could meet an earlier one in another tile, where one of the two is a write."""
        cdef Instruction wanted
        cdef Instruction* earlier
        cdef char* own[2]
        cdef char* other[2]
        cdef int number
        wanted.access.data, wanted.access.is_rolled, wanted.itemsize = layout.data, False, ITEMSIZES[type]
        spread_strides(wanted.access.strides, layout, self.code.loops.ndim)
        self.bounds_of(&wanted, own)
        for number in range(self.code.count):
            earlier = self.at(number)
            if earlier.access.data and (is_write or earlier.opcode != LOAD) and not self.is_same(earlier, &wanted):
                self.bounds_of(earlier, other)
                if own[0] < other[1] and other[0] < own[1] and not self.are_interleaved(earlier, &wanted):
                    return True
        return False

    cdef bint are_interleaved(self, Instruction* one, Instruction* other) noexcept:
        """Whether each access lies in the gaps of the other, as two channels of an image do."""
        cdef npy_intp period = 0, gap
        cdef int axis
        for axis in range(self.code.loops.ndim):
            period = gcd(gcd(period, one.access.strides[axis]), other.access.strides[axis])
        if not period:
            return False
        gap = ((other.access.data - one.access.data) % period + period) % period
        return one.itemsize <= gap <= period - other.itemsize

    cdef bint can_merge(self, int outer, int inner) noexcept:
        cdef Access* access
        cdef int number
        for number in range(self.code.count):
            access = &self.at(number).access
            if access.data and access.strides[outer] != access.strides[inner] * self.code.loops.shape[inner]:
                return False
            if access.is_rolled and access.shifts[inner]:
                return False
        return True

    cdef void merge_axes(self) noexcept:
        """Drop the axes of length one, and join each two neighbours that every access steps through as one."""
        cdef Layout* loops = &self.code.loops
        cdef Access* access
        cdef int axis, number, last = -1
        cdef bint is_merged
        for axis in range(loops.ndim):
            if loops.shape[axis] == 1:
                continue
            is_merged = last >= 0 and self.can_merge(last, axis)
            last += not is_merged
            for number in range(self.code.count):
                access = &self.at(number).access
                if access.data:
                    access.strides[last] = access.strides[axis]
                if access.is_rolled:
                    access.shifts[last] = access.shifts[last] * loops.shape[axis] if is_merged else access.shifts[axis]
            loops.shape[last] = loops.shape[axis] * (loops.shape[last] if is_merged else 1)
        loops.ndim = max(last + 1, 1)  # One element has one loop, whose strides are all zero.

    cdef void classify(self, Instruction* instruction) noexcept:
        cdef Access* access = &instruction.access
        cdef npy_intp dense = instruction.itemsize
        cdef int axis
        access.is_dense = access.is_constant = access.data != NULL and not access.is_rolled
        for axis in range(self.code.loops.ndim - 1, -1, -1):
            access.is_dense = access.is_dense and access.strides[axis] == dense
            access.is_constant = access.is_constant and access.strides[axis] == 0
            dense *= self.code.loops.shape[axis]

    cdef void plan_rows(self) noexcept:
        """Find the accesses that need no scratch, and the instructions whose values are the same in every row."""
        cdef Layout* loops = &self.code.loops
        cdef Instruction* instruction
        cdef int number, position, axis, inner = loops.ndim - 1
        cdef npy_intp row = loops.shape[inner]
        for number in range(self.code.count):
            instruction = self.at(number)
            instruction.is_in_place = instruction.access.data != NULL
            instruction.is_in_place &= row >= LONG_ROW or (self.code.by_rows and row >= SHORT_ROW)
            instruction.repeats = self.code.by_rows and (instruction.opcode == LOAD or not instruction.access.data)
            for axis in range(inner if instruction.opcode == LOAD else 0):
                instruction.repeats &= not instruction.access.strides[axis]
            for position in range(instruction.count):
                instruction.repeats &= self.at(instruction.args[position]).repeats

    cdef void plan_dense_operands(self) noexcept:
        """NumPy's loops and superinstructions take no strides. A call of NumPy's for each short row would be slow."""
        cdef Instruction* instruction
        cdef int number, position, shortest
        for number in range(self.code.count):
            instruction = self.at(number)
            is_fused = instruction.end > number + 1 or (number and self.at(number - 1).end > number)
            if instruction.count and (instruction.arithmetic < 0 or is_fused):
                shortest = 0 if is_fused else GRAIN
                self.require_dense(instruction, shortest)
                for position in range(instruction.count):
                    self.require_dense(self.at(instruction.args[position]), shortest)

    cdef inline void require_dense(self, Instruction* instruction, int shortest) noexcept:
        """Send values through scratch if they are strided, or their rows are too short."""
        cdef int inner = self.code.loops.ndim - 1
        if instruction.is_in_place and self.code.loops.shape[inner] >= shortest:
            instruction.is_in_place = instruction.access.strides[inner] in (0, instruction.itemsize)
        else:
            instruction.is_in_place = False

    cdef int assign_slots(self) noexcept:
        """Give each temporary the place in scratch that was freed last. Returns how many places there are."""
        cdef Instruction* instruction
        cdef int number, position, first = 0, slots = 0, spare = 0
        for number in range(self.code.count):
            self.at(number).last_use = number
            for position in range(self.at(number).count):
                self.at(self.at(number).args[position]).last_use = number
        for number in range(self.code.count):
            instruction = self.at(number)
            self.classify(instruction)
            if instruction.opcode == CONSTANT or instruction.access.is_dense or instruction.access.is_constant:
                instruction.slot = -1
            elif spare and not instruction.repeats:
                spare -= 1
                instruction.slot = self.free_slots[spare]
            else:
                instruction.slot = slots
                slots += 1
            # Only now, so that no loop's output is its input: some then take a path that rounds differently.
            while first <= number and instruction.end == number + 1:
                spare, first = self.free_last_used(first, spare), first + 1
        return slots

    cdef int free_last_used(self, int number, int spare) noexcept:
        """Free the places of the values that an instruction is the last to use. Returns how many are then free."""
        cdef Instruction* instruction = self.at(number)
        cdef Instruction* arg
        cdef int position
        for position in range(instruction.count + 1):
            arg = self.at(instruction.args[position]) if position < instruction.count else instruction
            if arg.last_use == number and arg.slot >= 0 and not arg.repeats and not is_repeated(instruction, position):
                self.free_slots[spare] = arg.slot
                spare += 1
        return spare

    cdef Job plan(self, int threads) noexcept:
        """Fix the loops, tiles and scratch. The shape must have an axis and an element."""
        cdef Code* code = &self.code
        cdef int number, widest = 1
        self.merge_axes()
        for number in range(code.count):
            widest = max(widest, self.at(number).itemsize)
        code.tile = max(limits.tile_bytes // widest // GRAIN, 1) * GRAIN
        cdef int inner = code.loops.ndim - 1
        cdef npy_intp row = code.loops.shape[inner]
        code.by_rows = inner and 2 * row <= code.tile and (inner == 1 or row * code.loops.shape[inner - 1] >= LONG_ROW)
        code.tile -= code.tile % row if code.by_rows else 0
        self.plan_rows()
        find_superinstructions(code)
        self.plan_dense_operands()
        code.header_bytes = (code.count * sizeof(Values) + ALIGNMENT - 1) & ~(ALIGNMENT - 1)
        code.slot_bytes = (min(code.size, code.tile + code.tile // 4) * widest + ALIGNMENT - 1) & ~(ALIGNMENT - 1)
        code.chunk = code.tile * min(max(code.size // (code.tile * threads * CHUNKS_EACH), 1), MOST_TILES_A_CHUNK)
        is_shared = threads > 1 and self.seconds * code.size >= limits.shared_seconds
        code.chunks = max(code.size // code.chunk, 1) if is_shared else 1
        return Job(run_chunks, code, code.chunks, code.header_bytes + self.assign_slots() * code.slot_bytes)

    cdef int execute(self, NativePool pool, Job job) except -1:
        """Run the job that `plan` gave. Returns the floating-point flags that it raised."""
        cdef int number, flags = 0
        cdef double seconds = self.seconds * self.code.size
        if seconds >= GIL_SECONDS or job.tiles > 1 or run_alone(&job, &flags) < 0:
            pool.run_job(&job, seconds, &flags)
        for number in range(self.code.count):
            flags |= <int>self.at(number).flags
        return flags
