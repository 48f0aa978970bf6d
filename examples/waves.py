"""Ripples in a square pond: an ordinary NumPy script, but for its import."""

import argparse

from PIL import Image

import parallel_device.numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=1024, help="cells along each side")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--out", default="waves.png")
args = parser.parse_args()
if args.size < 3:
    parser.error("--size must be at least 3")

y, x = np.mgrid[: args.size, : args.size] / args.size
u = before = np.exp(-2000 * ((x - 0.3) ** 2 + (y - 0.4) ** 2))
for _ in range(args.steps):
    neighbours = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
    u, before = 2 * u - before + 0.25 * (neighbours - 4 * u), u

grey = (255 * (u - u.min()) / np.ptp(u)).astype(np.uint8)
Image.frombytes("L", grey.shape, grey.tobytes()).save(args.out, format="PNG")
print(f"The highest crest is {u.max():.17g}. Wrote {args.out}")
