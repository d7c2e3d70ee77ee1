"""What runs a function of whole tensors."""

import copy
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from opsmith import settings
from opsmith.backends.cpu.backend import CPU
from opsmith.backends.cuda.backend import Cuda
from opsmith.backends.program import encode
from opsmith.backends.protocol import Backend, Compiled, Program
from opsmith.errors import ArgumentError, NeedsGradient, OpsmithError
from opsmith.frontend.annotations import Tensor
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.registry import ADAPTERS, framework_of
from opsmith.frontend.tracing import labels
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.value import lift
from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import DType, as_dtype
from opsmith.ir.orders import Ranks, ranks_of
from opsmith.ir.printing import printed
from opsmith.operators.definition import Definition
from opsmith.operators.engine.arguments import Argument, Operand, describe_tensor
from opsmith.operators.engine.graph_engine import GraphEngine, TensorCall
from opsmith.operators.engine.inlining import inline
from opsmith.operators.engine.outputs import check_storable
from opsmith.operators.engine.stored_calls import Code
from opsmith.operators.engine.tracer import Sizes, Traced, check_inlined
from opsmith.operators.explain import Explanation, explain
from opsmith.passes.lower import lower
from opsmith.passes.plan import Plan

_MOST_WIDTHS = 8


def _encoded(traced: Traced, plan: Plan, backend: Backend) -> Program:
    return encode(plan, backend.code(plan), traced.guards, traced.requirements, traced.names)


