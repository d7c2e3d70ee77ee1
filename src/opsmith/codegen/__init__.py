"""Turns kernels into source code."""
