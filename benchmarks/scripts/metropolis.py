"""A random-walk sampler for a straight line through fifty points: small arrays only."""

import numpy as np

np.random.seed(8)
x = np.linspace(0, 1, 50)
y = 2 * x + 1 + 0.3 * np.random.randn(len(x))


def log_density(line):
    return -0.5 * np.sum(((y - line[0] * x - line[1]) / 0.3) ** 2)


chain = np.zeros((60_000, 2))
density = log_density(chain[0])
for step in range(1, len(chain)):
    proposal = chain[step - 1] + 0.1 * np.random.randn(2)
    if np.log(np.random.rand()) < (proposed := log_density(proposal)) - density:
        chain[step], density = proposal, proposed
    else:
        chain[step] = chain[step - 1]
print(chain[1000:].mean(axis=0))
