"""Imports point down only, and the optional ones happen on use."""

import ast
from collections import Counter

import pytest
from support import ROOT, run_script

PACKAGE = ROOT / "parallel_device"
LAYERS = """_status _native _thresholds _ir _runtime _ops _parallel _compiler _executor _collectives _dispatch _backends
    _tensor _numpy _api _sharding _autodiff _checkpoint _tracing _runner""".split()
ALSO_ALLOWED = {"_numpy": {"_api", "_sharding"}, "_api": {"_sharding"}}
"""A device has a namespace, and the one import has a default device. Both hand split arrays to their rules."""


def imports_of(path):
    """The dotted name of everything that a module imports when it runs, at once or on first use."""
    parents = path.relative_to(ROOT).parts[:-1]
    tree = ast.parse(path.read_text())
    tree.body = [
        node for node in tree.body if not (type(node) is ast.If and ast.unparse(node.test) == "TYPE_CHECKING")
    ] + [
        ast.parse(f"from {module} import {name}" if module else f"import {name}")
        for node in ast.walk(tree)
        if type(node) is ast.Call and ast.unparse(node.func) == "import_on_use"
        for module, names in [map(ast.literal_eval, node.args[1:])]
        for name in names.split()
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = [*(parents[: len(parents) - node.level + 1] if node.level else ()), *filter(None, [node.module])]
            yield from (".".join([*prefix, alias.name]) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_itself_and_those_below(layer):
    files = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    used = {name.split(".")[1] for path in files for name in imports_of(path) if name.startswith("parallel_device.")}
    assert files
    assert used <= {*LAYERS[: LAYERS.index(layer) + 1], *ALSO_ALLOWED.get(layer, ())}


def test_every_private_module_is_in_a_layer():
    assert {path.stem for path in PACKAGE.glob("_[a-z]*")} == set(LAYERS)


def test_only_the_back_ends_know_their_kinds():
    kinds = ("cpu", "cuda", "nested", "dask", "local", "slot")
    files = [path for path in PACKAGE.glob("_*/*.py") if path.parent.name != "_backends"]
    prefixes = tuple(f"parallel_device._backends.{kind}." for kind in kinds)
    assert not [(path, name) for path in files for name in imports_of(path) if name.startswith(prefixes)]


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert max(counts.values()) <= 20, counts.most_common(1)


def test_no_two_classes_share_a_name():
    nodes = [node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_importing_and_computing_load_no_extra():
    result = run_script("""
        import sys
        import parallel_device.dask, parallel_device.extend
        with pdev.ParallelDevice(2) as dev:
            (dev.shard(np.ones(2**18)) * 2 + 1).wait()
        print(sorted({"llvmlite", "distributed", "safetensors", "fsspec", "cupy", "trio"} & set(sys.modules)))
    """)
    assert result.stdout == "[]\n", result.stderr


@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("distributed", "parallel_device.dask.devices(None)", "dask"),
        ("fsspec", "pdev.save('memory://unused', {})", "io"),
    ],
)
def test_a_missing_extra_is_named(module, call, extra):
    result = run_script(f"import sys, parallel_device.dask; sys.modules[{module!r}] = None; {call}")
    assert f"parallel-device[{extra}]" in result.stderr
