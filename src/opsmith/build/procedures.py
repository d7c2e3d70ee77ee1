"""Gives a `jit` function a schema, and turns each of its traces into a signature."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from opsmith.backends.cpu.backend import code_of
from opsmith.backends.cpu.procedure import ProcedureWriter
from opsmith.backends.cpu.units import Written
from opsmith.build import procedure_requests, procedure_traces
from opsmith.build.declared import Variant
from opsmith.build.platforms import Device
from opsmith.build.procedure_requests import Request, as_declared, parameters_of
from opsmith.build.procedure_traces import Result, Traced, written
from opsmith.build.requests import Unbuildable
from opsmith.build.signatures import (
    Fixed,
    Item,
    ProcedureCall,
    ProcedureOperand,
    Signature,
    dimensions,
    number_name,
    without_folders,
)
from opsmith.errors import OpsmithError, builtin_kind
from opsmith.frontend.capture.raising import for_caller
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.tracing.promotion import NUMPY, TORCH, Promotion
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.procedure import (
    Allocate,
    Buffer,
    Fail,
    Loop,
    Move,
    Procedure,
    PythonCall,
    Return,
    walk,
)
from opsmith.ir.sizes import Dim
from opsmith.operators.definition import Definition
from opsmith.operators.jit import examples as jit_examples
from opsmith.operators.jit.examples import DENSE, HAS_ROWS, Array, Number, Setting
from opsmith.operators.schemas import spelled
from opsmith.passes.computes import Computation, Scheduled
from opsmith.passes.schedule import schedule
from opsmith.schema.model import TENSOR, Alias, Argument, Name, Schema, Type
from opsmith.schema.variants import unused_letters
from opsmith.selection.selection import Demand

_NUMBERS = {"b": "bool", "i": "int", "u": "int", "f": "float", "c": "complex"}
_LAYOUTS = {DENSE: " in C order", HAS_ROWS: " with dense rows", 0: ""}


class ProcedureVariant(Variant):
    """Its results are those that the caller gives outputs for: all but the arguments themselves."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.siblings = schema, [schema]

    @property
    def results(self) -> tuple[Argument, ...]:
        return tuple(result for result in self.schema.returns if not result.writes)

    @cached_property
    def destinations(self) -> list[Argument | None]:
        return [None] * len(self.results)


def _type_of(x: jit_examples.Argument) -> Type | None:
    """None for None itself."""
    if isinstance(x, Setting):
        return None if x.value is None else (spelled(x.value, True) or (None,))[0]
    return Type(_NUMBERS[x.dtype.kind]) if isinstance(x, Number) and x.is_pythons else TENSOR


def _argument(
    definition: Definition, parameter: inspect.Parameter, traces: Sequence[Traced]
) -> Argument:
    name, default = parameter.name, parameter.default
    kinds = dict.fromkeys(_type_of(x.request.example[name]) for x in traces)
    kind, *others = [x for x in kinds if x] or [TENSOR]
    if others:
        remedy = (
            "Annotate it as float"
            if {kind.base, others[0].base} == {"int", "float"}
            else "Pass one"
        )
        raise Unbuildable(f"{name} is {kind} in one call and {others[0]} in another. {remedy}")
    if None in kinds or default is None:
        optional = Type(kind.base, (*kind.wrappers, "?"))
        return Argument(
            name,
            optional,
            default="None" if default is None else _default(definition, parameter, kind),
        )
    return Argument(name, kind, default=_default(definition, parameter, kind))


def _default(definition: Definition, parameter: inspect.Parameter, kind: Type) -> str | None:
    """Only one that means in the schema what it means in Python."""
    described = jit_examples.describe(parameter.default, parameter.name in definition.static)
    if kind == TENSOR or _type_of(as_declared(parameter, described)) != kind:
        return None
    return (spelled(parameter.default, True) or (None, None))[1]


def _schema(definition: Definition, traces: Sequence[Traced], only_tensors: bool) -> Schema:
    """Every parameter is positional: a written one after `*` would be an `out` argument."""
    arguments = [_argument(definition, x, traces) for x in parameters_of(definition)]
    last = max((k for k, x in enumerate(arguments) if x.default is None), default=0)
    if only_tensors:  # PyTorch wants no default before an argument that has none
        arguments[:last] = [replace(x, default=None) for x in arguments[:last]]
    schema = Schema(Name(definition.namespace, definition.name), (), ())
    changed, letters = set[str]().union(*(written(x.trace) for x in traces)), unused_letters(schema)
    aliases: dict[str | None, Alias] = {
        x.name: Alias((next(letters),), True) for x in arguments if x.name in changed
    }
    if len({len(x.results) for x in traces}) > 1:
        raise Unbuildable("its calls differ in the number of their results")

    def result(index: int) -> Argument:
        found = [x.results[index] for x in traces]
        same = {
            None if x.operand is None else y.names[x.operand]
            for x, y in zip(found, traces, strict=True)
        }
        kinds = {_NUMBERS[x.dtype.kind] if x.is_pythons else "Tensor" for x in found}
        alias = aliases.get(same.pop()) if len(same) == 1 else None
        if only_tensors:
            return Argument(None, TENSOR)
        return Argument(None, Type(kinds.pop()) if len(kinds) == 1 else TENSOR, alias)

    schema = replace(
        schema,
        arguments=tuple(replace(x, alias=aliases.get(x.name)) for x in arguments),
        returns=tuple(map(result, range(len(traces[0].results)))),
    )
    try:
        return Schema.parse(str(schema))
    except OpsmithError as error:  # as for a name that ends in _, which means an in-place operator
        raise Unbuildable(f"{error}\nRename it, or give it another `name=`") from None


