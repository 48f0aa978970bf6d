"""``dev.numpy`` and ``dev.default_rng``."""

import numpy as np
import pytest
from support import assert_components, occupied

import parallel_device as pdev


def expressions(text):
    return [each for line in text.strip().splitlines() for each in line.split("; ")]


@pytest.mark.parametrize(
    "source",
    expressions("""
np.zeros(3); np.ones((2, 3), int, "F"); np.zeros(()); np.full(2, 7); np.full((2, 2), [1, 2], "f4"); np.full(2, "ab")
np.arange(1, 2, 0.25); np.eye(2, 3, 1); np.linspace(0, 1, 3); np.hanning(4); np.indices((2, 2)); np.fft.fftfreq(4)
np.array([[1, 2]], ndmin=3); np.asarray(2.5); np.asarray([1], "u1", device="cpu"); np.asfortranarray([[1, 2], [3, 4]])
np.mgrid[:2, :3]; np.ogrid[:2, :3][1][0]; np.r_[1:3, 7]; np.c_[[1], [2]]; np.triu_indices(3)[0]; np.zeros_like([1, 2])
np.concatenate([[1], [2]]); np.linalg.inv([[2.0]]); np.zeros(np.array([1, 2])); np.zeros(2, "2f4"); np.zeros(2, "U")
np.array(np.ones(2), ndmin=2); np.from_dlpack(np.ones(2)); np.zeros(shape=2, dtype=None); np.ones([1, 2], order=None)
np.array([np.ones(2), [2, 3]]); np.array([np.ones(1).sum(), 2], "f4"); np.full(2, np.float32(1)); np.tri(2)
"""),
)
def test_creation_functions_make_replicated_tensors(dev, source):
    result, expected = eval(source, {"np": dev.numpy}), eval(source, {"np": np})
    assert result.is_replicated
    assert (result.shape, result.dtype, result.strides) == (expected.shape, expected.dtype, expected.strides)
    assert_components(result, expected, expected)


@pytest.mark.parametrize(
    "source",
    expressions("""
np.zeros(n); np.ones((n, 2)); np.full(n, n); np.full((2, n), 1.5); np.arange(n); np.eye(n); np.linspace(0, 1, n)
np.arange(0.5, n); np.r_[n, 1, np.arange(n)]; np.c_[np.arange(n), np.ones(n)]; np.array([[n, 1], [2, 3]]); np.array(n)
np.sum([n, n]); np.tile(np.ones(2), n); np.split(np.arange(6), [n])[1]; np.ones(6).reshape(n, -1); np.fft.fftfreq(n)
np.arange(n.astype("f4")); np.zeros(np.array([n, 1])); np.array([n, 1], "u1"); np.hanning(n); np.require(n, float)
np.array([n / 2, 1], "f4"); np.array([n.astype("u1"), 1]); np.array([n, "a"])
np.fft.rfft(np.ones(5), n); np.asarray([[], []]) * n; np.polyint(np.ones(2), k=n); round(n / 7, 2)
"""),
)
def test_arguments_may_differ_between_devices(dev, source):
    result = eval(source, {"np": dev.numpy, "n": dev.device_ids + 2})
    assert not result.is_replicated
    assert_components(result, *(eval(source, {"np": np, "n": np.int64(n)}) for n in (2, 3)))


def test_uninitialised_memory_is_zero_filled(dev):
    xp = dev.numpy
    for make in (lambda: xp.empty(99), lambda: xp.empty_like([1.0] * 99), lambda: np.empty_like(xp.ones(99))):
        np.full(99, 7.0)  # Leaves something in the memory that the next allocation gets.
        assert not make().any()


def test_the_namespace(dev):
    xp, x = dev.numpy, dev.shard(np.ones(3))
    whole = pdev.all_gather(x)
    assert whole.__array_namespace__() is xp is whole.__array_namespace__(api_version="2024.12")
    with pytest.raises(pdev.NotReplicatedError, match="all_gather"):
        x.__array_namespace__()
    assert (xp.pi, xp.float32, xp.add, xp.__array_api_version__) == (np.pi, np.float32, np.add, "2024.12")
    assert xp.zeros(1, device=x.device).device is dev
    assert [xp.isscalar(each) for each in (x, x.sum(), 1)] == [False, True, True]
    assert (xp.finfo(x.dtype).bits, xp.finfo(x).bits, xp.isdtype(x.dtype, "real floating")) == (64, 64, True)
    assert "zeros" in dir(xp)
    assert "numpy" in repr(xp)
    with pytest.raises(AttributeError, match="default_rng"):
        xp.random  # noqa: B018
    with pytest.raises(ValueError, match=r"2024\.12"):
        whole.__array_namespace__(api_version="1999.12")
    with pytest.raises(ValueError, match="device"):
        xp.zeros(1, device="cuda")
    with pytest.raises(ValueError, match="zeros_like"):
        xp.zeros(x.shape)
    with pytest.raises(ValueError, match="copy"):
        xp.asarray(np.ones(2), copy=False)


