"""`ops.ufunc`, and NumPy's protocols for it."""
