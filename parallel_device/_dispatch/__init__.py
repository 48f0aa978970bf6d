"""The host's side of an op: immutable values, ordering, back-pressure, waiting, and hooks for tapes and tracing."""
