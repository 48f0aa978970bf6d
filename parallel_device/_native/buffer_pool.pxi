# A pool of freed memory, as one of NumPy's allocation handlers (NEP 49). Page faults on fresh memory cost as much as
# the arithmetic. NumPy calls a handler with the GIL held, and each array keeps its own handler alive.

cdef enum:
    ALIGNMENT = 64
    SMALLEST_POOLED = 1 << 15
    MOST_FREE_BLOCKS = 256
    LEAST_SPARE = 1 << 24
    PATIENCE = 1024  # A free block is let go once this many requests have passed it over.

cdef struct BlockHeader:  # It lies just before a block's data.
    void* allocation
    size_t size
    size_t request  # The number of requests when it was freed.

cdef struct Pool:
    PyDataMem_Handler handler
    size_t capacity, free_bytes, used_bytes, peak_bytes, requests
    bint is_resting  # It keeps nothing until its next request.
    int count
    char* blocks[MOST_FREE_BLOCKS]  # The free ones, oldest first.

cdef PyDataMemAllocator* system = &(
    <PyDataMem_Handler*>PyCapsule_GetPointer(<object>PyDataMem_DefaultHandler, "mem_handler")
).allocator
cdef size_t OVERHEAD = sizeof(BlockHeader) + ALIGNMENT


cdef inline BlockHeader* header_of(void* data) noexcept:
    return <BlockHeader*>data - 1


cdef size_t size_class(size_t size) noexcept:
    """There are eight sizes between one power of two and the next."""
    cdef size_t unit = SMALLEST_POOLED >> 3
    if size < SMALLEST_POOLED:
        return size
    while unit <= size >> 4:
        unit <<= 1
    return (size + unit - 1) & ~(unit - 1)


cdef void release_block(void* data) noexcept:
    system.free(system.ctx, header_of(data).allocation, header_of(data).size + OVERHEAD)


cdef char* take_block(Pool* pool, int position) noexcept:
    cdef char* data = pool.blocks[position]
    pool.count -= 1
    pool.free_bytes -= header_of(data).size
    memmove(pool.blocks + position, pool.blocks + position + 1, (pool.count - position) * sizeof(char*))
    return data


cdef void keep_at_most(Pool* pool, size_t size) noexcept:
    while pool.count and (pool.free_bytes > size or pool.requests - header_of(pool.blocks[0]).request > PATIENCE):
        release_block(take_block(pool, 0))


cdef char* reuse_block(Pool* pool, size_t size) noexcept:
    """The smallest free block that fits and is under twice the size, and of those the last freed, or null."""
    cdef int position, best = -1
    cdef size_t found, least = 2 * size
    pool.is_resting = False
    pool.requests += 1
    for position in range(pool.count - 1, -1, -1):
        found = header_of(pool.blocks[position]).size
        if size <= found < least:
            best, least = position, found
            if found == size:
                break
    pool.used_bytes += size if best < 0 else least
    pool.peak_bytes = max(pool.peak_bytes, pool.used_bytes)
    if best >= 0:
        return take_block(pool, best)
    keep_at_most(pool, pool.peak_bytes - pool.used_bytes + max(<size_t>LEAST_SPARE, pool.peak_bytes >> 2))
    return NULL


cdef void* allocate_block(Pool* pool, size_t wanted, bint is_zeroed) noexcept:
    cdef size_t size = size_class(wanted)
    cdef char* data = reuse_block(pool, size) if size >= SMALLEST_POOLED else NULL
    cdef void* allocation
    if data:
        return memset(data, 0, wanted) if is_zeroed else <void*>data
    while True:
        if is_zeroed:
            allocation = system.calloc(system.ctx, size + OVERHEAD, 1)
        else:
            allocation = system.malloc(system.ctx, size + OVERHEAD)
        if allocation or not pool.count:
            break
        keep_at_most(pool, 0)
    if not allocation:
        pool.used_bytes -= size if size >= SMALLEST_POOLED else 0
        pool.peak_bytes = pool.used_bytes
        return NULL
    data = <char*>((<uintptr_t>allocation + OVERHEAD) & ~<uintptr_t>(ALIGNMENT - 1))
    header_of(data).allocation, header_of(data).size = allocation, size
    return data


