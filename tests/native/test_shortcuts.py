"""The core's own reductions, selections, rolls and row loops, against NumPy."""

import itertools
import math

import pytest
from array_programs import check_program
from paths import patient_window

import parallel_device.numpy as np
from parallel_device._dispatch.cost_model import CostModel

SHAPES = [(7,), (1, 9), (40, 3), (5, 129), (3, 4, 5), (300, 301), (70, 600, 2), (2, 70001), (150_003,)]


def start(shape, dtype):
    return [f"v{number} = np.array(data({number}, {shape}, '{dtype}'))" for number in range(2)]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bool"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_reductions(graph, shape, dtype):
    axes = [None, -1, *range(len(shape)), (0, -1), (0, 1), (), 5]
    calls = itertools.product(["sum", "mean", "max", "min", "var", "std", "linalg.norm"], axes, [False, True])
    lines = [f"k{n} = np.{name}(v0, axis={axis}, keepdims={keeps})" for n, (name, axis, keeps) in enumerate(calls)]
    is_blas = lambda line: "norm" in line and "None" in line  # noqa: E731
    check_program([*start(shape, dtype), *itertools.filterfalse(is_blas, lines)])


@pytest.mark.parametrize("value", ["np.nan", "-np.inf", "1e308", "-0.0", "0.0"])
@pytest.mark.parametrize("dev", [2], indirect=True)
def test_reductions_of_edge_values(graph, value):
    lines = [*start((500, 3), "float64"), "v0[...] = -abs(v0) * 0", "v0[::3, 1] = 0", f"v0[1::2, :2] = {value}"]
    calls = itertools.product(["sum", "mean", "max", "min", "std"], [None, 0, 1])
    check_program(lines + [f"k{number} = v0.{name}({axis})" for number, (name, axis) in enumerate(calls)])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64", "complex128"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_masks_and_index_arrays(graph, shape, dtype):
    lines = start(shape, dtype)
    masks = ["v1.real > 2", "v1.real > 99", "v1.real < 99", "(np.arange(v1.size) // 19 % 3 > 0).reshape(v1.shape)"]
    masks += ["v1.real.reshape(len(v1), -1)[:, 0] > 2", "(v1.real.astype('u1') & 6).view(bool)"]
    for number, mask in enumerate(masks):
        lines += [f"m0 = {mask}", f"a{number} = v0[m0]", f"v0[m0] = a{number} + a{number}", f"b{number} = v0.copy()"]
        lines += [f"c{number} = np.extract(m0, v0)", f"v0[m0] = a{number}[1:]", f"d{number} = v0[::-1][m0]"]
    picks = (50, 99) if math.prod(shape[1:]) < 200 else (3, 4)
    lines += [f"i0 = np.array(numpy.random.default_rng(0).integers(-len(v0), len(v0), {picks}))", "j0 = i0 % 2"]
    for number, key in enumerate(["i0", "i0[0]", "i0, j0", "i0, j0, j0", "i0, :", "i0 + len(v0)", "i0.T"]):
        lines += [f"e{number} = 1", f"e{number} = v1[{key}]", f"v0[{key}] = e{number}", f"f{number} = v0.copy()"]
    check_program([*lines, "k0 = np.take(v0, i0.ravel(), axis=0)", "k1 = np.take(v0, i0.ravel() * 9, axis=0)"])


