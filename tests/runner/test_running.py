"""The runner against Python itself, and what it redirects."""

import os
import re
import shutil
import subprocess
import sysconfig

import pytest
from support import ROOT

import parallel_device as pdev
from parallel_device._runtime.cores import usable_cores

INSTALLED = os.path.join(sysconfig.get_path("scripts"), "parallel-device")
KIND = "import numpy\nkind = type(numpy.ones(1)).__name__\n"
SURROUNDINGS = """
import atexit, pickle, sys, warnings
class Point: pass
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Point()))).__module__))
print(sys.argv, sys.path[:2], __name__, __file__, __package__, getattr(__spec__, "name", None), sorted(globals()))
warnings.warn("careful")
"""


def outcome(done):
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("target", [["app/my script.py"], ["app"], ["-m", "app"], ["-m", "app.__main__"]], ids=str)
def test_a_program_finds_what_python_gives_it(write, python, command, target):
    write("app/my script.py", SURROUNDINGS)
    write("app/__main__.py", SURROUNDINGS)
    arguments = ["--report", "-m", "--", "a b", "--version"]
    assert outcome(command(*target, *arguments)) == outcome(python(*target, *arguments))


@pytest.mark.parametrize(
    "source",
    [
        "import helper",
        "raise SystemExit('no')",
        "raise SystemExit(7)",
        "x = (",
        "raise KeyboardInterrupt",
        "import numpy.x",
    ],
)
def test_a_program_ends_as_under_python(write, python, command, source):
    write("script.py", source)
    write("helper.py", "def fail(): return 1 / 0\nfail()")
    assert outcome(command("script.py")) == outcome(python("script.py"))


def test_every_form_of_import_is_redirected(write, command):
    write(
        "script.py",
        """
        import numpy.fft, numpy.linalg as la, pickle
        from numpy import *
        from numpy.random import default_rng
        from numpy._core import multiarray
        def later():
            import numpy as np
            return np.zeros(2)
        made = numpy.fft.fftfreq(4), la.inv([[1]]), ones(2), default_rng(0).random(2), later(), multiarray.zeros(2)
        print(*[type(each).__name__ for each in made], type(pickle.loads(pickle.dumps(ones(2)))).__name__)
        """,
    )
    assert command("script.py").stdout == "Array Array Array Array Array ndarray ndarray\n"


def test_an_environment_in_the_folder_keeps_numpy_unless_it_is_named(write, python, command, tmp_path):
    write("project/.venv/lib/site-packages/installed/__init__.py", KIND)
    write("project/own/deep/module.py", KIND)
    write("project-2/sibling.py", KIND)
    write(
        "project/script.py",
        "import installed, sibling, own.deep.module as own\nprint(installed.kind, sibling.kind, own.kind)",
    )
    folders = [tmp_path / "project/.venv/lib/site-packages", tmp_path / "project-2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONDONTWRITEBYTECODE": ""}
    assert command("project/script.py", env=environment).stdout == "ndarray ndarray Array\n"
    assert command("--package", "installed", "project/script.py", env=environment).stdout == "Array ndarray Array\n"
    assert list(tmp_path.rglob("module.*.pyc"))
    assert python("project/script.py", env=environment).stdout == "ndarray ndarray ndarray\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_workers_of_a_pool_are_redirected_and_take_one_core_each(write, command, method):
    write("helper.py", KIND)
    write(
        "script.py",
        """
        import multiprocessing, sys
        import numpy as np
        table = np.arange(4.0)
        def work(number):
            import helper
            return helper.kind, len((table * number).device), float((table * number).sum())
        if __name__ == "__main__":
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                print(pool.map(work, [1, 2]))
        """,
    )
    assert command("script.py", method).stdout == "[('Array', 1, 6.0), ('Array', 1, 12.0)]\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_workers_of_an_executor_divide_the_cores_and_a_lone_process_takes_them_all(write, command, method):
    write(
        "script.py",
        """
        import concurrent.futures, multiprocessing, sys
        import numpy as np
        def show_cores():
            print(len(np.ones(1).device), flush=True)
        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            for workers in (1, 2, 3):
                with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
                    pool.submit(show_cores).result()
            context.Process(target=show_cores).start()
        """,
    )
    shares = [max(usable_cores() // workers, 1) for workers in (1, 2, 3, 1)]
    assert list(map(int, command("script.py", method).stdout.split())) == shares


def test_pytest_runs_under_it(write, command):
    write(
        "test_it.py",
        KIND + "def test_kind():\n    assert kind == 'Array'\n    numpy.testing.assert_equal(numpy.ones(2), 1)",
    )
    assert "1 passed" in command("-m", "pytest", "-q", "-p", "no:cacheprovider").stdout


def test_the_installed_command_takes_devices(write, tmp_path):
    write("script.py", "import numpy\nprint(len(numpy.ones(1).device))")
    assert subprocess.check_output([INSTALLED, "--devices=3", tmp_path / "script.py"]) == b"3\n"
    assert subprocess.check_output([INSTALLED, "--version"], text=True) == f"parallel_device {pdev.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.py", "absent.py"),
        ("--compare", "give a script"),
        ("-m", "name of a module"),
        ("--devices tpu script.py", "PARALLEL_DEVICE must be"),
        ("--package absent script.py", "No package named absent"),
        ("--package numpy script.py", "needs the real NumPy"),
    ],
)
def test_a_bad_command_gets_a_short_message(write, command, arguments, cause):
    write("script.py", "print('ran')")
    status, output, message = outcome(command(*arguments.split()))
    assert (status, output, cause in message, "Traceback" in message) == (2, "", True, False)


