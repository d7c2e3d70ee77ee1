"""The built-in operators, under PyTorch's names and with its semantics."""
