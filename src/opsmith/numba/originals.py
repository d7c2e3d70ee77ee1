"""Where Numba itself is loaded, its functions and types stand for ours in any body."""

import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from opsmith.frontend.capture import rules, table
from opsmith.frontend.staging import sequences
from opsmith.numba import missing, threads, typed, types
from opsmith.numba.functions import NumbaFunction
from opsmith.operators.ufuncs.ufunc import ufunc

translated = table.translated


def _element(theirs: Any) -> types.Element:
    own: types.Element = types.from_dtype(import_module("numba.np.numpy_support").as_dtype(theirs))
    return own


def _type(theirs: Any) -> types.Type:
    own = sys.modules["numba"].types
    if isinstance(theirs, own.Number | own.Boolean | own.Record | own.NPDatetime | own.NPTimedelta):
        return _element(theirs)
    if isinstance(theirs, own.Array):
        return types.Array(_element(theirs.dtype), theirs.ndim, theirs.layout)
    if isinstance(theirs, own.BaseTuple):
        return types.Tuple(list(map(_type, theirs.types)))
    if isinstance(theirs, own.List | own.ListType):
        return types.ListType(_type(theirs.dtype))
    if isinstance(theirs, own.DictType):
        return types.DictType(_type(theirs.key_type), _type(theirs.value_type))
    if isinstance(theirs, own.Optional):
        return types.Optional(_type(theirs.type))
    return types.Opaque(theirs.name)


def _function(theirs: Any, signatures: Any, is_ufunc: bool) -> NumbaFunction:
    options = {name: theirs.targetoptions.get(name) for name in ("fastmath", "parallel")}
    options["error_model"] = theirs.targetoptions.get(
        "error_model", "numpy" if is_ufunc else "python"
    )
    options["locals"] = {name: _type(x) for name, x in theirs.locals.items()}
    own = [types.Signature(_type(x.return_type), tuple(map(_type, x.args))) for x in signatures]
    return NumbaFunction(theirs.py_func, own, options, is_ufunc)


def _dispatcher(theirs: Any) -> NumbaFunction:
    return _function(theirs, () if theirs._can_compile else theirs.nopython_signatures, False)


def _ufunc(theirs: Any) -> Any:
    inner = theirs._dispatcher
    signatures = [x.signature for x in inner.overloads.values()] if theirs._frozen else ()
    return ufunc(_function(inner, signatures, True))


def _once(translate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """So that a body sees one object for each of theirs."""
    known = weakref.WeakKeyDictionary[Any, Any]()
    return lambda theirs: known.get(theirs) or known.setdefault(theirs, translate(theirs))


def _is_overloaded(function: Any) -> bool:
    """Whether Numba would compile another body for it. `register_jitable` keeps the same one."""
    registry = sys.modules["numba.core.typing.templates"].builtin_registry
    templates = (x for own, kind in registry.globals if own is function for x in kind.templates)
    bodies = (getattr(x, "_overload_func", None) for x in templates)
    return any(x is None or "register_jitable" not in x.__qualname__ for x in bodies)


def fill_table(numba: ModuleType) -> None:
    table.translations(_once(_type), numba.types.Type)
    table.translations(_once(_dispatcher), numba.core.dispatcher.Dispatcher)
    table.translations(_once(_ufunc), numba.np.ufunc.dufunc.DUFunc)
    table.functions(rules.rule(rules.new_range), numba.prange)
    sequences.PARALLEL.append(numba.prange)
    theirs = import_module("numba.typed")
    table.substitute(theirs.List, typed.List)
    table.substitute(theirs.Dict, typed.Dict)
    table.substitute(numba.literal_unroll, missing.literal_unroll)
    table.substitute(numba.objmode, missing.Missing("numba.objmode"))
    table.substitute(numba.get_num_threads, threads.get_num_threads)
    for name in ("ListType", "DictType", "Tuple", "UniTuple", "Array"):
        table.substitute(getattr(numba.types, name), getattr(types, name))
    missing.FINDERS.append(_is_overloaded)
