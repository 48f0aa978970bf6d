"""The engine: it gives kernels their memory, chooses their renderer, and says whether their results stand."""

import functools
import importlib.util
import math
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from .._program.layout import empty_as, normalized, order_of
from .._program.spec import Form
from .._program.types import Array, Component, DType, Shape
from .._runtime.team import Team
from .._runtime.waiting import locked
from . import background
from .blocked import copy_into, run_blocked
from .borders import bordered
from .crew import Crew
from .flags import collecting, echo
from .kernel import Kernel, Mosaic, Outcome, Part
from .native import Binding, Code, Order, bind, run_native, run_reducing
from .pool import Pool
from .shelf import holds_kernels
from .tiles import join

HOT = 2**24
"""A kernel is compiled once this many element operations have been spent on it: about what compiling costs.

With 0, every kernel is compiled at first sight, and on the thread that launches it.
"""
HUGE = 2**29
"""One run of this many repays compiling by itself, importing the compiler included."""

_FIRST = 8
"""A process's first compilation imports the compiler, so all kernels together have to be this many times hotter."""
_USUAL_NODES = 32
"""A longer kernel takes longer to compile, and has to be hotter in proportion."""


def is_installed() -> bool:
    """Whether llvmlite is there, without importing it."""
    return importlib.util.find_spec("llvmlite") is not None


@dataclass
class _Heat:
    """How much an engine has run the kernels of one signature, until it asks for their code."""

    work: float = 0
    is_requested: bool = False


def has_form(array: Component, form: Form) -> bool:
    if type(array) is not np.ndarray or array.shape != form.shape or array.dtype != form.dtype:
        return False
    return array.strides == form.strides or normalized(array.shape, array.strides) == form.strides


