"""The op registry: one `Op` record per function. Importing a module below registers its family of ops."""

from . import elementwise, fft, general, joins, products, reductions, views  # noqa: F401
