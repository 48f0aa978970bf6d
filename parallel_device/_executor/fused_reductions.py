"""Running a reduction cluster as tiled groups, in place of its usual stages. A run that fails changes nothing."""

import math
from collections.abc import Callable
from typing import Any

from .._compiler.kernel import Outcome, ReductionCluster
from .._compiler.launch.groups import launch_group, layout_of
from .._compiler.launch.native import Code
from .._compiler.passes.tiled_groups import TiledGroup, plan
from .._ir.metadata import input_meta
from .._ir.types import Component
from .._runtime.fallback import note_fallback
from .._thresholds import thresholds
from .execute import Abandoned, Speculation, execute
from .local_slot import LocalSlot

_BACKOFF_RUNS = 16
"""After an abandoned run, a reduction cluster is passed over this many times."""


class _InGroups(Speculation):
    """A run whose stages may be tiled groups."""

    codes: dict[TiledGroup, list[Code]]

    def launch(self, stage: Any, registers: list[Component]) -> Outcome:
        if not isinstance(stage, TiledGroup):
            return super().launch(stage, registers)
        flags, engine = set[str](), self.slot.engine
        is_done = launch_group(engine, stage, self.codes[stage], registers, engine.pool_for(self.slot.leads), flags)
        return is_done and not (flags and self._reports_flags(flags))


def run_fused_reductions(
    slot: LocalSlot, cluster: ReductionCluster, registers: list[Component], reports_flags: Callable[[set[str]], object]
) -> bool:
    """Run a cluster and set its `stores`. False unless it is hot and compiled, and raises no flag that matters."""
    engine, inputs = slot.engine, [registers[register] for register in cluster.reads]
    size = max([cluster.size, *[getattr(each, "size", 0) for each in inputs]])
    if size < thresholds.kernel or not engine.is_hot(cluster, work := size * cluster.weight):
        return False
    if (planned := plan(cluster.program, tuple(map(input_meta, inputs)))) is None:
        return False
    decomposed, stages = planned
    groups = [stage for stage, _ in stages if isinstance(stage, TiledGroup)]
    codes: Any = {group: [engine.code_for(entry, math.inf) for entry in layout_of(group).entries] for group in groups}
    if not all(map(all, codes.values())):
        return False
    observer = _InGroups(slot, lambda flags: reports_flags(flags) or (decomposed.hides_warnings and "invalid" in flags))
    observer.codes, own = codes, decomposed.program.registers([*inputs, *decomposed.constants])
    try:
        execute(decomposed.program, stages, own, observer, decomposed.program.kept)
    except (Abandoned, MemoryError, ArithmeticError, ValueError, TypeError) as error:
        if not isinstance(error, Abandoned | MemoryError):
            note_fallback(error)
        engine.postpone(cluster, _BACKOFF_RUNS * work)
        return False
    taken = set[int]()
    for register, name in cluster.stores.items():
        result = decomposed.results[name]
        registers[register] = own[result].copy() if result in taken else own[result]
        taken.add(result)
    return True
