"""Other libraries' tensors and programs. Each part loads when it is first needed."""
