"""Gradients, variables and checkpoints."""
