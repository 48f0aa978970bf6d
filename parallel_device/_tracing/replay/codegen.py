"""Generating one Python function per slot for a recording, with its registers as local variables.

On NumPy's arrays, each node of a small segment is a statement. Any other segment is one call of `advance`.
A variable is deleted after its last use, so reference counts still tell which buffers may be written.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType

import numpy as np

from ..._compiler.schedule import with_lifetimes
from ..._executor.local_slot import LocalSlot
from ..._ir.program import Instruction, Path, excerpt
from ..._ir.types import Component
from ..._runtime.call_sites import GENERATED
from ..optimize.recordings import NodeInfo, Recording, Segment
from . import small_kernels
from .segments import advance, explain, replay_node
from .statements import Argument, StatementWriter, is_fresh, is_sure_view

_WARMUP, _WARMUP_IN_LOOPS = 2, 1000
"""The calls, or loop iterations, after which runs of small elementwise ops are compiled."""


def _exit_unless(predicate: Component, *carried: Component) -> None:
    """Marks where a loop's condition ends."""


EXIT = Instruction(_exit_unless, (), {}, 0)


def _variable(register: int) -> str:
    return f"r{register}" if register >= 0 else f"i{~register}"


def _listed(sources: Iterable[str]) -> str:
    return f"[{', '.join(sources)}]"


