"""`@ops.ufunc`: elementwise operators."""

from collections.abc import Callable
from typing import Any, overload

import numpy as np

from opsmith.errors import InvalidValueError, own_errors
from opsmith.operators.definition import Names, define
from opsmith.operators.engine.graph_engine import overrides_numpy
from opsmith.operators.engine.ufunc_engine import UfuncEngine
from opsmith.operators.operator import Operator
from opsmith.operators.ufuncs import plain_folds


class Ufunc(Operator[UfuncEngine]):
    """An elementwise operator. Call it as you would one of NumPy's ufuncs."""

    def reduce(self, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Folds an axis with this operator, as `numpy.ufunc.reduce` does."""
        return self._fold("reduce", array, args, kwargs)

    def accumulate(self, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Keeps every step of a fold, as `numpy.ufunc.accumulate` does."""
        return self._fold("accumulate", array, args, kwargs)

    def reduceat(self, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Folds slices of an axis, as `numpy.ufunc.reduceat` does."""
        return self._fold("reduceat", array, args, kwargs)

    def outer(self, a: Any, b: Any, /, **kwargs: Any) -> Any:
        """Applies the operator to every pair, as `numpy.ufunc.outer` does."""
        if not (overrides_numpy(a) or overrides_numpy(b)):
            a, b = np.asarray(a), np.asarray(b)
            return self(a[(..., *[None] * b.ndim)], b, **kwargs)
        tensors, keywords = self._split("outer", [a, b], kwargs)
        with own_errors(self._engine.definition.name):
            return self._engine.numpy_ufunc(tensors, keywords, kwargs.get("dtype")).outer(
                a, b, **kwargs
            )

    def at(self, array: Any, indices: Any, /, *others: Any, **kwargs: Any) -> None:
        """Updates `array[indices]` one index at a time, as `numpy.ufunc.at` does."""
        is_plain = len(others) == 1 and not kwargs and type(array) is np.ndarray
        plain = is_plain and self._engine.plain_ufunc(array.dtype)
        if plain and plain_folds.updated(plain, array, indices, *others):
            return
        arrays = [array, *(x if overrides_numpy(x) else np.asarray(x) for x in others)]
        tensors, keywords = self._split("at", arrays, kwargs)
        with own_errors(self._engine.definition.name):
            self._engine.numpy_ufunc(tensors, keywords).at(array, indices, *tensors[1:], **kwargs)

    def _fold(self, method: str, array: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(array) is np.ndarray and array.size:
            try:
                plain = self._engine.plain_fold(method, array.dtype, array.ndim, *args, **kwargs)
            except TypeError:  # an option that has no hash, such as `out`
                plain = None
            if plain is not None:
                return result if (result := plain(array)).ndim else result[()]
        (array, _), keywords = self._split(method, [array, 0], kwargs)
        array = array if overrides_numpy(array) else np.asarray(array)
        ufunc = self._engine.numpy_ufunc([array, array], keywords, folds=True)
        axis = args[0] if args else kwargs.get("axis", 0)
        if method == "reduce" and type(array) is np.ndarray and (axis is None or np.ndim(axis)):
            # NumPy would fold several axes in the order of their memory.
            array = np.asarray(array, order="C")
            if "where" in kwargs:
                kwargs["where"] = np.array(np.broadcast_to(kwargs["where"], array.shape), order="C")
        with own_errors(self._engine.definition.name):
            return getattr(ufunc, method)(array, *args, **kwargs)

    def _split(
        self, method: str, tensors: list[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Takes the body's keywords out of `kwargs`, which leaves NumPy's."""
        definition = self._engine.definition
        if len(definition.tensors) != len(tensors) or definition.mutates:
            raise InvalidValueError(
                f"{definition.name}.{method} needs an operator of {len(tensors)} tensor(s) that "
                "mutates none"
            )
        own = {name: kwargs.pop(name) for name in definition.keywords if name in kwargs}
        return self._engine.plain(*definition.bind(tensors, own))


@overload
def ufunc(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = ...,
    dtypes: Any = ...,
    mutates: Names = ...,
    static: Names = ...,
    strict: bool = ...,
) -> Ufunc: ...
@overload
def ufunc(
    *,
    name: str | None = ...,
    dtypes: Any = ...,
    mutates: Names = ...,
    static: Names = ...,
    strict: bool = ...,
) -> Callable[[Callable[..., Any]], Ufunc]: ...
def ufunc(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    dtypes: Any = None,
    mutates: Names = (),
    static: Names = (),
    strict: bool = False,
) -> Any:
    """Turns a function of scalars into an elementwise operator.

    Positional parameters are tensors, and keyword-only ones are scalars.

    name: "op" or "namespace::op". The default is the function's name, in `opsmith`.
    dtypes: the dtypes that tensors may have.
    mutates: the tensors to update in place. The body returns their new values first.
    static: numeric keywords to compile in, so that they can bound a loop.
    strict: round after every step, as eager code does, and fuse no multiply-add.
    """

    def decorate(function: Callable[..., Any]) -> Ufunc:
        return Ufunc(
            UfuncEngine(define(function, name, dtypes, mutates, static, strict, elementwise=True))
        )

    return decorate if function is None else decorate(function)
