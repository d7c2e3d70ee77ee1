"""A `jit` function as a pure graph, which is what has gradients and runs on a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opsmith.errors import (
    NeedsProcedure,
    TraceError,
    Unfoldable,
    separate_refusals,
)
from opsmith.frontend import frames
from opsmith.frontend.capture import calls
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.passing import Context
from opsmith.frontend.capture.state import BodyTrace, current
from opsmith.frontend.capture.versions import IMPERATIVE, Captures, Folding, History
from opsmith.frontend.registry import framework_of
from opsmith.frontend.staging import origins, regions
from opsmith.frontend.tracing.body import place_of
from opsmith.frontend.tracing.memory import graph_limit
from opsmith.frontend.tracing.replay import replay_for
from opsmith.frontend.tracing.scopes import Staging
from opsmith.frontend.tracing.value import Value, as_tuple
from opsmith.operators.definition import define
from opsmith.operators.engine.function_engine import FunctionEngine
from opsmith.operators.engine.retracing import Concession
from opsmith.operators.engine.versions import in_version
from opsmith.operators.jit.calls import JitCall
from opsmith.operators.jit.results import Plan, Returned, Way, as_output

_MARK = 0, 0, 0  # in the shape of the empty output that names a plan
_MOST_UNROLLED_NODES = 2000  # for each value of a run-time bound, if its loop cannot stay one


def _code(tensor: Any) -> int:
    """Where it cannot be read, the result stays the new tensor that the graph gave."""
    return replay_for(framework_of(tensor) or "").integer(tensor) or origins.NEW


class _Births(Concession):
    """A result may share memory with another trip's, so the trace tells all memories apart, as
    staging/routes.py says."""

    is_wanted = is_made = False

    def learn(self, trace: BodyTrace, error: Exception | None) -> bool:
        is_new, self.is_made = self.is_wanted and not self.is_made, self.is_wanted
        return is_new


class _Unrolling(Concession):
    """Code after a loop may need an integer that it computes. More loops are then unrolled."""

    staging = Staging.LONG
    has_loops = False  # some trace has made a loop of the graph
    _first: tuple[Staging, Exception] | None = None  # the failure that began it

    def learn(self, trace: BodyTrace, error: Exception | None) -> bool:
        if error is None:
            self._first = None
        elif isinstance(error, NeedsProcedure) and self.has_loops and self.staging:
            self._first = self._first or (self.staging, error)
            self.staging = Staging(self.staging - 1)
            return True
        return False

    def blamed(self, error: Exception) -> Exception:
        (self.staging, first), self._first = self._first or (self.staging, error), None
        return first if isinstance(error, NeedsProcedure) else error


class _Version:
    """An operator of all that the function reads. It may be traced again for the backward pass."""

    def __init__(self, call: JitCall, captures: Captures) -> None:
        self.call, definition = call, call.definition
        self.passed: Returned | None = None  # its result
        self.plans: list[Plan] = []  # a last output names any but the first
        self.roots: list[int] = []  # of each plan that has any
        self.ways: set[tuple[Way, ...]] = set()
        self.objects: list[Path] = []
        self.births, self.unrolling = _Births(), _Unrolling()  # a backward pass follows these too
        self.is_folded = False  # its integers are compiled in
        definition = replace(
            define(lambda first: self._traced(first), definition.name, strict=definition.strict),
            allow_tf32=definition.allow_tf32,
            recorded=False,
            omits_gradients=True,
            most_folding=Folding.INTEGERS,
            concessions=(self.births, self.unrolling),
        )
        self.engine = FunctionEngine(definition.taking(captures.operands or ()), captures)

    def _traced(self, first: Value) -> tuple[Value, ...]:
        """Integers are compiled in if the function needs them as sizes."""
        trace = current()
        is_folded = trace.reads.folding > Folding.NONE
        # A backward pass may serve calls with other integers.
        if is_folded and trace.differentiating and not self.is_folded:
            raise Unfoldable
        is_second = trace.differentiating > 1  # only an unrolled loop has a second derivative
        trace.scopes.staging = Staging.NONE if is_second else self.unrolling.staging
        trace.eager.births = {} if self.births.is_made else None
        trace.data_sizes.counter = regions.count_of if trace.scopes.staging else None
        try:
            with separate_refusals():
                results = self._results(first)
        except NeedsProcedure as error:
            if is_second and self.unrolling.has_loops:
                problem = "a loop with a run-time bound has no second or forward-mode derivative"
                raise TraceError(f"{self.call.name}: {problem}. {error}") from None
            raise
        finally:
            self.unrolling.has_loops |= bool(trace.scopes.running)
        is_long = trace.node_count() > _MOST_UNROLLED_NODES and not trace.differentiating
        if is_folded and is_long and self._loops():
            raise Unfoldable
        self.is_folded |= is_folded
        return results

    def _place(self) -> str:
        return f"{place_of(self.call.definition.function)}{self.call.name}"

    def _loops(self) -> bool:
        code = getattr(self.call.definition.function, "__code__", None)
        return bool(code and any("BACKWARD" in x.opname for x in frames.instructions(code)))

    def _results(self, first: Value) -> tuple[Value, ...]:
        reads, (args, kwargs) = current().reads, self.call.seen()
        function = reads.adopt(self.call.definition.function, "self")
        passed = Returned(calls.call(function, *args, **kwargs))
        is_backward = bool(current().differentiating)
        is_settled = self.births.is_made or is_backward or reads.is_outgrown
        if not is_settled and passed.loop_may_share():
            self.births.is_wanted = True
            return (first,)
        if current().differentiating > 1 and self.unrolling.has_loops and len(self.ways) == 1:
            passed.take_roots(self.roots, *self.ways)
        differs = bool(self.roots and (passed.roots or is_backward)) and self.roots != passed.roots
        differs |= bool(self.passed and self.passed.outline != passed.outline)
        if differs and not reads.is_outgrown:
            problem = "a result whose form depends on the sizes or the data"
            raise TraceError(f"{self._place()}: {problem} {graph_limit()}")
        if not reads.is_outgrown:
            self.passed, self.objects = passed, list(reads.objects)
        # Where paths reach the end apart, each must give as many results.
        codes = passed.codes
        has_codes = origins.are_kept() and current().path.taken
        if not has_codes and all(x is None for x in codes):
            codes = []
        results = [*passed.values, *map(origins.or_new, codes)]
        if not (is_backward or reads.is_outgrown):
            self.roots = self.roots or passed.roots
            self.ways |= {tuple(passed.ways)} if passed.ways else set()
            self.plans += [passed.plan] * (passed.plan not in self.plans)
            number = self.plans.index(passed.plan)
            results += *passed.extras, *([as_output(*_MARK, number)] if number else ())
        return tuple(Value(x.node) for x in results) or (first,)

    def run(self, operands: Sequence[Any], arguments: tuple[Any, ...]) -> Any:
        if (found := self.engine.call([0, *operands], {}, {}, False, True)) is NotImplemented:
            return found
        results = list(as_tuple(found))
        assert self.passed
        is_marked = len(self.plans) > 1 and tuple(results[-1].shape[:-1]) == (0, *_MARK)
        plan = self.plans[results.pop().shape[-1] if is_marked else 0]
        count, extras = plan.values, [results.pop() for _ in range(plan.extras)][::-1]
        results, codes = results[:count], results[count:] if count else []
        codes = list(map(_code, codes))
        for k, code in enumerate(codes):
            if code < origins.NEW:
                results[k] = origins.NUMBERS[code](results[k].item())
        if codes and not plan.restore(results, codes, {"operands": operands, "extras": extras}):
            raise TraceError(
                f"{self._place()}: what a loop gives here, such as a view of an earlier trip's "
                f"view, {graph_limit()} as a result. Return its `.clone()`"
            )
        tensors = plan.followed(operands=operands, values=results, extras=extras)
        objects = [path.fetch(arguments) for path in self.objects]
        return self.passed.build(results, Context(objects, tensors))


class Graphed:
    def __init__(self, call: JitCall) -> None:
        self._call, self._history = call, History(IMPERATIVE)

    def operands(self, arguments: tuple[Any, ...]) -> list[Any]:
        """Those that it would take now, as far as its versions have found them."""
        found = (x.guards.check(arguments) for x in self._history.versions[True])
        return next(filter(None, found), [])

    def run(self, arguments: tuple[Any, ...]) -> Any:
        call = self._call

        def in_this(captures: Captures, operands: list[Any]) -> Any:
            if (version := captures.engines.get(self)) is None:
                version = captures.engines.setdefault(self, _Version(call, captures))
            return version.run(operands, arguments)

        try:
            return in_version(self._history, arguments, in_this)
        except NeedsProcedure as error:
            problem = "a loop or a size that is only known at run time"
            raise TraceError(f"{call.name}: {problem} {graph_limit()}. {error}") from None
