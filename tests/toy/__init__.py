"""A tiny recipe with all that the core must handle: lengths, two loss terms, BatchNorm, noise and faults."""
