"""Makes `import numba` find this package."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from opsmith import settings
from opsmith.errors import error_like
from opsmith.numba import missing, typed, types
from opsmith.numba.functions import Dispatcher
from opsmith.numba.missing import Missing

VERSION = "0.68.0"  # of the Numba whose rules these are


def _members(name: str) -> dict[str, Any]:
    """Of the module that Numba has under this name. Any other member is `Missing`."""
    package = sys.modules["opsmith.numba"]
    warnings = "NumbaWarning NumbaPerformanceWarning NumbaDeprecationWarning NumbaTypeSafetyWarning"
    errors: dict[str, Any] = dict.fromkeys(("NumbaError", "TypingError"), package.TypingError)
    errors |= dict.fromkeys(
        f"{warnings} NumbaPendingDeprecationWarning".split(), package.PerformanceWarning
    )
    extending = {"overload": missing.overload, "register_jitable": missing.register_jitable}
    config = SimpleNamespace(
        DISABLE_JIT=0, NUMBA_NUM_THREADS=settings.num_threads(), THREADING_LAYER="default"
    )
    known: dict[str, dict[str, Any]] = {
        "": {**vars(package), **errors, "__version__": VERSION, "config": config},
        **dict.fromkeys(("types", "core.types", "np.numpy_support"), vars(types)),
        **dict.fromkeys(("typed", "typed.typedlist", "typed.typeddict"), vars(typed)),
        **dict.fromkeys(("extending", "core.extending"), extending),
        "core.errors": errors,
        "core.dispatcher": {"Dispatcher": Dispatcher},
        "core.registry": {"CPUDispatcher": Dispatcher},
    }
    known["extending"]["is_jitted"] = lambda function: isinstance(function, Dispatcher)
    found = known.get(name.removeprefix("numba").lstrip("."), {})
    is_public = (x for x in found if x[0] != "_" or x == "__version__")
    return {x: found[x] for x in is_public if not isinstance(found[x], ModuleType)}


_PACKAGES = frozenset(
    """numba.types numba.typed numba.extending numba.experimental numba.core numba.core.types
    numba.core.errors numba.core.extending numba.core.dispatcher numba.core.registry numba.np
    numba.np.numpy_support""".split()
)


class _Module(ModuleType):
    is_opsmiths = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if (whole := f"{self.__name__}.{name}") in _PACKAGES:
            return __import__(whole, fromlist=["_"])
        return vars(self).setdefault(name, Missing(whole))


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        is_ours = name.partition(".")[0] == "numba" and not name.startswith("numba.cuda")
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_members(module.__name__))


def install() -> None:
    """From now on, `import numba` gives this package. Call it before any package imports Numba."""
    if not isinstance(sys.modules.get("numba", _Module("")), _Module):
        raise error_like(
            ImportError, "Numba itself is already imported; call install() before that"
        )
    if not any(isinstance(x, _Finder) for x in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
