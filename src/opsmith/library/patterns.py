"""Makes the engine that runs a schema's body.

An engine takes a fixed number of tensors, so there is one for each pattern of a call: which
optional tensors it has, and how long its lists are.
"""

import itertools
import keyword
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from opsmith.errors import ArgumentError, InvalidValueError, TraceError
from opsmith.frontend.tracing.body import as_output
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir.dtypes import INT64
from opsmith.ir.sizes import Dim
from opsmith.library.bodies import LoopBody, PythonBody
from opsmith.operators.definition import MAX_OPERANDS, RESERVED, define, with_parameters
from opsmith.operators.engine.ufunc_engine import engine_for
from opsmith.operators.operator import Operator, engine_of
from opsmith.schema.catalog import Group
from opsmith.schema.model import DEFAULT_NAMESPACE, Argument

RUN_TIME_TYPES = ("Scalar", "float", "SymFloat", "complex")

# For each tensor argument, whether it is there. For a list, whether each item is.
Pattern = tuple[bool | tuple[bool, ...], ...]


def pattern_of(tensors: Sequence[Any]) -> Pattern:
    return tuple(
        tuple(x is not None for x in t) if isinstance(t, list) else t is not None for t in tensors
    )


def flattened(values: Sequence[Any]) -> list[Any]:
    items = (x for v in values for x in (v if isinstance(v, list) else (v,)))
    return [item for item in items if item is not None]


def _spelling(argument: Argument) -> str:
    name = argument.name or ""
    return name + "_" * (name in RESERVED or keyword.iskeyword(name))


def as_given(argument: Argument, value: Any) -> Any:
    """A body gets each tensor and each Scalar as a traced value."""
    if isinstance(value, list):
        return [as_given(argument, item) for item in value]
    is_number = argument.type.base == "Scalar" and isinstance(value, int | float | complex)
    return lift(value) if is_number or (argument.type.has_tensors and value is not None) else value


class Counts(NamedTuple):
    """Of the sizes that depend on the data, how many a call gives, each as the length of one more
    tensor. A kernel that `finds` gives the next one instead of its results, or -1."""

    given: int = 0
    finds: bool = False


class Found(Exception):
    """Stops a body at the size that is to be found."""


def counted_by(size: Dim | None, number: Value) -> Dim:
    """`number` as a size, if a caller has found it."""
    if size is None:
        raise Found(number)
    problem = "a size that depends on the data is not that of the output"
    current().check((number != from_dim(size)).node, InvalidValueError, problem)
    return size


class SchemaKernel:
    def __init__(
        self, group: Group, body: PythonBody | LoopBody, pattern: Pattern, counts: Counts | None
    ) -> None:
        self.group, self.body, self.pattern, self.counts = group, body, pattern, counts
        arguments = body.arguments
        self.results = group.results
        self._has_lists = any(wanted.type.wrappers for wanted in self.results)
        self._tensors = [a for a in arguments if a.type.has_tensors]
        others = [a for a in arguments if not a.type.has_tensors]
        self.keywords = [_spelling(a) for a in others]
        self._lengths: dict[Any, list[int]] = {}  # of the results that are lists
        names = list(self._tensor_names())
        # An engine needs a tensor, so a factory is given one that it does not read.
        self.is_factory = not self._tensors
        names += (f"count__{k}" for k in range(self.is_factory + (counts.given if counts else 0)))
        if not 0 < len(names) < MAX_OPERANDS - len(others):
            most = MAX_OPERANDS - len(others) - 1
            raise ArgumentError(f"{group.label} takes 1 to {most} tensors, not {len(names)}")

        def run(*tensors: Any, **keywords: Any) -> tuple[Value, ...]:
            return self._trace(tensors, keywords)

        with_parameters(run, names, self.keywords)
        static = {
            _spelling(a) for a in others if body.fixes_numbers or a.type.base not in RUN_TIME_TYPES
        }
        name = group.signature.name
        definition = replace(
            define(run, str(name)),
            promotion=TORCH if name.namespace == DEFAULT_NAMESPACE else None,
            elementwise=body.elementwise,
            recorded=False,
            is_users=body.is_users,
        )
        if isinstance(body, PythonBody) and isinstance(body.function, Operator):
            own = engine_of(body.function).definition
            spelled = dict(zip(body.parameters, map(_spelling, arguments), strict=True))
            static |= {spelled[name] for name in own.static if name in spelled}
            types = {spelled[k]: t for k, t in own.annotations.items() if spelled.get(k) in names}
            definition = replace(definition, annotations=types, rewrites=own.rewrites)
        definition = replace(definition, static=tuple(sorted(static & set(self.keywords))))
        self.engine = engine_for(definition)

    def _tensor_names(self) -> Iterator[str]:
        for argument, there in zip(self._tensors, self.pattern, strict=True):
            if isinstance(there, tuple):
                yield from (f"{argument.name}__{i}" for i, item in enumerate(there) if item)
            elif there:
                yield _spelling(argument)

    def _key(self, count: int, keywords: dict[str, Any]) -> tuple[Any, ...]:
        return count, *(keywords[name] for name in self.engine.definition.static)

    @staticmethod
    def _count(given: Iterator[Value], number: Value, _: Dim | None) -> Dim:
        return counted_by(next((tensor.node.shape[0] for tensor in given), None), number)

    def _trace(self, tensors: Sequence[Any], keywords: dict[str, Any]) -> tuple[Value, ...]:
        flat, pattern = iter(tensors[self.is_factory :]), iter(self.pattern)

        def value(argument: Argument) -> Any:
            if not argument.type.has_tensors:
                return as_given(argument, keywords[_spelling(argument)])
            if isinstance(there := next(pattern), tuple):
                return [next(flat) if item else None for item in there]
            return next(flat) if there else None

        values = list(map(value, self.body.arguments))
        if self.counts:
            current().data_sizes.counter = partial(self._count, flat)
        try:
            result = self.body(values)
        except Found as found:
            return (Value(found.args[0].node),)
        if self.counts and self.counts.finds:
            return (astype(-1, INT64),)
        single = len(self.results) == 1
        if single and not self.results[0].type.is_list and isinstance(result, tuple | list):
            single = False
        parts = [result] if single or not isinstance(result, tuple | list) else result
        if len(parts) != len(self.results) or any(
            part is None or isinstance(part, tuple | list) != wanted.type.is_list
            for part, wanted in zip(parts, self.results, strict=True)
        ):
            wanted = ", ".join(str(r.type) for r in self.results)
            raise TraceError(
                f"{self.group.label}: the body must return ({wanted}), not {result!r:.80}. New "
                "values of the arguments that it updates come after the declared results"
            )
        groups = [part if isinstance(part, tuple | list) else [part] for part in parts]
        if self._has_lists:
            self._lengths[self._key(sum(map(len, groups)), keywords)] = list(map(len, groups))
        return tuple(Value(as_output(lift(x))) for x in itertools.chain(*groups))

    def structured(self, result: Any, keywords: dict[str, Any]) -> list[Any]:
        """One item for each of the functional form's results."""
        flat = list(result) if isinstance(result, tuple) else [result]
        if not self._has_lists:
            return flat
        items, lengths = iter(flat), self._lengths[self._key(len(flat), keywords)]
        return [
            list(itertools.islice(items, length)) if wanted.type.is_list else next(items)
            for wanted, length in zip(self.results, lengths, strict=True)
        ]
