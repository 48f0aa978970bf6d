"""The logic of ``parallel_device.numpy``, the module that stands in for NumPy."""
