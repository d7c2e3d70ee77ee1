"""A `jit` function as a pure graph, which is what has gradients and runs on a GPU."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opsmith.errors import NeedsProcedure, TraceError, Unfinished, finish
from opsmith.frontend import frames
from opsmith.frontend.capture import calls
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.passing import Context, Passed
from opsmith.frontend.capture.reads import calling_with
from opsmith.frontend.capture.versions import Captures, Folding, History, Outgrown
from opsmith.frontend.memory import graph_limit
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, as_tuple
from opsmith.operators.definition import define
from opsmith.operators.function_engine import FunctionEngine
from opsmith.operators.jit_calls import JitCall


class _Version:
    """An operator of all that the function reads. It may be traced again for the backward pass."""

    def __init__(self, call: JitCall, captures: Captures) -> None:
        self.call, options = call, call.options
        self.passed: Passed | None = None  # its result
        self.objects: list[Path] = []
        # Integers may be fixed, to serve as sizes. As a loop's bounds, each would be a new graph.
        code = getattr(options.function, "__code__", None)
        loops = code and any("BACKWARD" in x.opname for x in frames.instructions(code))
        definition = replace(
            define(lambda first: self._traced(first), options.name, strict=options.strict),
            allow_tf32=options.allow_tf32,
            recorded=False,
            most_folding=Folding.NONE if loops else Folding.INTEGERS,
        )
        self.engine = FunctionEngine(definition.taking(captures.operands or ()), captures)

    def _traced(self, first: Value) -> tuple[Value, ...]:
        reads, (args, kwargs) = current().reads, self.call.seen()
        function = reads.adopt(self.call.options.function, "self")
        passed = Passed(calls.call(function, *args, **kwargs))
        if self.passed and self.passed.outline != passed.outline:
            problem = "a result whose form depends on the sizes or the data"
            raise TraceError(f"{self.call.name}: {problem} {graph_limit()}")
        if not reads.is_outgrown:
            self.passed, self.objects = passed, list(reads.objects)
        return tuple(Value(x.node) for x in passed.values) or (first,)

    def run(self, operands: Sequence[Any], arguments: tuple[Any, ...]) -> Any:
        results = list(as_tuple(self.engine.call([0, *operands], {}, {}, False)))
        assert self.passed
        return self.passed.build(results, Context([path.fetch(arguments) for path in self.objects]))


class Graphed:
    def __init__(self, call: JitCall) -> None:
        self._call, self._history = call, History(is_jit=True)

    def run(self, arguments: tuple[Any, ...]) -> Any:
        call = self._call
        try:
            while True:
                captures, operands = self._history.find(True, arguments)
                if (version := captures.engines.get(self)) is None:
                    version = captures.engines.setdefault(self, _Version(call, captures))
                with suppress(Outgrown), calling_with(arguments):
                    return version.run(operands, arguments)
        except NeedsProcedure as error:
            problem = "a loop or a size that is only known at run time"
            raise TraceError(f"{call.name}: {problem} {graph_limit()}. {error}") from None
        except Unfinished as caught:
            unfinished = caught
        count = len(arguments) - len(call.keywords)
        keywords = dict(zip(call.keywords, arguments[count:], strict=True))
        finish(unfinished, lambda: call.options.function(*arguments[:count], **keywords))
