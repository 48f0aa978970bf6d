"""What users touch: ParallelDevice, ParallelTensor, dev.numpy, collectives, queues and the trio calls."""
