"""A `jit` function as a pure graph, which is what has gradients and runs on a GPU."""

from dataclasses import replace
from typing import Any

import numpy as np

from opsmith.errors import NeedsProcedure, TraceError
from opsmith.frontend import frames
from opsmith.frontend.registry import framework_of
from opsmith.frontend.staging.reads import Expected, Getter, Key, Reads
from opsmith.frontend.staging.results import as_result, leaves, with_leaves
from opsmith.frontend.trace import current
from opsmith.frontend.value import Value, as_tuple
from opsmith.operators.definition import define, with_parameters
from opsmith.operators.function_engine import FunctionEngine
from opsmith.operators.jit_calls import JitCall

_LIMIT = "has no gradient, and cannot run on a GPU or on JAX's arrays"


_TENSOR, _NUMBER = object(), object()


def _hole(x: Any) -> Any:
    x = as_result(x)
    return (_NUMBER if x.weak else _TENSOR) if isinstance(x, Value) else x


class _Unseen(BaseException):
    """The body has met an operand that the operator does not take yet."""


class Graphed:
    """It is an operator of all that the function reads. That may be traced again for the backward
    pass, and then sees what the forward pass saw."""

    def __init__(self, call: JitCall) -> None:
        self.call = call
        self.expected: list[Expected] = []
        self._getters: dict[Key, Getter] = {}
        self._kinds: dict[Key, type] = {}
        self._things: dict[Key, Any] = {}
        self._fixes_integers = False
        self._structure: list[Any] = []  # of its result, once that is known
        self._engine: FunctionEngine | None = None

    def run(self, arguments: tuple[Any, ...]) -> Any:
        self.call.arguments = arguments
        try:
            while True:
                try:
                    return self._run(arguments)
                except _Unseen:
                    self._engine = None
                except NeedsProcedure as error:
                    self._fix_integers(error)
        finally:
            self.call.arguments = ()

    def _fix_integers(self, error: NeedsProcedure) -> None:
        """They may then be sizes. As a loop's bounds, each value would be a new graph."""
        code = getattr(self.call.options.function, "__code__", None)
        loops = code and any("BACKWARD" in x.opname for x in frames.instructions(code))
        if loops or self._fixes_integers:
            raise TraceError(
                f"{self.call.name}: a loop or a size that is only known at run time {_LIMIT}. "
                f"{error}"
            ) from None
        self._fixes_integers, self._engine = True, None
        self._getters.clear()
        self.expected.clear()

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        if self._engine is None:
            options, keys = self.call.options, list(self._getters)

            def body(_: Any, *values: Any) -> Any:
                return self._traced(dict(zip(keys, values, strict=True)))

            function = with_parameters(body, [f"operand{k}" for k in range(len(keys) + 1)], ())
            definition = define(function, options.name, strict=options.strict)
            self._engine = FunctionEngine(
                replace(definition, allow_tf32=options.allow_tf32, recorded=False)
            )
        results = iter(
            as_tuple(self._engine(0, *(get(arguments) for get in self._getters.values())))
        )

        def filled(x: Any) -> Any:
            return next(results) if x is _TENSOR else next(results).item() if x is _NUMBER else x

        return with_leaves(self._structure[0], filled)

    def _traced(self, values: dict[Key, Any]) -> Any:
        call, fresh = self.call, len(self.expected) == 0

        def fetch(key: Key, get: Getter) -> Any:
            if key in values:
                return values[key]
            thing = self._things[key] if key in self._things else call.fetch(key, get)
            is_array = isinstance(thing, np.ndarray) or framework_of(thing)
            return thing if is_array else self._things.setdefault(key, thing)

        def operand(key: Key, get: Getter, thing: Any) -> Any:
            if key not in values:
                self._getters[key], self._kinds[key] = get, type(thing)
                raise _Unseen
            if thing.place:
                thing.place.memory.argument = call.name_of(key)
            return thing

        def varies(key: Key, number: Any) -> bool:
            return call.varies(key, number) and not (
                self._fixes_integers and isinstance(number, int)
            )

        reads = Reads(fetch, varies, operand)
        args, kwargs = call.seen(reads)
        result = reads.constant(call.options.function)(*args, **kwargs)
        for name, line in current().unseen.items():
            raise TraceError(f"{line}: a function that writes to `{name}` {_LIMIT}")
        reads.refuse_changes()
        if fresh or len(reads.expected) + len(values) > len(self.expected):
            kinds = ((self._getters[key], self._kinds[key]) for key in values)
            typed = [Expected(get, lambda x, kind=kind: type(x) is kind) for get, kind in kinds]  # type: ignore[misc]
            self.expected = [*reads.expected, *typed]
        structure = [with_leaves(result, _hole)]
        if self._structure not in ([], structure):
            raise TraceError(f"{call.name}: a result whose form depends on the sizes {_LIMIT}")
        self._structure = structure
        return tuple(x for x in map(as_result, leaves(result)) if isinstance(x, Value))
