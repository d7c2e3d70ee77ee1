"""Kernels as C++: their source, compiling them, and loading them."""
