"""The Graph, its dtypes and its primitives."""
