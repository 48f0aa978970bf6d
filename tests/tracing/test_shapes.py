"""All of NumPy can be traced, and only shapes that depend on data are refused."""

import warnings

import numpy as np
import pytest
from ops.test_numpy_coverage import PER_DEVICE, SUBJECTS, assert_same, compiled, evaluate, leaves, operands
from support import assert_components

import parallel_device as pdev

DATA = np.arange(1.0, 9.0)
# They answer on the host, set an argument's shape, or give a view or a copy as the data decides.
REFUSED = {"may_share_memory", "shares_memory", "shape", "dtype", "trim_zeros", "real_if_close"}
DEPEND_ON_DATA = """
argwhere bincount compress delete extract flatnonzero ix_ nonzero repeat where polydiv polymul eig eigvals lstsq roots
intersect1d setdiff1d setxor1d union1d unique unique_all unique_counts unique_inverse unique_values
"""


def replayed(dev, name, source, asks_shapes):
    def call(tensors):
        result = evaluate(source, tensors | {"f": SUBJECTS[name]})
        return result, [each.shapes for each in leaves(result) if asks_shapes and isinstance(each, pdev.ParallelTensor)]

    traced = pdev.function(call)
    for seeds in ((0, 1), (2, 3)):
        pools = [operands(seed, 4) for seed in seeds]
        used = [key for key in ("a", *compiled(source).co_names) if key in pools[0]]
        hosts = [{key: pool[key].copy() for key in used} for pool in pools]
        tensors = dev.pack(hosts)
        assert_same(dev, traced(tensors)[0], [evaluate(source, host | {"f": SUBJECTS[name]}) for host in hosts])
        for key in used:
            assert_same(dev, tensors[key], [host[key] for host in hosts])


def test_every_call_in_the_table_is_replayed(dev):
    """Ufuncs are all traced in one way, so a few will do."""
    names = sorted(PER_DEVICE.keys() & SUBJECTS.keys())
    names = [name for name in names if "ufunc" not in name] + [name for name in names if "ufunc" in name][::20]
    with warnings.catch_warnings(action="ignore"):
        for name, source in [(each, source) for each in names for source in PER_DEVICE[each]]:
            if (last := name.split(".")[-1]) not in REFUSED:
                depends = last in DEPEND_ON_DATA.split() or "scimath" in name or "strings" in name
                try:
                    replayed(dev, name, source, not depends)
                except Exception as error:
                    error.add_note(f"{name}: {source}")
                    raise


@pytest.mark.parametrize(
    "call", [np.unique, np.flatnonzero, np.emath.sqrt, lambda x: np.repeat(x, x.astype(int)), lambda x: x[x > 0] * 2]
)
def test_a_shape_or_dtype_that_depends_on_data_is_refused(dev, call):
    with pytest.raises(pdev.TracingError, match="only its value tells"):
        pdev.function(lambda x: call(x).shape)(dev.replicate(DATA))


def test_a_replay_checks_what_a_trial_found(dev):
    shares = pdev.function(lambda x: (counts := np.bincount(x, minlength=9)) / len(counts))
    assert shares(dev.replicate([0, 8])).tolist() == [1 / 9, *[0] * 7, 1 / 9]
    with pytest.raises(pdev.TracingError, match=r"bincount was recorded with shape \(9,\).*gives \(10,\)"):
        shares(dev.replicate([0, 9])).wait()


square = pdev.op(lambda x: x * x)


@pdev.custom_gradient
def differentiable_square(x):
    return square(x), lambda upstream: upstream * 2 * x


def gradient(loss):
    return lambda x: pdev.value_and_grad(loss)(x)[1]


def written(make):
    def program(x):
        y = make(x)
        y[0] = 1
        y += 2
        y.reshape(-1, 1)[1] = 5
        return y

    return program


def shape_in_a_loop(x):
    y = np.kron(x, x)
    return pdev.while_loop(lambda _: True, lambda x: x + y[: y.shape[0] // x.shape[0]], x, max_iterations=2)


def rows_by_a_tensor(x):
    matrix, index = x.reshape(2, -1) * 1, x.argmax() % 2
    row = matrix[index]
    tail, chosen = row[1:], matrix[index, [1, 0]]
    matrix += 1
    doubled = row * 2
    tail *= 3
    chosen += 1
    matrix[1 - index] += doubled
    matrix[index][0] = 9
    return matrix + row + chosen.sum()


PROGRAMS = {
    "write": written(lambda x: np.convolve(x, x)),
    "write an op's result": written(square),
    "gradient of an op": gradient(lambda x: pdev.all_reduce((differentiable_square(x) * x).mean())),
    "through a collective": lambda x: x * len(pdev.all_gather(np.kron(x, x))),
    "host indices": lambda x: x * np.delete(x, np.array([0, 2])).shape[0],
    "in a loop": shape_in_a_loop,
    "rows by a tensor": rows_by_a_tensor,
    "gradient of rows by a tensor": gradient(lambda x: pdev.all_reduce((rows_by_a_tensor(x) ** 2).sum())),
    "mask": lambda x: pdev.all_gather(x[x > 2]),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize("place", ["replicate", "shard"])
def test_agrees_with_the_plain_call(dev, program, place):
    traced = pdev.function(program)
    for data in (DATA, DATA[::-1] * 2):
        x = getattr(dev, place)(data)
        assert_components(traced(x), *dev.unpack(program(x)))
