"""Work that crosses devices: all-reduce, k-means, a heat step and a training step."""

from functools import partial

import numpy as np

from . import programs
from .peers import DEVICES, OURS, Case, Entry, jax_mesh, our_device

RATE = 1e-5


def _rows():
    return np.random.default_rng(0).random((DEVICES, 2**21))


def all_reduce_ours():
    pdev, dev = our_device()
    x = dev.pack(list(_rows()))
    return Entry(lambda: pdev.all_reduce(x).wait())


def all_reduce_jax():
    jax, mesh, place = jax_mesh()
    x = place(_rows().ravel())
    psum = jax.jit(
        jax.shard_map(partial(jax.lax.psum, axis_name="d"), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())
    )
    return Entry(lambda: psum(x).block_until_ready())


def all_reduce_mpi():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    mine = _rows()[world.rank]
    total = np.empty_like(mine)

    def run():
        world.Allreduce(mine, total)
        return total

    return Entry(run)


def _flat(totals):
    return np.concatenate([np.ravel(np.asarray(each)) for each in totals])


def kmeans_ours():
    pdev, dev = our_device()
    points, centres = programs.kmeans_data()
    points, centres = dev.shard(points), dev.replicate(centres)
    return Entry(lambda: dev.gather(pdev.all_reduce(programs.kmeans_totals(np, points, centres))), _flat)


def kmeans_numpy():
    return Entry(partial(programs.kmeans_totals, np, *programs.kmeans_data()), _flat)


def kmeans_jax():
    jax, _, place = jax_mesh(x64=False)
    points, centres = programs.kmeans_data()
    points, centres, step = place(points), place(centres, False), jax.jit(partial(programs.kmeans_totals, jax.numpy))
    return Entry(lambda: jax.block_until_ready(step(points, centres)), _flat)


def heat_ours():
    pdev, dev = our_device()
    u = dev.shard(programs.heat_data())

    def run():
        u[:, 1:-1] = programs.heat_interior(pdev.halo(u, 1))
        return u.wait()

    return Entry(run, dev.gather)


def heat_numpy():
    """Serial NumPy needs no halo: it keeps the two rows of zeros in its array."""
    padded = np.pad(programs.heat_data(), [(1, 1), (0, 0)])

    def run():
        padded[1:-1, 1:-1] = programs.heat_interior(padded)
        return padded[1:-1]

    return Entry(run)


def _heat_by_update(jax, u, spare):
    return jax.lax.dynamic_update_slice(spare, programs.heat_interior(u), (1, 1))


def _heat_by_mask(jax, u, spare):
    is_inside = jax.numpy.pad(jax.numpy.ones([length - 2 for length in u.shape], bool), 1)
    return jax.numpy.where(is_inside, jax.numpy.pad(programs.heat_interior(u), 1), u)


def heat_jax(step):
    """Two buffers take turns, and the spare one is donated, so no step allocates. It needs no halo."""
    jax, _, _ = jax_mesh()
    buffers = [jax.numpy.array(np.pad(programs.heat_data(), [(1, 1), (0, 0)])) for _ in range(2)]
    compiled = jax.jit(partial(step, jax), donate_argnums=1, keep_unused=True)

    def run():
        buffers[:] = compiled(*buffers).block_until_ready(), buffers[0]
        return buffers[0]

    return Entry(run, lambda u: np.array(u)[1:-1])


def _change(params):
    """The first step's update to the last two layers, over the learning rate."""
    return (_flat(programs.mlp_data()[0][2:]) - _flat(params[2:])) / RATE


def sgd_expected(batch):
    (w1, b1, w2, b2), x, onehot = programs.mlp_data(batch)
    hidden = np.tanh(x @ w1 + b1)
    weights = np.exp(hidden @ w2 + b2)
    slope = weights / weights.sum(axis=1, keepdims=True) - onehot
    return _flat([hidden.T @ slope, slope.sum(axis=0)])


def sgd_ours(batch, traced, split):
    pdev, dev = our_device()
    params, x, onehot = programs.mlp_data(batch)
    params = [pdev.Variable(dev.replicate(each)) for each in params]
    x, onehot = (dev.shard if split else dev.replicate)((x, onehot))

    def step(x, onehot):
        with pdev.GradientTape() as tape:
            loss = programs.mlp_loss_sum(np, params, x, onehot)
            loss = pdev.all_reduce(loss) if split else loss
        pdev.assign(params, [each - RATE * grad for each, grad in zip(params, tape.gradient(loss, params))])

    step = pdev.function(step) if traced else step

    def run():
        step(x, onehot)
        dev.wait()
        return params

    return Entry(run, _change)


def sgd_torch(batch):
    import torch

    torch.set_num_threads(DEVICES)
    params, x, onehot = programs.mlp_data(batch)
    params, x, onehot = (
        [torch.tensor(each, requires_grad=True) for each in params],
        torch.tensor(x),
        torch.tensor(onehot),
    )

    def run():
        grads = torch.autograd.grad(programs.mlp_loss_sum(torch, params, x, onehot), params)
        with torch.no_grad():
            for each, grad in zip(params, grads):
                each.sub_(grad, alpha=RATE)
        return params

    return Entry(run, lambda params: _change([each.detach().numpy() for each in params]))


def sgd_jax(batch, split):
    jax, _, place = jax_mesh(x64=False)
    params, x, onehot = programs.mlp_data(batch)
    if split:
        params, x, onehot = [place(each, False) for each in params], place(x), place(onehot)
    else:  # On one device, whose threads divide each op. Replicas would each do all the work.
        params, x, onehot = jax.device_put((params, x, onehot), jax.devices()[0])

    @partial(jax.jit, donate_argnums=0)
    def step(params, x, onehot):
        grads = jax.grad(partial(programs.mlp_loss_sum, jax.numpy))(params, x, onehot)
        return [each - RATE * grad for each, grad in zip(params, grads)]

    def run():
        params[:] = jax.block_until_ready(step(params, x, onehot))
        return params

    return Entry(run, _change)


def _sgd_case(batch, traced):
    contenders = {
        OURS: partial(sgd_ours, batch, traced, split=True),
        "replicated": partial(sgd_ours, batch, traced, split=False),
        "PyTorch": partial(sgd_torch, batch),
        "jax.jit": partial(sgd_jax, batch, split=True),
        "jax.jit, whole": partial(sgd_jax, batch, split=False),
    }
    title = f"SGD step on an MLP, batch of {batch}{', traced' if traced else ''}"
    return Case(title, contenders, partial(sgd_expected, batch), 1e-3)


CASES = {
    "all-reduce": Case(
        "all_reduce, 16 MB a device",
        {OURS: all_reduce_ours, "JAX psum": all_reduce_jax, "mpi4py": all_reduce_mpi},
        lambda: _rows().sum(axis=0),
    ),
    "kmeans": Case(
        "kmeans_totals, all-reduced",
        {OURS: kmeans_ours, "NumPy": kmeans_numpy, "jax.jit": kmeans_jax},
        lambda: _flat(kmeans_numpy().run()),
        1e-3,
    ),
    "heat": Case(
        "heat step, 2048 x 2048",
        {
            OURS: heat_ours,
            "NumPy": heat_numpy,
            "jit, by update": partial(heat_jax, _heat_by_update),
            "jit, by mask": partial(heat_jax, _heat_by_mask),
        },
        lambda: heat_numpy().run(),
    ),
    "sgd": _sgd_case(2048, traced=False),
    "sgd-traced": _sgd_case(2048, traced=True),
    "sgd-64": _sgd_case(64, traced=True),
}
