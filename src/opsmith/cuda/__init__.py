"""CUDA kernels: their source, compiling them, and calls on device arrays."""
