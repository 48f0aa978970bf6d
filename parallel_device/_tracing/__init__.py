"""Traced functions, and loops that run on the devices."""
