"""Transformations from Graph to Graph, and from Graph to kernels."""