@pytest.mark.parametrize(
    ("printed", "verdict"),
    [
        ("sys.stdin.read()", "outputs are the same."),
        ("0.1 + 1e-12 * is_ours", "the same up to rounding"),
        ("0.1 + is_ours", r"DIFFER on 1 line\. The first is line 1:\n.*0\.1.*\n.*1\.1"),
    ],
)
def test_compare_says_whether_the_outputs_agree(write, command, tmp_path, printed, verdict):
    write("script.py", f"import sys\n{KIND}is_ours = kind == 'Array'\nprint({printed})")
    with open(tmp_path / "script.py") as given:
        done = command("--compare", "script.py", stdin=given)
    assert re.search(
        rf"(?s)NumPy +\d\.\d\d s +\d+ MB\nparallel_device.*\d\.\d\dx NumPy's speed.*{verdict}", done.stdout
    )
    assert done.returncode == 0


def test_compare_gives_no_ratio_for_a_run_that_failed(write, command):
    write("script.py", f"{KIND}raise SystemExit(3 * (kind == 'Array'))")
    message = "There is nothing to compare: the exit status was 0 on NumPy, and 3 on parallel_device.\n"
    assert outcome(command("--compare", "script.py")) == (3, message, "")


def test_an_unbuilt_clone_in_the_current_folder_says_so_and_does_not_stop_the_command(write, python, tmp_path):
    write("script.py", "print(1)")
    shutil.copytree(ROOT / "parallel_device", tmp_path / "parallel_device", ignore=shutil.ignore_patterns("core.*"))
    assert "it hides the installed package" in python("-m", "parallel_device").stderr
    assert "outputs are the same" in python(INSTALLED, "--compare", "script.py").stdout


def test_install_redirects_later_imports_of_a_package(write, python):
    for name in ("model/grid.py", "models.py", "early.py"):
        write(name, KIND)
    source = "import early, parallel_device as p; p.install('model', 'early'); import model.grid, models"
    done = python("-c", source + "; print(model.grid.kind, models.kind, early.kind)")
    assert done.stdout == "Array ndarray ndarray\n"
    assert "early has been imported already" in done.stderr
    with pytest.raises(ValueError, match="name that imports it"):
        pdev.install("my-model")


def test_the_extension_redirects_later_cells(python):
    pytest.importorskip("IPython")
    source = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for magic in ("%load_ext parallel_device", "%unload_ext parallel_device"):
    shell.run_cell(magic)
    shell.run_cell({KIND + "print(kind)"!r})
"""
    assert python("-c", source, env=os.environ | {"IPYTHONDIR": "."}).stdout == "Array\nndarray\n"
