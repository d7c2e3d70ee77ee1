"""Turns a requested call into code, and into what the library matches a caller's arguments with."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opsmith.build.requests import Request, Slot, Unbuildable
from opsmith.build.variants import Variant
from opsmith.codegen.units import Unit
from opsmith.cuda.calls import as_function, device_program
from opsmith.cuda.units import DeviceUnit, unit_of
from opsmith.frontend.promotion import NUMPY
from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import DType, as_dtype
from opsmith.ir.graph import Graph, Shape
from opsmith.ir.sizes import Dim, Symbol
from opsmith.library.kernels import flattened
from opsmith.operators.arguments import Argument, Operand, Static
from opsmith.operators.function import Function
from opsmith.operators.operator import Operator
from opsmith.operators.ufunc import Ufunc

ANY_RANK, HAS_DIMS = -1, -2  # as in native/signatures.h


class Fixed(NamedTuple):
    """A value that is compiled in, as the C API passes it."""

    kind: str
    value: Any = None

    @classmethod
    def of(cls, name: str | None, value: Any) -> "Fixed":
        items = value if isinstance(value, tuple) else (value,)
        plural = "S" * isinstance(value, tuple)
        if all(isinstance(item, int) and -(2**63) <= item < 2**63 for item in items):
            return cls("INT" + plural, tuple(map(int, items)))
        if all(isinstance(item, float) for item in items):
            return cls("FLOAT" + plural, tuple(item.hex() for item in items))
        if value is None or isinstance(value, str):
            return cls("NONE" if value is None else "STRING", value)
        if isinstance(value, np.dtype | type):
            return cls("DTYPE", as_dtype(value))
        raise Unbuildable(f"{name} is {value!r:.60}, which C cannot pass")


@dataclass(frozen=True)
class Item:
    """An argument of a call, or one tensor of a list."""

    dtype: DType | None = None
    is_number: bool = False
    rank: int = ANY_RANK
    input: int = -1
    output: int = -1
    fixed: Fixed | None = None


@dataclass(frozen=True)
class Signature:
    items: tuple[Item, ...]
    input_items: int
    inputs: int
    outputs: tuple[DType, ...]
    results: tuple[int | None, ...]  # the length of each that is a list
    code: tuple[int, ...] | None  # None for one elementwise kernel
    table: tuple[Unit | DeviceUnit | Constant, ...]
    steps: frozenset[str]
    errors: tuple[str, ...]
    text: str
    promotion: str
    reached: frozenset[str]
    tensors: tuple[dict[str, Any], ...]  # the name, dtype and shape of each input, for the manifest
    bounds: tuple[str, ...]

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.items, self.code


def _spelled(value: Any, dims: dict[Slot, str]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_spelled(item, dims) for item in value)}]"
    if not isinstance(value, Slot):
        return str(value) if isinstance(value, np.dtype) else repr(value)
    if value.is_number:
        return {"f": "float", "c": "complex"}.get(value.dtype.kind, "int")
    return value.dtype.name + dims[value]


def _elementwise_ranks(slots: Sequence[Slot], zero_dims_count: bool) -> dict[Slot, int]:
    """A 0-d tensor gets a kernel that knows it. Under PyTorch's promotion it may change a dtype."""
    tensors = [slot for slot in slots if not slot.is_number]
    mixed = zero_dims_count and len({slot.dtype for slot in tensors}) > 1
    alone = all(slot.shape == () for slot in tensors) and not mixed
    return {
        slot: 0
        if slot.is_number or (slot.shape == () and not alone)
        else HAS_DIMS
        if mixed
        else ANY_RANK
        for slot in slots
    }


def _dimensions(shape: Shape) -> list[Any]:
    def described(dim: Dim) -> Any:
        low, high = sizes.bounds(dim)
        return {
            "name": str(dim),
            "min": int(max(low, 0)),
            "max": int(high) if high < math.inf else None,
        }

    return [dim if isinstance(dim, int) else described(dim) for dim in shape]


def _bounds(dims: Iterable[Dim]) -> tuple[str, ...]:
    symbols = dict.fromkeys(x for x in map(sizes.lone_atom, dims) if isinstance(x, Symbol))
    limited = (x for x in symbols if x.low > 0 or x.high < math.inf)
    return tuple(f"{x.low} <= {x}" + f" <= {x.high}" * (x.high < math.inf) for x in limited)


def _without_folders(message: str) -> str:
    """So that where the sources lie changes no byte of the library."""
    return re.sub(r"^/.*/(?=[^/]+:\d+: )", "", message)


