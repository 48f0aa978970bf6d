"""Gradients: tapes, accumulators and the derivatives that they use."""
