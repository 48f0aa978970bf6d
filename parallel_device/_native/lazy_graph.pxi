# The lazy graph: elementwise ops and writes of one shape that are recorded, and computed together when one is needed.
#
# It is guarded by the dispatch lock. An op is recorded only while floating-point errors can do no more than warn.
# A finaliser can run wherever a container is made, and may itself use the graph.
# Whatever reads a result or a written array, or publishes a step, flushes the graph first.

cdef enum:
    MOST_INSTRUCTIONS = 512
    INSTRUCTIONS_AN_OP = 8
    MOST_HELD_BYTES = 1 << 26  # In inputs, which the program may have dropped.
    LEAST_LOOP = 24  # With this many ops, a loop is cut where it comes round, so that its turns have the same kernels.
    FIRST_ASKING = 16  # The first request for code imports part of the compiler, so it waits this many times longer.

cdef double LONGEST_FLUSH = 0.032  # Seconds on one thread. Whoever flushes holds the dispatch lock meanwhile.


@cython.final
cdef class LazyGraph:
    cdef TileProgram program
    cdef TileProgram single  # For an op that is computed at once.
    cdef Layout shape
    cdef readonly NativePool pool
    cdef Allocator allocator
    cdef object find_code
    cdef dict known  # The programs that it has run, by their signatures.
    cdef list results  # The references that wait for a node.
    cdef list written  # The references whose arrays are stored into.
    cdef list held  # The arrays and code objects to which the instructions point.
    cdef npy_intp held_bytes
    cdef list outputs  # The arrays for `results`, once the program is planned and so can take no more ops.
    cdef Job job
    cdef int after_store  # The first instruction after the last store.
    cdef object context, filters, filters_copy  # The caller's, when it last recorded an op.
    cdef object late_context  # The same, for an op that warns after its call has returned.
    cdef int reported  # The flags that `context` reports, or -1 if they may do more than warn.
    cdef object code, user_code  # With `offset`, the line that is being recorded; and the last that was the user's.
    cdef int offset
    cdef PyObject* first_code
    cdef int first_offset
    cdef readonly int ops
    cdef readonly bint is_running
    cdef readonly int64_t flushes, ops_fused
    cdef readonly double busy_seconds

    def __init__(self):
        self.program, self.single = TileProgram(2 * MOST_INSTRUCTIONS), TileProgram(INSTRUCTIONS_AN_OP)
        self.results, self.written, self.held = [], [], []

    def attach(self, NativePool pool, Allocator allocator, find_code):
        """Give it the threads, the memory and the compiler with which to compute."""
        self.pool, self.allocator, self.find_code, self.known = pool, allocator, find_code, {}

    @property
    def seconds(self):
        """About how long a flush would take on one thread."""
        return self.program.seconds * self.program.code.size if self.ops else 0.0

    cdef bint only_warns(self) except -1:
        """Whether a floating-point error of the caller's can only warn. Flushes what another context recorded."""
        context, filters = PyContext_CopyCurrent(), python.warning_filters()
        if context != self.context or filters is not self.filters or filters != self.filters_copy:
            reported, late_context = python.reported_flags(), python.late_context()
            self.flush()
            self.reported, self.late_context = -1 if reported is None else reported, late_context
            self.filters, self.filters_copy = filters, list(filters)
        self.context = context
        return self.reported >= 0

    def context_for_step(self):
        """The context for an op that is dispatched now: the caller's, with the warning filters as they stand."""
        return self.late_context if self.only_warns() else self.context

    cdef int find_line(self) except -1:
        """Note the innermost instruction of the user's code."""
        cdef PyFrameObject* frame = PyEval_GetFrame()
        if not frame:
            self.code = None
            return 0
        self.code, self.offset = code_of(frame), PyFrame_GetLasti(frame)
        if self.code is not self.user_code:
            caller = <object><PyObject*>frame
            while caller.f_code.co_filename.startswith(python.libraries) and caller.f_back is not None:
                caller = caller.f_back
            self.code = self.user_code = caller.f_code
            self.offset = caller.f_lasti
        return 0

    cdef bint can_take(self, Layout* shape, double seconds) noexcept:
        """Whether an op from the line that was noted last may join the others."""
        if not self.ops:
            return True
        if self.ops >= LEAST_LOOP and <PyObject*>self.code == self.first_code and self.offset == self.first_offset:
            return False
        return (
            self.outputs is None
            and has_shape(shape, &self.shape)
            and self.program.code.count + INSTRUCTIONS_AN_OP <= MOST_INSTRUCTIONS
            and self.held_bytes <= MOST_HELD_BYTES
            and (self.program.seconds + seconds) * self.program.code.size <= LONGEST_FLUSH
        )

    cdef int begin_op(self, Layout* shape) except -1:
        """Count an op, and return the number that its first instruction will have."""
        if not self.ops:
            self.shape, self.first_code, self.first_offset = shape[0], <PyObject*>self.code, self.offset
            self.program.begin(shape)
            self.program.code.reported = self.reported
        self.hold(self.code)
        self.ops += 1
        return self.program.code.count

    cdef void end_op(self, int first) noexcept:
        cdef int number
        for number in range(first, self.program.code.count):
            self.program.at(number).code, self.program.at(number).offset = <PyObject*>self.code, self.offset

    cdef bint holds(self, object thing) noexcept:
        cdef Py_ssize_t position
        for position in range(len(self.held) - 1, -1, -1):
            if self.held[position] is thing:
                return True
        return False

    cdef int hold(self, object thing) except -1:
        if not self.holds(thing):
            self.held.append(thing)
            self.held_bytes += cnp.PyArray_NBYTES(thing) if type(thing) is ndarray else 0
        return 0

    def places(self):
        """The code object and offset of each instruction's line. Any thread may ask, even while an op is recorded."""
        cdef int number
        codes = {id(each): each for each in self.held if type(each) is CodeType}
        found = [
            (<uintptr_t>self.program.at(number).code, self.program.at(number).offset)
            for number in range(self.program.code.count if self.ops else 0)
        ]
        return [(codes[address], offset) for address, offset in found if address in codes]

    cdef list allocate_results(self):
        """An array for each result that a tensor still refers to, and `None` for the others."""
        cdef Py_ssize_t position
        cdef list arrays = []
        context = self.allocator.enter()
        try:
            for position in range(len(self.results)):
                number = (<ReferenceBase>self.results[position]).node - 1
                is_kept = Py_REFCNT(self.results[position]) > LISTED_ONLY
                arrays.append(new_array(&self.shape, DTYPES[self.program.at(number).type]) if is_kept else None)
        finally:
            PyContext_Exit(context)
        return arrays

    cdef int plan(self, list outputs) except -1:
        cdef Layout layout
        for position in range(len(outputs)):
            if outputs[position] is not None:
                read_layout(&layout, outputs[position])
                number = (<ReferenceBase>self.results[position]).node - 1
                is_load = self.program.at(number).opcode == LOAD  # The result of a roll.
                self.program.set_access(self.program.add_copy(number) if is_load else number, &layout)
        self.outputs, self.job = outputs, self.program.plan(self.pool.size)
        return 0

    cdef int flush(self) except -1:
        """Compute what has been recorded. If memory runs out, it raises, and can be called again."""
        cdef ReferenceBase ref
        cdef list arrays
        if self.ops and self.seconds >= limits.shared_seconds:
            self.pool.ensure_started()  # It runs Python, so it must not come between the steps below.
        if not self.ops:
            return 0
        cdef double began = seconds_now()
        cdef int64_t flushes = self.flushes
        fresh = [], []
        if self.outputs is None:
            arrays = self.allocate_results()
            if flushes != self.flushes or len(arrays) != len(self.results):  # A finaliser ran, and used the graph.
                return self.flush()
            self.plan(arrays)
        arrays = self.outputs
        cdef KnownProgram known = known_program(self.known, self.program) if self.is_repeatable() else None
        cdef bint is_compiled = known is not None and known.function != NULL
        cdef int flags = 0
        self.is_running = True
        try:
            if not (is_compiled and known.run(self.program, self.pool, self.reported)):
                flags = self.program.execute(self.pool, self.job) & self.reported
        finally:
            self.is_running = False
        cdef double work = <double>self.ops * self.program.code.size
        for position in range(len(arrays)):
            ref = self.results[position]
            ref.result, ref.node = arrays[position], 0
        for ref in self.written:
            ref.is_written = False
        self.ops_fused += self.ops if self.ops > 1 else 0
        self.flushes += 1
        self.busy_seconds += seconds_now() - began
        self.ops = self.held_bytes = self.after_store = 0
        cdef bytes ran = (<char*>self.program.at(0))[: self.program.code.count * sizeof(Instruction) if flags else 0]
        cdef list results = self.results, held = self.held
        self.results, self.held = fresh
        self.outputs = None
        del self.written[:]
        # Only now may a finaliser run, since the graph is ready for new ops.
        del results
        warn_of_flags(ran, self.reported, self.late_context)
        del held
        if known is not None and not is_compiled:
            known.seconds += seconds_now() - began
            known.work += work
            if min(known.seconds, self.busy_seconds / FIRST_ASKING) >= limits.asking_seconds:
                known.ask_for_code(self.find_code)
        return 0

    cdef bint is_repeatable(self) noexcept:
        """Whether it is worth compiling, and writes no array that it reads or has written already."""
        cdef int store, other
        if self.ops < 2 or self.find_code is None:
            return False
        for store in range(self.program.code.count if self.written else 0):
            for other in range(self.program.code.count if self.program.at(store).access.data else 0):
                if other != store and not is_input(self.program.at(store)):
                    if self.program.at(other).access.data == self.program.at(store).access.data:
                        return False
        return True


cdef int warn_of_flags(bytes ran, int reported, object context) except -1:
    """Warn for each of some instructions that raised a flag which is not ignored."""
    cdef Instruction instruction
    for start in range(0, len(ran), sizeof(Instruction)):
        memcpy(&instruction, <char*>ran + <Py_ssize_t>start, sizeof(Instruction))
        if instruction.flags & reported:
            report = instruction.name.decode(), instruction.flags, <object>instruction.code, instruction.offset
            context.copy().run(python.warn_late, *report)
    return 0


cdef list ONE_ITEM = [object()]
cdef Py_ssize_t LISTED_ONLY = Py_REFCNT(ONE_ITEM[0])  # With whatever reference Cython takes to make the call.


def give_flags(str name, int flags):
    """Warn or raise as NumPy does when the ufunc of this name has raised some floating-point flags."""
    PyUFunc_GiveFloatingpointErrors(name.encode(), flags)
