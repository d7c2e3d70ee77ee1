"""NumPy's functions, and those of neural networks, written over traced values."""
