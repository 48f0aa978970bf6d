"""From programs to kernels, and running those a tile at a time: through NumPy, or as machine code."""
