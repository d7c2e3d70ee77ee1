"""How an operator's variants follow from each other."""

import itertools
import string
from collections.abc import Iterator
from dataclasses import replace

from opsmith.schema.model import DEFAULT_NAMESPACE, TENSOR, Alias, Argument, Kind, Name, Schema

_OPTIONS = [
    ("dtype", "ScalarType"),
    ("layout", "Layout"),
    ("device", "Device"),
    ("pin_memory", "bool"),
]


def _plain_inputs(schema: Schema) -> tuple[Argument, ...]:
    """Without aliases, and without a factory's options, which its `out` tensor settles."""
    inputs = [replace(a, alias=None) if a.alias else a for a in schema.inputs]
    spelled = [(a.name, a.type.base) if a.keyword_only else None for a in inputs]
    for start in range(len(inputs) - 3):
        if spelled[start : start + 4] == _OPTIONS:
            return (*inputs[:start], *inputs[start + 4 :])
    return tuple(inputs)


def _updated(schema: Schema) -> list[Argument]:
    """The arguments that are written to but not returned."""
    returned = {result.alias for result in schema.returns}
    order = sorted(schema.arguments, key=lambda a: (a is not schema.receiver, not a.is_out))
    return [a for a in order if a.writes and a.alias not in returned]


def signature(schema: Schema) -> Schema:
    """What the variants of one operator have in common."""
    name = Name(schema.name.namespace or DEFAULT_NAMESPACE, schema.name.root)
    returns = tuple(Argument(None, r.type) for r in (*schema.returns, *_updated(schema)))
    return Schema(name, _plain_inputs(schema), returns)


def functional_of(schema: Schema) -> Schema:
    """Arguments that were written to become results, after the declared ones."""
    operator = schema.name.root + "_functional" * (schema.kind is Kind.MUTABLE)
    overload = schema.name.overload
    if schema.kind is Kind.OUT:
        overload = "" if overload == "out" else overload.removesuffix("_out")
    returns = (
        *(replace(result, alias=None) for result in schema.returns),
        *(Argument(f"{a.name}_out", a.type) for a in _updated(schema)),
    )
    return Schema(Name(schema.name.namespace, operator, overload), _plain_inputs(schema), returns)


def unused_letters(schema: Schema) -> Iterator[str]:
    used = {letter for a in schema.arguments if a.alias for letter in a.alias.before}
    names = (f"{c}{n or ''}" for n in itertools.count() for c in string.ascii_lowercase)
    return (name for name in names if name not in used)


def out_of(schema: Schema) -> Schema | None:
    """None if it gives no tensor, or if the names of its `out` arguments are taken."""
    overload = f"{schema.name.overload}_out" if schema.name.overload else "out"
    name = Name(schema.name.namespace, schema.name.root, overload)
    if schema.kind is Kind.INPLACE and (first := schema.receiver):
        inputs = tuple(replace(a, alias=None) if a is first else a for a in schema.arguments)
        outs, returns = [Argument("out", first.type, first.alias, None, True)], schema.returns
    else:
        inputs = schema.arguments if schema.kind is Kind.MUTABLE else _plain_inputs(schema)
        lettered = enumerate(zip(schema.returns, unused_letters(schema), strict=False))
        several = len(schema.returns) > 1
        outs = [
            Argument.output(f"out{i}" if several else "out", r.type, letter)
            for i, (r, letter) in lettered
            if r.type.has_tensors
        ]
        if all(result.type == TENSOR for result in schema.returns):
            returns = tuple(Argument(None, out.type, out.alias) for out in outs)
        else:
            returns = tuple(result for result in schema.returns if not result.type.has_tensors)
    if not outs or {a.name for a in inputs} & {out.name for out in outs}:
        return None
    return Schema(name, (*inputs, *outs), returns)


def inplace_of(schema: Schema) -> Schema:
    """For a functional schema with one result, whose first argument is a tensor."""
    first, *others = schema.arguments
    alias = Alias(("a",), True)
    name = replace(schema.name, operator=f"{schema.name.operator}_")
    return Schema(name, (replace(first, alias=alias), *others), (Argument(None, TENSOR, alias),))


def destinations(schema: Schema, results: tuple[Argument, ...]) -> list[Argument | None]:
    """The argument of a variant that takes each of the functional form's results, if any."""
    in_place = schema.kind is Kind.INPLACE
    written = [a for a in schema.inputs if a.writes and not (in_place and a is schema.receiver)]
    leading = iter([schema.receiver] if in_place else schema.outs)
    declared = results[: len(results) - len(written)]
    return [*(next(leading, None) if r.type.has_tensors else None for r in declared), *written]
