"""Finding how long each of the user's lines takes, and how it runs.

A thread of its own samples the stack of the thread that opened the report. Ops that run after their line has returned
are charged to that line: those of a lazy graph by sampling it, and steps by their workers, through a queue.
"""

import dis
import enum
import functools
import inspect
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from .._api.device import opened
from .._dispatch import monitor
from .._native.core import EagerDraw
from .._runtime.call_sites import LIBRARIES, PACKAGE, Site, site_at
from .._runtime.step import Step
from .._tensor.handle import Handle
from .._tensor.plain_tensors import is_split
from .._thresholds import thresholds
from .redirection import MAIN, is_in_packages, is_library

_INTERVAL = 0.01
_SWITCH_INTERVAL = 5e-5
"""With Python's own 5 ms, a sample would wait for the next call that releases the GIL, and blame that call's line."""
_SHORT_OP_SECONDS = 8e-6
"""If ops follow each other more quickly than this, the cost of calling them is most of their time."""
_MOST_INSPECTIONS = 3
"""How often the variables of one line are looked at."""
_PRODUCTS = frozenset("@ dot matmul tensordot linalg solve inv eigh svd qr cholesky lstsq".split())
_COLLECTIVES = frozenset("all_reduce all_gather global_reduce move halo".split())
_POOLS = frozenset({"multiprocessing", "concurrent", "joblib"})
_GATHERS = frozenset({"run_whole", "gather"})
_WAITS = frozenset({"block", "_run_window_here", "components"})
"""Our functions in which the caller waits for steps, runs them, or fetches their results."""


class Cause(enum.Enum):
    """How a line ran."""

    FUSED = "fused"
    DIVIDED = "divided"
    PRODUCT = "divided (BLAS)"
    ONE_CORE = "on one core"
    DRAW = "on one core (random draw)"
    ALIAS = "not fused (shared with NumPy)"
    TOO_SMALL = "too small"
    GATHERED = "gathered"
    WAITING = "waiting for other devices"
    REAL_NUMPY = "outside this library (this file imports the real NumPy)"
    POOL = "outside this library (a pool of workers)"
    HOST_ARRAYS = "outside this library (NumPy's arrays)"
    PYTHON = "outside this library (Python)"
    IMPORT = "outside this library (import)"
    LIBRARY = "outside this library ({})"


class Line:
    """What is known of one line of the user's code."""

    def __init__(self) -> None:
        self.seconds: dict[Cause | None, float] = defaultdict(float)
        """Under `None` is the time of which a sample told nothing but the line."""
        self.libraries: Counter[str] = Counter()
        self.guess: Cause | None = None
        """What its variables suggest."""
        self.inspections = 0
        self.is_lazy = False

    def cause(self) -> Cause:
        """The cause of most of its time."""
        is_vague = self.guess in (None, Cause.ONE_CORE, Cause.TOO_SMALL)
        unknown = Cause.FUSED if self.is_lazy and is_vague else self.guess or Cause.PYTHON
        totals: dict[Cause, float] = defaultdict(float)
        for cause, seconds in self.seconds.items():
            is_aliased = self.guess is Cause.ALIAS and cause in (Cause.FUSED, Cause.DIVIDED)
            totals[unknown if cause is None or is_aliased else cause] += seconds
        return max(totals, key=totals.__getitem__)


@functools.lru_cache(maxsize=256)
def _names_by_line(code: CodeType) -> dict[int | None, list[list[str]]]:
    """The variables that each line reads, each with the attributes that it takes of it. ``@`` counts as one."""
    found: dict[int | None, list[list[str]]] = defaultdict(list)
    for each in dis.get_instructions(code):
        chains = found[each.positions.lineno if each.positions else None]
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and chains:
            chains[-1].append(each.argval)
        elif each.opname.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")):
            chains += [[name] for name in (each.argval if type(each.argval) is tuple else [each.argval])]
        elif each.argrepr in ("@", "@="):
            chains.append(["@"])
    return found


def _values(chains: list[list[str]], frame: FrameType) -> Iterator[object]:
    """What some names stand for, and the first items of lists and dicts. It runs none of the user's code."""
    variables = {**frame.f_globals, **(own := frame.f_locals)}
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(own) is dict and frame.f_trace is None:
        own.clear()  # It is a snapshot, which the frame would keep, and with it arrays that the program has dropped.
    for name, *attributes in chains:
        yield (value := variables.get(name))
        for attribute in attributes:
            yield (value := inspect.getattr_static(value, attribute, None))
        if type(value) in (list, tuple, dict):
            yield from list(value.values() if type(value) is dict else value[:8])[:8]  # type: ignore[index]


