"""The Ising model on a periodic lattice, with Metropolis updates of one colour of a checkerboard at a time."""

import numpy as np

rng = np.random.default_rng(1)
size, temperature = 256, 2.27
spins = rng.choice([-1.0, 1.0], (size, size))
colour = np.add.outer(np.arange(size), np.arange(size)) % 2
magnetisation = []
for sweep in range(600):
    neighbours = np.roll(spins, 1, 0) + np.roll(spins, -1, 0) + np.roll(spins, 1, 1) + np.roll(spins, -1, 1)
    flips = (rng.random(spins.shape) < np.exp(-2 * spins * neighbours / temperature)) & (colour == sweep % 2)
    spins[flips] *= -1
    magnetisation.append(spins.mean())
print(np.mean(magnetisation), np.std(magnetisation))
