"""Lloyd's algorithm on a cloud of points."""

import numpy as np

rng = np.random.default_rng(3)
points = rng.normal(size=(20_000, 4)) + 2 * rng.integers(0, 3, (20_000, 4))
centres = points[:10].copy()
for _ in range(100):
    labels = np.argmin(np.linalg.norm(points[:, None] - centres, axis=2), axis=1)
    centres = np.array([points[labels == label].mean(axis=0) for label in range(len(centres))])
print(np.bincount(labels), centres[0])
