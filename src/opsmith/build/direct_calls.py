"""Gives a schema to each function such as `ops.sum`, so that its recorded calls can be built."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from opsmith.build.declared import Declared, Split, Variant
from opsmith.build.requests import Request, Unbuildable, promotion_of, slots_of
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.library.binding import Binder
from opsmith.operators.tensor_functions import COMPILED, TENSORS, engine_for
from opsmith.schema.model import Argument, Schema
from opsmith.selection.keys import decode_value

_ONE_AXIS = "argmax argmin concat cumulative_prod cumulative_sum stack take vecdot".split()
_TYPES = {"dtype": "ScalarType?", "eps": "float", "correction": "float", "ddof": "float"}


def _parameter(function: str, parameter: inspect.Parameter) -> str:
    name, default = parameter.name, parameter.default
    if name in (*TENSORS, "arrays"):
        kind = "Tensor[]" if name == "arrays" else "Tensor" + "?" * (default is None)
    elif name == "axis":
        kind = "int?" if function in _ONE_AXIS else "int[1]?"
    else:
        kind = _TYPES.get(name, "bool")
    return f"{kind} {name}" + f"={default}" * (default is not parameter.empty)


class DirectCall(Variant):
    def __init__(self, name: str) -> None:
        self._name = name
        parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
        listed = ", ".join(_parameter(name, parameter) for parameter in parameters)
        self.schema = Schema.parse(f"opsmith::{name}({listed}) -> Tensor")
        self.siblings = [self.schema]

    @cached_property
    def destinations(self) -> list[Argument | None]:
        return [None]

    def split(self, values: Sequence[Any]) -> Split:
        pairs = list(zip(self.schema.inputs, values, strict=True))
        tensors = [value for argument, value in pairs if argument.type.has_tensors]
        tensors = tensors[0] if isinstance(tensors[0], list) else tensors
        settings = tuple((a.name, value) for a, value in pairs if not a.type.has_tensors)
        return engine_for(self._name, len(tensors)), tensors, {"settings": settings}

    def requests(self, key: str, details: Mapping[str, Any]) -> Iterator[Request]:
        """A recording has the engine's arguments: tensors x0, x1... and `settings`."""
        if not isinstance(settings := details.get("settings"), dict):
            raise Unbuildable("its keywords are unknown: record a call with `opsmith trace`")
        tensors = [a for a in self.schema.inputs if a.type.has_tensors]
        slots = slots_of(key)
        for k in range(len(tensors)):
            if details.get(f"x{k}", ...) is None:
                slots.insert(k, None)
        values = [slots] if tensors[0].type.is_list else slots[: len(tensors)]
        given = dict(decode_value(settings.get("is")))
        # As `ops.load` will pass them. The tensors here only stand in.
        stand_ins = [[0.0] if a.type.is_list else 0.0 for a in tensors]
        values += Binder(self.schema).bind(stand_ins, given, lenient=True)[len(tensors) :]
        yield Request(values, {}, promotion_of(details), details.get("@shapes"))


def direct_calls() -> dict[str, Declared]:
    def declared(name: str) -> Declared:
        return Declared(f"opsmith::{name}", (name,), lambda _: DirectCall(name), True)

    return {item.name: item for item in map(declared, COMPILED)}
