"""Calling a tiled group: its argument block, and the joining of its partial results. This needs no llvmlite.

A group is called as a kernel is. Its block has the fields of `Field`, then for each member the address of its machine
code and where its own block starts, and then those blocks. Each thread copies them to its scratch, and before each
tile applies `Patch`es, which point them at the tile's rows and at the buffers that stand in for unstored arrays.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._ir.metadata import ArrayMeta, dense_meta
from ..._ir.types import Array, Component
from ..._native.core import address_of
from ..._ops.reductions import add_pairwise
from ..._runtime.buffer_pool import ALIGNMENT
from ..._runtime.thread_pool import ThreadPool
from ..kernel import Kernel
from ..kernel_cache import holds_kernels
from ..passes.reduction_loops import ReductionLoop, Word
from ..passes.tiled_groups import TiledGroup, loads_of, outputs_of, reads_of
from .engine import Engine, has_meta
from .flags import collecting
from .native import CacheEntry, Code, Header, KernelBinding, arguments, bind, cache_entry_for, record_flags

_NOWHERE = np.empty(1)
_ROW = 16
"""Words between two counters, so that they share no cache line."""


class Field(enum.IntEnum):
    """The first words of a tiled group's argument block."""

    CUTS = 0
    """The address of each tile's first row, and then of the end."""
    COUNTER = 1
    """If not 0, the address of the number of the next tile, which threads then take in order."""
    PATCHES = 2
    PATCH_COUNT = 3
    MEMBERS = 4
    WORDS = 5
    """The number of words in the members' blocks."""
    OWN_SCRATCH = 6
    """The offset in scratch at which the members' own scratch starts."""


class Patch(NamedTuple):
    """Sets a `word` of the members' blocks to a linear combination. The other fields are its coefficients."""

    word: int
    given: int = 0
    one: int = 0
    scratch: int = 0
    first_row: int = 0
    end_row: int = 0
    tile: int = 0


class GroupSignature(NamedTuple):
    """The signature of all tiled groups: one piece of machine code runs them all."""


class Layout(NamedTuple):
    """The arguments that are the same in every launch of one tiled group."""

    entries: list[CacheEntry]
    """The tiled group's own cache entry, and then each member's."""
    bindings: list[KernelBinding | None]
    starts: list[int]
    """The first word of each member's block, and then the end of the last."""
    cuts: Array
    patches: Array
    scratch_bytes: int


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT + ALIGNMENT


def _buffers(group: TiledGroup, height: int, start: int) -> tuple[dict[int, tuple[int, int]], int]:
    """Return the offset and row bytes of each unstored array's buffer, and their end. Dead buffers are reused."""
    last = {register: place for place, member in enumerate(group.members) for register in reads_of(member)}
    found: dict[int, tuple[int, int]] = {}
    free: dict[int, list[int]] = {}
    for place, member in enumerate(group.members):
        for access in [each for each in outputs_of(member) if each.register not in group.stored]:
            row_bytes = access.meta.nbytes // group.rows
            if free.get(row_bytes):
                found[access.register] = free[row_bytes].pop(), row_bytes
            else:
                found[access.register], start = (start, row_bytes), start + _padded(row_bytes * height)
        for register in [each for each in found if last[each] == place]:
            free.setdefault(found[register][1], []).append(found[register][0])
    return found, start


@holds_kernels
@functools.lru_cache(maxsize=128)
def layout_of(group: TiledGroup) -> Layout:
    cuts = np.array([*group.cuts, group.rows], np.int64)
    bindings = [None if isinstance(member, ReductionLoop) else bind(member, 2, False) for member in group.members]
    starts = [0]
    for member, binding in zip(group.members, bindings):
        loops = len(member.lengths)
        arrays = len(binding.sources) + len(binding.offsets) if binding else 0
        starts.append(starts[-1] + (len(Header) + arrays * (1 + loops) + 2 * loops if binding else len(Word) + loops))
    buffers, end = _buffers(group, int(np.diff(cuts).max()), _padded(8 * starts[-1]))
    patches, entries = [], [cache_entry_for(GroupSignature(), 1, len(cuts))]
    for member, binding, start, stop in zip(group.members, bindings, starts, starts[1:]):
        places: list[tuple[int, int | None]]
        if isinstance(member, ReductionLoop):
            signature, bounds, first = member.signature, start + Word.FIRST, start + Word.SOURCE
            places = [(member.source.register, 0), (0, None)] if signature.is_search else [(member.source.register, 0)]
            places.append((member.register, 0))
            if signature.is_total:
                patches.append(Patch(start + Word.VALUES, given=1, tile=signature.values.itemsize))
                patches.append(Patch(start + Word.PLACES, given=1, tile=8))
            entries.append(cache_entry_for(signature, 1, 0))
        else:
            assert binding is not None
            bounds, first = stop - 2 * len(member.lengths), start + len(Header)
            places = [*binding.sources, *[(access.register, access.offset) for access in outputs_of(member)]]
            patches += [Patch(start + Header.TILES, one=8 * bounds, scratch=1), Patch(start + Header.STREAMS)]
            entries.append(binding.entry)
        unit = member.lengths[0] // group.rows
        patches += [Patch(bounds, first_row=unit), Patch(bounds + 1, end_row=unit)]
        for word, (register, offset) in enumerate(places, first):
            if offset is not None and register in buffers:
                at, row_bytes = buffers[register]
                patches.append(Patch(word, one=at + offset, scratch=1, first_row=-row_bytes))
    return Layout(entries, bindings, starts, cuts, np.array(patches, np.int64), end)