def streams(seed):
    return [np.random.default_rng(each) for each in np.random.SeedSequence(seed).spawn(2)]


DRAWS = {
    "random standard_cauchy standard_exponential standard_normal": (),
    "chisquare choice exponential pareto poisson power rayleigh standard_gamma standard_t weibull zipf": (3,),
    "geometric logseries": (0.5,),
    "beta f gamma gumbel integers laplace logistic lognormal noncentral_chisquare normal uniform vonmises wald": (2, 9),
    "binomial negative_binomial": (9, 0.5),
    "hypergeometric noncentral_f triangular": (3, 4, 5),
    "dirichlet choice": ([1, 2, 3],),
    "multinomial": (9, [0.5, 0.5]),
    "multivariate_hypergeometric": ([3, 4], 2),
    "multivariate_normal": ([0, 1], np.eye(2)),
}


@pytest.mark.parametrize(("name", "args"), [(name, args) for names, args in DRAWS.items() for name in names.split()])
def test_each_device_draws_from_its_own_stream(dev, name, args):
    draw, hosts = getattr(dev.default_rng(5), name), [getattr(stream, name) for stream in streams(5)]
    uneven = dev.shard(np.ones(3))
    with occupied(dev) as blocker:
        results = [draw(*args), draw(*args, 4), draw(*args, size=(2, 3)), draw(*args, like=uneven)]
        assert not blocker.done()
    for result, sizes in zip(results, [(None, None), (4, 4), ((2, 3), (2, 3)), (2, 1)]):
        expected = [np.asarray(host(*args, size=size)) for host, size in zip(hosts, sizes)]
        assert (result.dtype, result.is_replicated) == (expected[0].dtype, False)
        assert_components(result, *expected)


def test_every_drawing_method_is_there(dev):
    assert set(dir(dev.default_rng())) == {name for name in dir(np.random.Generator) if name[0] != "_"} - {
        "bit_generator",
        "spawn",
    }


@pytest.mark.parametrize(
    "source",
    expressions("""
rng.permutation(5); rng.permutation(x, axis=1); rng.permuted(x, axis=1); rng.permuted(x, out=x); rng.shuffle(x) or x
rng.shuffle(x[0]) or x; rng.shuffle(x, 1) or x; rng.normal(x, 2); rng.random(out=x); rng.random(3, "f4")
rng.choice(x, 2, replace=False); rng.choice(4, 9, p=x[0] / x[0].sum()); rng.integers(9, size=3, dtype="u1")
rng.standard_normal(70000) * 2; rng.standard_gamma(2, out=x); rng.normal([x[0, 0], 1]); rng.random(None, "f8", x)
rng.random(out=x.T); rng.random(out=x) is x and x; rng.integers(2, dtype=bool); rng.standard_normal(x.shape)
"""),
)
def test_other_draws(dev, source):
    arrays = [np.arange(12.0).reshape(3, 4) + index for index in range(2)]
    rng, x, hosts = dev.default_rng(1), dev.pack(arrays), streams(1)
    result = eval(source, {"rng": rng, "x": x})
    assert_components(result, *(eval(source, {"rng": host, "x": array}) for host, array in zip(hosts, arrays)))
    assert_components(x, *arrays)
    assert_components(rng.random(), *(host.random() for host in hosts))


def test_bytes(dev):
    assert [each.tobytes() for each in dev.unpack(dev.default_rng(1).bytes(7))] == [
        each.bytes(7) for each in streams(1)
    ]


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("rng.normal(0, -1)", ValueError),
        ("rng.random(-1)", ValueError),
        ("rng.random(2, like=x)", TypeError),
        ("rng.permutation(2, like=x)", TypeError),
        ("rng.shuffle([1, 2])", TypeError),
        ("rng.random(out=np.ones(2))", pdev.NotReplicatedError),
        ("rng.random(out=x.astype('f4'))", TypeError),
        ("rng.random(5, out=x)", ValueError),
        ("rng.random(out=x[::-1])", ValueError),
        ("rng.normal(out=x)", TypeError),
        ("rng.bit_generator", AttributeError),
    ],
)
def test_a_bad_draw_is_refused_and_uses_no_numbers(dev, source, error):
    rng = dev.default_rng(1)
    with pytest.raises(error):
        eval(source, {"np": np, "rng": rng, "x": dev.shard(np.ones(4))})
    assert_components(rng.random(), *(stream.random() for stream in streams(1)))