@pytest.mark.parametrize("key", ["[0, -1]", "v1 > 2", "0", "...", "1:"])
@pytest.mark.parametrize("shape", [(7,), (1_300_000,)], ids=str)
def test_a_scalar_out_of_range_is_cast_or_refused_as_numpy_does(shape, key):
    check_program([*start(shape, "int8"), "v0 += 1", f"v0[{key}] = numpy.uint8(200)"])


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rolls_pads_and_differences(graph, shape, dtype):
    lines = start(shape, dtype)
    rolls = ["1, 0", "-2, -1", "(1, 3), (0, -1)", "0, 0", "70, -1", "5", "1, 7"]
    for number, roll in enumerate(rolls):
        lines += [f"a{number} = np.roll(v0, {roll})", f"b{number} = np.roll(v1, {roll}); b{number} += v0"]
        lines += [f"v0[...] = np.roll(v0, {roll})", f"c{number} = np.roll(v1[1:], {roll})"]
    lines += ["k0 = np.pad(v0, 2)", "k1 = np.pad(v0, 1, constant_values=1.5)", "k2 = np.diff(v0, axis=0)"]
    check_program([*lines, "k3 = np.outer(v0.ravel()[:99], v1.ravel()[:99])", "k4 = np.array_split(v0, 2, -1)[1]"])


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64"])
@pytest.mark.parametrize("shape", [*SHAPES, (30, 40, 50)], ids=str)
def test_gradients_and_polynomials(graph, shape, dtype):
    lines = start(shape, dtype)
    spacings = ["", ", 0.3", ", 2, axis=-1", ", numpy.float64(0.7)", ", 0.1, 3", ", 1, 2, 0.3", ", axis=4", ", 0"]
    for number, spacing in enumerate(spacings):
        lines += [f"a{number} = np.array(np.gradient(v0{spacing}))"]
    for number, terms in enumerate(["v1.ravel()[:4]", "v1.ravel()[:1]", "v1.ravel()[:0]", "np.array([0.1, 2])"]):
        lines += [f"b{number} = np.polyval({terms}, v0)", "v0[..., 0] = np.inf" if dtype != "int16" else "v0 += 1"]
    check_program(lines)


@pytest.mark.parametrize("shape", [(300,), (40, 30), (300, 301), (1200, 1100)], ids=str)
def test_sliding_windows_are_arrays_that_follow_their_base(graph, shape):
    lines = [*start(shape, "float32"), "w0 = np.lib.stride_tricks.sliding_window_view(v0, 3, -1)"]
    lines += ["k0 = isinstance(w0, type(v0))", "a0 = w0.mean(-1)", "v0 += v1", "a1 = w0.max(-1)", "w0[0] = 1"]
    check_program([*lines, "a2 = w0[..., 0] - w0[..., 2]", "a3 = w0 @ v1.ravel()[:3].astype(bool)", "a4 = w0.copy()"])


