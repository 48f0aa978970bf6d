"""ParallelTensor: references, views, writes, and the protocols through which NumPy reaches them."""
