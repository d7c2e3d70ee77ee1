"""The steps that routines.py is written in: calls of SciPy's C functions, as Numba makes them."""

import ctypes
from functools import cache
from importlib import import_module
from typing import Any

from opsmith.frontend.capture import outside, streams
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.trials import Trial
from opsmith.frontend.registry import is_installed
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.dtypes import FLOAT64, INT32, UINT8

_LAPACK, _SPECIAL = "scipy.linalg.cython_lapack", "scipy.special.cython_special"
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


def _exports(module: str) -> dict[str, Any]:
    return import_module(module).__pyx_capi__ if is_installed("scipy") else {}


@cache
def _address(module: str, name: str) -> int:
    capsule = _exports(module)[name]
    return streams.pointer_in(capsule, _name_of(capsule))  # type: ignore[no-any-return]


def _function(module: str, name: str) -> Value:
    """Its address differs in each process, so each call asks for it."""
    trial = Trial(0, False, False)
    return streams.once(name, lambda: outside.later(_address, (module, name), {}, trial))  # type: ignore[no-any-return]


def has_lapack() -> bool:
    """With sizes of 32 bits."""
    capsule = _exports(_LAPACK).get("dgesv")
    return bool(capsule) and _name_of(capsule).startswith(b"void (int *, int *")


def lapack(name: str, *args: Any) -> Value:
    """Gives its status. It works on float64 arrays in Fortran's order."""

    def given(x: Any) -> Value:
        if isinstance(x, Value) and x.place:
            return x
        return astype(ord(x), UINT8) if isinstance(x, str) else astype(Value(lift(x).node), INT32)

    operands = [_function(_LAPACK, name), *map(given, args)]
    return current().staged().call("foreign.h", "call_lapack", operands, [INT32], writes=True)[0]  # type: ignore[no-any-return]


def special(name: str, args: list[Value]) -> Value | None:
    """None unless it has a form that takes and gives float64."""
    wanted = f"double ({'double, ' * len(args)}int __pyx_skip_dispatch)".encode()
    exports = _exports(_SPECIAL)
    for own in name, *(f"__pyx_fuse_{k}{name}" for k in ("0", "1", "2", "0_1", "1_1")):
        if own in exports and _name_of(exports[own]) == wanted:
            operands = [_function(_SPECIAL, own), *(astype(Value(x.node), FLOAT64) for x in args)]
            return current().staged().call("foreign.h", "call_special", operands, [FLOAT64])[0]  # type: ignore[no-any-return]
    return None
