"""Compiles, caches and loads generated source."""
