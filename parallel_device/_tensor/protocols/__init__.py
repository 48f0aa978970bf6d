"""The protocols that a tensor implements: operators, methods, conversions, ufuncs and NumPy's functions."""
