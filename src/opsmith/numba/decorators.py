"""Numba's decorators, with its ways to call them."""

from collections.abc import Callable
from typing import Any

from opsmith.numba import originals
from opsmith.numba.functions import Dispatcher, NumbaFunction, function_of
from opsmith.numba.gufuncs import GUFunc
from opsmith.numba.types import Signature, Type, signature_of
from opsmith.operators.ufuncs.ufunc import ufunc


def _signatures(given: Any) -> list[Signature]:
    return list(map(signature_of, given if isinstance(given, list) else [given] * bool(given)))


def _is_function(thing: Any) -> bool:
    return callable(thing) and not isinstance(thing, Type)


def _plain(function: Any) -> Any:
    return getattr(function, "py_func", function)


def jit(signature_or_function: Any = None, locals: Any = None, **options: Any) -> Any:
    """Compiles a function by Numba's rules, as `numba.njit` does. A function that Numba has
    decorated keeps its signatures and options, but for those that are given here."""
    options |= {"locals": locals} if locals else {}
    is_bare = _is_function(signature_or_function)
    signatures = [] if is_bare else _signatures(signature_or_function)

    def decorate(function: Any) -> Dispatcher:
        function = originals.translated(function)
        function = function_of(function) if isinstance(function, Dispatcher) else function
        if not isinstance(function, NumbaFunction):
            return Dispatcher(NumbaFunction(function, signatures, options))
        original, own, earlier, _ = function.definition()
        return Dispatcher(NumbaFunction(original, signatures or own, earlier | options))

    return decorate(signature_or_function) if is_bare else decorate


def vectorize(ftylist_or_function: Any = (), **options: Any) -> Any:
    """Makes a ufunc of a function of scalars, as `numba.vectorize` does."""
    is_bare = _is_function(ftylist_or_function)
    signatures = [] if is_bare else _signatures(ftylist_or_function)

    def decorate(function: Any) -> Any:
        own = {"error_model": "numpy", **options}
        return ufunc(NumbaFunction(_plain(function), signatures, own, is_ufunc=True))

    return decorate(ftylist_or_function) if is_bare else decorate


def guvectorize(*args: Any, **options: Any) -> Callable[[Callable[..., Any]], GUFunc]:
    """Takes signatures, if any, and a layout such as "(n),()->(n)", as `numba.guvectorize` does."""
    *given, layout = args
    signatures = [x for own in given for x in _signatures(own)]
    return lambda function: GUFunc(_plain(function), signatures, layout, options)
