"""Turning a trace into a recording that is cheap to replay."""
