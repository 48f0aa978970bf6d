"""Lowering programs to kernels, and running those a tile at a time, with NumPy calls or as machine code."""
