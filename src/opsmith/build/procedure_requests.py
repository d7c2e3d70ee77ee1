"""Works out which calls of a `jit` function a selection asks for, each as an example to trace."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opsmith.build import requests
from opsmith.build.requests import MOST_OPTIONS, TRACE, Unbuildable
from opsmith.frontend.registry import TENSOR_FRAMEWORKS
from opsmith.ir.dtypes import COMPLEX128, FLOAT64, INT64, DType
from opsmith.operators.declared_types import Signature
from opsmith.operators.definition import Definition
from opsmith.operators.jit.examples import (
    Argument,
    Array,
    Example,
    Number,
    Other,
    Setting,
    describe,
)
from opsmith.selection.jit_calls import EXAMPLE, decoded
from opsmith.selection.selection import Demand

_NUMBERS = {"int": INT64, "float": FLOAT64, "complex": COMPLEX128}
# Where no call says, each size is another multiple of this, and an integer is less than any.
_SIZE, _INTEGER = 12, 3


class Unknown(Unbuildable):
    """A function whose arguments nothing describes. It may be only a helper of others."""


class Request(NamedTuple):
    example: Example
    framework: str | None = None
    # If the example is made up, the dimensions that it may not be held to, by argument and index.
    # An integer that has no default is among them, at -1.
    free: frozenset[tuple[str, int]] | None = None


def parameters_of(definition: Definition) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(definition.function).parameters.values())
    for x in (x for x in parameters if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD)):
        raise Unknown(f"C cannot pass `{x}`; give each argument a parameter of its own")
    if not parameters:
        raise Unknown("it takes no argument")
    return parameters


def _hint(parameter: inspect.Parameter) -> str:
    hint = parameter.annotation
    return hint if isinstance(hint, str) else hint.__name__ if isinstance(hint, type) else ""


def as_declared(parameter: inspect.Parameter, x: Argument) -> Argument:
    """An int is a float where the annotation says so, as it is in C."""
    kinds, wanted = list(_NUMBERS.values()), _NUMBERS.get(_hint(parameter))
    if wanted and isinstance(x, Number) and x.is_pythons and x.dtype in kinds:
        return Number(wanted) if kinds.index(wanted) > kinds.index(x.dtype) else x
    return x


def _checked(definition: Definition, example: Example) -> Example:
    for name, x in example.items():
        if isinstance(x, Other):
            raise Unbuildable(
                f"{name} is a {x.kind}, which C cannot pass. Each argument must be an array, a "
                "number, a string, a dtype, None or a tuple of numbers"
            )
        if isinstance(x, Number) and x.is_pythons and x.dtype not in _NUMBERS.values():
            raise Unbuildable(f"{name} does not fit in an int64")
    return {x.name: as_declared(x, example[x.name]) for x in parameters_of(definition)}


def _recorded(definition: Definition, details: Mapping[str, Any]) -> Request:
    try:
        example = {name: decoded(x) for name, x in details[EXAMPLE].items()}
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Unbuildable(f"the selection's record of a call is damaged: {error!r}") from None
    if example.keys() != {x.name for x in parameters_of(definition)}:
        raise Unbuildable(f"it was recorded with other parameters ({', '.join(example)}): {TRACE}")
    framework = details.get("@promotion")
    return Request(
        _checked(definition, example), framework if framework in TENSOR_FRAMEWORKS else None
    )


def _choices(definition: Definition, parameter: inspect.Parameter) -> list[Argument]:
    """For one that is not an array, from its annotation or its default. Empty if neither says."""
    hint, is_static = _hint(parameter), parameter.name in definition.static
    if not is_static and (hint == "bool" or isinstance(parameter.default, bool)):
        return [Setting.of(False), Setting.of(True)]
    if parameter.default is not parameter.empty:
        return [describe(parameter.default, is_static)]
    return [Number(_NUMBERS[hint], True, _INTEGER)] if hint in _NUMBERS and not is_static else []


def _completed(definition: Definition, arrays: Mapping[str, Array]) -> Iterator[Example]:
    """Adds the other arguments. An array whose default is None is built both with and without."""
    choices: dict[str, list[Argument]] = {
        x.name: [arrays[x.name], *[Setting.of(None)] * (x.default is None)]
        if x.name in arrays
        else _choices(definition, x)
        for x in parameters_of(definition)
    }
    if missing := [name for name, found in choices.items() if not found]:
        raise Unknown(
            f"nothing says what {', '.join(missing)} may be: annotate each with ops.Tensor, int, "
            f"float or bool, or {TRACE}"
        )
    if sum(len(found) > 1 for found in choices.values()) > MOST_OPTIONS:
        raise Unbuildable(f"it has too many flags and optional arrays to build them all: {TRACE}")
    for picked in itertools.product(*choices.values()):
        yield _checked(definition, dict(zip(choices, picked, strict=True)))


def _made_up(definition: Definition, tensors: Mapping[str, requests.Slot]) -> Iterator[Request]:
    """Sizes that the annotations do not tie differ, so that no trace relies on their equality."""
    signature = Signature(definition.name, list(tensors), definition.annotations)
    sizes = {name: _SIZE * k for k, name in enumerate(signature.symbols, 2)}
    arrays, free = {}, {(x.name, -1) for x in parameters_of(definition) if x.default is x.empty}
    for name, slot in tensors.items():
        shape = [_SIZE] * len(slot.shape or ())
        free |= {(name, d) for d in range(len(shape))}
        for d, dim in signature.declared(name, tuple(shape)) if name in signature.types else ():
            if isinstance(size := signature.size(dim), int):
                shape[d] = size
                free.remove((name, d))
            else:
                symbol = signature.symbols[dim.name or ""]
                shape[d] = int(min(symbol.high, symbol.low + sizes[symbol.name]))
        arrays[name] = Array(slot.dtype, tuple(shape))
    return (Request(x, None, frozenset(free)) for x in _completed(definition, arrays))


def _for_key(definition: Definition, key: str) -> Iterator[Request]:
    """A key lists the arrays, which are the parameters that are not known to be anything else."""
    parameters, slots = parameters_of(definition), requests.slots_of(key)
    names = [
        x.name
        for x in parameters
        if x.name in definition.annotations or not _choices(definition, x)
    ]
    if len(names) != len(slots):
        raise Unbuildable(f"the key {key} does not list the arrays ({', '.join(names)}): {TRACE}")
    return _made_up(definition, dict(zip(names, slots, strict=True)))


def requested(
    definition: Definition, demand: Demand, only: Sequence[DType] | None
) -> list[Request]:
    name, found = definition.qualified_name, list[Request]()
    needs = demand.needs(name)
    for key in sorted(needs.keys):
        for details in demand.calls.get((name, key), [{}]):
            found += (
                [_recorded(definition, details)]
                if EXAMPLE in details
                else _for_key(definition, key)
            )
    if needs.dtypes == frozenset():
        return found
    allowed = [x for x in requests.selected(needs.dtypes) if only is None or x in only]
    tensors = [x.name for x in parameters_of(definition) if x.name in definition.annotations]
    try:
        for slots in requests.annotated(Signature(name, tensors, definition.annotations), allowed):
            found += _made_up(definition, dict(zip(tensors, slots, strict=True)))
    except Unknown:
        if not found:
            raise
    return found
