"""The calling side of a band: its block of arguments, and the joining of its partial results. It needs no llvmlite.

A band is entered as a kernel is. Its block has the fields of `Field`, then for each member the address of its machine
code and where its own block starts, and then those blocks. Each thread copies them to its scratch, and before each
tile applies `Patch`es, which point them at the tile's rows and at the buffers that stand in for unstored arrays.
"""

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._program.spec import Form, dense_form
from .._program.types import Array, Component
from .addresses import address_of
from .bands import Band, bytes_of, outputs_of, reads_of
from .folds import Fold, Word
from .kernel import Kernel
from .native import Binding, Code, Header, Order, arguments, bind, order_for
from .pool import ALIGNMENT
from .shelf import holds_kernels
from .tiles import add_pairwise

_NOWHERE = np.empty(1)
_ROW = 16
"""Words between two counters, so that they share no cache line."""


class Field(enum.IntEnum):
    CUTS = 0
    """The address of each tile's first row, and then of the end."""
    COUNTER = 1
    """If not 0, the address of the number of the next tile, which threads then take in order."""
    PATCHES = 2
    PATCH_COUNT = 3
    MEMBERS = 4
    WORDS = 5
    """In the members' blocks."""
    OWN_SCRATCH = 6
    """Where, in scratch, that of the members starts."""


class Patch(NamedTuple):
    """A word of the members' blocks becomes the sum of some numbers, each times one of these."""

    word: int
    given: int = 0
    one: int = 0
    scratch: int = 0
    first_row: int = 0
    end_row: int = 0
    tile: int = 0


class BandSignature(NamedTuple):
    """One piece of machine code runs every band."""


class Layout(NamedTuple):
    """What every launch of one band passes alike."""

    orders: list[Order]
    """The band's own, and then each member's."""
    bindings: list[Binding | None]
    starts: list[int]
    """Of the members' blocks, and then their end."""
    cuts: Array
    patches: Array
    scratch_bytes: int


def _rounded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT + ALIGNMENT


def _buffers(band: Band, height: int, start: int) -> tuple[dict[int, tuple[int, int]], int]:
    """Where each unstored array's tile is, and the bytes of its row; and their end. Spent buffers are reused."""
    last = {register: place for place, member in enumerate(band.members) for register in reads_of(member)}
    found: dict[int, tuple[int, int]] = {}
    free: dict[int, list[int]] = {}
    for place, member in enumerate(band.members):
        for access in [each for each in outputs_of(member) if each.register not in band.stored]:
            row_bytes = bytes_of(access.form) // band.rows
            if free.get(row_bytes):
                found[access.register] = free[row_bytes].pop(), row_bytes
            else:
                found[access.register], start = (start, row_bytes), start + _rounded(row_bytes * height)
        for register in [each for each in found if last[each] == place]:
            free.setdefault(found[register][1], []).append(found[register][0])
    return found, start


@holds_kernels
@functools.lru_cache(maxsize=128)
def layout_of(band: Band) -> Layout:
    cuts = np.array([*band.cuts, band.rows], np.int64)
    bindings = [None if isinstance(member, Fold) else bind(member, 2, False) for member in band.members]
    starts = [0]
    for member, binding in zip(band.members, bindings):
        loops = len(member.lengths)
        arrays = len(binding.sources) + len(binding.offsets) if binding else 0
        starts.append(starts[-1] + (len(Header) + arrays * (1 + loops) + 2 * loops if binding else len(Word) + loops))
    buffers, end = _buffers(band, int(np.diff(cuts).max()), _rounded(8 * starts[-1]))
    patches, orders = [], [order_for(BandSignature(), 1, len(cuts))]
    for member, binding, start, stop in zip(band.members, bindings, starts, starts[1:]):
        places: list[tuple[int, int | None]]
        if isinstance(member, Fold):
            signature, bounds, first = member.signature, start + Word.FIRST, start + Word.SOURCE
            places = [(member.source.register, 0), (0, None)] if signature.is_search else [(member.source.register, 0)]
            places.append((member.register, 0))
            if signature.is_total:
                patches.append(Patch(start + Word.VALUES, given=1, tile=signature.values.itemsize))
                patches.append(Patch(start + Word.PLACES, given=1, tile=8))
            orders.append(order_for(signature, 1, 0))
        else:
            assert binding is not None
            bounds, first = stop - 2 * len(member.lengths), start + len(Header)
            places = [*binding.sources, *[(access.register, access.offset) for access in outputs_of(member)]]
            patches += [Patch(start + Header.TILES, one=8 * bounds, scratch=1), Patch(start + Header.STREAMS)]
            orders.append(binding.order)
        unit = member.lengths[0] // band.rows
        patches += [Patch(bounds, first_row=unit), Patch(bounds + 1, end_row=unit)]
        for word, (register, offset) in enumerate(places, first):
            if offset is not None and register in buffers:
                at, row_bytes = buffers[register]
                patches.append(Patch(word, one=at + offset, scratch=1, first_row=-row_bytes))
    return Layout(orders, bindings, starts, cuts, np.array(patches, np.int64), end)


