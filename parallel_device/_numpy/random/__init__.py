"""Random numbers: the generators of the one import, and those of ``dev.default_rng``."""