@pytest.mark.parametrize("row", [3, 12, 39, 64, 130, 511, 513])
@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
def test_stencils_and_broadcasts_by_rows(graph, row, dtype):
    lines = [*start((9000 // row + 5, row + 2), dtype), "r0 = np.arange(v0.shape[1])", "k0 = v0[1:]"]
    for number in range(2):
        lines += ["v0[1:-1, 1:-1] = (v0[2:, 1:-1] + v0[:-2, 1:-1] - v0[1:-1, 2:] * v1[1:-1, :-2]) // 2"]
        lines += ["v1[1:, 1:] += v1[:-1, :-1] * 2", f"a{number} = v0 * r0", f"b{number} = v0[:, :1] - v1[0]"]
        lines += [f"c{number} = np.maximum(v0[:, 1:], v1[:1, 1:])", f"d{number} = np.sqrt(abs(v1[:, :-1]))"]
        lines += [f"e{number} = v0[:{row}, :{row}].T * v1[:{row}, :{row}]"]
    check_program(lines)
    assert graph.flushes


@pytest.mark.parametrize("dtype", ["int64", "int32", "float32", "float64"])
@pytest.mark.parametrize("shape", [(7,), (40, 3), (3, 4, 5), (300, 301)], ids=str)
def test_adding_at_indices(graph, shape, dtype):
    lines = [*start(shape, dtype), "i0 = np.array(numpy.random.default_rng(0).integers(-3, 3, 900))", "j0 = i0 % 2"]
    keys = ["i0", "(i0, j0)", "(i0, j0, j0)", "i0.reshape(30, 30)", "(i0, slice(None))", "(i0, 1)", "i0[::2]", "[0, 0]"]
    for number, key in enumerate(keys):
        for value in [f"v1[{key}]", "0.1", "3", "numpy.float32(0.1)", f"v1[{key}] * 0.5", f"v1[{key}][:1]"]:
            lines.append(f"np.add.at(v0, {key}, {value})")
        lines.append(f"k{number} = v0.copy()")
    check_program([*lines, "np.add.at(v0, i0 + len(v0), 1)", "np.add.at(v0, j0[:2], v0[:2])", "np.add.at(v0.T, j0, 1)"])


@pytest.mark.parametrize("shape", [(7,), (40, 3)], ids=str)
def test_adding_at_indices_warns_as_numpy_does(graph, shape):
    check_program([*start(shape, "float64"), "np.add.at(v0, np.array([1, 1]), 1e308)"])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float64", "complex64", ">f8"])
@pytest.mark.parametrize("shape", [(1,), (7,), (3, 0), (1, 9), (90, 71), (30, 1, 200)], ids=str)
def test_fills_like_an_array(graph, shape, dtype):
    models = ["v0", "v0.T", "v0[::-1]", "v0[..., ::2]", "v0 * v1", "np.broadcast_to(v0, (2, *v0.shape))", "v0[None]"]
    calls = itertools.product(["zeros_like", "ones_like"], models)
    check_program(start(shape, dtype) + [f"k{n} = np.{name}({model})" for n, (name, model) in enumerate(calls)])


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("shape", [(190, 181), (5, 77, 90)], ids=str)
def test_fourier_transforms(graph, shape, dtype):
    calls = ["fftn(v0)", "ifft2(v0.T)", "rfft2(v0)", "irfft(v0, 101, 0, 'ortho')", "fft(v0[::-1], 300, norm='forward')"]
    calls += ["irfftn(v0)", "hfft(v0)", "ihfft(v0, axis=0)", "fft(v0, 0)", "fft(v0, norm='none')", "fft2(v0 * 1e306)"]
    check_program(start(shape, dtype) + [f"k{number} = np.fft.{call}" for number, call in enumerate(calls)])


VIEWS = """v0.imag; v0.real; np.rot90(v0); np.rot90(v0, k=2, axes=[1, 0]); np.rollaxis(v0, 1); np.flip(v0, axis=0)
np.transpose(v0, axes=[1, 0]); np.transpose(v0, axes=(0, 1)); v0.transpose([1, 0]); v0.transpose(axes=(1, 0))
np.expand_dims(v0, axis=1); v0[:1].squeeze(axis=0); np.squeeze(v0[:1], axis=[0]); np.swapaxes(v0, axis1=0, axis2=1)
np.moveaxis(v0, source=[0], destination=[1]); v0.reshape([-1, 2]); np.reshape(v0.T, shape=[-1]); np.diag(v0, k=1)
v0.diagonal(offset=-1); np.linalg.diagonal(v0, offset=1); np.broadcast_to(v0, shape=[2, *v0.shape])
np.hsplit(v0, 2)[1]; np.vsplit(v0, [1])[1]; np.dsplit(v0, 1)[0]; np.flip(v0, axis=2); np.flip(v0, axes=0)"""


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("shape", [(3, 4), (90, 100)], ids=str)
def test_views_by_keywords_and_lists_read_and_write_through(graph, shape, dtype):
    lines = start(shape, dtype)
    for number, view in enumerate(VIEWS.replace("\n", "; ").split("; ")):
        lines += [f"k{number} = v1[0]", f"k{number} = {view}", f"a{number} = k{number} * 2", "v0 += v1"]
        lines += [f"b{number} = k{number} + 1", f"k{number}[..., 0] = {number}", f"c{number} = v0.copy()"]
    check_program(lines)


def test_a_view_keeps_the_axes_that_it_was_given(graph):
    check_program(
        [*start((3, 4), "float64"), "k0 = (lambda axes: (np.transpose(v0, axes), axes.reverse())[0])([1, 0])"]
    )


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize("shape", [(7,), (90, 100)], ids=str)
def test_clips_ufunc_methods_and_index_tricks(graph, shape, dtype):
    bounds = ["2, None", "None, 2.5", "None, None", "a_min=1, a_max=300", "1, a_max=None", "1", "np.nan, None"]
    calls = [f"np.clip(v0, {each})" for each in bounds]
    calls += ["v0.clip(1, 3)", "v0.clip(max=2)", "v0.clip()", "v0.conj()", "(v0 * 1j).conj()", "np.unstack(v0)[1]"]
    calls += ["np.add.outer(v0[:3], v1[:2])", "np.maximum.accumulate(v0)", "np.minimum.reduce(v0, -1, keepdims=True)"]
    calls += ["np.add.reduceat(v0, [0, 3])", "np.subtract.reduce(v0, None)", "np.add.reduce(v0, out=v1[0, ...])"]
    calls += ["np.r_[v0, v1]", "np.c_[v0, v1]", "np.r_[0, v0[:3]]", "np.r_[v0.ravel(), 1:3, 2.5]"]
    calls += ["v0[np.ix_(i0, i0[::-1])]", "v0[np.ix_(i0)]", "v0[np.ix_(i0 > 0)]", "v0[np.ix_(i0[:0])]"]
    lines = [f"k{number} = {call}" for number, call in enumerate(calls)]
    check_program([*start(shape, dtype), "i0 = np.array([0, 2, 1])", *lines])


@pytest.mark.parametrize("dtype", ["int16", "float64"])
@pytest.mark.parametrize("shape", [(3, 4), (90, 100)], ids=str)
def test_functions_that_write_amid_recorded_ops(graph, shape, dtype):
    writes = ["np.copyto(v0, v1 + 1, where=v1 > 2)", "np.copyto(v0[1:], v0[:-1])", "np.copyto(v0, v1 * 0.5)"]
    writes += ["np.place(v0, v1 > 1, v1[0] * 2)", "np.putmask(v0.T, v0.T > 3, 1)", "np.fill_diagonal(v0, v1[0, 0])"]
    writes += ["np.put(v0, [1, 10**6], 7)", "v0.sort()", "v0[:, ::2].sort(axis=0)", "numpy.copyto(v0, 3)"]
    writes += ["np.put_along_axis(v0, v1.argsort(), v1, 1)", "np.copyto(np.broadcast_to(v0, v0.shape), 1)"]
    lines = start(shape, dtype)
    for number, write in enumerate(writes):
        lines += [f"a{number} = v0 * 2", f"e{number} = {write} is None", f"b{number} = v0 + 1", "v0 -= v1"]
    check_program([*lines, "k0 = np.select([v0 > 2, v1 > 2, True], [[v0, v1], [v1 * 0.5, v0], 9])"])


def test_asking_whether_it_is_an_array_flushes_nothing(graph):
    doubled = np.ones(10_000) * 2
    assert isinstance(doubled, np.ndarray) and not np.isscalar(doubled)
    assert graph.ops == 1


@pytest.mark.parametrize("scale", ["1", "0.1", "1e-310", "1e-16 + 1", "3e307"])
@pytest.mark.parametrize("shape", [(200, 201), (300_000,)], ids=str)
def test_histograms_of_values_on_and_beside_the_edges(graph, shape, scale):
    lines = [*start(shape, "float64"), f"v0 = np.round(v0, 1) * {scale}", "v1[1::7] = np.nan; v1[2::7] = np.inf"]
    lines += ["a0 = np.nextafter(v0, -np.inf)", "a1 = np.nextafter(v0, np.inf)"]
    calls = [f"{values}, {bins}" for values in ("v0", "a0.T", "a1[::-1]") for bins in (1, 10, "70, (-3, 4)", 9999)]
    calls += ["v1, 7", "v1, 7, (0.1, 0.8)", "v0, 30, (numpy.float32(0.1), numpy.float32(3.1)), True", "v0 * 0, 4"]
    check_program(lines + [f"k{n} = e{n} = 0; k{n}, e{n} = np.histogram({call})" for n, call in enumerate(calls)])


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(7,), (300, 301)], ids=str)
def test_weighted_averages(graph, shape, dtype):
    calls = ["v0, weights=v1", "v0, None, v1 * 0", "v0, 0, v1", "v0.T, weights=v1.T", "v0, weights=v1 * 0.5", "v0"]
    check_program([*start(shape, dtype), *[f"k{n} = np.average({call})" for n, call in enumerate(calls)]])


def test_a_run_of_small_writes_stops_queueing_behind_a_long_op(dev, monkeypatch):
    monkeypatch.setattr(
        CostModel, "guess", lambda self, request, size: 0.01 if size > 2**20 and not request.small else 0
    )
    monkeypatch.setattr("parallel_device._dispatch.dispatcher.AWAITED", 60)
    with patient_window():
        x = np.ones(2**21) * 2
        for place in range(40):
            x[place : place + 2] += 1
        assert not dev._dispatcher.in_flight
    assert x[:42].tolist() == [3, *[4] * 39, 3, 2]
