"""`@ops.compile`: whole tensor functions."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, overload

import numpy as np

from opsmith import settings
from opsmith.codegen import units
from opsmith.codegen.program import Program
from opsmith.errors import ArgumentError, InvalidValueError, OpsmithError
from opsmith.frontend import labels
from opsmith.frontend.annotations import Tensor
from opsmith.frontend.frameworks import TENSOR_FRAMEWORKS, framework_of, part
from opsmith.frontend.rewrites import Rewrite
from opsmith.frontend.trace import Captures
from opsmith.frontend.value import lift
from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import DType, as_dtype
from opsmith.ir.graph import Graph
from opsmith.operators.arguments import Operand, decode
from opsmith.operators.definition import Definition, Names, define
from opsmith.operators.explain import Explanation, explain
from opsmith.operators.operator import Operator
from opsmith.operators.signatures import Overload, read_annotations
from opsmith.operators.tracer import Traced, Tracer
from opsmith.operators.tracing import inline, with_outputs
from opsmith.passes.contract import contract
from opsmith.passes.pack import pack_constants
from opsmith.passes.plan import Plan, make_plan
from opsmith.passes.ranges import use_ranges
from opsmith.passes.sink import sink_views
from opsmith.runtime.linker import Compiled, link


class Function(Operator):
    """A tensor function that runs as few kernels as it can."""

    def __init__(self, definition: Definition, captures: Captures | None = None) -> None:
        super().__init__(definition, captures, by_shape=True)
        self._tracer = Tracer(definition, self._promotion, self._captures)
        self._compiled: dict[tuple[Traced, tuple[DType, ...]], Compiled] = {}

    @property
    def overloads(self) -> list[Overload]:
        """One for each combination of the dtype variables."""
        return self._tracer.signature.overloads()

    def precompile(self, **keywords: Any) -> None:
        """Compiles every overload now, for these keywords and the others' defaults."""
        self._tracer.signature.overloads()  # refuses too many
        for traced in self._samples(None, keywords):
            self._link(traced, ())

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """The kernels that this call would run. It compiles and runs nothing."""
        tensors, keywords = self._plain(*self._definition.bind(args, kwargs))
        if framework := next(filter(None, map(framework_of, tensors)), None):
            adapter = part(f"{framework}.tensors").adapter
            viewed = [adapter.to_array(x) if framework_of(x) else x for x in tensors]
            return self._for_caller(tensors).explain(*viewed, **keywords)
        tensors = self._as_arrays(tensors)
        traced = self._traced_for(tensors, keywords)
        arrays = list(map(np.asarray, self._operands(tensors, keywords)))
        plan = self._plan(traced, ())
        known = traced.values([array.shape for array in arrays])
        for layout, array in zip(plan.inputs, arrays, strict=True):
            known |= sizes.bind(layout.strides, array.strides)
        for requirement in traced.requirements:
            if sizes.substitute(requirement.violation, known) != 0:
                raise requirement.kind(requirement.message)
        return explain(self._definition.name, plan, known)

    def _operands(self, tensors: list[Any], keywords: dict[str, Any]) -> list[Any]:
        values = zip(
            (*tensors, *keywords.values()), self._described(tensors, keywords), strict=True
        )
        return [value for value, argument in values if isinstance(argument, Operand)]

    def _traced_for(self, tensors: list[Any], keywords: dict[str, Any]) -> Traced:
        shapes = [tuple(getattr(x, "shape", ())) for x in self._operands(tensors, keywords)]
        return self._tracer.traced(self._described(tensors, keywords), shapes)

    def _graph_for(self, tensors: list[Any], keywords: dict[str, Any]) -> Graph:
        return self._traced_for(tensors, keywords).graph

    def _outline(self) -> tuple[int, bool]:
        graph = (self._tracer.any_traced() or self._guessed_trace()).graph
        return len(graph.outputs), graph.outputs[0].shape == graph.inputs[0].shape

    def _guessed_trace(self) -> Traced:
        """A trace that fills in what the annotations leave open with the first thing that works."""
        errors: list[Exception] = []
        for rank, dtype in itertools.product((2, 1, 3, 4, 0), self._guessed_dtypes()):
            try:
                return next(self._samples(None, {}, Tensor([6] * rank, dtype)))
            except (OpsmithError, ValueError, IndexError) as error:
                errors.append(error)
        raise ArgumentError(
            f"{self._definition.name}: cannot tell its results; call it once, or annotate its "
            f"tensors. A guess at their shapes gave: {errors[0]}"
        )

    def _samples(
        self, dtype: Any, keywords: dict[str, Any], guess: Tensor | None = None
    ) -> Iterator[Traced]:
        """A trace of each overload, at made-up sizes. `dtype` picks among them."""
        signature, scalars = self._tracer.signature, self._sample_keywords(keywords)
        missing = [name for name in signature.tensors if name not in signature.types]
        if missing and guess is None:
            raise ArgumentError(
                f"{signature.name}: {', '.join(missing)} has no ops.Tensor annotation, so only a "
                "call can say what to compile; `.explain(*args)` shows that"
            )
        types: list[Any] = [signature.types.get(name, guess) for name in signature.tensors]
        shapes = [signature.example(t, len(t.shape) + t.batched) for t in types]
        for choice in signature.choices():
            if dtype is None or as_dtype(dtype) in choice.values():
                named = zip(signature.tensors, types, shapes, strict=True)
                tensors = (Operand(choice.get(n, t.dtype), not shape) for n, t, shape in named)
                padding = [() for scalar in scalars if isinstance(scalar, Operand)]
                yield self._tracer.traced((*tensors, *scalars), [*shapes, *padding])

    def _final_graph(self, traced: Traced, outs: tuple[DType, ...]) -> Graph:
        graph = with_outputs(self._definition.name, self._promotion, traced.graph, outs)
        return sink_views(contract(use_ranges(graph)))

    def _plan(self, traced: Traced, outs: tuple[DType, ...]) -> Plan:
        return make_plan(self._final_graph(traced, outs))

    def _program(self, traced: Traced, outs: tuple[DType, ...]) -> tuple[Plan, Program]:
        plan = self._plan(traced, outs)
        pack_constants(plan)
        return plan, traced.encoded(plan)

    def _link(self, traced: Traced, outs: tuple[DType, ...]) -> Compiled:
        if (traced, outs) not in self._compiled:
            if settings.debug():
                print(self._definition.qualified_name, traced.graph, sep="\n", file=sys.stderr)
            plan, program = self._program(traced, outs)
            dtypes = [layout.dtype for layout in plan.outputs]
            self._compiled[traced, outs] = link(self._definition.name, program, dtypes)
        return self._compiled[traced, outs]

    def _sample(self, dtype: Any, keywords: dict[str, Any]) -> Traced:
        traced = next(self._samples(dtype, keywords), None)
        if traced is None:
            raise ArgumentError(
                f"{self._definition.name} has no overload for {dtype}: {self.overloads}"
            )
        return traced

    def _show(self, stage: str, dtype: Any, /, **keywords: Any) -> str:
        traced = self._sample(dtype, keywords)
        if stage == "graph":
            return str(traced.graph)
        plan = self._plan(traced, ())
        if stage == "kernels":
            return "\n\n".join(
                f"{s.kind} over {list(s.shape[::-1])}: {s.reason}\n{s.kernel or ''}"
                for s in plan.steps
            )
        program: Program = traced.encoded(plan)
        code = (item for item in program.table if not isinstance(item, Constant))
        return units.source({f"kernel{index}": unit for index, unit in enumerate(code)})

    def _compile(self, codes: bytes, statics: list[Any], shapes: list[tuple[int, ...]]) -> Compiled:
        arguments, outs = decode(codes, statics, len(self._definition.signature.parameters))
        return self._link(self._tracer.traced(arguments, shapes), outs)

    def _inline(self, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        values = [None if tensor is None else lift(tensor) for tensor in tensors]
        self._tracer.check_inlined(values)
        return inline(self._definition, values, keywords)

    def _run(self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any]) -> Any:
        name = self._definition.name
        given = [labels.labels_of(x, name) for x in tensors if x is not None]
        if not any(given):
            return self._run_on_arrays(tensors, keywords, options)
        traced = self._traced_for(arrays := self._as_arrays(tensors), keywords)
        known = {node: x for node, x in zip(traced.graph.inputs, given, strict=False) if x}
        known |= traced.captured_labels
        skips = labels.check_graph(name, traced.graph.roots, traced.spellings, known)
        result = self._run_on_arrays(arrays, keywords, options)
        if skips:
            labels.refuse_nan(name, result if isinstance(result, tuple) else [result])
        return result


