"""What runs an operator: tracing for a call, compiling, and finding the code again."""
