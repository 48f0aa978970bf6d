"""Devices, their threads, steps, the buffer pool and waiting. Nothing here knows about tensors."""
