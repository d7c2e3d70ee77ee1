"""What a body may touch. `known.py` is the table of it, and anything else is refused."""
