"""Random programs, compiled at first sight, against NumPy: bits, layouts, warnings and errors.

SOAK_PROGRAMS=5000 runs that many, and SOAK_PROGRAMS=5000:70000 starts at seed 70000.
"""

import os
import random
import re

import numpy as np
import pytest
from paths import forced, open_with_threads, patient_window
from random_programs import Oracle, listening, namespace, random_program, variables

import parallel_device as pdev

COUNT, _, FIRST = os.environ.get("SOAK_PROGRAMS", "80").partition(":")
SEEDS = range(int(FIRST or 0), int(FIRST or 0) + int(COUNT))
BATCH = 40
SETUPS = [  # The path, the devices, and whether the arrays are sharded.
    ("compiled", 2, False),
    ("compiled", 2, True),
    ("compiled", 3, False),
    ("lazy", 2, False),
    ("compiled", 1, False),
    ("compiled", 3, True),
    ("fused", 2, False),
]
REPORT = '''Seed {seed}: {error}
To run it again, with PYTHONPATH=tests:tests/compiler:

from test_differential import check
check("""
{source}
""", *{setup})
'''


def assert_same_bits(name, got, wanted):
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{name} has another dtype or shape than NumPy's"
    for a, b in ((got.real, wanted.real), (got.imag, wanted.imag)):
        is_same = (a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)
        assert is_same.all(), f"{name} has {a[~is_same][:3]!r} where NumPy has {b[~is_same][:3]!r}"


def layout(array):
    """The strides that make a difference."""
    return [stride for stride, length in zip(array.strides, array.shape) if length > 1]


def run_numpy(lines, count):
    """The oracle after `lines`, and the names that a failing line leaves without a value."""
    oracle = Oracle(count)
    for line in lines:
        oracle.run(line)
        if oracle.errors:
            statement = line.partition("): ")[2]
            target = re.search(r"out=(v\d+)", statement) or re.search(r"(v\d+)", statement)
            return oracle, {
                name
                for names in oracle.devices
                for name, value in variables(names).items()
                if name == target[1] or np.may_share_memory(owner(value), owner(names.get(target[1])))
            }
    return oracle, set()


def owner(array):
    """The array whose memory a view shows."""
    return array if getattr(array, "base", None) is None else owner(array.base)


def run_ours(lines, dev):
    """The names that `lines` leave, what they read on the way, and the message of their error, if any."""
    reads, messages = [], set()
    names = namespace(
        whole=dev.replicate,
        sharded=lambda *arrays: dev.pack(arrays),
        read=lambda tensor: reads.append(dev.unpack(tensor)),
        halo=lambda tensor, width, mode: pdev.halo(tensor, width, mode=mode),
    )
    try:
        exec("\n".join(lines), names)
        dev.wait()
    except FloatingPointError as error:
        messages.add(str(error))
        dev.wait_status()
    return variables(names), reads, messages


def check(source, path, count, is_sharded):
    """Compare one program with NumPy. Gives the device's counters."""
    lines, heard, heard_late = source.strip().splitlines(), set(), set()
    oracle, spoiled = run_numpy(lines, count if is_sharded else 1)
    with forced(path), patient_window(), open_with_threads(count) as dev:
        with listening(heard):
            tensors, reads, errors = run_ours(lines, dev)
        assert errors <= oracle.errors and bool(errors) == bool(oracle.errors), f"{errors=}, NumPy's {oracle.errors}"
        # A device that fails may cancel the others before they warn.
        is_alike = heard <= oracle.heard if errors and is_sharded else heard == oracle.heard
        assert is_alike, f"{heard=}, NumPy's {oracle.heard}"
        names = sorted(variables(oracle.devices[0]).keys() - spoiled)
        random.Random(source).shuffle(names)  # A result that was not stored may be read before those it came from.
        with listening(heard_late):
            results = {name: dev.unpack(tensors[name]) for name in names}
        assert not heard_late, f"reading gave {heard_late}"
        stats = dev.stats()
    for index, (expected, expected_reads) in enumerate(zip(oracle.devices, oracle.reads)):
        for got, wanted in zip(reads, expected_reads, strict=True):
            assert_same_bits("a read", got[index], wanted)
        for name in variables(expected).keys() & results.keys():
            got, wanted = results[name][index], expected[name]
            assert_same_bits(name, got, wanted)
            assert layout(got) == layout(wanted), f"{name} has strides {got.strides}, NumPy's {wanted.strides}"
    return stats


