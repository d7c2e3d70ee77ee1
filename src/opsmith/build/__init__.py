"""Builds standalone libraries, and loads them."""