def _join(reduction: ReductionLoop, values: Array, places: Array) -> Component | None:
    """Join the tiles' results of a full reduction. `None` if which zero wins depends on their order."""
    if reduction.signature.is_search:
        result = places[values.argmax()]
    elif reduction.is_pairwise:
        result = add_pairwise(values)
    else:
        result = reduction.signature.ufunc.reduce(values, dtype=values.dtype)
        if values.dtype.kind == "f" and result == 0 and len(set(np.signbit(values[values == 0]))) > 1:
            return None
    return result if reduction.meta.scalar else np.full(reduction.meta.shape, result)


class GroupLaunch:
    """One launch of a tiled group. It sets the tiled group's registers, which mean nothing unless it succeeds."""

    def __init__(self, group: TiledGroup, registers: list[Component], new: Callable[[ArrayMeta], Array]) -> None:
        self._group, self._layout, self._registers, self._new = group, layout_of(group), registers, new
        self.tiles = len(self._layout.cuts) - 1
        self._counters = np.zeros((len(group.members) + 1, _ROW), np.int64)
        self._spare: dict[int, tuple[Array, Array]] = {}
        """For reduction loops: the values and places that are not their results."""

    def _output(self, register: int, meta: ArrayMeta) -> Array:
        self._registers[register] = array = self._new(meta) if register in self._group.stored else _NOWHERE
        return array

    def _reduction_block(self, place: int, reduction: ReductionLoop) -> bytes:
        signature, source = reduction.signature, self._registers[reduction.source.register]
        if signature.is_total:
            values, places = self._spare[place] = np.empty(self.tiles, signature.values), np.empty(self.tiles, np.intp)
        elif signature.is_search:
            keys = self._new(dense_meta(reduction.meta.shape, signature.values))
            values, places = self._spare[place] = keys, self._output(reduction.register, reduction.meta)
        else:
            values = places = self._output(reduction.register, reduction.meta)
        arrays = address_of(source) + reduction.source.offset, address_of(values), address_of(places)
        turn = address_of(self._counters) + 8 * _ROW * (place + 1)
        return np.array([0, 0, *arrays, turn, *reduction.lengths], np.uint64).tobytes()

    def _kernel_block(self, kernel: Kernel, binding: KernelBinding) -> bytes | None:
        outputs = [self._output(access.register, access.meta) for access in outputs_of(kernel)]
        block = arguments(binding, self._registers, outputs)
        return block and block + np.array([(0, length) for length in kernel.lengths], np.int64).tobytes()

    def block(self, codes: list[Code]) -> bytes | None:
        """Return the argument block, or `None` for operands that need NumPy's own handling."""
        layout, members, blocks = self._layout, self._group.members, list[bytes | None]()
        for place, (member, binding) in enumerate(zip(members, layout.bindings)):
            if isinstance(member, ReductionLoop):
                blocks.append(self._reduction_block(place, member))
            else:
                blocks.append(self._kernel_block(member, binding) if binding else None)
        if None in blocks:
            return None
        is_ordered = any(isinstance(member, ReductionLoop) and member.signature.takes_turns for member in members)
        words = [address_of(layout.cuts), is_ordered and address_of(self._counters), address_of(layout.patches)]
        words += [len(layout.patches), len(members), layout.starts[-1], layout.scratch_bytes]
        words += [word for code, start in zip(codes[1:], layout.starts) for word in (code.address, start)]
        return b"".join([np.array(words, np.uint64).tobytes(), *filter(None, blocks)])

    def scratch_bytes(self, codes: list[Code]) -> int:
        return self._layout.scratch_bytes + _padded(max(code.scratch_bytes for code in codes))

    def finish(self) -> bool:
        """Join the partial results. False if they do not decide a reduction."""
        for place, member in enumerate(self._group.members):
            if isinstance(member, ReductionLoop) and member.signature.is_total:
                self._registers[member.register] = result = _join(member, *self._spare[place])
                if result is None:
                    return False
        return True


def launch_group(
    engine: Engine, group: TiledGroup, codes: list[Code], registers: list[Component], pool: ThreadPool, flags: set[str]
) -> bool:
    """Run a tiled group, set its registers and add what it raises to `flags`. False if its results are invalid."""
    made = {access.register for member in group.members for access in outputs_of(member)}
    loads = [access for member in group.members for access in loads_of(member) if access.register not in made]
    if not all(has_meta(registers[access.register], access.meta) for access in loads):
        return False
    call = GroupLaunch(group, registers, engine.new)
    if (block := call.block(codes)) is None:
        return False
    raised = pool.run(codes[0].address, block, call.tiles, call.scratch_bytes(codes))
    with collecting(flags):
        return record_flags(raised, flags) and call.finish()