def _condition(guard: Dim) -> str:
    """In words, that it is zero. `positive_part` writes `max(-x, 0)` as `max(x, 0) - x`."""
    relation = "=="
    for call in (x for x in sizes.calls(guard)[-1:] if x.op == "max" and x.b == 0):
        if guard in (call.size, call.size - call.a):
            relation, guard = "<=", call.a if guard == call.size else -call.a
    terms = sizes.terms(guard).items()
    left = sum(n * sizes.product(x.size for x in atoms) for atoms, n in terms if n > 0)
    left = left or sizes.terms(guard).get((), 0)
    return f"{left} {relation} {left - guard}"


def _is_news(guard: Dim, procedure: Procedure[Node]) -> bool:
    """The limits of every array's sizes are in the manual."""
    shapes = (symbol for operand in procedure.operands for symbol in operand.shape)
    ends = (end for x in shapes for end in (-x.size, x.size - int(x.high)))
    return all(guard != sizes.largest(end, 0) for end in ends)


def _deliver(*_: Any) -> Any:
    raise AssertionError("a built library takes the results itself")


class _Unfit(Exception):
    """The error of a guard, which a later signature may yet pass."""


def _scheduled(traced: Traced, kept: Sequence[int]) -> Procedure[Computation]:
    """It tests its guards, trades its results' shapes for the outputs, and then does its work."""
    procedure, results = traced.trace.procedure, [traced.results[k] for k in kept]
    for statement in traced.returns:
        statement.results = [statement.results[k] for k in kept]
        statement.function = _deliver if kept else None
    scheduled = schedule(procedure)
    guards = [Fail(guard, _Unfit(_condition(guard))) for guard in procedure.guards]
    layouts = [Layout(0, x.shape or (), (0,) * x.rank, x.dtype) for x in results]
    shapes: list[Any] = [(Buffer(x, 0), x) for x in layouts if _are_known(results)]
    outputs = [Buffer.dense((), x.dtype) for _, x in shapes]
    start = PythonCall(_deliver, "start", None, shapes, [*outputs])
    lent = Move(buffers=list(_homes(traced.returns, scheduled.body, outputs)))
    return replace(scheduled, body=[*guards, start, lent, *scheduled.body], guards=())


def _homes(
    returns: Sequence[Return], body: Sequence[Scheduled], outputs: Sequence[Buffer]
) -> Iterator[tuple[Buffer, Buffer]]:
    """Each buffer that is a result on every path, with its output. A buffer keeps the block that it
    holds if that is large enough, so it is computed in place, and needs no copy."""
    in_loops = {x for loop in walk(body) if isinstance(loop, Loop) for x in walk(loop.body)}
    free = {x.buffer for x in walk(body) if isinstance(x, Allocate) and x not in in_loops}
    for k, output in enumerate(outputs):
        part, *others = {statement.results[k] for statement in returns}
        if isinstance(part, tuple) and not others and part[0] in free and part[1] == part[0].layout:
            free.remove(part[0])
            yield part[0], output


def _are_known(results: Sequence[Result]) -> bool:
    return all(result.shape is not None for result in results)


def _message(error: Exception) -> tuple[str, str, str]:
    """Its text, the name that this starts with, and the built-in class behind that."""
    if isinstance(error, _Unfit):
        return str(error), "", ""
    kind = builtin_kind(error).__name__
    name = kind if isinstance(error, OpsmithError) else type(error).__name__
    with BodyTrace().active():  # which knows no sizes, so each value that varies gets a placeholder
        text = without_folders(str(for_caller(error)))
    return f"{name}: {text}".removesuffix(": "), name, kind


def _item(name: str, x: jit_examples.Argument, names: Sequence[str]) -> Item:
    if isinstance(x, Array):
        return Item(x.dtype, False, len(x.shape), names.index(name))
    if isinstance(x, Number):
        return Item(x.dtype, x.is_pythons, 0, names.index(name))
    assert isinstance(x, Setting)
    return Item(fixed=Fixed.of(name, x.value))


