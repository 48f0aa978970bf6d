"""ParallelDevice and what hangs on it: placement, functions, collectives, queues, draws and variables."""
