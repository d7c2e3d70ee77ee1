"""`ops.jit`."""
