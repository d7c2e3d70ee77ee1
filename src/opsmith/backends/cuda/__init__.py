"""Kernels as CUDA C++ and Triton: their source, compiling them, and laying them out."""
