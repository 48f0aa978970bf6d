"""How the team divides the work of an op, with NumPy's bits."""
