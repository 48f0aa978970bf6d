"""Running a program on one slot: for a batch of steps, a flush of the lazy graph, or a replay."""
