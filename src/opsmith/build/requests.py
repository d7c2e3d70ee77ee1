"""Works out which calls of a variant a selection asks for."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opsmith.build.declared import Variant
from opsmith.errors import InvalidValueError
from opsmith.frontend.tracing.promotion import NUMPY, TORCH, Promotion
from opsmith.ir import dtypes
from opsmith.ir.dtypes import BOOL, COMPLEX128, FLOAT32, FLOAT64, INT64, DType
from opsmith.library.binding import default_of
from opsmith.library.patterns import RUN_TIME_TYPES, flattened
from opsmith.operators.declared_types import Signature
from opsmith.schema.model import Argument
from opsmith.schema.scalar_types import NAME_OF, SUPPORTED
from opsmith.selection.keys import decode_value, parse_key

MOST_OPTIONS = 4  # optional arguments that are built both with and without
TRACE = "record a call with `opsmith trace` and pass the file to --select"
_MODES: dict[str | None, list[Any]] = {  # of the built-in operators that are pointwise
    "rounding_mode": [None, "trunc", "floor"],
    "approximate": ["none", "tanh"],
}


class Unbuildable(InvalidValueError):
    """A variant of which too little is known."""


@dataclass(eq=False)
class Slot:
    """Stands for a tensor or a number that the caller passes when the library runs."""

    dtype: DType
    shape: tuple[int, ...] | None = None  # an example; None is any
    is_number: bool = False


@dataclass(frozen=True)
class Request:
    values: Sequence[Any]  # for each of the schema's inputs
    outs: Mapping[str | None, Any]  # the slots of the `out` arguments, where their dtypes are known
    promotion: Promotion = NUMPY  # the caller's
    shapes: Sequence[Sequence[int]] | None = None  # examples, for the kernel's own operands


def _keyword_choices(
    argument: Argument, static: bool, details: Mapping[str, Any], choices: list[Any]
) -> list[Any]:
    """`Slot` stands for a number."""
    known = details.get(argument.name or "", ...)
    if isinstance(known, dict):
        return [decode_value(known.get("is"))]
    if known == "unknown":
        raise Unbuildable(f"the value of {argument.name} is of a type that C cannot pass")
    if choices and known is ...:
        return choices
    if not static:
        return [Slot, None] if argument.type.is_optional and known is ... else [Slot]
    if argument.default is None:
        raise Unbuildable(
            f"{argument.name} specialises the kernel, and its value is unknown: give it a "
            f"default, or {TRACE}"
        )
    return [default_of(argument)]


def number_types(tensors: Iterable[DType]) -> tuple[DType, ...]:
    """Of a Scalar. An integer keeps integer tensors so, and a float does not."""
    kinds = {dtype.kind for dtype in tensors}
    return (
        (FLOAT64, COMPLEX128) if "c" in kinds else (FLOAT64,) if "f" in kinds else (INT64, FLOAT64)
    )


def promotion_of(details: Mapping[str, Any]) -> Promotion:
    return TORCH if details.get("@promotion") == TORCH.name else NUMPY


def slots_of(key: str) -> list[Any]:
    listed = parse_key(key)
    if lacking := [tensor.dtype for tensor in listed if tensor.dtype not in SUPPORTED]:
        raise Unbuildable(f"the key {key} has {lacking[0]}, which opsmith does not support")
    return [Slot(SUPPORTED[tensor.dtype], (6,) * tensor.rank) for tensor in listed]


def selected(names: frozenset[str] | None) -> list[DType]:
    return [dtype for dtype in dtypes.ALL if names is None or NAME_OF[dtype] in names]


def _completed(
    variant: Variant,
    tensors: Mapping[str | None, Any],
    details: Mapping[str, Any],
    in_general: bool = False,
) -> Iterator[Request]:
    """Adds the other arguments to the tensors."""
    inputs = variant.schema.inputs
    engine, _, keywords = variant.split([tensors.get(a.name) for a in inputs])
    others = [argument for argument in inputs if not argument.type.has_tensors]
    choices = [
        _keyword_choices(
            a,
            k in engine.definition.static or a.type.base not in RUN_TIME_TYPES or a.type.is_list,
            details,
            _MODES.get(a.name, [False, True] * (a.type.base == "bool"))
            if in_general and variant.schema.name.qualified.startswith("aten::")
            else [],
        )
        for a, k in zip(others, keywords, strict=True)
    ]
    if sum(len(choice) > 1 for choice in choices) > MOST_OPTIONS:
        raise Unbuildable(f"it has too many optional arguments to build them all: {TRACE}")
    given = [slot for slot in flattened(list(tensors.values())) if not slot.is_number]
    numbers = number_types(slot.dtype for slot in given)
    if "complex" in details.values():
        numbers = tuple(dict.fromkeys((*numbers, COMPLEX128)))
    outs = {out.name: tensors[out.name] for out in variant.schema.outs if out.name in tensors}
    for picked in itertools.product(*choices):
        scalars = any(
            v is Slot and a.type.base == "Scalar" for a, v in zip(others, picked, strict=True)
        )
        for number in numbers if scalars else (FLOAT64,):
            values = dict(tensors)
            for argument, value in zip(others, picked, strict=True):
                dtype = number if argument.type.base == "Scalar" else FLOAT64
                values[argument.name] = Slot(dtype, (), True) if value is Slot else value
            yield Request(
                [values[a.name] for a in inputs],
                outs,
                promotion_of(details),
                details.get("@shapes"),
            )


def for_key(variant: Variant, key: str, details: Mapping[str, Any]) -> Iterator[Request]:
    """A key lists the tensors in the schema's order. It may repeat results after them."""
    if not any(argument.type.has_tensors for argument in variant.schema.inputs):
        raise Unbuildable("it takes no tensor")
    remaining = iter(slots_of(key))

    def slot(form: Any, argument: Argument) -> Any:
        if form is None or isinstance(form, list):
            return form and [slot(item, argument) for item in form]
        tensor = next(remaining, None)
        if tensor is None and not (argument.is_out or argument.type.is_optional):
            raise Unbuildable(f"the key {key} has no tensor for {argument.name}")
        return tensor and replace(tensor, is_number=form == "number")

    tensors = {}
    for argument in (a for a in variant.schema.arguments if a.type.has_tensors):
        form = details.get(argument.name or "", "tensor")
        if argument.type.is_list and form == "tensor":
            raise Unbuildable(f"the length of {argument.name} is unknown: {TRACE}")
        if (found := slot(form, argument)) is not None or not argument.is_out:
            tensors[argument.name] = found
    return _completed(variant, tensors, details)


