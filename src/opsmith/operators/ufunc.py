"""`@ops.ufunc`: elementwise operators."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, overload

import numpy as np

from opsmith.codegen import units
from opsmith.errors import InvalidValueError, OpsmithError, own_errors
from opsmith.frontend.frameworks import is_lazy, part
from opsmith.frontend.promotion import NUMPY
from opsmith.frontend.trace import Captures, current
from opsmith.frontend.value import Value, lift
from opsmith.ir import dtypes
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.graph import Graph
from opsmith.operators.arguments import (
    Operand,
    Static,
    decode,
    describe_scalar,
    is_number,
)
from opsmith.operators.definition import MAX_OPERANDS, Definition, Names, define
from opsmith.operators.numpy_ufunc import Binding, Resolver
from opsmith.operators.operator import Operator, overrides_numpy
from opsmith.operators.outputs import check_outputs
from opsmith.operators.specialise import Specialiser
from opsmith.operators.tracing import inline
from opsmith.runtime.linker import Compiled


class Ufunc(Operator):
    """An elementwise operator. Call it as you would one of NumPy's ufuncs."""

    _options = ("out", "where", "dtype", "casting", "order", "subok")

    def __init__(self, definition: Definition, captures: Captures | None = None) -> None:
        super().__init__(definition, captures, by_shape=False)
        self._specialiser = specialiser = Specialiser(definition, self._promotion, self._captures)
        self._bound = lru_cache(64)(lambda binding: Resolver(specialiser, binding).make_ufunc(self))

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
        with own_errors(self._definition.name):
            return self._numpy_ufunc(tensors, keywords, kwargs.get("dtype")).outer(a, b, **kwargs)

    def at(self, array: Any, indices: Any, /, *others: Any, **kwargs: Any) -> None:
        """Updates `array[indices]` one index at a time, as `numpy.ufunc.at` does."""
        arrays = [array, *(x if overrides_numpy(x) else np.asarray(x) for x in others)]
        tensors, keywords = self._split("at", arrays, kwargs)
        with own_errors(self._definition.name):
            self._numpy_ufunc(tensors, keywords).at(array, indices, *tensors[1:], **kwargs)

    def _fold(self, method: str, array: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (array, _), keywords = self._split(method, [array, 0], kwargs)
        array = array if overrides_numpy(array) else np.asarray(array)
        ufunc = self._numpy_ufunc([array, array], keywords, folds=True)
        axis = args[0] if args else kwargs.get("axis", 0)
        if method == "reduce" and type(array) is np.ndarray and (axis is None or np.ndim(axis)):
            # NumPy would fold several axes in the order of their memory.
            array = np.asarray(array, order="C")
            if "where" in kwargs:
                kwargs["where"] = np.array(np.broadcast_to(kwargs["where"], array.shape), order="C")
        with own_errors(self._definition.name):
            return getattr(ufunc, method)(array, *args, **kwargs)

    def _split(
        self, method: str, tensors: list[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Takes the body's keywords out of `kwargs`, which leaves NumPy's."""
        definition = self._definition
        if len(definition.tensors) != len(tensors) or definition.mutates:
            raise InvalidValueError(
                f"{definition.name}.{method} needs an operator of {len(tensors)} tensor(s) that "
                "mutates none"
            )
        own = {name: kwargs.pop(name) for name in definition.keywords if name in kwargs}
        return self._plain(*definition.bind(tensors, own))

    def _show(self, stage: str, dtype: Any, /, **keywords: Any) -> str:
        tensors = [Operand(self._sample_dtype(dtype))] * len(self._definition.tensors)
        arguments = (*tensors, *self._sample_keywords(keywords))
        if stage == "graph":
            return str(self._specialiser.graph(arguments))
        kernel = self._specialiser.kernel(arguments)
        return str(kernel) if stage == "kernels" else units.source({"entry": kernel})

    def _graph_for(self, tensors: list[Any], keywords: dict[str, Any]) -> Graph:
        return self._specialiser.graph(self._described(tensors, keywords))

    def _outline(self) -> tuple[int, bool]:
        unknown = set(self._definition.static) - self._definition.defaults.keys()
        keywords, errors = self._sample_keywords(dict.fromkeys(unknown, 1)), []
        for dtype in self._guessed_dtypes():
            try:
                tensors = [Operand(dtype)] * len(self._definition.tensors)
                return len(self._specialiser.graph((*tensors, *keywords)).outputs), True
            except OpsmithError as error:
                errors.append(error)
        raise errors[0]

    def _compile(self, codes: bytes, statics: list[Any], shapes: object) -> Compiled:
        count = len(self._definition.signature.parameters)
        return self._specialiser.compiled(*decode(codes, statics, count))

    def _inline(self, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        values = [lift(tensor) for tensor in tensors]
        result = inline(self._definition, values, keywords, elementwise=True)
        results = result if isinstance(result, tuple) else (result,)
        # Every result has the shape of all the tensors, even those that it does not use.
        nodes = [value.node for value in values]
        results = tuple(Value(current().expand(x.node, *nodes), x.weak) for x in results)
        return results if isinstance(result, tuple) else results[0]

    def _run(self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any]) -> Any:
        if (
            any(map(is_lazy, tensors))
            and not options
            and not any(overrides_numpy(x) and not is_lazy(x) for x in tensors)
        ):
            return part("dask").run(self, tensors, keywords)
        plain = options.keys() <= {"out", "partial"} and not any(map(overrides_numpy, tensors))
        if plain and self._promotion is not NUMPY:
            return self._run_on_arrays(tensors, keywords, options)
        only_some = options.pop("partial", False)
        if options.keys() <= {"out"}:
            result = self._try_call(tuple(tensors), {**keywords, **options})
            if result is not NotImplemented:
                return result
        with own_errors(self._definition.name):
            ufunc = self._numpy_ufunc(tensors, keywords, options.get("dtype"))
            if (out := options.get("out")) is not None and out is not ...:
                outs = out if isinstance(out, tuple) else (out,)
                check_outputs(self._definition.name, outs, ufunc.nout, only_some)
                options["out"] = (*outs, *[None] * (ufunc.nout - len(outs)))
            return ufunc(*tensors, **options)

    def _numpy_ufunc(
        self, tensors: list[Any], keywords: dict[str, Any], dtype: Any = None, folds: bool = False
    ) -> np.ufunc:
        compiled_in = tuple(self._is_static(*item) for item in keywords.items())
        values = (v[()] if isinstance(v, np.ndarray) else v for v in keywords.values())
        numbers = tuple(describe_scalar(t) if is_number(t) else None for t in tensors)
        wanted = None if dtype is None else as_dtype(dtype)
        binding = Binding(tuple(map(Static, values)), compiled_in, numbers, 0, wanted, folds)
        return self._bound(replace(binding, outputs=self._count_outputs(tensors, binding)))

    def _count_outputs(self, tensors: list[Any], binding: Binding) -> int:
        """NumPy must know this before it shows the dtypes inside a DataFrame, so any will do."""
        allowed = self._definition.dtypes or (dtypes.FLOAT64, dtypes.INT64)
        errors = []
        for guess in (None, binding.dtype, *allowed):
            try:
                types = (
                    guess or as_dtype(getattr(t, "dtype", type(t)))
                    for t in tensors
                    if not is_number(t)
                )
                operands = [number or Operand(next(types)) for number in binding.numbers]
                return len(self._specialiser.graph((*operands, *binding.arguments())).outputs)
            except OpsmithError as error:
                errors.append(error)
        raise errors[0 if all(hasattr(t, "dtype") or is_number(t) for t in tensors) else -1]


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
        return Ufunc(define(function, name, dtypes, mutates, static, strict, MAX_OPERANDS))

    return decorate if function is None else decorate(function)
