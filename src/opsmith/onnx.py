"""opsmith as a back end of ONNX's. It needs the `onnx` package."""

from opsmith.frameworks.onnx.backend import Backend

__all__ = ["Backend"]
