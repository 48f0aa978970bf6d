# Counting doubles in bins of equal width, on the thread pool.

cdef struct HistogramJob:
    double* values
    double* edges
    npy_intp* counts  # A row for each tile.
    npy_intp size, bins, row
    int64_t tiles


cdef int count_tiles(void* args, int64_t first, int64_t end, char* scratch) noexcept nogil:
    """A bin is guessed from the value, and the edges then move it by at most one, as they do in NumPy."""
    cdef HistogramJob job = (<HistogramJob*>args)[0]
    cdef npy_intp* counts = job.counts + first * job.row
    cdef double value, low = job.edges[0], high = job.edges[job.bins]
    cdef npy_intp place, found
    for place in range(job.size * first // job.tiles, job.size * end // job.tiles):
        value = job.values[place]
        if low <= value <= high:
            found = min(<npy_intp>((value - low) / (high - low) * job.bins), job.bins - 1)
            found -= value < job.edges[found]
            counts[found + (value >= job.edges[found + 1] and found < job.bins - 1)] += 1
    return 0


def count_in_bins(NativePool pool, cnp.ndarray values, cnp.ndarray edges):
    """``np.histogram(values, len(edges) - 1, edges[[0, -1]])[0]``, for dense doubles and NumPy's own edges."""
    cdef HistogramJob job
    cdef double seconds = 2e-9 * len(values)
    job.values, job.edges, job.size, job.bins = <double*>values.data, <double*>edges.data, len(values), len(edges) - 1
    job.tiles, job.row = pool.tiles_for(seconds, job.size // job.bins), job.bins + 16  # No rows share a cache line.
    cdef cnp.ndarray counts = np.zeros((job.tiles, job.row), np.intp)
    job.counts = <npy_intp*>counts.data
    pool.run_tiles(count_tiles, &job, job.tiles, seconds)
    return counts[:, : job.bins].sum(axis=0)
