"""What is known of each op: its result, its views and writes, and the arithmetic of collectives."""

from . import maps  # noqa: F401
