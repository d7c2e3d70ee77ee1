"""Turns Python functions into Graphs."""
