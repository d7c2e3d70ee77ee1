"""What runs an elementwise operator."""

import math
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from opsmith.backends.cpu import units
from opsmith.backends.protocol import Backend, Compiled, Needs, Program
from opsmith.errors import OpsmithError, Unfinished, own_errors
from opsmith.frontend.annotations import Tensor
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.registry import ADAPTERS, LAZY_CALLS, framework_of, is_lazy
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.promotion import NUMPY
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, lift, tuple_like
from opsmith.ir import dtypes
from opsmith.ir.dtypes import DType, as_dtype
from opsmith.ir.orders import Ranks
from opsmith.ir.printing import printed
from opsmith.operators.definition import Definition, define, with_parameters
from opsmith.operators.engine.arguments import (
    Argument,
    Operand,
    Static,
    describe_scalar,
    is_number,
)
from opsmith.operators.engine.function_engine import FunctionEngine
from opsmith.operators.engine.graph_engine import GraphEngine, TensorCall, overrides_numpy
from opsmith.operators.engine.inlining import inline
from opsmith.operators.engine.outputs import check_outputs
from opsmith.operators.engine.specialise import Specialiser
from opsmith.operators.engine.tracer import Traced
from opsmith.operators.ufuncs.numpy_ufunc import Binding, Resolver
from opsmith.operators.ufuncs.plain_folds import plain_fold, plain_ufunc


