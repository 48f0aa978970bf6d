"""Every function and ufunc that NumPy lets an array override, and every member of ndarray, each with its calls."""

import functools
import importlib
import io
import pickle

import numpy as np
import numpy_calls as table
from numpy.testing import overrides

for _module in table.FUNCTIONS:  # NumPy lists only the functions of the modules that have been imported.
    importlib.import_module(_module)

SUBJECTS = {f"ufunc.{ufunc.__name__}": ufunc for ufunc in overrides.get_overridable_numpy_ufuncs()}
SUBJECTS |= {f"ndarray.{name}": None for name in dir(np.ndarray) if name[0] != "_" and hasattr(np.eye(2), name)}
for _function in overrides.get_overridable_numpy_array_functions():
    if _function.__module__.startswith("numpy"):
        # Those that take like= are listed by their dispatchers, which cannot be called directly.
        _public = getattr(importlib.import_module(_function.__module__), _function.__name__, _function)
        SUBJECTS[f"{_function.__module__}.{_function.__name__}"] = _public


def ufunc_calls(ufunc):
    """Calls of a numeric ufunc and of its methods."""
    if ufunc.signature or not ufunc.types:
        return []
    inputs = [loop.split("->")[0] for loop in ufunc.types]
    first, second = ("a", "b") if "d" * ufunc.nin in inputs else ("a", "i") if "dl" in inputs else ("i", "k")
    arguments = ", ".join([first, second][: ufunc.nin])
    calls = [f"f({arguments})", f"f({', '.join(['k', 'u'][: ufunc.nin])})"]
    if ufunc.nout > 1:
        return [*calls, f"f({arguments}, out=(None, n))"]
    calls += [f"f({arguments}, n)", f"f({arguments}, out=n, where=m)"]
    if ufunc.nin == 1:
        return [*calls, "f(k[0])", f"f.at({first}, (..., k))"]
    calls += [f"f({first}, 2)", "f(k[0], k[1])", f"f.outer({first}, k)", f"f.at({first}, (..., k), 2)"]
    if "dd->d" in ufunc.types or "ll->l" in ufunc.types:
        calls += [f"f.reduce({first}, 1)", f"f.accumulate({first})", f"f.reduceat({first}, [0, 2], 1)"]
    return calls


def _calls(prefix, text, form):
    return {f"{prefix}.{name}": [form(name, each) for each in calls] for name, calls in table.parse(text).items()}


def _call_of(name, arguments):
    return f"f({arguments})"


def _member(name, source):
    return source.replace("@", name)


PER_DEVICE = _calls("ndarray", table.MEMBERS, _member) | _calls("ufunc", table.UFUNCS, _call_of)
for _module, _text in table.FUNCTIONS.items():
    PER_DEVICE |= _calls(_module, _text, _call_of)
for _name, _subject in SUBJECTS.items():
    if isinstance(_subject, np.ufunc) and _name not in PER_DEVICE and (_found := ufunc_calls(_subject)):
        PER_DEVICE[_name] = _found
REPLICATED = _calls("numpy", table.ON_REPLICATED, _member) | _calls("ndarray", table.MEMBERS_ON_REPLICATED, _member)
COMPARED = (PER_DEVICE.keys() | REPLICATED.keys()) & SUBJECTS.keys()


@functools.cache
def operands(seed, rows):
    return table.operands(seed, rows)


@functools.cache
def compiled(source):
    try:
        return compile(source, source, "eval")
    except SyntaxError:
        return compile(source, source, "exec")


def written(save, *args, read=io.BytesIO.getvalue):
    save(buffer := io.BytesIO(), *args)
    buffer.seek(0)
    return read(buffer)


def evaluate(source, names):
    return eval(compiled(source), {"np": np, "pickle": pickle, "written": written, **names})


def leaves(result):
    return [leaf for part in result for leaf in leaves(part)] if isinstance(result, tuple | list) else [result]
