"""A program imports what it uses, when it uses it. Each case runs in a new interpreter."""

import ast
import os
import textwrap

import pytest
from support import ROOT, run_python

import parallel_device as pdev
from parallel_device._runtime import imports

PRELUDE = "import sys, numpy, parallel_device as pdev, parallel_device.numpy as np\n"
UNUSED = """optree threadpoolctl numpy.fft numpy.random numpy.typing json tempfile pathlib importlib.metadata llvmlite
    ._compiler.kernel ._compiler.passes ._compiler.codegen ._executor.execute ._parallel ._collectives ._tracing
    ._autodiff ._checkpoint ._dispatch.queues ._api.queues ._tensor.apply ._numpy.random"""


def output_of(source, prelude=PRELUDE):
    result = run_python("-W", "error", "-c", prelude + textwrap.dedent(source))
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_a_small_script_imports_little():
    script = """
        x = np.linspace(0, 1, 8)
        x[1:3] = np.zeros(2)
        x += np.exp(x[::-1]) * 2
        str(x), x.reshape(2, 4).T @ np.ones(2), float((np.ones(2**16) + 1)[5]), (np.ones(8) + 1).sum()
        pdev.default_device().close()
        print(*set(sys.modules) - before)
    """
    loaded = output_of(script, "import sys, numpy; before = set(sys.modules)\n" + PRELUDE).split()
    assert not {name.removeprefix("parallel_device") for name in loaded} & set(UNUSED.split())


def test_a_large_formula_needs_neither_pytrees_nor_the_compiler():
    script = """
        x = np.ones((2000, 1000))
        print(float((np.exp(x - x.mean(0)) * 2).sum()), {"optree", "llvmlite"} & set(sys.modules))
    """
    assert output_of(script) == "4000000.0 set()\n"


def test_the_hooks_of_the_core_are_set_at_import():
    script = """
        from parallel_device._native.core import hooks
        print(*[name for name in dir(hooks) if name[0] != "_" and getattr(hooks, name) is None])
    """
    assert output_of(script) == "default_device packages_of_host_draws\n"
    # Only the one import makes Arrays.
    assert output_of(script, "") == "call_on_arrays default_device packages_of_host_draws place\n"


def test_importing_starts_no_thread():
    assert output_of("import threading; from parallel_device import *; print(threading.active_count())") == "1\n"


@pytest.mark.parametrize("names", pdev._ON_FIRST_USE.values())
def test_public_names_can_come_first(names):
    output_of(f"assert set(pdev.__all__) <= set(dir(pdev)); from parallel_device import {', '.join(names.split())}")


def test_every_public_name_exists_and_no_other():
    assert all(getattr(pdev, name).__name__ == name for name in pdev.__all__)
    with pytest.raises(AttributeError, match="has no attribute 'all'"):
        _ = pdev.all


def test_what_is_imported_on_use_exists_and_is_what_type_checkers_see():
    for path in (ROOT / "parallel_device").rglob("*.py"):
        for block in ast.parse(path.read_text()).body:
            if type(block) is ast.If and "import_on_use" in ast.unparse(block):
                declared = {
                    ("." * getattr(node, "level", 0) + (getattr(node, "module", None) or ""), alias.name)
                    for node in block.body
                    for alias in node.names
                }
                for call in block.orelse:
                    module, names = map(ast.literal_eval, call.value.args[1:])
                    assert {(module, name) for name in names.split()} <= declared, path
                    namespace = {"__package__": ".".join(path.relative_to(ROOT).parts[:-1])}
                    assert all(imports._import_name(namespace, module, name) is not None for name in names.split())


def test_what_is_imported_on_use_is_not_compared_indexed_or_subclassed():
    for path in (ROOT / "parallel_device").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        calls = [node for node in nodes if type(node) is ast.Call and ast.unparse(node.func) == "import_on_use"]
        names = {name for call in calls for name in call.args[2].value.split()}
        unsafe = ast.Compare | ast.Subscript | ast.ClassDef | ast.Dict | ast.Set | ast.ExceptHandler
        operands = [child for node in nodes if isinstance(node, unsafe) for child in ast.iter_child_nodes(node)]
        assert not names & {each.id for each in operands if type(each) is ast.Name}, path


