"""Reaches the code for another framework by name, so that none of it loads until it is needed."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from opsmith.errors import error_like

TENSOR_FRAMEWORKS = ("torch", "paddle")
_ARRAY_TYPES = (("torch", "Tensor"), ("paddle", "Tensor"), ("cupy", "ndarray"))


@cache
def _framework_of(kind: Any) -> str | None:
    homes = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    return next((name for name, own in _ARRAY_TYPES if (name, own) in homes), None)


def framework_of(thing: Any) -> str | None:
    """The framework whose tensor it is, if that is not NumPy."""
    return _framework_of(type(thing))  # type: ignore[arg-type]


def is_loaded(name: str) -> bool:
    """One that another thread is still importing is not."""
    return name in sys.modules and not getattr(sys.modules[name].__spec__, "_initializing", False)


def is_lazy(thing: Any) -> bool:
    return type(thing).__module__.startswith("dask.array")


@cache
def part(path: str) -> Any:
    """A module of `opsmith.frameworks`, such as "torch.tensors"."""
    try:
        return import_module(f"opsmith.frameworks.{path}")
    except ModuleNotFoundError as error:
        if error.name != (name := path.partition(".")[0]):
            raise
        raise error_like(ImportError, f"this needs {name}: install opsmith[{name}]") from None
