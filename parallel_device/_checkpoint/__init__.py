"""Checkpoints: trees of tensors and arrays, in safetensors files."""
