"""A quantum wave packet meeting a double slit, by the split-step Fourier method."""

import numpy as np

x = np.linspace(-10, 10, 512, endpoint=False)
x, y = np.meshgrid(x, x)
k = 2 * np.pi * np.fft.fftfreq(512, 20 / 512)
wall = 200.0 * ((np.abs(x) < 0.2) & (np.abs(np.abs(y) - 1) > 0.4))
drift, kick = np.exp(-0.001j * (k[:, None] ** 2 + k**2)), np.exp(-0.002j * wall)
wave = np.exp(-((x + 2) ** 2 + y**2) / 2 + 8j * x)
for _ in range(80):
    wave = np.fft.ifft2(drift * np.fft.fft2(kick * wave))
print(f"{np.sum(np.abs(wave[x > 0]) ** 2):.9f}")
