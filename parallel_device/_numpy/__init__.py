"""NumPy's namespace on a device: ``dev.numpy``, and ``parallel_device.numpy`` on the default device."""