def _size_of(tensor: Any) -> int:
    """The elements of a tensor, as far as they are known without a wait or a flush."""
    if is_split(tensor):
        return int(tensor.size)
    shape = tensor._ref.top().finished_shape
    return int(np.prod(shape)) if shape is not None else thresholds.lazy + 1


def _guess(frame: FrameType, own_aliases: int) -> Cause | None:
    """How a line probably runs, from the largest array that it names. The running op may hold an alias of each."""
    chains = _names_by_line(frame.f_code).get(frame.f_lineno, [])
    values = list(_values(chains, frame))
    tensors: list[Any] = [each for each in values if issubclass(type(each), Handle)]
    host = max([each.size for each in values if type(each) is np.ndarray], default=-1)
    ours = max(map(_size_of, tensors), default=-1)
    if any([issubclass(type(each), EagerDraw) for each in values]):
        return Cause.DRAW
    modules = {each.__name__ for each in frame.f_globals.copy().values() if type(each) is ModuleType}
    if host > thresholds.lazy and not tensors and "numpy" in modules and "parallel_device.numpy" not in modules:
        return Cause.REAL_NUMPY
    if max(host, ours) <= thresholds.lazy:
        uses_numpy = any([type(each) is ModuleType and each.__name__.endswith("numpy") for each in values])
        return Cause.TOO_SMALL if max(host, ours) >= 0 else Cause.ONE_CORE if uses_numpy else None
    if host > ours:
        return Cause.HOST_ARRAYS
    large = [each for each in tensors if _size_of(each) > thresholds.lazy]
    if any([not is_split(each) and each._ref.top().leases > own_aliases for each in large]):
        return Cause.ALIAS
    return Cause.ONE_CORE if _PRODUCTS.isdisjoint([name for chain in chains for name in chain]) else Cause.PRODUCT


@functools.lru_cache(maxsize=256)
def _loop_around(code: CodeType, offset: int) -> int:
    """The first line of the innermost loop around an instruction, or else of its function, or else its own."""
    jumps = [each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel]
    starts = [each.argval for each in jumps if each.argval <= offset <= each.offset]
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    return code.co_firstlineno if is_function and not starts else site_at(code, max(starts, default=offset))[1]


def _dispatchers() -> list[Any]:
    return [device._dispatcher for reference in opened.valuerefs() if (device := reference()) is not None]


def _graphs() -> list[Any]:
    return [each.graph for each in _dispatchers()]


def _cause_from_stack(inner: list[FrameType]) -> Cause | None:
    """What the frames that the user's line has called tell, innermost first."""
    files = [each.f_code.co_filename for each in inner]
    if any([file.startswith(PACKAGE) and each.f_code.co_name in _GATHERS for file, each in zip(files, inner)]):
        return Cause.GATHERED
    if any([file.startswith("<frozen importlib") for file in files]):
        return Cause.IMPORT
    if not inner or files[-1].startswith(LIBRARIES):
        return None
    return Cause.POOL if _package_of(inner[-1]) in _POOLS else Cause.LIBRARY


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    """Whether a frame runs the user's code, or a redirected package's. A dataclass's generated code is neither."""
    if (file := frame.f_code.co_filename) == "<string>":
        return frame.f_back is None
    return not is_library(file) or ((module := frame.f_globals.get("__name__")) not in MAIN and is_in_packages(module))