def shrunk(source, setup):
    """The program without the lines that its failure can do without."""
    lines = source.splitlines()
    for number in reversed(range(len(lines))):
        fewer = lines[:number] + lines[number + 1 :]
        try:
            check("\n".join(fewer), *setup)
        except AssertionError:
            lines = fewer
        except Exception:  # A later line needs this one.
            continue
    return "\n".join(lines)


def check_seed(seed, is_long=False):
    setup = _, count, is_sharded = SETUPS[seed % len(SETUPS)]
    source = random_program(seed, count if is_sharded else 0, is_long)
    try:
        return check(source, *setup)
    except Exception as error:
        source = shrunk(source, setup) if isinstance(error, AssertionError) else source
        raise AssertionError(REPORT.format(seed=seed, error=repr(error), source=source, setup=setup)) from error


@pytest.mark.parametrize("start", range(0, len(SEEDS), BATCH))
def test_random_programs_agree_with_numpy(start):
    pytest.importorskip("llvmlite")
    stats = [check_seed(seed) for seed in SEEDS[start : start + BATCH]]
    if "SOAK_PROGRAMS" not in os.environ:  # Among thousands of programs, some batch would fall short by chance.
        # An op counts as fused only if its kernel stood. Replays would pass with any compiler.
        assert sum(each["ops_fused"] > 0 and each["kernels_compiled"] > 0 for each in stats) >= len(stats) / 3


@pytest.mark.parametrize("seed", SEEDS[::20])
def test_long_programs_that_mix_reductions_index_maps_and_writes_agree_with_numpy(seed):
    pytest.importorskip("llvmlite")
    check_seed(seed, is_long=True)


@pytest.mark.parametrize("mode", ["warn", "raise"])
def test_a_fault_between_scalars_is_reported(mode):
    source = f"v1 = whole(np.zeros(300))\nv2 = v1.sum()\nwith np.errstate(all={mode!r}): v3 = v2 / v2"
    check(source, "fused", 2, False)


@pytest.mark.parametrize("write", ["v2 -= 1e300", "v2[1:] += 10**60", "np.maximum(v2, 1e300, out=v2)"])
@pytest.mark.parametrize("mode", ["warn", "raise"])
@pytest.mark.parametrize("path", ["fused", "compiled", "lazy"])
def test_a_write_in_place_blames_the_cast_of_a_number_that_is_too_large(write, mode, path):
    source = f"v1 = whole(data(0, (60, 7), 'float32'))\nv2 = v1.sum(-1)\nwith np.errstate(all={mode!r}): {write}"
    check(source, path, 2, False)


def test_some_programs_warn_and_some_fail():
    oracles = [run_numpy(random_program(seed).splitlines(), 1)[0] for seed in range(80)]
    assert sum(bool(oracle.errors) for oracle in oracles) >= 3
    assert sum(bool(oracle.heard) for oracle in oracles) >= 3


def test_a_seed_always_gives_the_same_program():
    assert random_program(1, 2) == random_program(1, 2) != random_program(2, 2)


@pytest.mark.parametrize("wrong", [np.array([-0.0, 1]), np.array([0, np.nan]), np.array([0, 1], "float32")])
def test_the_comparison_sees_small_differences(wrong):
    with pytest.raises(AssertionError):
        assert_same_bits("v1", wrong, np.array([0.0, 1]))
