"""opsmith: write a tensor operator once, and run it as a fused SIMD kernel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opsmith import frameworks as frameworks  # which fills the registries
from opsmith.errors import OpsmithError as OpsmithError
from opsmith.frontend.annotations import DimVar as DimVar
from opsmith.frontend.annotations import DTypeVar as DTypeVar
from opsmith.frontend.annotations import Tensor as Tensor
from opsmith.frontend.capture.constants import constant as constant
from opsmith.frontend.tracing.rewrites import Rewrite as Rewrite
from opsmith.operators.elementwise_functions import *  # noqa: F403
from opsmith.operators.function import compile as compile
from opsmith.operators.tensor_functions import *  # noqa: F403
from opsmith.operators.ufuncs.ufunc import ufunc as ufunc
from opsmith.schema.model import Schema as Schema

__version__ = "0.2.0"

if TYPE_CHECKING:
    from opsmith.build.opening import load as load
    from opsmith.frontend.staging.sequences import prange as prange
    from opsmith.library.library import Library as Library
    from opsmith.operators.jit.function import jit as jit
    from opsmith.selection.recording import record as record
    from opsmith.selection.selection import Selection as Selection

    aten: Library

# These load on first use, which keeps `import opsmith` quick.
_LAZY = {
    "jit": "operators.jit.function",
    "prange": "frontend.staging.sequences",
    "Library": "library.library",
    "aten": "library.library",
    "Selection": "selection.selection",
    "record": "selection.recording",
    "load": "build.opening",
}


def __getattr__(name: str) -> Any:
    if name in ("torch", "onnx"):
        return import_module(f"opsmith.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'opsmith' has no attribute {name!r}")
    found = getattr(import_module(f"opsmith.{_LAZY[name]}"), name)
    return globals().setdefault(name, found() if name == "aten" else found)


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]