@overload
def compile(function: Callable[..., Any], /, **options: Any) -> Function: ...
@overload
def compile(**options: Any) -> Callable[[Callable[..., Any]], Function]: ...
def compile(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    dtypes: Any = None,
    mutates: Names = (),
    static: Names = (),
    strict: bool = False,
    rewrites: Iterable[Rewrite] = (),
    framework: str | None = None,
    allow_tf32: bool = False,
) -> Any:
    """Turns a function of tensors into an operator that runs as few kernels as it can.

    Annotate tensors with `ops.Tensor`, or leave them to the call. `rewrites` are applied to the
    traced body in order. `framework` is "torch" or "paddle" for a body that is written in one.
    `allow_tf32` lets a float32 matmul on CUDA round its factors to 10 bits. The other options
    are those of `ufunc`.
    """
    scope, rewrites = dict(sys._getframe(1).f_locals), tuple(rewrites)
    if not all(isinstance(rewrite, Rewrite) for rewrite in rewrites):
        raise ArgumentError("rewrites= takes a list of ops.Rewrite")
    if framework not in (None, "numpy", *TENSOR_FRAMEWORKS):
        raise InvalidValueError(f"framework= is 'torch' or 'paddle', not {framework!r}")
    framework = framework if framework in TENSOR_FRAMEWORKS else None

    def decorate(function: Callable[..., Any]) -> Function:
        definition = define(function, name, dtypes, mutates, static, strict)
        return Function(
            replace(
                definition,
                annotations=read_annotations(function, scope),
                rewrites=rewrites,
                framework=framework,
                allow_tf32=bool(allow_tf32),
            )
        )

    return decorate if function is None else decorate(function)
