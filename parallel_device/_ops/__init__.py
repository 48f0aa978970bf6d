"""What is known of each op: one record per function, in files by family, and the arithmetic of collectives."""

from . import general, joins, maps, products, reductions, transforms, views  # noqa: F401
from .division import axis_rules  # noqa: F401