def _text(name: str, x: jit_examples.Argument, shape: Sequence[Any]) -> str:
    if isinstance(x, Array):
        shares = f" that may overlap {x.shares}" * (x.shares not in ("", name))
        return f"{x.dtype}{list(shape)}{_LAYOUTS[x.layout] * bool(shape)}{shares}"
    if isinstance(x, Number):
        return number_name(x.dtype) if x.is_pythons else f"{x.dtype}[]"
    assert isinstance(x, Setting)
    return x.text if isinstance(x.value, str) else str(x.value)


def _signature(schema: Schema, traced: Traced) -> Signature:
    example, names, procedure = traced.request.example, traced.names, traced.trace.procedure
    kept = [k for k, result in enumerate(schema.returns) if not result.writes]
    results, changed = [traced.results[k] for k in kept], written(traced.trace)
    writer = ProcedureWriter(_scheduled(traced, kept), code_of)
    unit = Written(*writer.definition())
    errors = list(map(_message, writer.own.errors))
    shapes = dict(zip(names, (x.shape for x in procedure.operands), strict=True))
    given = [example[name] for name in names]
    operands = (
        ProcedureOperand(x.layout if isinstance(x, Array) else 0, group, name in changed)
        for name, x, group in zip(names, given, procedure.overlaps, strict=True)
    )
    text = ", ".join(
        f"{name}={_text(name, x, shapes.get(name, ()))}" for name, x in example.items()
    )
    inputs = [_item(name, x, names) for name, x in example.items()]
    return Signature(
        inputs=len(names),
        outputs=tuple(x.dtype for x in results),
        results=(None,) * len(results),
        promotion=(TORCH if traced.request.framework else NUMPY).name,
        reached=frozenset(),
        items=(*inputs, *(Item(x.dtype, output=k) for k, x in enumerate(results))),
        input_items=len(inputs),
        table=(*writer.own.table, unit),
        step_kinds=frozenset(writer.plans.step_kinds),
        errors=tuple(message for message, _, _ in errors),
        text=f"({text}) -> {', '.join(x.dtype.name for x in results) or '()'}",
        tensors=tuple(
            {
                "name": name,
                "dtype": x.dtype.name,
                "shape": dimensions(tuple(n.size for n in shapes[name])),
            }
            for name, x in zip(names, given, strict=True)
            if isinstance(x, Array) or (isinstance(x, Number) and not x.is_pythons)
        ),
        bounds=tuple(
            dict.fromkeys(_condition(x) for x in procedure.guards if _is_news(x, procedure))
        ),
        procedure=ProcedureCall(
            tuple(operands),
            not _are_known(results),
            any(isinstance(x, Number) and not x.is_pythons for x in given),
            tuple({name: kind for _, name, kind in errors if name}.items()),
        ),
    )


def _generality(request: Request) -> tuple[int, int]:
    """The first signature that fits a call is used, so the quicker come first."""
    arrays = [x for x in request.example.values() if isinstance(x, Array)]
    return sum(bool(x.shares) for x in arrays), sum(DENSE - x.layout for x in arrays)


def _traces(definition: Definition, asked: Sequence[Request]) -> Iterator[Traced]:
    """A trace that takes integers as sizes is the quicker, but holds only for some of them. Where
    they are made up, a second one follows, which tests them as it runs."""
    known: dict[Any, list[Traced]] = {}
    general: dict[Any, Traced | None] = {}
    for request in sorted(asked, key=_generality):
        key = request.framework, jit_examples.without_sizes(request.example)
        if request.free is not None and key not in general:
            general[key] = _for_any_integer(definition, request)
        alike = known.setdefault(key, [])
        if not any(jit_examples.serves(x.trace, request.example) for x in alike):
            try:
                alike.append(procedure_traces.trace(definition, request))
                yield alike[-1]
            except Unbuildable:
                if request.free is None or not general[key]:
                    raise
    yield from filter(None, general.values())


def _for_any_integer(definition: Definition, request: Request) -> Traced | None:
    """None if it takes no integer, or needs to know more of one, such as which axis it names."""
    if any(isinstance(x, Number) and x.dtype.is_integer for x in request.example.values()):
        with suppress(Unbuildable):
            return procedure_traces.trace(definition, request, for_any_integer=True)
    return None


def export_of(
    definition: Definition,
    demand: Demand,
    promotion: Promotion,
    device: Device,
    only: Sequence[DType] | None,
) -> tuple[Variant | None, list[Signature]]:
    """Nothing if it has none of the selected dtypes."""
    asked = procedure_requests.requested(definition, demand, only)
    if asked and device != "cpu":
        lacks = (
            "run on a GPU" if device == "cuda" else "run on a microcontroller, which has no heap"
        )
        raise Unbuildable(f"a jit function cannot {lacks}")
    if promotion is TORCH:
        asked = [request._replace(framework="torch") for request in asked]
    if len({request.framework for request in asked}) > 1:
        raise Unbuildable("it was called under the rules of two frameworks, but C has one call")
    if not (traces := list(_traces(definition, asked))):
        return None, []
    schema = _schema(definition, traces, promotion is TORCH)
    return ProcedureVariant(schema), [_signature(schema, traced) for traced in traces]
