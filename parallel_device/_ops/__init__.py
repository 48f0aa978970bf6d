"""What is known of each op: one record per function, in files by family, and the arithmetic of collectives."""

from . import general, joins, maps, products, reductions, transforms, views  # noqa: F401

# These add to the records above.
from . import composites  # noqa: F401  # isort: skip
from . import index_maps  # noqa: F401  # isort: skip
from .division import axis_rules, lookups, moves, selection  # noqa: F401
from .division import products as divided_products  # noqa: F401
