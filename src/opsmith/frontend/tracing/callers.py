"""What a traced value says about itself: what the caller's own array or number would."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from opsmith.frontend.registry import TENSOR_FRAMEWORKS, is_installed
from opsmith.frontend.tracing.trace import Frozen, current, is_tracing
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Node

_NUMBERS = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def framework() -> str:
    return current().ambient.framework if is_tracing() else "numpy"


def real_type(node: Node, weak: bool, place: Any = None) -> type:
    trace = current()
    if weak:
        return _NUMBERS[node.dtype.kind]
    if framework() in TENSOR_FRAMEWORKS and is_installed(framework()):
        return import_module(framework()).Tensor  # type: ignore[no-any-return]
    if trace.elementwise or not (node.shape or place):
        return node.dtype.numpy.type
    if trace.promotion.name == "jax" and not (place and place.memory.is_numpys):
        return sys.modules["jax"].Array  # type: ignore[no-any-return]
    return (sys.modules.get("cupy", np) if trace.on_gpu else np).ndarray  # type: ignore[no-any-return]


class SharedDType(Frozen):
    """Both NumPy's dtype and another framework's, for a body that serves the arrays of both."""

    def __init__(self, dtype: DType, theirs: Any) -> None:
        self.dtype, self.theirs = dtype.numpy, theirs  # NumPy reads the first

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dtype if hasattr(self.dtype, name) else self.theirs, name)

    def __eq__(self, other: Any) -> bool:
        own = other.theirs if isinstance(other, SharedDType) else other
        return bool(self.theirs == own if type(own) is type(self.theirs) else self.dtype == own)

    def __hash__(self) -> int:
        return hash(self.theirs)

    def __repr__(self) -> str:
        return str(self.theirs)

    def is_one_with(self, other: Any) -> bool:
        return self.theirs is (other.theirs if isinstance(other, SharedDType) else other)


def dtype_for(dtype: DType) -> Any:
    """`x.dtype`, as a body gets it."""
    name = framework()
    theirs = getattr(sys.modules.get(name), dtype.name, None) if name in TENSOR_FRAMEWORKS else None
    return dtype.numpy if theirs is None else SharedDType(dtype, theirs)
