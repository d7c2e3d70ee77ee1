"""The schemas of an operator that is defined in Python."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from opsmith.operators.definition import Definition
from opsmith.schema.model import TENSOR, Alias, Argument, Name, Schema, Type
from opsmith.schema.variants import inplace_of, out_of, unused_letters

_ANNOTATED = {
    bool: "bool",
    str: "str",
    float: "float",
    "bool": "bool",
    "str": "str",
    "float": "float",
}


def spelled(value: Any, static: bool) -> tuple[Type, str | None] | None:
    """The type of a keyword that has this default, and the default's text if it has one."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool):
        return Type("bool"), str(value)
    if isinstance(value, int):
        return Type("int" if static else "Scalar"), str(value)
    if isinstance(value, float):
        return Type("float"), repr(value) if math.isfinite(value) else None
    if isinstance(value, str):
        escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        return Type("str"), f'"{escaped}"'
    if isinstance(value, tuple):
        items = [spelled(item, True) or (Type("Scalar"), None) for item in value]
        bases = {kind.base for kind, _ in items} or {"int"}
        base = bases.pop() if len(bases) == 1 else "Scalar"
        plain = all(text and not kind.wrappers for kind, text in items)
        return Type(base, ("[]",)), f"[{','.join(t or '' for _, t in items)}]" if plain else None
    return (Type("ScalarType"), None) if isinstance(value, type | np.dtype) else None


def _keyword(definition: Definition, name: str) -> Argument:
    static, parameter = name in definition.static, definition.signature.parameters[name]
    hint = parameter.annotation if isinstance(parameter.annotation, type | str) else None
    plain = Type(_ANNOTATED.get(hint, "int" if static else "Scalar"))
    kind, default = spelled(definition.defaults.get(name), static) or (plain, None)
    if name in definition.defaults and default is None:  # None then stands for the default
        kind, default = Type(kind.base, (*kind.wrappers, "?")), "None"
    return Argument(name, kind, None, default, keyword_only=True)


def schemas_of(definition: Definition, results: int, in_place: bool) -> list[Schema]:
    """`results` counts all that the body returns. `in_place` says if one can replace an input."""
    parameters = definition.signature.parameters
    tensors = [
        Argument(name, Type("Tensor", ("?",)), default="None")
        if parameters[name].default is None
        else Argument(name, TENSOR)
        for name in definition.tensors
    ]
    keywords = [_keyword(definition, name) for name in definition.keywords]
    name = Name(definition.namespace, definition.name)
    further = (Argument(None, TENSOR),) * (results - len(definition.mutates))
    plain = Schema(name, (*tensors, *keywords), further)
    if not definition.mutates:
        in_place = in_place and results == 1 and tensors[0].type == TENSOR
        variants = (plain, inplace_of(plain) if in_place else None, out_of(plain))
        return [schema for schema in variants if schema]
    letters = unused_letters(plain)
    written = (
        replace(a, alias=Alias((next(letters),), True)) if a.name in definition.mutates else a
        for a in plain.arguments
    )
    new = tuple(Argument(f"{mutated}_out", TENSOR) for mutated in definition.mutates)
    twin = Schema(replace(name, operator=definition.twin_name), plain.arguments, (*new, *further))
    return [Schema(name, tuple(written), further), twin]