cdef void* pool_malloc(void* pool, size_t size) noexcept:
    return allocate_block(<Pool*>pool, size, False)


cdef void* pool_calloc(void* pool, size_t count, size_t size) noexcept:
    return allocate_block(<Pool*>pool, count * size, True)


cdef void pool_free(void* context, void* data, size_t unused) noexcept:
    cdef Pool* pool = <Pool*>context
    if not data:
        return
    cdef size_t size = header_of(data).size
    if size >= SMALLEST_POOLED:
        pool.used_bytes -= size
    if size < SMALLEST_POOLED or size > pool.capacity or pool.is_resting:
        release_block(data)
        return
    keep_at_most(pool, pool.capacity - size)
    if pool.count == MOST_FREE_BLOCKS:
        release_block(take_block(pool, 0))
    header_of(data).request = pool.requests
    pool.blocks[pool.count] = <char*>data
    pool.count += 1
    pool.free_bytes += size


cdef void* pool_realloc(void* pool, void* data, size_t size) noexcept with gil:
    """Unlike the other functions, NumPy may call this one without the GIL."""
    cdef void* moved = pool_malloc(pool, size)
    if moved and data:
        memcpy(moved, data, min(size, header_of(data).size))
        pool_free(pool, data, 0)
    return moved


cdef void destroy_pool(object capsule) noexcept:
    cdef Pool* pool = <Pool*>PyCapsule_GetPointer(capsule, "mem_handler")
    keep_at_most(pool, 0)
    free(pool)


cdef class Allocator:
    """Keeps up to `capacity` bytes of freed memory, and at most a quarter more in all than it has had in use."""

    cdef Pool* pool
    cdef object handler

    def __cinit__(self, size_t capacity):
        self.pool = <Pool*>calloc(1, sizeof(Pool))
        if not self.pool:
            raise MemoryError("Could not allocate a buffer pool.")
        strcpy(self.pool.handler.name, "parallel_device")
        self.pool.handler.version, self.pool.capacity = 1, capacity
        self.pool.handler.allocator = PyDataMemAllocator(self.pool, pool_malloc, pool_calloc, pool_realloc, pool_free)
        self.handler = PyCapsule_New(self.pool, "mem_handler", destroy_pool)

    def __dealloc__(self):
        if self.pool and self.handler is not None:
            self.pool.capacity = 0  # Arrays may outlive this object.
            keep_at_most(self.pool, 0)

    @property
    def free_bytes(self):
        return self.pool.free_bytes

    def clear(self):
        """Release the free memory, and whatever is freed from now until the next allocation."""
        keep_at_most(self.pool, 0)
        self.pool.peak_bytes, self.pool.is_resting = self.pool.used_bytes, True

    def call(self, function, /, *args, **kwargs):
        """``function(*args, **kwargs)``, with the arrays that NumPy makes meanwhile taken from the pool."""
        return self.call_with(function, args, kwargs)

    cdef object enter(self):
        """Enter a copy of the current context, in which NumPy uses the pool. The caller leaves it again.

        Setting the handler in the current one would corrupt it, on Python 3.11, if a finaliser did so meanwhile.
        """
        context = PyContext_CopyCurrent()
        PyContext_Enter(context)
        try:
            PyDataMem_SetHandler(self.handler)
        except BaseException:
            PyContext_Exit(context)
            raise
        return context

    cdef object call_with(self, function, tuple args, dict kwargs):
        context = self.enter()
        try:
            return function(*args, **kwargs) if kwargs else function(*args)
        finally:
            PyContext_Exit(context)
