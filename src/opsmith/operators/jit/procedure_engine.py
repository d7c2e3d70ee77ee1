"""What runs a `jit` function: a procedure, or a graph if some tensor is more than its memory."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from opsmith.backends.cpu.backend import code_of
from opsmith.backends.cpu.procedure import ProcedureWriter
from opsmith.errors import ArgumentError, TraceError
from opsmith.frontend.capture import calls, structures
from opsmith.frontend.capture.reads import calling_with
from opsmith.frontend.capture.state import current
from opsmith.frontend.registry import framework_of
from opsmith.frontend.tracing.memory import as_graph
from opsmith.frontend.tracing.trace import is_tracing
from opsmith.operators import observers
from opsmith.operators.definition import Definition
from opsmith.operators.engine.engine import BoundCall, Engine
from opsmith.operators.explain import Explanation, explain_procedure
from opsmith.operators.jit import on_gpu
from opsmith.operators.jit.calls import JitCall
from opsmith.operators.jit.examples import example_of
from opsmith.operators.jit.graphs import Graphed
from opsmith.operators.jit.procedures import TracedProcedure, trace_procedure
from opsmith.operators.jit.tensors import Tensors, tensors_among
from opsmith.operators.jit.variants import NewCall, Variant
from opsmith.passes.schedule import schedule

_MOST_VARIANTS = 64
Form = tuple[Any, ...]  # the number of positional arguments, and then the keywords' names


class _Call(BoundCall):
    def __init__(
        self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(is_tracing())
        self.definition, self.args, self.kwargs = definition, args, kwargs
        self.form: Form = (len(args), *kwargs)
        self.arguments = (*args, *kwargs.values())

    @cached_property
    def tensors(self) -> Tensors:
        return tensors_among(self.definition.name, self.arguments)

    @property
    def key(self) -> Any:
        return self.form, self.tensors.device

    def has_arrays(self) -> bool:
        things = structures.leaves(self.arguments)
        return any(isinstance(x, np.ndarray) or framework_of(x) for x in things)

    def for_tracers(self) -> JitCall:
        return JitCall(self.definition, len(self.arguments), self.form[1:])

    def meets_obstacle(self, things: Any) -> bool:
        for thing in things:
            self.tensors.array(thing)
        return bool(self.tensors.obstacle)


class ProcedureEngine(Engine[_Call]):
    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self.variants: dict[Any, list[Variant | on_gpu.GpuVariant]] = {}  # by form and device
        self._graphs: dict[Form, Graphed] = {}
        self._captured: Tensors | None = None  # the kind that the last call with no arrays met

    def bind_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool) -> _Call:
        if in_place:
            name = self.definition.name
            raise ArgumentError(f"{name} has no in-place variant; let it write itself")
        return _Call(self.definition, args, kwargs)

    def trace_call(self, call: _Call) -> Any:
        """It is a helper like any other."""
        function = current().reads.adopt(self.definition.function, "self")
        with current().setting(dialect=None):
            return calls.call(function, *call.args, **call.kwargs)

    def run_call(self, call: _Call) -> Any:
        if not observers.active:
            return self._settled(call, self._run)
        with call.tensors.unrecorded():
            return self._settled(call, self._run)

    def in_python(self, call: _Call) -> None:
        if call.tensors.obstacle:  # it ran as a graph, so nothing has been written
            self.definition.function(*call.args, **call.kwargs)

    def observed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> observers.ObservedCall | None:
        if is_tracing():
            return None
        definition, tensors = self.definition, _Call(self.definition, args, kwargs).tensors
        with tensors.unrecorded():
            jit = definition, example_of(definition, args, kwargs), tensors.framework
        return observers.ObservedCall(definition.qualified_name, [], jit=jit)

    def _settled(self, call: _Call, attempt: Callable[[_Call], Any]) -> Any:
        """A call with no array among its arguments follows those that the function captures."""
        if call.has_arrays():
            return attempt(call)
        call.tensors = self._captured.anew() if self._captured else call.tensors
        call.tensors.is_guess = True
        found = attempt(call)
        for better in call.tensors.better:
            self._captured, call.tensors = better, better.anew()
            return attempt(call)
        return found

    def _run(self, call: _Call) -> Any:
        tensors, arguments = call.tensors, call.arguments
        for variant in self.variants.get(call.key, ()):
            if (found := variant.run(tensors, arguments)) is not NotImplemented:
                return found
        graph = self._graphs.get(call.form)
        if graph and not call.meets_obstacle(arguments):  # this spares each call a trace
            call.meets_obstacle((*structures.leaves(arguments), *graph.operands(arguments)))
        if not (tensors.obstacle or call.meets_obstacle(arguments)):
            if (found := self._run_new(call)) is not NotImplemented:
                return found
        if tensors.better:
            return NotImplemented
        if not tensors.obstacle:
            raise TraceError(
                f"{self.definition.name}: something that it reads is a new object each time"
            )
        graph = graph or self._graphs.setdefault(call.form, Graphed(call.for_tracers()))
        with as_graph(tensors.obstacle):
            return graph.run(arguments)

    def _run_new(self, call: _Call) -> Any:
        """Runs a variant from the disk cache, or else traces one."""
        tensors, arguments, own = call.tensors, call.arguments, call.for_tracers()
        new = None if tensors.device else NewCall(own, tensors, arguments)
        for stored in new.stored(self.history) if new else ():
            found = None  # it is kept if it raises, too
            try:
                if (found := stored.run(tensors, arguments)) is not NotImplemented:
                    return found
            finally:
                if found is not NotImplemented:
                    self._keep(call, stored)
        if not (traced := self._traced(call)):
            return NotImplemented
        variant = new.compiled(traced) if new else on_gpu.compiled(own, traced, tensors)
        self._keep(call, variant)
        return variant.run(tensors, arguments)

    def _keep(self, call: _Call, variant: Variant | on_gpu.GpuVariant) -> None:
        self.variants[call.key] = [variant, *self.variants.get(call.key, ())][:_MOST_VARIANTS]
        if isinstance(variant, Variant) and (own := variant.native(call.form)):
            assert self.versions is not None
            self.versions[:] = [own, *self.versions][:_MOST_VARIANTS]

    def _traced(self, call: _Call) -> TracedProcedure | None:
        """None if it meets an obstacle, which also excuses any error."""
        if call.meets_obstacle(call.arguments):
            return None
        tensors, own = call.tensors, call.for_tracers()
        for newest in self.variants.get(call.key, ())[:1]:
            self.history.note_changes(newest.captures, call.arguments)
        try:
            with calling_with(call.arguments):
                traced = trace_procedure(
                    own,
                    self.history,
                    tensors.rules(),
                    tensors.example,
                    on_gpu=bool(tensors.device),
                )
        except Exception:
            if not tensors.obstacle:
                raise
        return None if tensors.obstacle else traced

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[TracedProcedure, bool]:
        """A call's procedure, and whether it is for a GPU."""
        if not (
            traced := self._settled(call := _Call(self.definition, args, kwargs), self._traced)
        ):
            raise ArgumentError(
                f"{self.definition.name}: pass it plain tensors that need no gradient"
            )
        return traced, bool(call.tensors.device)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
        (traced, is_on_gpu), name = self.traced(args, kwargs), self.definition.name
        if is_on_gpu:
            return explain_procedure(
                name, on_gpu.scheduled(traced), traced.examples, "run from the host"
            )
        return explain_procedure(name, schedule(traced.procedure), traced.examples)

    def source(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        traced, is_on_gpu = self.traced(args, kwargs)
        if is_on_gpu:
            raise ArgumentError(f"{self.definition.name}: pass it tensors on the CPU")
        return ProcedureWriter(schedule(traced.procedure), code_of).source()