class Sampler:
    """Charges time to lines, from `start` to `stop`."""

    def __init__(self) -> None:
        self.lines: dict[Site, Line] = defaultdict(Line)
        self._target = threading.get_ident()
        self._charges: deque[tuple[Site, Cause, float]] = deque()
        self._waits: dict[Site, float] = defaultdict(float)
        self._began, self._cpu_seconds = time.perf_counter(), time.process_time()
        self._switch_interval = sys.getswitchinterval()
        self._shared_jobs = 0
        self._ops = sum([each.last_id for each in _dispatchers()])
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, name="parallel_device report", daemon=True)

    def start(self) -> None:
        monitor.observers.append(self._note_steps)
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self._thread.start()

    def stop(self) -> None:
        monitor.observers.remove(self._note_steps)
        sys.setswitchinterval(self._switch_interval)
        self._stopping.set()
        self._thread.join()
        self._take_charges()
        # Most of a wait is the time of steps, which have been charged. On a cluster the rest went on messages.
        is_local = all([each.backend.runs_inline for each in _dispatchers()])
        rest = time.perf_counter() - self._began - sum([sum(line.seconds.values()) for line in self.lines.values()])
        for site, seconds in self._waits.items() if rest > 0 and not is_local else ():
            self.lines[site].seconds[Cause.WAITING] += min(seconds, rest * seconds / (sum(self._waits.values()) or 1))

    def _note_steps(self, steps: Sequence[Step], seconds: float) -> None:
        jobs = sum([graph.pool.shared_jobs for graph in _graphs() if graph.pool is not None])
        was_shared, self._shared_jobs = jobs != self._shared_jobs, jobs
        weights = [step.seconds or 1e-6 for step in steps]
        for step, weight in zip(steps, weights):
            cause = Cause.DIVIDED if was_shared or not step.runs_once else Cause.ONE_CORE
            cause = Cause.FUSED if step.fused else Cause.PRODUCT if step.name in _PRODUCTS else cause
            cause = cause if step.size or step.result_types is not None else Cause.TOO_SMALL
            cause = Cause.WAITING if step.name in _COLLECTIVES else cause
            self._charges.append((step.site, cause, seconds * weight / sum(weights)))

    def _take_charges(self) -> None:
        while self._charges:
            site, cause, seconds = self._charges.popleft()
            self.lines[site].seconds[cause] += seconds

    def _sample_until_stopped(self) -> None:
        last = time.perf_counter()
        while not self._stopping.wait(_INTERVAL):
            now = time.perf_counter()
            self._sample(now - last)
            last = now
            self._take_charges()

    def _sample(self, seconds: float) -> None:
        frame: FrameType | None = sys._current_frames().get(self._target)
        inner: list[FrameType] = []
        while frame is not None and not _is_users(frame):
            inner.append(frame)
            frame = frame.f_back
        ops, self._ops = -self._ops, sum([each.last_id for each in _dispatchers()])
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()  # Other processes may take our core.
        is_busy_loop = (ops + self._ops) * _SHORT_OP_SECONDS > min(seconds, self._cpu_seconds - before)
        if self._charge_graphs(seconds):
            seconds = 0
        if frame is None:
            return
        site, cause = site_at(frame.f_code, frame.f_lasti), _cause_from_stack(inner)
        is_waiting = any(
            [each.f_code.co_name in _WAITS and each.f_code.co_filename.startswith(PACKAGE) for each in inner]
        )
        if is_waiting and cause is not Cause.GATHERED:
            self._waits[site] += seconds
            return
        if cause is None and is_busy_loop and seconds and not self.lines[site].is_lazy:
            # The remedy is for the loop, and not for any one of its lines.
            site, cause = (site[0], _loop_around(frame.f_code, frame.f_lasti)), Cause.TOO_SMALL
        line = self.lines[site]
        if cause is None and line.inspections < _MOST_INSPECTIONS:
            self._inspect(line, frame, inner)
        if cause is Cause.LIBRARY:
            line.libraries[_package_of(inner[-1])] += 1
        elif cause is None and any([graph.pool is not None and graph.pool.is_busy for graph in _graphs()]):
            cause = Cause.PRODUCT if line.guess is Cause.PRODUCT else Cause.DIVIDED
        line.seconds[cause] += seconds

    def _inspect(self, line: Line, frame: FrameType, inner: list[FrameType]) -> None:
        """Guess a line's cause from its variables."""
        guess = _guess(frame, sum([each.f_code.co_name == "call_numpy" for each in inner]))
        if guess is Cause.ALIAS and sys._current_frames().get(self._target) is not [*inner, frame][0]:
            return  # The thread has moved on, so the alias may be that of its next op.
        line.inspections += 1
        if guess is not Cause.ALIAS or line.guess is None:  # An alias that was seen only once was not the cause.
            line.guess = guess or line.guess

    def _charge_graphs(self, seconds: float) -> bool:
        """Note the lines whose ops are in a lazy graph. If one is being computed, charge them and return True."""
        for graph in _graphs():
            is_running, cause, places = (
                graph.is_running,
                Cause.FUSED if graph.ops > 1 else Cause.DIVIDED,
                graph.places(),
            )
            for place, count in Counter(places).items():
                line = self.lines[site_at(*place)]
                line.is_lazy |= cause is Cause.FUSED
                line.seconds[cause] += is_running * seconds * count / len(places)
            if is_running and places:
                return True
        return False