def _join(fold: Fold, values: Array, places: Array) -> Component | None:
    """A reduction of everything, from each tile's. `None` if which zero wins depends on their order."""
    if fold.signature.is_search:
        result = places[values.argmax()]
    elif fold.is_pairwise:
        result = add_pairwise(values)
    else:
        result = fold.signature.ufunc.reduce(values, dtype=values.dtype)
        if values.dtype.kind == "f" and result == 0 and len(set(np.signbit(values[values == 0]))) > 1:
            return None
    return result if fold.form.scalar else np.full(fold.form.shape, result)


class Call:
    """One launch of a band. It sets the band's registers, which mean nothing unless it succeeds."""

    def __init__(self, band: Band, registers: list[Component], new: Callable[[Form], Array]) -> None:
        self._band, self._layout, self._registers, self._new = band, layout_of(band), registers, new
        self.tiles = len(self._layout.cuts) - 1
        self._counters = np.zeros((len(band.members) + 1, _ROW), np.int64)
        self._spare: dict[int, tuple[Array, Array]] = {}
        """For folds: the values and places that are not their results."""

    def _output(self, register: int, form: Form) -> Array:
        self._registers[register] = array = self._new(form) if register in self._band.stored else _NOWHERE
        return array

    def _fold_block(self, place: int, fold: Fold) -> bytes:
        signature, source = fold.signature, self._registers[fold.source.register]
        if signature.is_total:
            values, places = self._spare[place] = np.empty(self.tiles, signature.values), np.empty(self.tiles, np.intp)
        elif signature.is_search:
            keys = self._new(dense_form(fold.form.shape, signature.values))
            values, places = self._spare[place] = keys, self._output(fold.register, fold.form)
        else:
            values = places = self._output(fold.register, fold.form)
        arrays = address_of(source) + fold.source.offset, address_of(values), address_of(places)
        turn = address_of(self._counters) + 8 * _ROW * (place + 1)
        return np.array([0, 0, *arrays, turn, *fold.lengths], np.uint64).tobytes()

    def _kernel_block(self, kernel: Kernel, binding: Binding) -> bytes | None:
        outputs = [self._output(access.register, access.form) for access in outputs_of(kernel)]
        block = arguments(binding, self._registers, outputs)
        return block and block + np.array([(0, length) for length in kernel.lengths], np.int64).tobytes()

    def block(self, codes: list[Code]) -> bytes | None:
        """`None` for operands that NumPy treats in its own ways."""
        layout, members, blocks = self._layout, self._band.members, list[bytes | None]()
        for place, (member, binding) in enumerate(zip(members, layout.bindings)):
            if isinstance(member, Fold):
                blocks.append(self._fold_block(place, member))
            else:
                blocks.append(self._kernel_block(member, binding) if binding else None)
        if None in blocks:
            return None
        is_ordered = any(isinstance(member, Fold) and member.signature.takes_turns for member in members)
        words = [address_of(layout.cuts), is_ordered and address_of(self._counters), address_of(layout.patches)]
        words += [len(layout.patches), len(members), layout.starts[-1], layout.scratch_bytes]
        words += [word for code, start in zip(codes[1:], layout.starts) for word in (code.address, start)]
        return b"".join([np.array(words, np.uint64).tobytes(), *filter(None, blocks)])

    def scratch_bytes(self, codes: list[Code]) -> int:
        return self._layout.scratch_bytes + _rounded(max(code.scratch_bytes for code in codes))

    def finish(self) -> bool:
        """Join the partial results. False if they do not decide a reduction."""
        for place, member in enumerate(self._band.members):
            if isinstance(member, Fold) and member.signature.is_total:
                self._registers[member.register] = result = _join(member, *self._spare[place])
                if result is None:
                    return False
        return True
