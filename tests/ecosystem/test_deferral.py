"""Other libraries' objects as operands and inputs, and functions that are newer than the tables."""

import importlib.util
import operator
import warnings

import numpy as np
import pytest
from numpy._core.overrides import array_function_dispatch
from numpy.testing import assert_array_equal
from paths import forced
from support import run_script

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device._ops.record import Kind, op_of

need = pytest.importorskip
HOST = np.array([1.0, 2.0, 3.0])
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.pow]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.fixture(params=["eager", "lazy", "queued"])
def dev(request):
    with forced(request.param), pdev.ParallelDevice(2) as device:
        yield device


@pytest.fixture(scope="module", params=["pint", "astropy"])
def units(request):
    return need("pint").UnitRegistry() if request.param == "pint" else need("astropy.units")


def outcome(function, *args):
    """The unit and the values of a result, or the class of the error."""
    try:
        result = function(*args)
    except Exception as error:
        return type(error)
    unit = getattr(result, "units", getattr(result, "unit", None))
    result = result.toarray() if hasattr(result, "toarray") else getattr(result, "magnitude", result)
    return str(unit), np.asarray(result).tolist()


@pytest.mark.parametrize("function", [*ARITHMETIC, *COMPARISONS, operator.matmul, np.multiply, np.arctan2, np.dot])
def test_a_quantity_acts_as_it_does_with_an_array(dev, units, function):
    x = dev.replicate(HOST) * 1
    for other in (HOST * units.deg, 2.0 * units.m):
        assert outcome(function, x, other) == outcome(function, HOST, other)
        assert outcome(function, other, x) == outcome(function, other, HOST)


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, x, q: xp.sin(x * q),
        lambda xp, x, q: x * (q.units if hasattr(q, "units") else q.unit),
        lambda xp, x, q: xp.concatenate([x, q]),
        lambda xp, x, q: xp.where(x > 1, q, q[::-1]),
        lambda xp, x, q: xp.interp(x, x, q),
        lambda xp, x, q: xp.cross(x, q[::-1]),
        lambda xp, x, q: xp.trapezoid(q, x),
        lambda xp, x, q: xp.clip(x, q, q),
    ],
)
def test_functions_keep_a_unit(dev, units, call):
    q = HOST * units.deg
    for xp in (np, pnp, dev.numpy):
        assert outcome(call, xp, dev.replicate(HOST) * 1, q) == outcome(call, np, HOST, q)


@pytest.mark.parametrize(
    "statement",
    """x[:] = q; x[0] = q[0]; x[[0, 1]] = q[:2]; x[x > 0] = q[0]; x[:2] = [q[0], q[1]]; x.flat = q; x.fill(q[0]); x += q
    x *= q; x **= q; np.copyto(x, q); np.put(x, [0], q); np.putmask(x, x > 0, q); np.multiply(x, q, out=x); x + [q, q]
    np.add.at(x, [0, 1, 2], q); np.clip(x, q, q, x); x.real = q; pdev.Variable(x).assign(q)""".replace("\n", ";").split(
        ";"
    ),
)
def test_a_tensor_refuses_to_take_in_a_unit(dev, units, statement):
    x = dev.replicate(HOST) * 1
    with pytest.raises(TypeError, match=r"Quantity would lose its own \(deg"):
        exec(statement.strip(), {"np": np, "pdev": pdev, "x": x, "q": HOST * units.deg})
    assert_array_equal(x, HOST)


def test_a_sharded_tensor_keeps_a_unit_or_names_the_quantity(dev):
    x = dev.shard(HOST)
    product = x * (2 * need("pint").UnitRegistry().m)
    assert product.units == "meter" and dev.gather(product.magnitude).tolist() == [2, 4, 6]
    with pytest.raises(pdev.NotReplicatedError, match="mul with a Quantity"):
        x * (2 * need("astropy.units").m)


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # NumPy says so of pint.
@pytest.mark.filterwarnings("ignore:The unit of the quantity is stripped")
@pytest.mark.parametrize(
    "statement",
    [
        "dev.shard(q)",
        "dev.shard(need('xarray').DataArray(q))",
        "dev.replicate({'a': [q[0], q[1]]})",
        "dev.pack([q[:1], HOST[1:]])",
        "dev.numpy.asarray(q)",
        "dev.numpy.array([[q], [q]])",
        "pnp.array(q)",
        "pnp.array(object=(q, q))",
        "pnp.array([x, q])",
        "pnp.full(2, q[0])",
        "dev.queue('q').put([q])",
        "next(dev.prefetch([{'a': q}]))",
        "pdev.halo(x, 1, constant_values=q[0])",
        "pdev.ForwardAccumulator(x, q)",
        "pdev.value_and_grad(np.dot)(q, x)",
        "pdev.save(path, {'a': [q]})",
        "pdev.save(path, q[0])",
    ],
)
def test_placing_or_saving_a_quantity_is_refused(dev, units, statement, tmp_path):
    names = {"dev": dev, "x": dev.replicate(HOST), "q": HOST * units.deg, "path": tmp_path / "state"}
    with pytest.raises(TypeError, match=r"would lose its own \(deg.*m_as.*to_value"):
        exec(statement, globals() | names)
    assert not list(tmp_path.iterdir())


