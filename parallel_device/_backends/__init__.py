"""Implementations of Device, their registry, and the workers that run them."""
