"""The op registry: one `Op` record per function. Importing a module below registers its family of ops.

`op_of` imports ``fft`` when it meets such a function, as NumPy too leaves that module until it is used.
"""

from . import elementwise, general, joins, products, reductions, views  # noqa: F401