class _ReplayWriter:
    """Writes the source of ``replay(slot, inputs, iterations)``."""

    def __init__(self, slot: LocalSlot, recording: Recording, carried: int | None) -> None:
        self.statements = StatementWriter(slot.index)
        self.source = ["def replay(slot, inputs, iterations):"]
        self.info: dict[int, NodeInfo] = {}
        """The node on each line of source, by line number, if nothing else explains its errors."""
        self._name, self._depth = self.statements.name, 1
        self._is_direct, self._fuses, self._is_loop = slot.is_numpy, slot.fuses, carried is not None
        inputs = [_variable(~place) for place in range(recording.inputs)]
        self._fixed = set(inputs[carried:] if self._is_loop else ())
        self._private: dict[str, str] = {}
        """The variables whose memory nothing else can see, each with the flag that this depends on, if any."""
        self._views: dict[tuple[int, Path], str] = {}
        """The variables for the views that the current segment takes once and reads several times."""
        self._emit(f"{_listed(inputs)} = inputs; inputs.clear(); step = slot.step")
        results = list(map(_variable, recording.results))
        if carried is None:
            self._segments(recording)
            self._emit(f"return False, {_listed(results)}")
        else:
            self._loop(recording, inputs[:carried], results)
        for dtype, holder in self.statements.holders.items():
            self.source[1] += f"; {holder} = {self._name(np.empty)}((), {self._name(dtype)})"

    def _emit(self, statement: str, info: NodeInfo | None = None) -> None:
        self.source.append(" " * self._depth + statement)
        if info is not None:
            self.info[len(self.source)] = info

    @contextlib.contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._emit(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def _delete(self, variables: Iterable[str]) -> None:
        if dead := sorted(set(variables) - self._fixed):
            self._emit(f"del {', '.join(dead)}")

    def _expose(self, variables: Iterable[str]) -> None:
        """Mark variables as no longer private, because something may have kept a view of them."""
        for variable in variables:
            self._private.pop(variable, None)

    def _loop(self, recording: Recording, carried: list[str], results: list[str]) -> None:
        self._private = {variable: f"owns_{variable}" for variable in carried}
        nexts = [*carried, *[f"w{place}" for place in range(len(results) - len(carried))]]
        self._emit(" = ".join([*self._private.values(), *nexts[len(carried) :], "False"]))
        with self._block("for _ in iterations"):
            self._segments(recording)
            if nexts:
                self._emit(f"{', '.join(nexts)}, = {', '.join(results)},")
            self._delete(set(results) - set(carried))
            for variable, result in zip(carried, results):
                if self._private.get(result) == "" and results.count(result) == 1:
                    self._emit(f"owns_{variable} = True")
        self._emit(f"return False, {_listed(nexts)}")

    def _segments(self, recording: Recording) -> None:
        for segment in recording.segments:
            self._emit("if step.aborted: step.check_cancelled()")
            if segment.program.nodes[0].instruction.function is _exit_unless:
                self._exit(segment)
            elif self._is_direct and segment.is_small:
                errstate = segment.info[0].errstate
                head = f"with {self._name(np.errstate)}(**{self._name(errstate)})"
                with self._block(head) if errstate else contextlib.nullcontext():
                    self._small(segment)
            else:
                reads, stores = (
                    {each: _variable(each) for each, _ in pairs} for pairs in (segment.reads, segment.stores)
                )
                call = f"{self._name(advance)}(slot, {self._name(segment)}, box)"
                self._emit_call(call, reads, map(_variable, segment.spent), stores)

    def _emit_call(self, call: str, reads: dict[int, str], dying: Iterable[str], stores: dict[int, str]) -> None:
        """Emit a call that reads registers from the dict `box`, and stores its results there."""
        self._emit(f"box = {{{', '.join([f'{register}: {variable}' for register, variable in reads.items()])}}}")
        self._delete(dying)
        self._emit("; ".join([call, *[f"{variable} = box[{each}]" for each, variable in stores.items()], "del box"]))
        self._expose(reads.values())

    def _variables(self, segment: Segment) -> dict[int, str]:
        """The variable for each of a segment's own registers."""
        variables = {register: f"t{register}" for node in segment.program.nodes for register in node.results}
        variables |= {name: self._name(number) for name, number in segment.numbers.items()}
        return variables | {name: _variable(register) for register, name in (*segment.reads, *segment.stores)}

    def _exit(self, segment: Segment) -> None:
        variables = self._variables(segment)
        arguments = [Argument(variables[register], path) for register, path in segment.program.nodes[0].operands]
        predicate, *carried = map(self.statements.operand, arguments)
        predicate = predicate if self._is_direct else f"slot.to_host({predicate})"
        self._emit(f"if not {predicate}: return True, {_listed(carried)}")
        self._delete(map(_variable, segment.spent))

    def _small(self, segment: Segment) -> None:
        program, variables = segment.program, self._variables(segment)
        lasting = {name for each, name in segment.reads if each not in segment.spent or variables[name] in self._fixed}
        lasting |= {*program.kept, *segment.numbers}
        dying = [each - lasting for _, each in with_lifetimes(program, range(len(program.nodes)))]
        self._take_views(segment, variables)
        for run in small_kernels.runs_of(segment):
            if self._fuses and len(run) >= small_kernels.SHORTEST:
                self._kernel(segment, run, variables, dying)
                continue
            for number in run:
                self._node(segment, number, variables, dying[number])
        self._delete(self._views.values())

    def _take_views(self, segment: Segment, variables: dict[int, str]) -> None:
        """Emit, once, each view that a segment reads several times, of an input that it does not write."""
        nodes = segment.program.nodes
        written = {base for node in nodes for base in node.bases}
        uses = collections.Counter([operand for node in nodes for operand in node.operands])
        self._views = {}
        for (register, path), count in uses.items():
            if count > 1 and path and register < 0 and register not in written and is_sure_view(path):
                self._views[register, path] = view = f"v{len(self._views)}"
                self._emit(f"{view} = {self.statements.operand(Argument(variables[register], path))}")
                self._expose([variables[register]])

    def _kernel(self, segment: Segment, run: range, variables: dict[int, str], dying: Sequence[frozenset[int]]) -> None:
        nodes = segment.program.nodes
        # A result that nothing reads is there for its warnings, so it has to be computed.
        unread = [each for number in run for each in nodes[number].results if each in dying[number]]
        program, names = excerpt(segment.program._replace(kept=segment.program.kept.union(unread)), run)
        kernel = small_kernels.SmallKernel(program, _WARMUP_IN_LOOPS if self._is_loop else _WARMUP)
        inputs = [variables[register] for register, name in names.items() if name < 0]
        stored = [register for register, name in names.items() if name in program.kept]
        with self._block(f"if (box := {self._name(kernel.__call__)}(slot, {', '.join(inputs)})) is not None"):
            self._emit(f"{_listed([variables[each] for each in stored])} = box; del box")
            dead = [each for number in run for each in dying[number] if names[each] < 0 or each in stored]
            self._delete([variables[each] for each in dead])
        with self._block("else"):
            for number in run:
                self._node(segment, number, variables, dying[number])

    def _node(self, segment: Segment, number: int, variables: dict[int, str], dying: frozenset[int]) -> None:
        node, info = segment.program.nodes[number], segment.info[number]
        instruction, made = node.instruction, {register: variables[register] for register in node.results}
        reads = {register: variables[register] for register, _ in node.operands}
        seen = reads | {base: made[result] for base, result in zip(node.bases, node.results)}
        specs = [*info.specs[: len(info.specs) - len(made)], *[None] * len(node.operands)]
        spare = {each for each in dying.difference(node.bases) if self._private.get(variables[each]) == ""}
        arguments = [
            Argument(self._views[each, path], (), spec)
            if (each, path) in self._views
            else Argument(seen[each], path, spec, segment.numbers.get(each), each in spare)
            for (each, path), spec in zip(node.operands, specs)
        ]
        self._expose(made.values())  # An earlier segment may have used these names.
        result = Argument(variables[node.results[-1]], (), info.specs[-1])
        if instruction.targets and (statement := self.statements.statement(instruction, arguments)):
            (base,) = node.bases
            self._make_writable(reads[base], seen[base], base in dying)
            self._emit(statement, info)
            dying -= {base}
        elif not instruction.targets and (statement := self.statements.assignment(instruction, arguments, result)):
            self._emit(statement, info)
            if is_fresh(instruction) and result.is_array:
                self._private[result.variable] = ""
            elif not (is_fresh(instruction) or result.is_scalar):
                self._expose(reads.values())
        else:
            call = f"{self._name(replay_node)}(slot, {self._name(segment)}, {number}, box, {self._name(dying)})"
            self._emit_call(call, reads, [reads[each] for each in dying if each in reads], made)
            dying = dying.intersection(made)
        self._delete([variables[each] for each in dying])

    def _make_writable(self, base: str, result: str, is_spent: bool) -> None:
        """Emit statements that make `result` an array with the values of `base`, which a write may change."""
        flag = self._private.get(base) if is_spent else None
        self._emit(f"{result} = {base}")
        self._delete([base] * is_spent)
        if flag != "":
            check = f"box = [{result}]; del {result}; {result} = slot.writable(box, 0, {is_spent}); del box"
            self._emit(f"if not {flag}: {check}" if flag else check)
        self._private[result] = ""


@functools.lru_cache(maxsize=32)
def _compile(source: str) -> CodeType:
    """Compiled source. Cached, since a loop is recorded anew at each call, mostly to the same source."""
    return compile(source, GENERATED, "exec")


class ReplayFunction:
    """The generated function that runs a recording on one slot."""

    def __init__(self, slot: LocalSlot, recording: Recording, carried: int | None) -> None:
        writer = _ReplayWriter(slot, recording, carried)
        writer.statements.namespace["sites"] = {number: info.site for number, info in writer.info.items()}
        exec(_compile("\n".join(writer.source)), writer.statements.namespace)
        self._function, self._info = writer.statements.namespace.pop("replay"), writer.info

    def __call__(
        self, slot: LocalSlot, inputs: list[Component], iterations: Iterable[object] = ()
    ) -> tuple[bool, list[Component]]:
        """Returns whether a loop's condition was false, and the carried values if so, or else the results.

        It empties `inputs`, so that a write can reuse a buffer that nothing else holds.
        """
        try:
            outcome: tuple[bool, list[Component]] = self._function(slot, inputs, iterations)
        except BaseException as error:
            inner = error.__traceback__ and error.__traceback__.tb_next
            if inner and inner.tb_lineno in self._info:
                explain(error, self._info[inner.tb_lineno])
            raise
        return outcome


_functions: weakref.WeakKeyDictionary[Recording, dict[tuple[int, bool], ReplayFunction]] = weakref.WeakKeyDictionary()


def replay_function_for(slot: LocalSlot, recording: Recording, carried: int | None = None) -> ReplayFunction:
    """A slot's cached function for a recording. In a loop, results replace the first `carried` inputs."""
    functions, key = _functions.setdefault(recording, {}), (slot.index, slot.is_numpy)
    return functions.get(key) or functions.setdefault(key, ReplayFunction(slot, recording, carried))
