# The native half of the thread pool: helpers wait here without the GIL, and take tiles of the leader's job.
#
# The leader is whichever thread started the job, and has member 0. Each member has a range of tiles, which keeps it
# on the same part of the arrays from one job to the next. It takes from the ends of the others' when that runs out,
# so a job never waits for a helper to wake.

ctypedef int (*TileFunction)(void* args, int64_t first, int64_t end, char* scratch) noexcept nogil

cdef struct Job:
    TileFunction function
    void* args
    int64_t tiles
    size_t scratch_bytes  # For each thread.

cdef struct Member:
    int64_t tiles  # The unclaimed ones: the first in the low half, and the end in the high half.
    int64_t is_asleep
    int64_t is_called  # Python has a task for it.
    PyThread_type_lock wake_up
    char padding[128]  # Cores fetch cache lines in pairs.

cdef enum:
    STACK_SCRATCH = 1 << 15

cdef double SPIN_SECONDS = 2e-4  # How long a helper looks for the next job before it sleeps.
cdef double GIL_SECONDS = 2e-6  # A shorter job keeps the GIL.
cdef double WAKING_SECONDS = 1e-4  # A shorter job is over before a sleeping helper can join it.


cdef inline char* aligned(char* address) noexcept nogil:
    return <char*>((<uintptr_t>address + ALIGNMENT - 1) & ~<uintptr_t>(ALIGNMENT - 1))


cdef void await_word(int64_t* word, int64_t value) noexcept nogil:
    """Spin until a word has a value, which a thread that is at work is about to give it."""
    cdef double began = seconds_now()
    while atomic_read(word) != value:
        # Yielding to another process could cost a whole time slice, but that thread may need this core.
        if seconds_now() - began < SPIN_SECONDS:
            relax_core()
        else:
            yield_core()


AWAIT_WORD = <uintptr_t>await_word


cdef int64_t claim_tile(Member* member, bint is_own) noexcept nogil:
    """The number of a tile from a member's range, or -1."""
    cdef int64_t tiles, first, end
    while True:
        tiles = atomic_read(&member.tiles)
        first, end = <uint32_t>tiles, tiles >> 32
        if first >= end:
            return -1
        if atomic_replace(&member.tiles, tiles, tiles + 1 if is_own else tiles - (<int64_t>1 << 32)):
            return first if is_own else end - 1


cdef int run_alone(Job* job, int* result) noexcept nogil:
    """Run every tile on this thread. Returns -1 if there is no memory for its scratch."""
    cdef char on_stack[STACK_SCRATCH + ALIGNMENT]
    cdef char* scratch = &on_stack[0]
    if job.scratch_bytes > STACK_SCRATCH:
        scratch = <char*>malloc(job.scratch_bytes + ALIGNMENT)
        if not scratch:
            return -1
    result[0] = job.function(job.args, 0, job.tiles, aligned(scratch))
    if job.scratch_bytes > STACK_SCRATCH:
        free(scratch)
    return 0