def test_a_table_of_quantities_is_refused(dev):
    table = need("astropy.table").QTable({"count": HOST, "length": HOST * need("astropy.units").km})
    with pytest.raises(TypeError, match=r"QTable would lose its own \(km\)"):
        dev.shard(table)
    assert_array_equal(dev.gather(dev.shard(table[["count"]]))["count"], HOST)


def test_a_function_gets_a_quantity_and_cannot_return_one(dev):
    q = HOST * need("astropy.units").km
    assert dev.gather(dev.run(lambda q: q.to_value("m")[0], q)).tolist() == [1000, 1000]
    with pytest.raises(TypeError, match="would lose"):
        dev.run(lambda q: q, q)


def test_names_that_only_look_like_units(dev):
    pd, xr = need("pandas"), need("xarray")
    inputs = [
        pd.DataFrame({"units": HOST, "unit": HOST}),
        pd.date_range("2020", periods=3),
        xr.DataArray(HOST, attrs={"units": "m"}),
        np.rec.fromarrays([HOST], names="unit"),
        HOST * need("astropy.units").dimensionless_unscaled,
    ]
    with warnings.catch_warnings(action="error"):
        for data in inputs:
            assert_array_equal(dev.gather(dev.shard(data)), np.asarray(data))


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array"])
@pytest.mark.parametrize("function", [operator.matmul, operator.mul, operator.add, operator.sub, operator.iadd])
def test_sparse_matrices_on_either_side(dev, kind, function):
    sparse = getattr(need("scipy.sparse"), kind)(np.triu(np.ones((3, 3))))
    for host in (HOST, np.arange(9.0).reshape(3, 3)):
        assert outcome(function, dev.replicate(host) * 1, sparse) == outcome(function, host.copy(), sparse)
        assert outcome(function, sparse.copy(), dev.replicate(host) * 1) == outcome(function, sparse.copy(), host)
    with pytest.raises(pdev.NotReplicatedError, match=kind):
        dev.shard(np.ones((4, 3))) @ sparse
    with pytest.raises(TypeError, match=f"{kind} cannot be a component"):
        dev.shard(sparse)


def test_priority_and_opting_out(dev):
    names = "radd rsub rmul rtruediv rfloordiv rmod rpow rmatmul rdivmod rand lt le gt ge eq ne".split()
    methods = {f"__{name}__": lambda self, other, name=name: name for name in names}
    senior = type("Senior", (), methods | {"__array_priority__": 1})()
    aloof = type("Aloof", (), methods | {"__array_ufunc__": None})()
    binary = [*ARITHMETIC, *COMPARISONS, operator.matmul, divmod, operator.and_]
    for function in [*binary, operator.iadd, operator.ipow, operator.imatmul]:
        for other in (senior, aloof):
            assert outcome(function, dev.shard(HOST), other) == outcome(function, HOST.copy(), other)
    with pytest.raises(TypeError, match="'Aloof' does not support ufuncs"):
        np.add(dev.shard(HOST), aloof)


def test_an_overriding_class_gets_the_tensor_itself(dev):
    class Lazy:
        def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
            return ufunc, inputs[0]

        def __array_function__(self, function, types, args, kwargs):
            return function, args[0]

    x = dev.shard(HOST)
    for got, function in [(x - Lazy(), np.subtract), (np.hypot(x, Lazy()), np.hypot), (np.kron(x, Lazy()), np.kron)]:
        assert got[0] is function and got[1] is x


@pytest.mark.parametrize("name", ["pandas.Series", "pandas.Index", "pyarrow.array", "xarray.DataArray", "torch.tensor"])
def test_other_arrays_are_host_operands(dev, name):
    module, maker = name.split(".")
    other, x = getattr(need(module), maker)(HOST), dev.replicate(HOST) * 1
    for call in (operator.add, operator.pow, operator.eq, operator.matmul, np.hypot, np.dot, pnp.append):
        got = call(x, other)
        assert isinstance(got, pdev.ParallelTensor)
        assert_array_equal(got, call(HOST, HOST))
    x += other
    np.copyto(x, other, where=x > 2)
    np.add(x, other, out=x, where=x > 0)
    x[[0, 1, 2]] -= other
    assert x.tolist() == [2, 2, 3]
    x[:] = other
    assert x.tolist() == [1, 2, 3]


