"""Gradients: tapes, accumulators and their rules."""
