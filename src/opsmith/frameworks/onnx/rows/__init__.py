"""The bodies of ONNX's operators, a family in each file. `table.py` says how they are called."""
