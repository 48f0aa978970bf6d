"""ParallelDevice and the public calls around it: placement, functions, collectives, queues and variables."""
