"""The `opsmith` command."""
