"""Turns a requested call into code, and into what the library matches a caller's arguments with."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opsmith.backends.cpu.backend import CPU
from opsmith.backends.cpu.bare import BARE
from opsmith.backends.cuda.backend import Cuda
from opsmith.backends.protocol import Backend, Needs, Program
from opsmith.build.declared import Variant
from opsmith.build.forms import Role
from opsmith.build.platforms import Device
from opsmith.build.requests import Request, Slot, Unbuildable
from opsmith.errors import OpsmithError
from opsmith.frontend.tracing.promotion import NUMPY
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType, as_dtype
from opsmith.ir.sizes import Dim, Shape, Symbol
from opsmith.library.patterns import flattened
from opsmith.native_tables import enumeration
from opsmith.operators.engine.arguments import Argument, Operand, Static
from opsmith.operators.engine.graph_engine import GraphEngine
from opsmith.operators.engine.tracer import Traced

ANY_RANK, HAS_DIMS = enumeration("AnyRank").values()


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
    kinds: int = 0  # a bit for each kind of argument, if any value of those will do


class Arrangement(NamedTuple):
    """A form, as in native/library/forms.h."""

    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    finders: tuple["Signature", ...]


class ProcedureOperand(NamedTuple):
    layout: int
    group: int
    is_written: bool


class ProcedureCall(NamedTuple):
    """`ProcedureInfo` of native/library/procedure_call.h, and what the manifest needs."""

    operands: tuple[ProcedureOperand, ...]
    sizes_depend_on_data: bool
    has_scalar_tensors: bool
    error_kinds: tuple[
        tuple[str, str], ...
    ]  # the name that starts a message, and its built-in base


@dataclass(frozen=True)
class Signature:
    inputs: int
    outputs: tuple[DType, ...]
    results: tuple[int | None, ...]  # the length of each that is a list
    promotion: str
    reached: frozenset[str]
    items: tuple[Item, ...] = ()
    input_items: int = 0
    code: tuple[int, ...] | None = None  # None for one elementwise kernel, or a procedure
    table: tuple[Any, ...] = ()  # units and constants
    step_kinds: frozenset[str] = frozenset()
    takes_any_order: bool = False
    needs: Needs = Needs()  # noqa: RUF009
    errors: tuple[str, ...] = ()
    text: str = ""
    tensors: tuple[dict[str, Any], ...] = ()  # each input's name, dtype and shape, for the manifest
    bounds: tuple[str, ...] = ()
    form: Arrangement | None = None
    ranks: tuple[int, ...] = ()  # of the outputs, for a form
    procedure: ProcedureCall | None = None  # whose code is the last of the table

    @property
    def identity(self) -> tuple[Any, ...]:
        procedure = self.procedure and (self.procedure, self.table[-1])
        return self.items, self.code, self.form and self.form[:2], procedure

    @property
    def with_bounds(self) -> str:
        return self.text + ", where " * bool(self.bounds) + " and ".join(self.bounds)

    @property
    def is_elementwise(self) -> bool:
        return self.code is None and self.procedure is None

    @property
    def programs(self) -> tuple["Signature", ...]:
        return (self, *self.form.finders) if self.form else (self,)


def attempted(makers: Iterable[Callable[[], Signature]]) -> list[Signature]:
    """Leaves out the calls that the body refuses, unless it refuses them all."""
    signatures, errors = [], []
    for make in makers:
        try:
            signatures.append(make())
        except OpsmithError as error:
            errors.append(error)
    if errors and not signatures:
        raise errors[0]
    return signatures


def number_name(dtype: DType) -> str:
    return {"f": "float", "c": "complex"}.get(dtype.kind, "int")


def _spelled(value: Any, dims: dict[Slot, str]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_spelled(item, dims) for item in value)}]"
    if not isinstance(value, Slot):
        return str(value) if isinstance(value, np.dtype) else repr(value)
    if value.is_number:
        return number_name(value.dtype)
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


def dimensions(shape: Shape) -> list[Any]:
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


def without_folders(message: str) -> str:
    """So that where the sources lie changes no byte of the library."""
    return re.sub(r"^/.*/(?=[^/]+:\d+: )", "", message)


def _flat_items(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        yield Fixed("TENSORS", (len(value),))
    yield from value if isinstance(value, list) else [value]


class Specialised(NamedTuple):
    engine: GraphEngine
    ranks: dict[Slot, int]  # of the operator's inputs, in order
    trace: Traced


def specialised(variant: Variant, request: Request, device: Device = "cpu") -> Specialised:
    engine, tensors, keywords = variant.split(request.values)
    engine = engine.current().following(request.promotion)
    if device != "cpu":
        engine = engine.traced_for_gpu if device == "cuda" else engine.traced_for_bare
    values = [*tensors, *keywords.values()]
    slots = [value for value in values if isinstance(value, Slot)]
    shapes = [slot.shape or () for slot in slots]
    if request.shapes and list(map(len, request.shapes)) == list(map(len, shapes)):
        shapes = list(map(tuple, request.shapes))
    if engine.definition.elementwise:
        ranks = _elementwise_ranks(slots, engine.promotion is not NUMPY)
    else:
        ranks = dict(zip(slots, map(len, shapes), strict=True))
    arguments: tuple[Argument, ...] = tuple(
        Operand(v.dtype, ranks[v] == 0, v.is_number) if isinstance(v, Slot) else Static(v)
        for v in values
    )
    return Specialised(engine, ranks, engine.tracer.traced(arguments, shapes))


def signature_for(variant: Variant, request: Request, device: Device) -> Signature:
    engine, ranks, trace = specialised(variant, request, device)
    slots, graph = list(ranks), trace.graph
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
        text=f"({text}) -> {', '.join(map(str, dtypes))}",
        promotion=engine.promotion.name,
        reached=graph.reached,
        tensors=tuple(
            {
                "name": name,
                "dtype": x.dtype.name,
                "shape": dimensions(shapes[x]) if ranks[x] >= 0 else None,
            }
            for name, value in named[:count]
            for x in flattened([value])
            if isinstance(x, Slot) and not x.is_number
        ),
        bounds=_bounds(dim for shape in shapes.values() for dim in shape),
    )
    backend = backend_for(device, engine, tuple(slot.is_number for slot in slots))
    return with_program(signature, engine.program(trace, outs, backend))


def backend_for(device: Device, engine: GraphEngine, on_host: tuple[bool, ...]) -> Backend:
    if device == "cuda":
        return Cuda(on_host, engine.definition.allow_tf32)
    return BARE if device == "bare" else CPU


def with_program(signature: Signature, program: Program) -> Signature:
    return replace(
        signature,
        code=tuple(program.code) or None,
        table=tuple(program.table),
        step_kinds=program.step_kinds,
        takes_any_order=program.takes_any_order,
        needs=program.needs,
        errors=tuple(without_folders(message) for _, message in program.errors),
    )
