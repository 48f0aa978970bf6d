"""Devices, their threads, steps and waiting. Knows nothing of NumPy or tensors."""