def test_a_data_array_of_tensors_keeps_its_labels(dev):
    x = dev.replicate(HOST)
    total = x + need("xarray").DataArray(x, dims="time")
    assert total.dims == ("time",) and total.data.tolist() == [2, 4, 6]


@pytest.mark.parametrize("values", [[True, False], [1.5, None], [1, None], np.array(["2020", "NaT"], "M8[us]")])
def test_arrow_columns_keep_their_values(dev, values):
    column = need("pyarrow").array(values)
    for place in (dev.shard, dev.replicate, dev.numpy.asarray):
        assert_array_equal(dev.gather(place(column)), np.asarray(column), strict=True)


def test_what_numpy_refuses_is_refused_by_name(dev):
    torch = need("torch")
    numbers = torch.tensor([1 + 2j, 3 + 4j])
    for source in (numbers.conj().imag, numbers.conj(), torch.ones(2, requires_grad=True), torch.ones(2).bfloat16()):
        for use in (dev.shard, dev.numpy.asarray, dev.numpy.ones(2).__add__):
            with pytest.raises(TypeError, match=r"cannot read the values of this torch\.Tensor"):
                use(source)


def test_an_array_that_has_only_dlpack_to_offer(dev):
    class Exporter:
        __dlpack__, __dlpack_device__ = HOST.__dlpack__, HOST.__dlpack_device__

    class Guarded(Exporter):
        def __array__(self, dtype=None, copy=None):
            raise TypeError("no implicit conversion")

    for source in (Exporter(), Guarded()):
        assert_array_equal(dev.gather(dev.shard(source)), HOST)
        assert_array_equal(dev.replicate(HOST) + source, 2 * HOST)


def test_jax_arrays():
    if importlib.util.find_spec("jax") is None:  # Importing it here would start its threads in this process.
        pytest.skip("jax is not installed")
    finished = run_script(
        """
        import jax, jax.numpy as jnp
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("i",))
        spread = jax.device_put(np.arange(4.0), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("i")))
        with pdev.ParallelDevice(2) as dev:
            for source in (spread, jnp.asarray(np.arange(4).astype(jnp.bfloat16))):
                back = dev.gather(dev.shard(source))
                assert back.dtype == source.dtype and back.tolist() == [0, 1, 2, 3]
                for total in (dev.numpy.ones(4) + source, source + dev.numpy.ones(4)):
                    assert isinstance(total, pdev.ParallelTensor) and total.tolist() == [1, 2, 3, 4]
        """
    )
    assert finished.returncode == 0, finished.stderr


def newer(implementation):
    return array_function_dispatch(lambda a: (a,), module="numpy", verify=False)(implementation)


@pytest.mark.parametrize(
    "implementation",
    [
        lambda a: a * 2,
        lambda a: (a[::-1], a.argmax()),
        lambda a: [float(a.sum()), {"name": a.dtype.name, "none": None}],
        lambda a: len(a) > 2,
        lambda a: f"{a.max()} at most",
        lambda a: (a.dtype, 2**70, slice(1), b"raw"),
        lambda a: None,
    ],
)
def test_a_newer_function_may_return_anything(dev, monkeypatch, implementation):
    monkeypatch.setattr(np, "novel", newer(implementation), raising=False)
    monkeypatch.setitem(vars(pnp), "novel", None)
    del pnp.novel  # The module makes it anew, and forgets it after the test.
    for xp in (np, pnp, dev.numpy):
        got = xp.novel(dev.replicate(HOST) * 1)
        assert repr(as_lists(got)) == repr(as_lists(implementation(HOST)))


def as_lists(result):
    if isinstance(result, tuple | list):
        return type(result)(map(as_lists, result))
    return result.tolist() if hasattr(result, "tolist") else result


def test_devices_must_agree_on_what_is_no_array(dev):
    x = dev.shard(HOST)
    top, name = newer(lambda a: (a.max(), a.dtype.name))(x)
    assert dev.gather(top).tolist() == [2, 3] and name == "float64"
    with pytest.raises(ValueError, match=r"same structure.*'2 values'.*'1 values'"):
        newer(lambda a: f"{len(a)} values")(x)


def test_the_functions_that_the_tables_know_do_not_wait():
    known = [np.convolve, np.cov, np.kron, np.linalg.eigvals, np.fft.fftfreq, np.emath.sqrt]
    assert {op_of(function).kind for function in known} == {Kind.OTHER}
    assert op_of(newer(lambda a: a)).kind is Kind.UNKNOWN


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_keeps_its_own_operators(dev):
    array, matrix = np.arange(4.0).reshape(2, 2), np.matrix([[1, 2], [3, 4]])
    for formula in (lambda x: x * matrix, lambda x: matrix * x, lambda x: (x + matrix) * x):
        np.testing.assert_array_equal(formula(dev.replicate(array)), formula(array))
    with pytest.raises(pdev.NotReplicatedError):
        dev.pack([array, array]) * matrix
