"""Pure functions from a program, and the metadata of its inputs, to kernels."""
