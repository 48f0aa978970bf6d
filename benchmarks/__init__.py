"""Speed, as ratios to peers in the same run. See ``python -m benchmarks --help``."""
