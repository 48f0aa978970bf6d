"""Edge-preserving diffusion of a noisy colour picture, and then its edges."""

import numpy as np

rng = np.random.default_rng(7)
rows, columns = np.mgrid[:480, :640]
picture = np.stack([(rows // 60 + columns // 80 + shift) % 3 / 2 for shift in range(3)], axis=-1)
picture = np.clip(picture + rng.normal(0, 0.1, picture.shape), 0, 1).astype(np.float32)
for _ in range(50):
    change = np.zeros_like(picture)
    for axis in (0, 1):
        for shift in (-1, 1):
            step = np.roll(picture, shift, axis) - picture
            change += step / (1 + np.sum(step**2, axis=2, keepdims=True) / 0.02)
    picture += 0.2 * change
edges = np.hypot(*np.gradient(picture.mean(axis=2))) > 0.05
print(edges.sum(), (picture * 255).astype(np.uint8).mean())
