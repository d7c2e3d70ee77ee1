"""Operator schemas in PyTorch's notation, and the files that declare them."""
