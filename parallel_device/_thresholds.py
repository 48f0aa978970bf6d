"""The sizes and times at which an op changes its path. Up to `split_bytes`, they affect only speed.

Sizes count elements unless their names say bytes. The tests lower them, to send tiny arrays down every path.
"""

from ._native.core import CoreThresholds


class Thresholds(CoreThresholds):
    """The tuning constants. The package reads them from the one instance, `thresholds`."""

    def __init__(self) -> None:
        super().__init__()
        self.eager = 2**17
        """Up to this much work, NumPy on the caller's thread is done in about the time that a step takes."""
        self.eager_sharded = 2**14
        """The same for all the components of a tensor that is not replicated, each of which costs the caller a call."""
        self.lazy = 2**12
        """Above this size, elementwise ops are recorded in the lazy graph."""
        self.largest_lazy = 2**20 + 2**17
        """Above this size, the cost of a step hardly shows, and steps fuse more kinds of op."""
        self.tile_bytes = 2**13
        """The size of the interpreter's tiles, several of which must fit the nearest cache."""
        self.shared_seconds = 2.5e-5
        """The core shares a longer job with the thread pool. A shorter one loses if the cores share no cache."""
        self.asking_seconds = 0.02
        """The lazy graph asks for a program's machine code each time that it has interpreted it for this long."""

    inline_step: int = 2**16
    """Up to this size on all devices together, a step that visits each element once runs on the caller's thread."""
    inline_call: int = 2**13
    """Up to this size on all devices together, any other built-in call runs on the caller's thread."""
    inline_seconds: float = 0.004
    """A batch this short is run by the caller, since a worker would spend longer waiting for the GIL."""

    parallel: int = 2**16
    """From this size, a call is offered to the thread pool."""
    parallel_bytes: int = 2**21
    """One pass over less memory than this is done before a second thread has paid for waking."""
    parallel_vector: int = 2**17
    """A 1-D array this long is sorted by several threads."""
    parallel_product_nanoseconds: int = 400_000
    """A matrix product that should take less time than this is not split between threads."""
    block: int = 2**16
    """The size of a piece whose temporaries should stay in the cache."""
    piece_bytes: int = 2**20
    """A piece of a reduction or a sort: large enough to hide the Python around it."""
    scan_block_bytes: int = 2**18
    """NumPy scans one column after another, so a block and its result must stay in the nearest caches."""
    run_bytes: int = 1024
    """A piece whose contiguous runs are shorter than this costs about as much as the whole array."""
    run: int = 16
    """Assignment is slow where contiguous runs have fewer elements than this."""

    kernel: int = 2**14
    """Below this size, a kernel costs more than it saves."""
    tile: int = 2**17
    """The size of a tile. Smaller ones fit the cache better, but NumPy calls on them contend for the GIL."""
    native_tile: int = 2**12
    """The smallest tile that threads share in machine code."""
    numpy_tile: int = 2**15
    """The smallest tile that is worth waking a thread for NumPy calls."""
    tile_grain: int = 1024
    """Long rows are cut at multiples of this, so that vector loops meet the same tail as on the whole array."""
    group_bytes: int = 2**15
    """The bytes of its widest array that a tiled group processes at a time."""
    long_search: int = 128
    """From this length, NumPy's own ``argmax`` searches a row with whole vectors, and is quicker than ours."""
    hot: int = 2**26
    """A kernel is compiled after this many element operations. With 0 it is compiled at once, by its caller."""
    streamed_bytes: int = 2**24
    """A kernel that touches this much memory evicts its own output, so it writes past the cache."""
    streamed_row: int = 512
    """Rows shorter than this are never written past the cache."""

    split_bytes: int = 2**23
    """On devices that share no memory, an `Array` this large is split. Its sums then round differently."""
    gathered_bytes: int = 2**28
    """An op that needs split arrays whole in one place is refused above this."""
    block_bytes: int = 2**24
    """The most of a split array that passes through the client at a time."""


thresholds = Thresholds()
