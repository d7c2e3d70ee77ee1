"""Runs one variant of a schema file's operator."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from opsmith.errors import (
    ArgumentError,
    InvalidValueError,
    NeedsProcedure,
)
from opsmith.frontend.autodiff.markers import attached
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import current, is_tracing, located
from opsmith.frontend.tracing.value import has_values, values_in
from opsmith.ir.dtypes import as_dtype
from opsmith.library.binding import default_of
from opsmith.library.bodies import LoopBody, PythonBody
from opsmith.library.names import Runner
from opsmith.library.patterns import Counts, Pattern, SchemaKernel, as_given, flattened, pattern_of
from opsmith.library.storage import check_storage
from opsmith.operators import observers
from opsmith.operators.observers import Given, ObservedCall, Role, keyword_role
from opsmith.schema.catalog import Group
from opsmith.schema.model import Argument, Schema
from opsmith.schema.variants import destinations


class Kernels:
    """What the variants of one operator share."""

    def __init__(self, group: Group, body: Callable[[], PythonBody | LoopBody]) -> None:
        self.group, self.body = group, body
        self._made: dict[tuple[Pattern, Counts | None], SchemaKernel] = {}
        self.counting: set[tuple[Any, ...]] = set()  # the dtypes for which the data gives a size

    def kernel(self, pattern: Pattern, counts: Counts | None = None) -> SchemaKernel:
        if (key := (pattern, counts)) not in self._made:
            self._made[key] = SchemaKernel(self.group, self.body(), pattern, counts)
        return self._made[key]


def _of_length(count: int) -> Any:
    return np.broadcast_to(np.False_, (count,))


class SchemaRunner(Runner):
    def __init__(self, schema: Schema, kernels: Kernels) -> None:
        super().__init__(schema)
        self.kernels = kernels

    @cached_property
    def _places(self) -> list[int | None]:
        """The position of each of the body's arguments. A factory's option may have none."""
        position = {a.name: index for index, a in enumerate(self.schema.arguments)}
        return [position.get(argument.name) for argument in self.kernels.body().arguments]

    def given(self, values: Sequence[Any]) -> list[tuple[Argument, Any]]:
        """For the body. A factory's `out` says its dtype."""

        def value(argument: Argument, place: int | None) -> Any:
            if place is not None:
                return values[place]
            return as_dtype(values[-1].dtype).numpy if argument.name == "dtype" else None

        pairs = zip(self.kernels.body().arguments, self._places, strict=True)
        return [(argument, value(argument, place)) for argument, place in pairs]

    @cached_property
    def _targets(self) -> list[int | None]:
        """The position of the argument that each result is written to."""
        found = destinations(self.schema, self.kernels.group.results)
        return [None if a is None else self.schema.arguments.index(a) for a in found]

    def split(self, values: list[Any]) -> tuple[SchemaKernel, list[Any], dict[str, Any]]:
        given = self.given(values)
        tensors = [value for argument, value in given if argument.type.has_tensors]
        others = (value for argument, value in given if not argument.type.has_tensors)
        kernel = self.kernels.kernel(pattern_of(tensors))
        keywords = dict(zip(kernel.keywords, others, strict=True))
        return kernel, [_of_length(0)] if kernel.is_factory else flattened(tensors), keywords

    def is_traced(self, values: list[Any]) -> bool:
        is_factory = not any(a.type.has_tensors for a in self.schema.arguments)
        return is_tracing() and (is_factory or has_values(values))

    def traced(self, values: list[Any]) -> Any:
        """Of a plain body, as it returns them. No engine limits how many tensors there are."""
        current().reached.add(self.name)
        with current().following(TORCH):
            result = self.kernels.body()([as_given(*pair) for pair in self.given(values)])
        name = self.schema.name.operator
        is_factory = name.endswith(("_like", "_as")) or name.startswith("new_")
        return result if is_factory else attached(result, list(values_in(values)))

    @staticmethod
    def _dtypes(kernel: SchemaKernel, tensors: list[Any]) -> tuple[Any, ...]:
        return kernel.pattern, *(getattr(tensor, "dtype", None) for tensor in tensors)

    def _counted(
        self, kernel: SchemaKernel, tensors: list[Any], keywords: dict[str, Any], **out: Any
    ) -> Any:
        """Where the data gives a size, a kernel of its own finds that first."""
        if (key := self._dtypes(kernel, tensors)) not in self.kernels.counting:
            try:
                return kernel.engine(*tensors, **keywords, **out)
            except NeedsProcedure:
                self.kernels.counting.add(key)
        lengths: list[Any] = []
        while True:
            finder = self.kernels.kernel(kernel.pattern, Counts(len(lengths), finds=True))
            if (count := int(finder.engine(*tensors, *lengths, **keywords))) < 0:
                counted = self.kernels.kernel(kernel.pattern, Counts(len(lengths)))
                return counted.engine(*tensors, *lengths, **keywords, **out)
            lengths.append(_of_length(count))

    def run(self, values: list[Any]) -> Any:
        targets = [None if index is None else values[index] for index in self._targets]
        writes, is_traced = any(target is not None for target in targets), self.is_traced(values)
        if writes and is_traced:
            functional = self.kernels.group.label.partition(".")[0]
            advice = f"inside an operator, use the result of {functional}"
            raise ArgumentError(located(f"{self.name} writes to a tensor; {advice}"))
        if (is_plain := self.kernels.body().is_plain) and is_traced:
            return handed_over(self.traced(values))
        kernel, tensors, keywords = self.split(values)
        out = {"out": self._outs(kernel, targets)} if writes else {}
        if is_plain:
            check_storage(self.schema, values)
            result = self._counted(kernel, tensors, keywords, **out)
        else:
            result = kernel.engine(*tensors, **keywords, **out)
        if is_traced:
            current().reached.add(self.name)
        elif observers.active:
            observers.notify(self.observed(values))
        results = zip(kernel.structured(result, keywords), self._targets, strict=True)
        return self._returned([x for x, target in results if target is None], values)

    def observed(self, values: list[Any]) -> ObservedCall:
        kernel, tensors, keywords = self.split(values)
        engine, given = kernel.engine, []
        pairs = zip(self.kernels.body().arguments, self._places, strict=True)
        places = (place for argument, place in pairs if not argument.type.has_tensors)
        spelled = dict(zip(places, kernel.keywords, strict=True))
        for index, (argument, value) in enumerate(zip(self.schema.arguments, values, strict=True)):
            role = Role.TENSOR
            if not argument.type.has_tensors:
                static = index not in spelled or engine.is_static(spelled[index], value)
                role = keyword_role(static, value, default_of(argument))
            given.append(Given(argument.name or "", role, value, argument.type.is_optional))
        # A size that depends on the data has no one graph.
        is_counted = self._dtypes(kernel, tensors) in self.kernels.counting
        return ObservedCall(
            self.name, given, None if is_counted else engine.for_caller(tensors), tensors, keywords
        )

    def _outs(self, kernel: SchemaKernel, targets: Sequence[Any]) -> tuple[Any, ...]:
        outs: list[Any] = []
        for target, result in zip(targets, kernel.results, strict=True):
            if result.type.is_list and target is None:
                raise InvalidValueError(
                    f"{self.name} both returns a list and writes to arguments; call "
                    f"{self.kernels.group.label}"
                )
            outs += target if isinstance(target, list) else [target]
        return tuple(outs)