class UfuncEngine(GraphEngine):
    options = ("out", "where", "dtype", "casting", "order", "subok")

    def __init__(self, definition: Definition, captures: Captures | None = None) -> None:
        super().__init__(definition, captures)
        self.specialiser = specialiser = Specialiser(self.tracer)
        self.bound = lru_cache(64)(lambda binding: Resolver(specialiser, binding).make_ufunc(self))
        self.plain_ufunc = lru_cache(partial(plain_ufunc, specialiser))
        self.plain_fold = lru_cache(typed=True)(partial(plain_fold, self.plain_ufunc))

    @cached_property
    def as_function(self) -> FunctionEngine:
        """What a GPU and XLA run."""
        d = self.definition

        def body(*tensors: Any, **keywords: Any) -> Any:
            return self.inline(list(tensors), keywords)

        own = define(
            with_parameters(body, d.tensors, d.keywords), d.qualified_name, static=d.static
        )
        own = own.unrecorded(promotion=d.promotion, result_order="all tensors")
        return FunctionEngine(own, self.captures)

    def _sample(self, dtype: Any, keywords: dict[str, Any]) -> tuple[Argument, ...]:
        tensors = [Operand(self._sample_dtype(dtype))] * len(self.definition.tensors)
        return *tensors, *self._sample_keywords(keywords)

    def source(self, on_gpu: bool, dtype: Any, keywords: dict[str, Any]) -> str:
        if not on_gpu:
            return units.source({"entry": self.specialiser.kernel(self._sample(dtype, keywords))})
        guess, given = Tensor([2], self._sample_dtype(dtype)), self.definition.defaults | keywords
        own: FunctionEngine = self.on_gpu
        return own.source_of(own.sample(None, given, guess))

    def show(self, stage: str, dtype: Any) -> str:
        sample, own = self._sample(dtype, {}), self.specialiser
        return printed(own.graph(sample)) if stage == "graph" else str(own.kernel(sample))

    def in_python(self, call: TensorCall) -> None:
        """On the first element that fails, which halving finds."""
        tensors, keywords = call.tensors, call.keywords
        own = self.current().functional.for_caller(tensors)
        arrays = [ADAPTERS[name].to_array(x) if (name := framework_of(x)) else x for x in tensors]
        shape = np.broadcast_shapes(*map(np.shape, arrays))

        def part(key: int | slice) -> list[Any]:
            return [x if is_number(x) else np.broadcast_to(x, shape).flat[key] for x in arrays]

        low, high = 0, math.prod(shape)
        while high - low > 1:
            try:
                own.run(part(slice(low, middle := (low + high) // 2)), keywords, {})
                low = middle
            except Unfinished:
                high = middle
        self.definition.function(*part(low), **keywords)

    def program(self, traced: Traced, outs: tuple[DType, ...], backend: Backend) -> Program:
        """One kernel, with no instructions round it."""
        kernel = self.specialiser.kernel(traced.arguments, outs)
        table, checks = backend.elementwise_code(kernel)
        errors, outputs = [(x.kind, x.message) for x in checks], kernel.graph.outputs
        return Program([], list(table), errors, [x.dtype for x in outputs], frozenset(), Needs())

    def _outline(self) -> tuple[int, bool]:
        unknown = set(self.definition.static) - self.definition.defaults.keys()
        keywords, errors = self._sample_keywords(dict.fromkeys(unknown, 1)), []
        for dtype in self._guessed_dtypes():
            try:
                tensors = [Operand(dtype)] * len(self.definition.tensors)
                return len(self.specialiser.graph((*tensors, *keywords)).outputs), True
            except OpsmithError as error:
                errors.append(error)
        raise errors[0]

    def compiled(
        self,
        arguments: tuple[Argument, ...],
        shapes: Any,
        outs: tuple[DType, ...],
        ranks: tuple[Ranks, ...] = (),
    ) -> Compiled:
        make = partial(self.specialiser.compiled, arguments, outs)
        return self.stored.code(arguments, (), outs, (), lambda: (None, make()))

    def inline(self, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        values = [lift(tensor) for tensor in tensors]
        result = inline(self.definition, values, keywords, elementwise=True)
        results = result if isinstance(result, tuple) else (result,)
        # Every result has the shape of all the tensors, even those that it does not use.
        nodes = [value.node for value in values]
        results = tuple(Value(current().expand(x.node, *nodes), x.weak) for x in results)
        results = handed_over(results)  # so that views and branches see a later write to one
        return tuple_like(result)(results) if isinstance(result, tuple) else results[0]

    def run(self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any]) -> Any:
        if (
            any(map(is_lazy, tensors))
            and not options
            and not any(overrides_numpy(x) and not is_lazy(x) for x in tensors)
        ):
            return LAZY_CALLS["dask"](self, tensors, keywords)
        plain = options.keys() <= {"out", "partial"} and not any(map(overrides_numpy, tensors))
        if plain and self.promotion is not NUMPY:
            return self._run_on_arrays(tensors, keywords, options)
        only_some = options.pop("partial", False)
        if options.keys() <= {"out"}:
            result = self.try_call(tuple(tensors), {**keywords, **options}, only_some)
            if result is not NotImplemented:
                return result
        with own_errors(self.definition.name):
            ufunc = self.numpy_ufunc(tensors, keywords, options.get("dtype"))
            if (out := options.get("out")) is not None and out is not ...:
                outs = out if isinstance(out, tuple) else (out,)
                check_outputs(self.definition.name, outs, ufunc.nout, only_some)
                options["out"] = (*outs, *[None] * (ufunc.nout - len(outs)))
            return ufunc(*tensors, **options)

    def numpy_ufunc(
        self, tensors: list[Any], keywords: dict[str, Any], dtype: Any = None, folds: bool = False
    ) -> np.ufunc:
        compiled_in = tuple(self.is_static(*item) for item in keywords.items())
        values = (v[()] if isinstance(v, np.ndarray) else v for v in keywords.values())
        numbers = tuple(describe_scalar(t) if is_number(t) else None for t in tensors)
        wanted = None if dtype is None else as_dtype(dtype)
        binding = Binding(tuple(map(Static, values)), compiled_in, numbers, 0, wanted, folds)
        return self.bound(replace(binding, outputs=self._count_outputs(tensors, binding)))

    def _count_outputs(self, tensors: list[Any], binding: Binding) -> int:
        """NumPy must know this before it shows the dtypes inside a DataFrame, so any will do."""
        allowed = self.definition.dtypes or (dtypes.FLOAT64, dtypes.INT64)
        errors = []
        for guess in (None, binding.dtype, *allowed):
            try:
                types = (
                    guess or as_dtype(getattr(t, "dtype", type(t)))
                    for t in tensors
                    if not is_number(t)
                )
                operands = [number or Operand(next(types)) for number in binding.numbers]
                return len(self.specialiser.graph((*operands, *binding.arguments())).outputs)
            except OpsmithError as error:
                errors.append(error)
        raise errors[0 if all(hasattr(t, "dtype") or is_number(t) for t in tensors) else -1]


def engine_for(definition: Definition, captures: Captures | None = None) -> GraphEngine:
    return (UfuncEngine if definition.elementwise else FunctionEngine)(definition, captures)
