"""The command line: it runs a script as Python would, with ``numpy`` redirected."""

import argparse
import builtins
import contextlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import zipfile
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from .._api.default import VARIABLE, default_device
from .._runtime.imports import import_on_use, load
from .redirection import MAIN, check_package, redirect

if TYPE_CHECKING:
    from .comparison import compare
    from .reporting import report
    from .self_check import check_install
else:
    import_on_use(globals(), ".comparison", "compare")
    import_on_use(globals(), ".reporting", "report")
    import_on_use(globals(), ".self_check", "check_install")

_DESCRIPTION = """Run a NumPy script on every core, unedited. In the script, and in the modules and packages in its
folder, numpy means parallel_device.numpy. With no script, check the install."""


def _parser() -> argparse.ArgumentParser:
    usage = "%(prog)s [OPTIONS] [script.py | -m module] [ARGS]"
    parser = argparse.ArgumentParser("parallel-device", usage, _DESCRIPTION, allow_abbrev=False)
    add = parser.add_argument
    add("--compare", action="store_true", help="run it on NumPy too, and compare the times, memory and outputs")
    add("--report", action="store_true", help="at exit, show the slowest lines and what would make them faster")
    add("--package", action="append", default=[], metavar="NAME", help="redirect an installed package too; may repeat")
    add(
        "--devices",
        metavar="SPEC",
        help="a number of cores, names such as cuda:0,cuda:1, or a Dask scheduler's address",
    )
    add("--version", action="version", version=f"parallel_device {load('parallel_device').__version__}")
    add("-m", nargs=argparse.REMAINDER, dest="module", help="run a module, with the arguments after it")
    add("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _hide_own_frames() -> None:
    """Have the exception that is about to end the process shown from the script's first frame."""
    show = sys.excepthook

    def show_from_script(kind: Any, error: BaseException, entry: TracebackType | None) -> None:
        last = None
        while entry is not None:
            last = entry if entry.tb_frame.f_globals is globals() else last
            entry = entry.tb_next
        error.__traceback__ = None if last is None else last.tb_next
        show(kind, error, error.__traceback__)

    sys.excepthook = show_from_script


def _run(target: str, arguments: list[str], is_module: bool) -> None:
    is_archive = not is_module and (os.path.isdir(target) or zipfile.is_zipfile(target))
    path = os.path.abspath(target)
    folder = os.getcwd() if is_module else path if is_archive else os.path.dirname(os.path.realpath(target))
    sys.path[: not sys.flags.safe_path] = [folder] * (is_archive or not sys.flags.safe_path)
    sys.argv[:] = ["-m" if is_module else target, *arguments]
    redirect(MAIN, [folder])
    script = sys.modules["__main__"] = ModuleType("__main__")
    vars(script).update({"__annotations__": {}} if sys.version_info < (3, 14) else {}, __builtins__=builtins)
    if is_module or is_archive:
        runpy._run_module_as_main(target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(script).update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(script))


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Exit with a short message if the options cannot work."""
    if options.module == []:
        parser.error("-m needs the name of a module")
    if not (options.module or options.script) and (options.compare or options.report or options.package):
        parser.error("give a script to run, or -m and a module")
    if not options.module and options.script and not os.path.exists(options.script[0]):
        parser.exit(2, f"{parser.prog}: can't open file {options.script[0]!r}: there is no such file\n")
    try:
        for name in map(check_package, options.package):
            if not os.path.exists(top := name.partition(".")[0]) and importlib.util.find_spec(top) is None:
                raise ValueError(f"No package named {top} is installed.")
        if options.devices is not None:
            os.environ[VARIABLE] = options.devices
            if not options.compare:
                default_device()
    except (ValueError, ImportError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    _check(parser, options)
    command = ["-m", *options.module, *options.script] if options.module else options.script
    if not command:
        return check_install()
    if options.compare:
        return compare(command, [f"--package={name}" for name in options.package] + ["--report"] * options.report)
    redirect(options.package)
    target, *arguments = command[bool(options.module) :]
    try:
        with report() if options.report else contextlib.nullcontext():
            _run(target, arguments, bool(options.module))
    except BaseException:
        _hide_own_frames()
        raise
    return 0