FEATURES = {
    "large op": "(np.ones(2**23) * 2 + 1).sum() == 3 * 2**23",
    "thread pool": "np.sort(np.arange(10**5)[::-1])[0] == 0",
    "fft": "np.fft.rfft(np.ones(8))[0] == 8",
    "sharded fft": "numpy.fft.rfft(dev.shard(numpy.ones((2, 2**18)))).shape == (1, 2**17 + 1)",
    "frequencies": "dev.numpy.fft.fftfreq(dev.device_ids + 2, dtype='f').shapes == ((2,), (3,))",
    "linalg": "np.linalg.svd(np.eye(3)).S[0] == 1",
    "random": "np.random.default_rng(0).random(3)[0] == numpy.random.default_rng(0).random()",
    "device's generator": "dev.default_rng(0).random(3).shape == (3,)",
    "namespace": "dev.numpy.__array_namespace_info__().devices() == [dev]",
    "flat": "np.ones((2, 2)).flat[3] == 1",
    "mask": "np.ones(2**20)[np.ones(2**20, bool)].size == 2**20",
    "index trick": "np.r_[np.ones(2), 3][2] == 3",
    "function on devices": "dev.unpack(dev.run(pdev.device_index)) == [0, 1]",
    "collective": "pdev.all_reduce(dev.device_ids) == 1",
    "queue": "(q := dev.queue('q')).put(dev.device_ids) is None and dev.unpack(q.get()) == [0, 1]",
    "prefetch": "len(list(dev.prefetch([numpy.ones(4)]))) == 1",
    "gradient": "pdev.value_and_grad(lambda x: (x * x).sum())(np.ones(2))[1][0] == 2",
    "tracing": "pdev.function(lambda x: x + 1)(np.ones(2))[0] == 2",
    "variable": "pdev.Variable(np.ones(2)).shape == (2,)",
    "checkpoint": "pdev.save(path, {'x': np.ones(2)}) or os.path.exists(path)",
    "profile": "(block := dev.profile(path)).__enter__() or block.__exit__(None, None, None) or os.path.getsize(path)",
    "pickle": "(pickle := __import__('pickle')).loads(pickle.dumps(np.float32)) is numpy.float32",
    "nesting": "len(pdev.ParallelDevice([dev]).run(lambda: 1).shapes) == 1",
}


@pytest.mark.parametrize("check", FEATURES.values(), ids=FEATURES)
def test_a_feature_can_come_first(check, tmp_path):
    output_of(f"import os; path = {str(tmp_path / 'file')!r}; dev = pdev.ParallelDevice(2); assert {check}")


def test_threads_can_be_first_together():
    checks = [check for check in FEATURES.values() if "path" not in check]
    output_of(f"""
        import threading
        checks = {checks!r}
        start = threading.Barrier(len(checks))
        def run(check):
            with pdev.ParallelDevice(2) as dev:
                start.wait()
                assert eval(check, globals() | {{"dev": dev}})
        threads = [threading.Thread(target=run, args=[check]) for check in checks]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """)


def test_an_exit_handler_can_be_first():
    assert output_of(f"import atexit; np.ones(1); atexit.register(lambda: print({FEATURES['large op']}))") == "True\n"


@pytest.mark.parametrize("work", ["", "y = np.ones(2**16) + 1", "y = np.sort(dev.shard(numpy.ones(2**22)) + 1)"])
def test_closing_imports_nothing(work):
    output_of(f"""
        pdev.set_default_device(dev := pdev.ParallelDevice(2))
        {work}
        sys.meta_path.clear()
        dev.close()
    """)


DURING_AN_IMPORT = """
class Hook:
    def find_spec(self, name, *_):
        if name == "parallel_device._tracing.capture":
            sys.meta_path.remove(self)
            during()
sys.meta_path.insert(0, Hook())
"""


def test_ctrl_c_waits_for_an_import():
    script = """
        import signal
        during = lambda: signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            pdev.function
        except KeyboardInterrupt:
            print("parallel_device._tracing.function" in sys.modules)
    """
    assert output_of(script, PRELUDE + DURING_AN_IMPORT) == "True\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork.")
def test_a_fork_waits_for_an_import():
    script = f"""
        import os, signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        importing, forking = threading.Event(), threading.Event()
        during = lambda: (importing.set(), forking.wait())
        os.register_at_fork(before=forking.set)
        threading.Thread(target=lambda: pdev.function).start()
        importing.wait()
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(0 if {FEATURES["tracing"]} else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert output_of(script, PRELUDE + DURING_AN_IMPORT) == "0\n"


@pytest.mark.parametrize("first", ["", "import numpy.random\n"])
@pytest.mark.parametrize("shuffle", ["numpy.random.shuffle", "numpy.random.default_rng().shuffle"])
def test_numpys_shuffle_is_guarded_whenever_it_is_imported(first, shuffle):
    script = f"""
        x = np.ones((3, 2))
        try:
            {shuffle}(x)
        except TypeError as error:
            print(error)
        assert type(numpy.random.__loader__) is type(numpy.__loader__)
    """
    assert "would lose rows" in output_of(script, first + PRELUDE)
