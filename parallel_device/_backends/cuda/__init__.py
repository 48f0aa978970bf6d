"""CUDA devices, through CuPy."""