class Engine:
    """One for each ParallelDevice. All its workers use it at once, but only one at a time leads its team."""

    def __init__(self, compiles: bool, pool_bytes: int, threads: int = 1) -> None:
        self.kernels_compiled = 0
        self._compiles = compiles and is_installed()
        self._pool = Pool(pool_bytes)
        self.is_pooled = self._pool.holds
        self.allocate: Callable[[Shape, DType], Array] = self._pool.allocate
        """Like ``np.empty``, from the pool."""
        self.team = Team(threads, self.allocate)
        self._alone = Team(1, self.allocate)
        self._crew: Crew | None = None
        self._work = 0.0
        """The element operations spent on all kernels."""
        self._lock = threading.RLock()
        self._heat: Callable[[Hashable], _Heat] = holds_kernels(functools.lru_cache(512)(lambda key: _Heat()))

    def rest(self) -> None:
        """Let the pooled buffers go."""
        self._pool.clear()

    def is_exclusive(self, box: list[Component], position: int) -> bool:
        """Whether ``box[position]`` is the only way to its memory. The caller must hold no other reference."""
        return self._pool.is_exclusive(box, position)

    def copy(self, array: Array, together: bool = False) -> Array:
        """A copy with the same layout, gaps included, for a write to change."""
        copy = empty_as(array, self.allocate)
        copy_into(copy, array, self.team if together else self._alone)
        return copy

    def launch(
        self,
        kernel: Kernel,
        registers: list[Component],
        heeds: Callable[[set[str]], object],
        together: bool = False,
        is_granted: bool = False,
    ) -> Outcome:
        """Run a kernel and set its `stores`. With `together`, this thread leads the team.

        `heeds` says whether any of the lines cares about some floating-point flags, named as in ``np.errstate``.
        If a write in place breaks off, the error takes the place of its base in `registers`.
        With `is_granted`, it writes the base itself, and only by machine code, which Ctrl-C cannot break off.
        """
        for register, form in kernel.forms:
            if not has_form(registers[register], form):
                return False
        if isinstance(kernel, Mosaic):
            return kernel.launch(registers, self.new, lambda part, own: self.launch(part, own, heeds, together))
        team = self.team_for(together)
        write, is_free, in_place = kernel.write, False, False
        if write is not None:
            # A replay writes the same elements again, so the base's own buffer will do even if this run fails.
            is_free = (
                write.is_last_read
                and not (write.needs_original or is_granted)
                and self.is_exclusive(registers, write.base)
            )
            is_free |= is_granted
            in_place = is_free and write.updated is not None
        is_idle = in_place and kernel.is_copy  # As ``x[1:] += y`` ends, by assigning a view to itself.
        binding = bind(kernel, team.size, in_place) if self._compiles and not is_idle else None
        code = binding and self.code_for(binding.order, math.prod(kernel.shape) * len(kernel.nodes), len(kernel.nodes))
        if is_granted and not code:
            return False
        try:
            results = self._outputs(kernel, registers, is_free, together)
        except MemoryError:
            return False
        flags: set[str] = set()
        try:
            if not (is_idle or self._render(kernel, binding, code, registers, results, team, flags)):
                return False
        except OverflowError:  # A Python int fits no loop, so no tile got as far as its write.
            return False
        except BaseException as error:
            if write is not None and in_place:
                registers[write.base] = error
            if isinstance(error, MemoryError):
                return False
            raise
        is_heeded = bool(flags and heeds(flags))
        if is_heeded and not in_place:
            return False
        for register, result in zip(kernel.stores, results):
            registers[register] = result
        if write is not None and write.is_last_read:
            registers[write.base] = None
        return functools.partial(echo, kernel.nodes[-1], flags) if is_heeded else True

    def _outputs(self, kernel: Kernel, registers: list[Component], is_free: bool, together: bool) -> list[Component]:
        if isinstance(kernel, Part):
            return [registers[register] for register in kernel.stores]
        if kernel.write is None:
            return [self.new(access.form) for _, access in kernel.outputs]
        target = registers[kernel.write.base]
        if not is_free and kernel.write.box:
            target, _ = bordered(target, kernel.write.box, self.allocate)
        elif not is_free:
            target = empty_as(target, self.allocate) if kernel.write.covers else self.copy(target, together)
        return [*[self.new(access.form) for _, access in kernel.outputs[:-1]], target]

    def new(self, form: Form) -> Array:
        """Memory for a result, laid out as NumPy would."""
        array = self.allocate(form.shape, form.dtype)
        if array.strides == form.strides or has_form(array, form):
            return array
        order = order_of(form.strides or ())
        return array.reshape([form.shape[axis] for axis in order]).transpose(np.argsort(order))

    def _render(
        self,
        kernel: Kernel,
        binding: Binding | None,
        code: Code | None,
        registers: list[Component],
        results: list[Component],
        team: Team,
        flags: set[str],
    ) -> bool:
        """Fill in `results`, and add the reduction's. False if the tiles do not decide that."""
        partials = None
        if binding and code:
            crew = self.crew_of(team, code)
            if binding.sizes:
                partials = run_reducing(code, kernel, binding, registers, results, team, flags)
            else:
                partials = run_native(code, binding, registers, results, crew, flags)
            if partials is not None and kernel.reduction is None:
                return True
        with collecting(flags):
            if partials is None:
                partials = run_blocked(kernel, [registers[load.register] for load in kernel.loads], results, team)
            if kernel.reduction is None:
                return True
            results.append(join(kernel, partials))
        return results[-1] is not None

    def team_for(self, together: bool) -> Team:
        return self.team if together and not self.team.is_busy else self._alone

    def crew_of(self, team: Team, code: Code) -> Crew | None:
        """What runs native jobs for a team of more than one."""
        if team.size > 1 and self._crew is None:
            crew = Crew(code.driver, team.size)
            team.move_to(crew)
            self._crew = crew
        return self._crew if team.size > 1 else None

    def is_hot(self, key: Hashable, work: float, nodes: int = 1) -> bool:
        """Count some element operations, and say whether what they are spent on has earned machine code."""
        heat = self._heat(key)
        spent, length = heat.work, max(nodes / _USUAL_NODES, 1)
        may_start = background.has_started() or self._work >= _FIRST * HOT
        heat.work += work
        self._work += work
        return self._compiles and ((may_start and spent >= HOT * length) or (work >= HUGE * length and spent >= 0))

    def cool(self, key: Hashable, work: float) -> None:
        """It has to do this much more before it is hot again."""
        self._heat(key).work = -work

    def code_for(self, order: Order, work: float, nodes: int = 1) -> Code | None:
        """Machine code, if there is some. What has earned it asks for it."""
        if not self._heat(order).is_requested and self.is_hot(order, work, nodes):
            locked(self._lock, self._request, order)
        if order.errors:
            raise order.errors.pop()
        return order.code

    def _request(self, order: Order) -> None:
        if not (heat := self._heat(order)).is_requested:
            (background.compile_later if HOT else background.compile_now)(order)
            heat.is_requested = True
            self.kernels_compiled += bool(HOT or order.code)
