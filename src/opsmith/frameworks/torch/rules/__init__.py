"""Our own decompositions of PyTorch's operators, written in its other operators."""
