"""Runs one variant of a schema file's operator."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from opsmith.errors import (
    ArgumentError,
    InvalidValueError,
)
from opsmith.frontend.trace import current, located
from opsmith.frontend.value import has_values
from opsmith.library.binding import default_of
from opsmith.library.bodies import LoopBody, PythonBody
from opsmith.library.names import Runner
from opsmith.library.patterns import Pattern, SchemaKernel, flattened, pattern_of
from opsmith.operators import observers
from opsmith.operators.observers import Call, Given, Role, keyword_role
from opsmith.schema.catalog import Group
from opsmith.schema.model import Schema
from opsmith.schema.variants import destinations


class Kernels:
    """What the variants of one operator share."""

    def __init__(self, group: Group, body: Callable[[], PythonBody | LoopBody]) -> None:
        self.group, self.body = group, body
        self._made: dict[Pattern, SchemaKernel] = {}

    def __getitem__(self, pattern: Pattern) -> SchemaKernel:
        if pattern not in self._made:
            self._made[pattern] = SchemaKernel(self.group, self.body(), pattern)
        return self._made[pattern]


class SchemaRunner(Runner):
    def __init__(self, schema: Schema, kernels: Kernels) -> None:
        super().__init__(schema)
        self.kernels = kernels

    @cached_property
    def _inputs(self) -> tuple[list[int], list[int]]:
        """The positions of the kernel's tensors, and of its keywords."""
        position = {a.name: index for index, a in enumerate(self.schema.arguments)}
        common = self.kernels.group.signature.arguments
        tensors = [position[a.name] for a in common if a.type.has_tensors]
        return tensors, [position[a.name] for a in common if not a.type.has_tensors]

    @cached_property
    def _targets(self) -> list[int | None]:
        """The position of the argument that each result is written to."""
        found = destinations(self.schema, self.kernels.group.results)
        return [None if a is None else self.schema.arguments.index(a) for a in found]

    def split(self, values: list[Any]) -> tuple[SchemaKernel, list[Any], dict[str, Any]]:
        tensor_places, keyword_places = self._inputs
        tensors = [values[index] for index in tensor_places]
        kernel = self.kernels[pattern_of(tensors)]
        keywords = {k: values[i] for k, i in zip(kernel.keywords, keyword_places, strict=True)}
        return kernel, flattened(tensors), keywords

    def run(self, values: list[Any]) -> Any:
        kernel, tensors, keywords = self.split(values)
        targets = [None if index is None else values[index] for index in self._targets]
        writes = any(target is not None for target in targets)
        if not writes:
            result = kernel.engine(*tensors, **keywords)
        elif has_values(values):
            functional = self.kernels.group.label.partition(".")[0]
            advice = f"inside an operator, use the result of {functional}"
            raise ArgumentError(located(f"{self.name} writes to a tensor; {advice}"))
        else:
            result = kernel.engine(*tensors, **keywords, out=self._outs(kernel, targets))
        if has_values(values):
            current().reached.add(self.name)
        elif observers.active:
            observers.notify(self.observed(values))
        results = zip(kernel.structured(result, keywords), self._targets, strict=True)
        return self._returned([x for x, target in results if target is None], values)

    def observed(self, values: list[Any]) -> Call:
        kernel, tensors, keywords = self.split(values)
        engine, given = kernel.engine, []
        spelled = dict(zip(self._inputs[1], kernel.keywords, strict=True))
        for index, (argument, value) in enumerate(zip(self.schema.arguments, values, strict=True)):
            role = Role.TENSOR
            if not argument.type.has_tensors:
                static = index not in spelled or engine.is_static(spelled[index], value)
                role = keyword_role(static, value, default_of(argument))
            given.append(Given(argument.name or "", role, value, argument.type.is_optional))
        return Call(self.name, given, engine.for_caller(tensors), tensors, keywords)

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
