"""Elementwise formulas of three long vectors."""

import atexit
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np

from . import programs
from .peers import DEVICES, OURS, Case, Entry, jax_mesh, local_cluster, our_device, tensorflow_device


def _joined(parts):
    return np.concatenate(parts) if np.ndim(parts[0]) else np.sum(parts)


def with_numpy(program, data):
    return Entry(partial(program, np, *data()))


def with_ours(program, data, fusion="auto", devices=None):
    pdev, dev = our_device(fusion=fusion) if devices is None else devices()
    tensors = [dev.shard(array).wait() for array in data()]

    def run():
        result = program(np, *tensors)
        return (result if result.ndim else pdev.all_reduce(result)).wait()

    return Entry(run, dev.gather)


def with_whole_arrays(program, data):
    _, dev = our_device()
    tensors = dev.replicate(tuple(data()))
    return Entry(lambda: program(np, *tensors).wait(), dev.gather)


def with_threads(program, data):
    pool, parts = ThreadPoolExecutor(DEVICES), [np.array_split(array, DEVICES) for array in data()]
    return Entry(lambda: list(pool.map(partial(program, np), *parts)), _joined)


def with_numexpr(program, data):
    import numexpr
    from numexpr import expressions

    numexpr.set_num_threads(DEVICES)
    # Running the program on numexpr's own expression nodes gives the tree that it would parse from a string.
    tree = program(SimpleNamespace(**expressions.functions), *(expressions.VariableNode(n, "double") for n in "abc"))
    compiled, arrays = numexpr.NumExpr(tree, [(name, np.float64) for name in "abc"]), data()
    out = np.empty_like(arrays[0])
    return Entry(lambda: compiled(*arrays, out=out, ex_uses_vml=False))


def with_dask(program, data, connect=None):
    import dask
    import dask.array as da

    if connect is None:
        dask.config.set(scheduler="threads", num_workers=DEVICES)
        wait, chunks = (lambda array: array), 2**19
    else:
        from distributed import wait

        connect()
        warnings.filterwarnings("ignore", "Sending large graph")  # That is the placement, which is not timed.
        chunks = 2**21
    arrays = [da.from_array(array, chunks=chunks).persist() for array in data()]
    wait(arrays)

    def run():
        wait(result := program(da, *arrays).persist())
        return result

    return Entry(run)


def with_jax(program, data, jit=True):
    jax, _, place = jax_mesh()
    arrays, function = [place(array) for array in data()], partial(program, jax.numpy)
    function = jax.jit(function) if jit else function
    return Entry(lambda: function(*arrays).block_until_ready())


def with_donating_jax(program, data):
    """Each call writes into the last one's result, which spares it fresh memory as our buffer pool does."""
    jax, _, place = jax_mesh()
    arrays = [place(array) for array in data()]
    function = jax.jit(lambda spent, *args: program(jax.numpy, *args), donate_argnums=0, keep_unused=True)
    last = [program(jax.numpy, *arrays)]

    def run():
        last[0] = function(last[0], *arrays).block_until_ready()
        return last[0]

    return Entry(run)


def _aligned_like(array):
    memory = np.empty(array.nbytes + 64, np.uint8)
    return np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)


def with_numba(program, data):
    """A ``prange`` loop over the formula, into a preallocated output."""
    import numba

    numba.set_num_threads(DEVICES)
    element = numba.njit(program, error_model="numpy")

    @numba.njit(parallel=True, error_model="numpy")
    def loop(a, b, c, out):
        for i in numba.prange(len(out)):
            out[i] = element(np, a[i], b[i], c[i])
        return out

    arrays = data()
    return Entry(partial(loop, *arrays, _aligned_like(arrays[0])))


def with_tensorflow(program, data):
    tf, device, place = tensorflow_device()
    arrays = [place(array) for array in data()]

    def run():
        with device:
            result = program(tf, *arrays)
        return device.unpack(result)

    return Entry(run, _joined)


def memory_only(program, data):
    """A hand-written loop that reads the inputs and writes a preallocated output, with two additions between."""
    import numba

    @numba.njit(parallel=True)
    def add(a, b, c, out):
        for i in numba.prange(len(out)):
            out[i] = a[i] + b[i] + c[i]

    arrays = data()
    out = _aligned_like(arrays[0])

    def checked(_):
        np.testing.assert_array_equal(out, arrays[0] + arrays[1] + arrays[2])
        return program(np, *arrays)

    return Entry(lambda: add(*arrays, out), checked)


def on_cluster():
    import parallel_device as pdev
    from parallel_device.dask import devices

    atexit.register((dev := pdev.ParallelDevice(devices(local_cluster()))).close)
    return pdev, dev


def on_gpu():
    import cupy  # noqa: F401  # Without it, the contender is skipped.

    import parallel_device as pdev

    return pdev, pdev.ParallelDevice("cuda:0")


def with_cupy(program, data):
    import cupy

    arrays = [cupy.asarray(array) for array in data()]

    def run():
        result = program(cupy, *arrays)
        cupy.cuda.get_current_stream().synchronize()
        return result

    return Entry(run, cupy.asnumpy)


_USUAL = {
    OURS: with_whole_arrays,
    "sharded": with_ours,
    "blocked": partial(with_ours, fusion="blocked"),
    "NumPy": with_numpy,
    "jax.jit": with_jax,
    "jax.jit, donated": with_donating_jax,
}
_MORE = {
    "thread pool": with_threads,
    "Numba": with_numba,
    "numexpr": with_numexpr,
    "Dask array": with_dask,
    "JAX eager": partial(with_jax, jit=False),
    "TensorFlow": with_tensorflow,
    "memory only": memory_only,
}


def formula(program, power, contenders=_USUAL, rtol=0.0, where=""):
    data = partial(programs.vectors, 2**power)
    entries = {name: partial(setup, program, data) for name, setup in contenders.items()}
    return Case(f"{program.__name__}, 2^{power}{where}", entries, lambda: program(np, *data()), rtol)


_WITH_NUMEXPR = _USUAL | {"Numba": with_numba, "numexpr": with_numexpr}
_CLUSTER = {OURS: partial(with_ours, devices=on_cluster), "Dask array": partial(with_dask, connect=local_cluster)}
_GPU = {OURS: partial(with_ours, devices=on_gpu), "CuPy": with_cupy}

CASES = {
    "chain": formula(programs.chain, 24, _USUAL | _MORE),
    "chain-20": formula(programs.chain, 20, _WITH_NUMEXPR),
    "polynomial": formula(programs.polynomial, 23, _WITH_NUMEXPR),
    "piecewise": formula(programs.piecewise, 23),
    "polynomial-24": formula(programs.polynomial, 24),
    "piecewise-24": formula(programs.piecewise, 24),
    "black-scholes": formula(programs.black_scholes, 22),
    "squared-error": formula(programs.squared_error, 24, rtol=1e-12),
    "cluster-chain": formula(programs.chain, 24, _CLUSTER, where=", on a cluster"),
    "gpu-chain": formula(programs.chain, 24, _GPU, 1e-12, ", on a GPU"),
}