def _flat_items(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        yield Fixed("TENSORS", (len(value),))
    yield from value if isinstance(value, list) else [value]


class Specialised(NamedTuple):
    operator: Operator
    arguments: tuple[Argument, ...]
    ranks: dict[Slot, int]  # of the operator's inputs, in order
    graph: Graph
    trace: Any  # a function's


def specialised(variant: Variant, request: Request, on_gpu: bool = False) -> Specialised:
    operator, tensors, keywords = variant.split(request.values)
    operator = operator._following(request.promotion)
    if on_gpu and isinstance(operator, Function):
        operator = as_function(operator)
    elif on_gpu:
        operator = operator._like(replace(operator._definition, on_gpu=True))
    values = [*tensors, *keywords.values()]
    slots = [value for value in values if isinstance(value, Slot)]
    if isinstance(operator, Function):
        shapes = [slot.shape or () for slot in slots]
        if request.shapes and list(map(len, request.shapes)) == list(map(len, shapes)):
            shapes = list(map(tuple, request.shapes))
        ranks = dict(zip(slots, map(len, shapes), strict=True))
    else:
        ranks = _elementwise_ranks(slots, operator._promotion is not NUMPY)
    arguments: tuple[Argument, ...] = tuple(
        Operand(v.dtype, ranks[v] == 0, v.is_number) if isinstance(v, Slot) else Static(v)
        for v in values
    )
    if isinstance(operator, Function):
        trace = operator._tracer.traced(arguments, shapes)
        return Specialised(operator, arguments, ranks, trace.graph, trace)
    assert isinstance(operator, Ufunc)
    return Specialised(operator, arguments, ranks, operator._specialiser.graph(arguments), None)


def lower(variant: Variant, request: Request, on_gpu: bool) -> Signature:
    operator, arguments, ranks, graph, trace = specialised(variant, request, on_gpu)
    slots = list(ranks)
    given = {a.name: value for a, value in zip(variant.schema.inputs, request.values, strict=True)}
    natural = [Slot(node.dtype) for node in graph.outputs]
    results = variant.grouped(request.values, natural)
    if len(results) != len(variant.destinations):
        raise Unbuildable("its calls differ in the number of their results")
    fresh = []
    for index, target in enumerate(variant.destinations):
        if target is None:
            fresh.append(results[index])
            continue
        known = given.get(target.name) or request.outs.get(target.name) or results[index]
        if len(flattened([known])) != len(flattened([results[index]])):
            raise Unbuildable(f"{target.name} does not have as many tensors as its result")
        results[index] = given[target.name] = known
    outputs = flattened(results)
    dtypes = tuple(slot.dtype for slot in outputs)
    pairs = list(zip(dtypes, graph.outputs, strict=True))
    outs = dtypes if any(dtype is not node.dtype for dtype, node in pairs) else ()

    def item(name: str | None, value: Any) -> Item:
        if not isinstance(value, Slot):
            return Item(fixed=value if isinstance(value, Fixed) else Fixed.of(name, value))
        read, written = (side.index(value) if value in side else -1 for side in (slots, outputs))
        return Item(value.dtype, value.is_number, ranks.get(value, ANY_RANK), read, written)

    named = [(a.name, given[a.name]) for a in variant.schema.arguments] + [("", x) for x in fresh]
    items = [[item(name, x) for x in _flat_items(value)] for name, value in named]
    count = len(variant.schema.inputs)
    shapes = {slot: node.shape for slot, node in zip(slots, graph.inputs, strict=True)}
    dims = {slot: str(list(shape)) * (ranks[slot] >= 0) for slot, shape in shapes.items()}
    text = ", ".join(f"{name}={_spelled(value, dims)}" for name, value in named[:count])
    signature = Signature(
        items=tuple(x for own in items for x in own),
        input_items=sum(map(len, items[:count])),
        inputs=len(slots),
        outputs=dtypes,
        results=tuple(len(result) if isinstance(result, list) else None for result in results),
        code=None,
        table=(),
        steps=frozenset(),
        errors=tuple(_without_folders(check.message) for check in graph.checks),
        text=f"({text}) -> {', '.join(map(str, dtypes))}",
        promotion=operator._promotion.name,
        reached=graph.reached,
        tensors=tuple(
            {
                "name": name,
                "dtype": x.dtype.name,
                "shape": _dimensions(shapes[x]) if ranks[x] >= 0 else None,
            }
            for name, value in named[:count]
            for x in flattened([value])
            if isinstance(x, Slot) and not x.is_number
        ),
        bounds=_bounds(dim for shape in shapes.values() for dim in shape),
    )
    on_host = [slot.is_number for slot in slots]
    if isinstance(operator, Ufunc):
        kernel = operator._specialiser.kernel(arguments, outs)
        if not on_gpu:
            return replace(signature, table=(kernel,))
        unit = unit_of(kernel, on_host)
        errors = tuple(_without_folders(check.message) for check in unit.checks)
        return replace(signature, table=(unit,), errors=errors)
    assert isinstance(operator, Function)
    plan, program = (
        device_program(operator, trace, on_host, outs) if on_gpu else operator._program(trace, outs)
    )
    return replace(
        signature,
        code=tuple(program.code),
        table=tuple(program.table),
        steps=frozenset(step.kind for step in plan.steps),
        errors=tuple(_without_folders(message) for _, message in program.errors),
    )