cdef class NativePool:
    """The members of a thread pool. `ThreadPool` derives from it, and owns the threads."""

    cdef readonly int size
    cdef public bint is_busy, has_helpers
    cdef Member* members
    cdef char* scratch
    cdef size_t scratch_bytes
    cdef double last_ended
    cdef Job job
    cdef int64_t signals  # It changes whenever the helpers should look up.
    cdef readonly int64_t shared_jobs
    cdef char padding[128]
    cdef int64_t unfinished, result

    def __cinit__(self, int size, *args):
        self.members = <Member*>calloc(size, sizeof(Member))
        if not self.members:
            raise MemoryError("Could not allocate a thread pool.")
        self.size = size
        for index in range(size):
            self.members[index].wake_up = new_gate()

    def __dealloc__(self):
        for index in range(self.size):
            if self.members[index].wake_up:
                PyThread_free_lock(self.members[index].wake_up)
        free(self.members)
        free(self.scratch)

    def wait(self, int index):
        """On a helper: run tiles as they come, and return once this member is called."""
        cdef Member* member = &self.members[index]
        cdef int64_t seen
        with nogil:
            while True:
                seen = atomic_read(&self.signals)
                if atomic_swap(&member.is_called, 0):
                    break
                self.work(index)
                self.await_signal(member, seen)

    def call(self, int count):
        """Make `wait` return on the helpers whose members are below `count`."""
        self.shared_jobs += 1
        for index in range(1, count):
            atomic_swap(&self.members[index].is_called, 1)
        atomic_add(&self.signals, 1)
        self.wake(count)

    def run(self, uintptr_t address, bytes args, int64_t tiles, size_t scratch_bytes):
        """Run the `TileFunction` at an address on every tile. Returns what its calls return, OR-ed."""
        cdef Job job = Job(<TileFunction>address, <char*>args, tiles, scratch_bytes)
        cdef int result = 0
        self.ensure_started()
        self.run_job(&job, WAKING_SECONDS, &result)
        return result

    cdef inline int ensure_started(self) except -1:
        if self.size > 1 and not self.has_helpers:
            self.start()
        return 0

    cdef int run_job(self, Job* job, double seconds, int* result) except -1:
        """`run` for a job that should take `seconds` on one thread."""
        cdef int status
        if self.size == 1 or job.tiles == 1 or self.is_busy:
            with nogil:
                status = run_alone(job, result)
            if status < 0:
                raise MemoryError(f"Could not allocate {job.scratch_bytes} bytes for a kernel's temporaries.")
            return 0
        self.reserve_scratch(job.scratch_bytes)
        self.is_busy, self.shared_jobs = True, self.shared_jobs + 1
        with nogil:
            result[0] = self.lead(job, seconds)
        self.is_busy = False
        return 0

    cdef int64_t tiles_for(self, double seconds, npy_intp most) except -1:
        """Into how many tiles to cut a job that should take `seconds` on one thread."""
        if self.size == 1 or most < 2 or seconds < limits.shared_seconds:
            return 1
        self.ensure_started()
        return min(most, 4 * self.size)

    cdef int run_tiles(self, TileFunction function, void* args, int64_t tiles, double seconds) except -1:
        """Run a job that needs no scratch, and whose results are not negative. A short one keeps the GIL."""
        cdef Job job = Job(function, args, tiles, 0)
        cdef int result = 0
        if tiles == 1 and seconds < GIL_SECONDS:
            return function(args, 0, 1, NULL)
        self.run_job(&job, seconds, &result)
        return result

    cdef int reserve_scratch(self, size_t wanted) except -1:
        if wanted > self.scratch_bytes or not self.scratch:
            free(self.scratch)
            self.scratch_bytes = (wanted + 4095) & ~<size_t>4095
            self.scratch = <char*>malloc(self.scratch_bytes * self.size + ALIGNMENT)
            if not self.scratch:
                raise MemoryError(f"Could not allocate {wanted} bytes for each thread's temporaries.")
        return 0

    cdef int lead(self, Job* job, double seconds) noexcept nogil:
        cdef int64_t index
        cdef double began = seconds_now()
        self.job, self.result, self.unfinished = job[0], 0, job.tiles
        for index in range(self.size):
            atomic_swap(
                &self.members[index].tiles, job.tiles * index // self.size | job.tiles * (index + 1) // self.size << 32
            )
        atomic_add(&self.signals, 1)
        if seconds >= WAKING_SECONDS or began - self.last_ended < SPIN_SECONDS:
            self.wake(self.size)
        self.work(0)
        await_word(&self.unfinished, 0)
        self.last_ended = seconds_now()
        return <int>self.result

    cdef void work(self, int index) noexcept nogil:
        """Run tiles until none is unclaimed. The job is read only after a claim, which keeps it from ending."""
        cdef int64_t tile, done = 0, result = 0
        cdef int offset
        for offset in range(self.size):
            while (tile := claim_tile(&self.members[(index + offset) % self.size], offset == 0)) >= 0:
                result |= self.job.function(
                    self.job.args, tile, tile + 1, aligned(self.scratch) + index * self.scratch_bytes
                )
                done += 1
        if done:
            atomic_or(&self.result, result)
            atomic_add(&self.unfinished, -done)

    cdef void wake(self, int count) noexcept nogil:
        cdef int index
        for index in range(1, count):
            if atomic_read(&self.members[index].is_asleep) and atomic_swap(&self.members[index].is_asleep, 0):
                PyThread_release_lock(self.members[index].wake_up)

    cdef void await_signal(self, Member* member, int64_t seen) noexcept nogil:
        cdef double deadline = seconds_now() + SPIN_SECONDS
        cdef int _
        while seconds_now() < deadline:
            for _ in range(512):  # A yield slows the leader, if the two share a physical core.
                if atomic_read(&self.signals) != seen:
                    return
                relax_core()
            yield_core()
        atomic_swap(&member.is_asleep, 1)
        # Whoever clears the flag after a signal also releases the lock, which must then be taken.
        if atomic_read(&self.signals) == seen or not atomic_swap(&member.is_asleep, 0):
            PyThread_acquire_lock(member.wake_up, WAIT_LOCK)
