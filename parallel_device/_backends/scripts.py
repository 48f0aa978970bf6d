"""Scripts: a recording as one Python function for one slot, with its registers as local variables.

On NumPy's arrays, each line of a small passage is a statement. Any other passage is one call of `advance`.
A variable is deleted after its last use, so reference counts still tell which buffers may be written.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType

import numpy as np

from .._compiler.recordings import Facts, Passage, Recording
from .._program.program import Instruction, Path, excerpt
from .._program.types import Component
from .._program.warning import GENERATED
from . import small_kernels
from .cpu import CpuSlot
from .passages import advance, explain, run_line
from .run import with_lifetimes
from .slot import LocalSlot
from .spelling import Speller, Term, is_fresh, is_sure_view

_PATIENCE, _PATIENCE_IN_LOOPS = 2, 1000
"""The calls, or turns, after which runs of small maps are compiled."""


def _exit_unless(predicate: Component, *carried: Component) -> None:
    """Marks where a loop's condition ends."""


EXIT = Instruction(_exit_unless, (), {}, 0)


def _variable(register: int) -> str:
    return f"r{register}" if register >= 0 else f"i{~register}"


def _listed(sources: Iterable[str]) -> str:
    return f"[{', '.join(sources)}]"


class _Writer:
    """Writes the source of ``script(slot, inputs, turns)``."""

    def __init__(self, slot: LocalSlot, recording: Recording, carried: int | None) -> None:
        self.speller = Speller(slot.index)
        self.source = ["def script(slot, inputs, turns):"]
        self.facts: dict[int, Facts] = {}
        """By the number of a line of source, if nothing else explains its errors."""
        self._name, self._depth = self.speller.name, 1
        self._is_direct, self._fuses, self._is_loop = isinstance(slot, CpuSlot), slot.fuses, carried is not None
        inputs = [_variable(~place) for place in range(recording.inputs)]
        self._fixed = set(inputs[carried:] if self._is_loop else ())
        self._private: dict[str, str] = {}
        """The variables whose memory nothing else can see, each with the flag that this depends on, if any."""
        self._views: dict[tuple[int, Path], str] = {}
        """The operands of this passage that are taken once."""
        self._say(f"{_listed(inputs)} = inputs; inputs.clear(); step = slot.step")
        results = list(map(_variable, recording.results))
        if carried is None:
            self._passages(recording)
            self._say(f"return False, {_listed(results)}")
        else:
            self._loop(recording, inputs[:carried], results)
        for dtype, holder in self.speller.holders.items():
            self.source[1] += f"; {holder} = {self._name(np.empty)}((), {self._name(dtype)})"

    def _say(self, statement: str, facts: Facts | None = None) -> None:
        self.source.append(" " * self._depth + statement)
        if facts is not None:
            self.facts[len(self.source)] = facts

    @contextlib.contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._say(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def _delete(self, variables: Iterable[str]) -> None:
        if dead := sorted(set(variables) - self._fixed):
            self._say(f"del {', '.join(dead)}")

    def _expose(self, variables: Iterable[str]) -> None:
        """Something may have kept a view of them."""
        for variable in variables:
            self._private.pop(variable, None)

    def _loop(self, recording: Recording, carried: list[str], results: list[str]) -> None:
        self._private = {variable: f"owns_{variable}" for variable in carried}
        nexts = [*carried, *[f"w{place}" for place in range(len(results) - len(carried))]]
        self._say(" = ".join([*self._private.values(), *nexts[len(carried) :], "False"]))
        with self._block("for _ in turns"):
            self._passages(recording)
            if nexts:
                self._say(f"{', '.join(nexts)}, = {', '.join(results)},")
            self._delete(set(results) - set(carried))
            for variable, result in zip(carried, results):
                if self._private.get(result) == "" and results.count(result) == 1:
                    self._say(f"owns_{variable} = True")
        self._say(f"return False, {_listed(nexts)}")

    def _passages(self, recording: Recording) -> None:
        for passage in recording.passages:
            self._say("if step.aborted: step.check_cancelled()")
            if passage.program.lines[0].instruction.function is _exit_unless:
                self._exit(passage)
            elif self._is_direct and passage.is_small:
                errstate = passage.facts[0].errstate
                head = f"with {self._name(np.errstate)}(**{self._name(errstate)})"
                with self._block(head) if errstate else contextlib.nullcontext():
                    self._small(passage)
            else:
                reads, stores = (
                    {each: _variable(each) for each, _ in pairs} for pairs in (passage.reads, passage.stores)
                )
                call = f"{self._name(advance)}(slot, {self._name(passage)}, box)"
                self._boxed(call, reads, map(_variable, passage.spent), stores)

    def _boxed(self, call: str, reads: dict[int, str], dying: Iterable[str], stores: dict[int, str]) -> None:
        """A call that finds registers in `box`, and sets others there."""
        self._say(f"box = {{{', '.join([f'{register}: {variable}' for register, variable in reads.items()])}}}")
        self._delete(dying)
        self._say("; ".join([call, *[f"{variable} = box[{each}]" for each, variable in stores.items()], "del box"]))
        self._expose(reads.values())

    def _variables(self, passage: Passage) -> dict[int, str]:
        """For each of its own registers."""
        variables = {register: f"t{register}" for line in passage.program.lines for register in line.results}
        variables |= {name: self._name(number) for name, number in passage.numbers.items()}
        return variables | {name: _variable(register) for register, name in (*passage.reads, *passage.stores)}

    def _exit(self, passage: Passage) -> None:
        variables = self._variables(passage)
        terms = [Term(variables[register], path) for register, path in passage.program.lines[0].operands]
        predicate, *carried = map(self.speller.operand, terms)
        predicate = predicate if self._is_direct else f"slot.to_host({predicate})"
        self._say(f"if not {predicate}: return True, {_listed(carried)}")
        self._delete(map(_variable, passage.spent))

    def _small(self, passage: Passage) -> None:
        program, variables = passage.program, self._variables(passage)
        lasting = {name for each, name in passage.reads if each not in passage.spent or variables[name] in self._fixed}
        lasting |= {*program.kept, *passage.numbers}
        dying = [each - lasting for _, each in with_lifetimes(program, range(len(program.lines)))]
        self._take_views(passage, variables)
        for run in small_kernels.runs_of(passage):
            if self._fuses and len(run) >= small_kernels.SHORTEST:
                self._kernel(passage, run, variables, dying)
                continue
            for number in run:
                self._line(passage, number, variables, dying[number])
        self._delete(self._views.values())

    def _take_views(self, passage: Passage, variables: dict[int, str]) -> None:
        """Those that are read several times, of inputs that it does not write."""
        lines = passage.program.lines
        written = {base for line in lines for base in line.bases}
        uses = collections.Counter([operand for line in lines for operand in line.operands])
        self._views = {}
        for (register, path), count in uses.items():
            if count > 1 and path and register < 0 and register not in written and is_sure_view(path):
                self._views[register, path] = view = f"v{len(self._views)}"
                self._say(f"{view} = {self.speller.operand(Term(variables[register], path))}")
                self._expose([variables[register]])

    def _kernel(self, passage: Passage, run: range, variables: dict[int, str], dying: Sequence[frozenset[int]]) -> None:
        lines = passage.program.lines
        # A result that nothing reads is there for its warnings, so it has to be computed.
        unread = [each for number in run for each in lines[number].results if each in dying[number]]
        program, names = excerpt(passage.program._replace(kept=passage.program.kept.union(unread)), run)
        kernel = small_kernels.SmallKernel(program, _PATIENCE_IN_LOOPS if self._is_loop else _PATIENCE)
        inputs = [variables[register] for register, name in names.items() if name < 0]
        stored = [register for register, name in names.items() if name in program.kept]
        with self._block(f"if (box := {self._name(kernel.__call__)}(slot, {', '.join(inputs)})) is not None"):
            self._say(f"{_listed([variables[each] for each in stored])} = box; del box")
            dead = [each for number in run for each in dying[number] if names[each] < 0 or each in stored]
            self._delete([variables[each] for each in dead])
        with self._block("else"):
            for number in run:
                self._line(passage, number, variables, dying[number])

    def _line(self, passage: Passage, number: int, variables: dict[int, str], dying: frozenset[int]) -> None:
        line, facts = passage.program.lines[number], passage.facts[number]
        instruction, made = line.instruction, {register: variables[register] for register in line.results}
        reads = {register: variables[register] for register, _ in line.operands}
        seen = reads | {base: made[result] for base, result in zip(line.bases, line.results)}
        specs = [*facts.specs[: len(facts.specs) - len(made)], *[None] * len(line.operands)]
        spare = {each for each in dying.difference(line.bases) if self._private.get(variables[each]) == ""}
        terms = [
            Term(self._views[each, path], (), spec)
            if (each, path) in self._views
            else Term(seen[each], path, spec, passage.numbers.get(each), each in spare)
            for (each, path), spec in zip(line.operands, specs)
        ]
        self._expose(made.values())  # An earlier passage may have used these names.
        result = Term(variables[line.results[-1]], (), facts.specs[-1])
        if instruction.targets and (statement := self.speller.statement(instruction, terms)):
            (base,) = line.bases
            self._take(reads[base], seen[base], base in dying)
            self._say(statement, facts)
            dying -= {base}
        elif not instruction.targets and (statement := self.speller.assignment(instruction, terms, result)):
            self._say(statement, facts)
            if is_fresh(instruction) and result.is_array:
                self._private[result.variable] = ""
            elif not (is_fresh(instruction) or result.is_scalar):
                self._expose(reads.values())
        else:
            call = f"{self._name(run_line)}(slot, {self._name(passage)}, {number}, box, {self._name(dying)})"
            self._boxed(call, reads, [reads[each] for each in dying if each in reads], made)
            dying = dying.intersection(made)
        self._delete([variables[each] for each in dying])

    def _take(self, base: str, result: str, is_spent: bool) -> None:
        """Make `result` an array with the values of `base`, which a write may change."""
        flag = self._private.get(base) if is_spent else None
        self._say(f"{result} = {base}")
        self._delete([base] * is_spent)
        if flag != "":
            check = f"box = [{result}]; del {result}; {result} = slot.writable(box, 0, {is_spent}); del box"
            self._say(f"if not {flag}: {check}" if flag else check)
        self._private[result] = ""


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> CodeType:
    """A loop is recorded anew at each call, and mostly gives the same source."""
    return compile(source, GENERATED, "exec")


class Script:
    def __init__(self, slot: LocalSlot, recording: Recording, carried: int | None) -> None:
        writer = _Writer(slot, recording, carried)
        writer.speller.namespace["sites"] = {number: facts.site for number, facts in writer.facts.items()}
        exec(_compiled("\n".join(writer.source)), writer.speller.namespace)
        self._function, self._facts = writer.speller.namespace.pop("script"), writer.facts

    def __call__(
        self, slot: LocalSlot, inputs: list[Component], turns: Iterable[object] = ()
    ) -> tuple[bool, list[Component]]:
        """Whether a loop's condition was false; and then the carried values, or else the recording's results.

        It empties `inputs`, so that a write can reuse a buffer that nothing else holds.
        """
        try:
            outcome: tuple[bool, list[Component]] = self._function(slot, inputs, turns)
        except BaseException as error:
            inner = error.__traceback__ and error.__traceback__.tb_next
            if inner and inner.tb_lineno in self._facts:
                explain(error, self._facts[inner.tb_lineno])
            raise
        return outcome


_scripts: weakref.WeakKeyDictionary[Recording, dict[tuple[int, bool], Script]] = weakref.WeakKeyDictionary()


def script_for(slot: LocalSlot, recording: Recording, carried: int | None = None) -> Script:
    """For a loop, `carried` counts the inputs that the first results replace after each turn."""
    scripts, key = _scripts.setdefault(recording, {}), (slot.index, isinstance(slot, CpuSlot))
    return scripts.get(key) or scripts.setdefault(key, Script(slot, recording, carried))
