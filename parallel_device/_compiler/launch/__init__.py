"""Running kernels: their memory, their threads, and the choice between NumPy's loops and machine code."""
