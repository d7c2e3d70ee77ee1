"""Reverse-mode differentiation of a trace."""
