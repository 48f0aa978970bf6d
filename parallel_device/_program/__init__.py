"""What to compute, as frozen data: specs, instructions and programs."""