class FunctionEngine(GraphEngine):
    def __init__(self, definition: Definition, captures: Captures | None = None) -> None:
        super().__init__(definition, captures)
        self._compiled: dict[
            tuple[Traced, tuple[DType, ...], Backend, tuple[Ranks, ...]], Compiled
        ] = {}
        self._is_precompiled = False  # then no layout of the operands compiles anything more

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        tensors, keywords = self.plain(*self.definition.bind(args, kwargs))
        return self.in_version(tensors, {}, lambda own, every: own.explained(every, keywords))

    def explained(self, tensors: list[Any], keywords: dict[str, Any]) -> Explanation:
        if framework := next(filter(None, map(framework_of, tensors)), None):
            viewed = [ADAPTERS[framework].to_array(x) if framework_of(x) else x for x in tensors]
            return self.for_caller(tensors).explained(viewed, keywords)
        if self.is_outgrown_by(tensors := self.as_arrays(tensors), keywords):
            return NotImplemented  # type: ignore[no-any-return]
        traced = self.traced_for(tensors, keywords)
        arrays = list(map(np.asarray, self.operands(tensors, keywords)))
        plan = self.plan(traced, (), CPU, tuple(ranks_of(x.shape, x.strides) for x in arrays))
        known = traced.domain.values([array.shape for array in arrays])
        for layout, array in zip(plan.inputs, arrays, strict=True):
            known |= sizes.bind(layout.strides, array.strides)
        for requirement in traced.requirements:
            if sizes.substitute(requirement.violation, known) != 0:
                raise requirement.kind(requirement.message)
        return explain(self.definition.name, plan, known)

    def in_python(self, call: TensorCall) -> None:
        own = (x.clone() if hasattr(x, "clone") else copy.copy(x) for x in call.tensors)
        self.definition.function(*own, **call.keywords)

    def any_traced(self) -> Traced | None:
        call = self.stored.untraced
        return self.tracer.any_traced() or (self.tracer.traced(*call) if call else None)

    def _outline(self) -> tuple[int, bool]:
        engines = (self, *(self.root.versions or ()))
        known = (x.any_traced() for own in engines for x in own.for_each_caller())
        graph = (next(filter(None, known), None) or self._guessed_trace()).graph
        return len(graph.outputs), graph.outputs[0].shape == graph.inputs[0].shape

    def _guesses(self) -> Iterator[tuple[Self, int]]:
        """An engine and a size. A layer takes only its own width, which the failed traces read."""
        callers = [self, self.following(TORCH)] if "torch" in sys.modules else [self]
        yield from ((own, 6) for own in callers)
        things = list(self.captures.things.values())
        arrays = (x for x in things if framework_of(x) or isinstance(x, np.ndarray))
        numbers = (*(n for x in arrays for n in x.shape), *(x for x in things if type(x) is int))
        widths = [n for n in dict.fromkeys(numbers) if n > 1]
        yield from itertools.product(callers, widths[:_MOST_WIDTHS])

    def _guessed_trace(self) -> Traced:
        """A trace that fills in what the annotations leave open with the first thing that works."""
        errors: list[Exception] = []
        for own, size in self._guesses():
            for rank, dtype in itertools.product((2, 1, 3, 4, 0), self._guessed_dtypes()):
                try:
                    return next(own.samples(None, {}, Tensor([size] * rank, dtype)))
                except NeedsGradient:
                    raise
                except (OpsmithError, ValueError, IndexError, AssertionError) as error:
                    errors.append(error)
        raise ArgumentError(
            f"{self.definition.name}: cannot tell its results; call it once, or annotate its "
            f"tensors. A guess at their shapes gave: {errors[0]}"
        )

    def samples(
        self, dtype: Any, keywords: dict[str, Any], guess: Tensor | None = None
    ) -> Iterator[Traced]:
        """A trace of each overload, at made-up sizes. `dtype` picks among them."""
        return itertools.starmap(self.tracer.traced, self._sample_calls(dtype, keywords, guess))

    def _sample_calls(
        self,
        dtype: Any,
        keywords: dict[str, Any],
        guess: Tensor | None = None,
        captured: Sequence[Any] = (),
    ) -> Iterator[tuple[tuple[Argument, ...], Sizes]]:
        signature, scalars = self.tracer.signature, self._sample_keywords(keywords)
        names = signature.tensors[: len(signature.tensors) - len(captured)]
        missing = [name for name in names if name not in signature.types]
        if missing and guess is None:
            raise ArgumentError(
                f"{signature.name}: {', '.join(missing)} has no ops.Tensor annotation, so only a "
                "call can say what to compile; `.explain(*args)` shows that"
            )
        types: list[Any] = [signature.types.get(name, guess) for name in names]
        shapes = [signature.example(t, len(t.shape) + t.batched) for t in types]
        for choice in signature.choices():
            if dtype is None or as_dtype(dtype) in choice.values():
                named = zip(names, types, shapes, strict=True)
                tensors = (Operand(choice.get(n, t.dtype), not shape) for n, t, shape in named)
                padding = [() for scalar in scalars if isinstance(scalar, Operand)]
                yield (
                    (*tensors, *map(describe_tensor, captured), *scalars),
                    [*shapes, *map(np.shape, captured), *padding],
                )

    def precompile(self, keywords: dict[str, Any]) -> None:
        def link(own: FunctionEngine, captured: list[Any]) -> Any:
            for call in own._sample_calls(None, keywords, captured=captured):
                if own.outgrows(*call):
                    return NotImplemented
                own.link(own.tracer.traced(*call), (), CPU)
            own._is_precompiled = True
            return None

        self.in_version([], {}, link)

    def plan(
        self,
        traced: Traced,
        outs: tuple[DType, ...],
        backend: Backend,
        ranks: tuple[Ranks, ...] | None = None,
    ) -> Plan:
        """`ranks` are those of the strides of the inputs and of the given outputs. Without
        them, the results are in C order."""
        check_storable(self.definition.name, self.promotion, traced.graph.outputs, outs)
        orders = () if ranks is None else traced.orders(ranks, len(outs))
        policy = backend.policy._replace(keeps_kernels=self._is_precompiled)
        return lower(traced.graph, outs, policy, None, orders)

    def program(self, traced: Traced, outs: tuple[DType, ...], backend: Backend) -> Program:
        """For a caller that makes the results itself."""
        return _encoded(traced, self.plan(traced, outs, backend), backend)

    def link(
        self,
        traced: Traced,
        outs: tuple[DType, ...],
        backend: Backend,
        ranks: tuple[Ranks, ...] = (),
    ) -> Compiled:
        if (key := (traced, outs, backend, ranks)) not in self._compiled:
            if settings.debug():
                print(
                    self.definition.qualified_name, printed(traced.graph), sep="\n", file=sys.stderr
                )
            program = _encoded(traced, self.plan(*key), backend)
            self._compiled[key] = backend.link(self.definition.name, program)
        return self._compiled[key]

    def compiled(
        self,
        arguments: tuple[Argument, ...],
        shapes: Any,
        outs: tuple[DType, ...],
        ranks: tuple[Ranks, ...] = (),
    ) -> Compiled:
        def make() -> Code:
            traced = self.tracer.traced(arguments, shapes)
            return traced.domain, self.link(traced, outs, CPU, ranks)

        return self.stored.code(arguments, shapes, outs, ranks, make)

    def sample(self, dtype: Any, keywords: dict[str, Any], guess: Tensor | None = None) -> Traced:
        traced = next(self.samples(dtype, keywords, guess), None)
        if traced is None:
            overloads = self.tracer.signature.overloads()
            raise ArgumentError(f"{self.definition.name} has no overload for {dtype}: {overloads}")
        return traced

    def source(self, on_gpu: bool, dtype: Any, keywords: dict[str, Any]) -> str:
        own: FunctionEngine = self.on_gpu if on_gpu else self
        return own.source_of(own.sample(dtype, keywords))

    def source_of(self, traced: Traced) -> str:
        d = self.definition
        on_host = tuple(name in d.keywords for name in traced.names)
        backend: Backend = Cuda(on_host, d.allow_tf32) if d.on_gpu else CPU
        table = self.program(traced, (), backend).table
        return backend.source([unit for unit in table if not isinstance(unit, Constant)])

    def show(self, stage: str, dtype: Any) -> str:
        traced = self.sample(dtype, {})
        if stage == "graph":
            return printed(traced.graph)
        steps = self.plan(traced, (), CPU).steps
        return "\n\n".join(
            f"{s.label} over {list(s.shape[::-1])}: {s.reason}\n{s.kernel}" for s in steps
        )

    def inline(self, tensors: list[Any], keywords: dict[str, Any]) -> Any:
        values = [None if tensor is None else lift(tensor) for tensor in tensors]
        named = zip(self.definition.tensors, values, strict=True)
        check_inlined(self.tracer.signature, {name: x for name, x in named if x is not None})
        return inline(self.definition, values, keywords)

    def run(self, tensors: list[Any], keywords: dict[str, Any], options: dict[str, Any]) -> Any:
        name = self.definition.name
        given = [labels.labels_of(x, name) for x in tensors if x is not None]
        if not any(given):
            return self._run_on_arrays(tensors, keywords, options)
        traced = self.traced_for(arrays := self.as_arrays(tensors), keywords)
        known = {node: x for node, x in zip(traced.graph.inputs, given, strict=False) if x}
        known |= traced.captured_labels
        skips = labels.check_graph(name, traced.graph.roots, traced.spellings, known)
        result = self._run_on_arrays(arrays, keywords, options)
        if skips:
            labels.refuse_nan(name, result if isinstance(result, tuple) else [result])
        return result
