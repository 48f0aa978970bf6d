"""Reduce a photograph to a few colours with k-means, on all cores, and compare with plain NumPy."""

import argparse
import sys
import time

import numpy
from PIL import Image, ImageOps
from tqdm import trange

import parallel_device as pdev
import parallel_device.numpy as np

ROUNDS = 12


def nearest(pixels, palette):
    """The number of the palette colour that is closest to each pixel."""
    return ((palette * palette).sum(axis=1) - 2.0 * (pixels @ palette.T)).argmin(axis=1)


def kmeans(np, pixels, palette, label):
    """Lloyd's algorithm. `np` is either module, so that the two can be timed on the same code."""
    pixels, palette = np.array(pixels), np.array(palette)
    for _ in trange(ROUNDS, desc=label, leave=False):
        member = (nearest(pixels, palette)[:, None] == np.arange(len(palette))).astype(pixels.dtype)
        sums, counts = member.T @ pixels, member.sum(axis=0)[:, None]
        palette, before = np.where(counts > 0, sums / np.maximum(counts, 1), palette), palette
        if np.array_equal(palette, before):
            break
    return numpy.array(palette), numpy.array(nearest(pixels, palette))


def first_palette(pixels, colors):
    """k-means++ on a sample: each colour is likely to be far from those chosen before it."""
    rng = np.random.default_rng(0)
    sample = pixels[rng.integers(len(pixels), size=4096)]
    chosen, distance = [], np.full(len(sample), np.inf)
    for _ in range(colors):
        is_spread = chosen and distance.any()
        chosen.append(sample[rng.choice(len(sample), p=distance / distance.sum() if is_spread else None)])
        distance = np.minimum(distance, ((sample - chosen[-1]) ** 2).sum(axis=1))
    return np.array(chosen)


def in_eight_bits(greys, path):
    """Scale by the range of the values, since the type does not tell it: 12-bit greys are kept in 16 bits."""
    finite = greys[numpy.isfinite(greys)]
    if not finite.size:
        sys.exit(f"Cannot read {path}: no pixel has a finite value")
    low, high = finite.min(), finite.max()
    if low == high:  # With no range to go by, it becomes a middle grey.
        low, high = low - abs(low) - 1, high + abs(high) + 1
    print(f"Greys from {low:g} to {high:g} are scaled to 8 bits.")
    return numpy.rint(numpy.interp(numpy.nan_to_num(greys, nan=low), (low, high), (0, 255))).astype(np.uint8)


def read_picture(path):
    if path is None:
        from skimage import data

        return Image.fromarray(data.retina())
    try:
        picture = ImageOps.exif_transpose(Image.open(path))
    except (OSError, Image.DecompressionBombError) as error:
        sys.exit(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}")
    if picture.mode.startswith(("I", "F")):  # Pillow would clip deep greys to 255, not scale them.
        picture = Image.fromarray(in_eight_bits(numpy.asarray(picture, np.float64), path))
    return picture.convert("RGBA" if picture.has_transparency_data else "RGB")


def count(text):
    if not 1 <= int(text) <= 256:
        raise argparse.ArgumentTypeError(f"must be from 1 to 256: got {text}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="by default, scikit-image's picture of a retina")
    parser.add_argument("--colors", type=count, default=16)
    parser.add_argument("--devices", type=count, help="by default, one per core")
    parser.add_argument("--out", default="quantized.png", help="where to write the before-and-after PNG")
    args = parser.parse_args()
    if args.devices:
        pdev.set_default_device(pdev.ParallelDevice(args.devices))

    before = numpy.asarray(read_picture(args.image))
    # Whole numbers in float64 add up exactly, so the result does not depend on how the pixels are divided.
    pixels = before[..., :3].reshape(-1, 3).astype(np.float64)
    start = numpy.array(first_palette(pixels, args.colors))
    print(f"{before.shape[1]} x {before.shape[0]} pixels, {args.colors} colours, {ROUNDS} rounds")

    began = time.perf_counter()
    palette, labels = kmeans(np, pixels, start, "parallel_device")
    ours = time.perf_counter() - began

    began = time.perf_counter()
    plain_palette, _ = kmeans(numpy, pixels, start, "NumPy")
    plain = time.perf_counter() - began

    difference = np.abs(palette - plain_palette).max()
    devices = len(pdev.default_device())
    print(f"NumPy {plain:.2f} s, parallel_device on {devices} devices {ours:.2f} s: {plain / ours:.1f}x")
    print(f"The palettes {'agree' if difference < 0.5 else 'DIFFER'}: at most {difference:.2g} of 255 apart.")

    after = before.copy()
    after[..., :3] = np.rint(palette).astype(np.uint8)[labels].reshape(*before.shape[:2], 3)
    try:
        Image.fromarray(numpy.hstack([before, after])).save(args.out, format="PNG")
    except OSError as error:
        sys.exit(f"Cannot write {args.out}: {error.strerror or error}")
    print(f"Wrote {args.out}")
    return 0 if difference < 0.5 else 1


if __name__ == "__main__":
    sys.exit(main())
