"""Ops that make no step: small ones run at once, and mid-sized ones join the lazy graph."""
