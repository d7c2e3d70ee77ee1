"""The callables of a library: one schema, and all the schemas of one name."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from opsmith.errors import (
    ArgumentError,
    InvalidValueError,
    UnknownOperatorError,
    suggestion,
)
from opsmith.frontend.python_calls import has_values
from opsmith.frontend.regions import Frozen
from opsmith.frontend.trace import located
from opsmith.library.binding import Binder, Mismatch
from opsmith.library.bodies import LoopBody, PythonBody
from opsmith.library.kernels import Pattern, SchemaKernel, flattened, pattern_of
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


class Overload(Frozen):
    """One variant of an operator. Its arguments are its schema's."""

    def __init__(self, library: Any, schema: Schema, kernels: Kernels) -> None:
        self.schema = schema
        self._library, self._kernels = library, kernels
        self._name = schema.name.qualified

    def __repr__(self) -> str:
        return f"<operator {self.schema}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._library)._overload, (self._library, self._name)

    @cached_property
    def _binder(self) -> Binder:
        return Binder(self.schema)

    @cached_property
    def _inputs(self) -> tuple[list[int], list[int]]:
        """The positions of the kernel's tensors, and of its keywords."""
        position = {a.name: index for index, a in enumerate(self.schema.arguments)}
        common = self._kernels.group.signature.arguments
        tensors = [position[a.name] for a in common if a.type.has_tensors]
        return tensors, [position[a.name] for a in common if not a.type.has_tensors]

    @cached_property
    def _targets(self) -> list[int | None]:
        """The position of the argument that each result is written to."""
        found = destinations(self.schema, self._kernels.group.results)
        return [None if a is None else self.schema.arguments.index(a) for a in found]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            values = self._binder.bind(args, kwargs, lenient=True)
        except Mismatch as reason:
            raise ArgumentError(f"{self.schema.name}: {reason}\n  {self.schema}") from None
        return self._run(values)

    def _split(self, values: list[Any]) -> tuple[SchemaKernel, list[Any], dict[str, Any]]:
        tensor_places, keyword_places = self._inputs
        tensors = [values[index] for index in tensor_places]
        kernel = self._kernels[pattern_of(tensors)]
        keywords = {k: values[i] for k, i in zip(kernel.keywords, keyword_places, strict=True)}
        return kernel, flattened(tensors), keywords

    def _run(self, values: list[Any]) -> Any:
        kernel, tensors, keywords = self._split(values)
        targets = [None if index is None else values[index] for index in self._targets]
        writes = any(target is not None for target in targets)
        if not writes:
            result = kernel.operator(*tensors, **keywords)
        elif has_values(values):
            functional = self._kernels.group.label
            raise ArgumentError(located(f"{self._name}: inside an operator, call {functional}"))
        else:
            result = kernel.operator(*tensors, **keywords, out=self._outs(kernel, targets))
        return self._returned(kernel.structured(result, keywords), values)

    def _outs(self, kernel: SchemaKernel, targets: Sequence[Any]) -> tuple[Any, ...]:
        outs: list[Any] = []
        for target, result in zip(targets, kernel.results, strict=True):
            if result.type.is_list and target is None:
                raise InvalidValueError(
                    f"{self._name} both returns a list and writes to arguments; call "
                    f"{self._kernels.group.label}"
                )
            outs += target if isinstance(target, list) else [target]
        return tuple(outs)

    def _returned(self, results: list[Any], values: list[Any]) -> Any:
        fresh = (x for x, index in zip(results, self._targets, strict=True) if index is None)
        returned = []
        for wanted in self.schema.returns:
            if wanted.writes:
                arguments = zip(self.schema.arguments, values, strict=True)
                returned.append(next(v for a, v in arguments if a.alias == wanted.alias))
            elif wanted.type.has_tensors or has_values(results):
                returned.append(next(fresh))
            else:
                returned.append(_python_value(next(fresh), wanted.type.base))
        return returned[0] if len(returned) == 1 else tuple(returned) or None


def _python_value(result: Any, kind: str) -> Any:
    if isinstance(result, list):
        return [_python_value(item, kind) for item in result]
    number = result.item()
    return {"int": int, "SymInt": int, "float": float, "bool": bool}.get(kind, type(number))(number)


class Overloads(Frozen):
    """The schemas that share a name. A call runs the first that takes its arguments."""

    def __init__(self, library: Any, name: str, overloads: Sequence[Overload]) -> None:
        self._library, self._name = library, name
        self._overloads = {o.schema.name.overload or "default": o for o in overloads}
        self._chosen: dict[tuple[Any, ...], tuple[Overload, bool]] = {}

    def __repr__(self) -> str:
        return f"<operator {self._name}: {', '.join(self._overloads)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._library).__getitem__, (self._library, self._name)

    def __dir__(self) -> list[str]:
        return ["schemas", *self._overloads]

    @property
    def schemas(self) -> list[Schema]:
        return [overload.schema for overload in self._overloads.values()]

    def __getattr__(self, name: str) -> Overload:
        known: dict[str, Overload] = vars(self).get("_overloads", {})
        if name not in known:
            hint = suggestion(name, known) or f" It has: {', '.join(known)}."
            raise UnknownOperatorError(f"{vars(self).get('_name')} has no overload {name}.{hint}")
        return known[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = (*map(type, args), *kwargs, *map(type, kwargs.values()))
        if known := self._chosen.get(key):
            try:
                values = known[0]._binder.bind(args, kwargs, known[1])
            except Mismatch:
                pass
            else:
                return known[0]._run(values)
        reasons = {}
        for lenient in (False, True):
            for overload in self._overloads.values():
                try:
                    values = overload._binder.bind(args, kwargs, lenient)
                except Mismatch as reason:
                    reasons[overload.schema] = reason
                    continue
                # What is inside a list or a traced value may pick another overload next time.
                if not {list, tuple} & set(key) and not has_values(values):
                    self._chosen[key] = overload, lenient
                return overload._run(values)
        tried = "".join(f"\n  {schema}\n    {reason}" for schema, reason in reasons.items())
        raise ArgumentError(f"no overload of {self._name} takes these arguments:{tried}")
