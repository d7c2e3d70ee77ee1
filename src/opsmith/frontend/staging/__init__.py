"""Runs a body so that its writes, branches and loops become the statements of a procedure."""
