"""Reads ONNX models. Only the `onnx` package is needed, and only to parse them."""