def dtypes_of(key: str, details: Mapping[str, Any]) -> list[DType]:
    """That a call has, for an operator that is then built for any call in them."""
    named = details.get("dtype")
    made = decode_value(named.get("is")) if isinstance(named, dict) else None
    found = [SUPPORTED[x.dtype] for x in parse_key(key)[:1] if x.dtype in SUPPORTED]
    return [*found, dtypes.as_dtype(made)] if made is not None else found or [FLOAT32]


def _shared_dtype(
    arguments: Sequence[Argument], allowed: Iterable[DType]
) -> Iterator[dict[Any, Any]]:
    for dtype in allowed:
        yield {a.name: Slot(BOOL if a.name in ("condition", "mask") else dtype) for a in arguments}
        if any(a.name in ("condition", "mask") for a in arguments) and dtype is not BOOL:
            yield {a.name: Slot(dtype) for a in arguments}


def annotated(signature: Signature, allowed: Sequence[DType]) -> Iterator[list[Slot]]:
    """The tensors of each call that the annotations describe."""
    if missing := [name for name in signature.tensors if name not in signature.types]:
        raise Unbuildable(
            f"the rank and dtype of {', '.join(missing)} are unknown: annotate them with "
            f"ops.Tensor, or {TRACE}"
        )
    types = signature.types
    signature.overloads()  # refuses too many
    # A leading `...` is built for up to two batch dimensions.
    batches = [range(3 if t.batched else 1) for t in types.values()]
    for choice in signature.choices():
        if any(
            choice[n] not in allowed for n, t in types.items() if t.dtype in signature.variables
        ):
            continue
        for extra in itertools.product(*batches):
            if len({count for count in extra if count}) <= 1:
                yield [
                    Slot(choice[name], signature.example(t, len(t.shape) + count))
                    for (name, t), count in zip(types.items(), extra, strict=True)
                ]


def in_general(variant: Variant, allowed: Sequence[DType]) -> Iterator[Request]:
    """Without keys, an elementwise operator takes one dtype, and a function its annotations."""
    arguments = [a for a in variant.schema.inputs if a.type.has_tensors]
    optional = [a.name for a in arguments if a.type.is_optional]
    if any(a.type.is_list for a in arguments) or len(optional) > MOST_OPTIONS:
        raise Unbuildable(f"how many tensors it is given is unknown: {TRACE}")
    placeholders = [Slot(BOOL) if a.type.has_tensors else None for a in variant.schema.inputs]
    engine = variant.split(placeholders)[0]
    if not engine.definition.elementwise:
        names = [argument.name for argument in arguments]
        found = annotated(engine.tracer.signature, allowed)
        choices: Iterable[dict[Any, Any]] = (dict(zip(names, x, strict=True)) for x in found)
    else:
        choices = _shared_dtype(arguments, allowed)
    for tensors in choices:
        for count in range(len(optional) + 1):
            for absent in itertools.combinations(optional, count):
                yield from _completed(variant, tensors | dict.fromkeys(absent), {}, True)
