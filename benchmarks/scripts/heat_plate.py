"""Heat spreading through a plate with a hot edge and insulated sides."""

import numpy as np

plate = np.zeros((300, 300))
plate[0] = 100.0
for _ in range(2500):
    middle = plate[1:-1, 1:-1]
    plate[1:-1, 1:-1] = middle + 0.2 * (
        plate[2:, 1:-1] + plate[:-2, 1:-1] + plate[1:-1, 2:] + plate[1:-1, :-2] - 4 * middle
    )
    plate[:, 0], plate[:, -1] = plate[:, 1], plate[:, -2]
print(plate.mean(), plate[40, 150])
