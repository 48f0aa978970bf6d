"""The host's side: immutable values, ordering, back-pressure, waiting, and the hook that tapes use."""
