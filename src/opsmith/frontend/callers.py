"""What a traced value says about itself: what the caller's own array or number would."""

import sys
from importlib import import_module
from types import FrameType
from typing import Any

import numpy as np

from opsmith.frontend import frames
from opsmith.frontend.registry import TENSOR_FRAMEWORKS, is_installed
from opsmith.frontend.trace import Frozen, current, is_tracing
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Node

_NUMBERS = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
# Libraries' own tests of a type, which answer for their callers.
_ASKING_FOR_USERS = ("is_tensor", "isscalar", "wrapper")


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
    return (sys.modules.get("cupy", np) if trace.on_gpu else np).ndarray  # type: ignore[no-any-return]


def asks_for_class(frame: FrameType) -> bool:
    """Whether a user's `isinstance` or `match` is what reads `__class__`."""
    asker = frame.f_back if frame.f_code.co_name == "__instancecheck__" else frame
    if asker is None or frames.is_internal(frame) or frames.is_internal(asker):
        return False
    is_users = frames.is_users(asker) or asker.f_code.co_name in _ASKING_FOR_USERS
    return is_users and is_tracing() and frames.is_testing_class(frame)


class SharedDType(Frozen):
    """Both NumPy's dtype and another framework's, for a body that serves the arrays of both."""

    def __init__(self, dtype: DType, theirs: Any) -> None:
        self.dtype, self._theirs = dtype.numpy, theirs  # NumPy reads the first

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dtype if hasattr(self.dtype, name) else self._theirs, name)

    def __eq__(self, other: Any) -> bool:
        is_foreign = type(other).__module__.partition(".")[0] in TENSOR_FRAMEWORKS
        return bool(self._theirs == other if is_foreign else self.dtype == other)

    def __hash__(self) -> int:
        return hash(self._theirs)

    def __repr__(self) -> str:
        return str(self._theirs)


def dtype_for(dtype: DType, frame: FrameType) -> Any:
    """`x.dtype`, as the code in this frame asks for it."""
    name = framework()
    if name not in TENSOR_FRAMEWORKS or name not in sys.modules or not frames.is_users(frame):
        return dtype.numpy
    theirs, use = getattr(sys.modules[name], dtype.name, None), frames.next_use(frame)
    if theirs is None:
        return dtype.numpy
    names = frame.f_code.co_names
    reads_member = use is not None and use.opname in ("LOAD_ATTR", "LOAD_METHOD")
    is_theirs = name in names and not reads_member and {"np", "numpy"}.isdisjoint(names)
    return (
        theirs if is_theirs or frames.is_compared_by_identity(frame) else SharedDType(dtype, theirs)
    )
