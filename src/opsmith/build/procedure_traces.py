"""Traces a `jit` function for a library, where no Python can take part in a call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opsmith.build.procedure_requests import Request
from opsmith.build.requests import TRACE, Unbuildable
from opsmith.frontend.capture.guards import ARGUMENTS, Test
from opsmith.frontend.capture.standins import StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.frames import user_location
from opsmith.frontend.staging.joins import Exit
from opsmith.frontend.staging.unions import Absorbed, Either
from opsmith.frontend.tracing.conversion import refuse_wide
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.special_values import Extreme
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Location, Node
from opsmith.ir.leaves import Const
from opsmith.ir.procedure import Block, Fail, Part, PythonCall, Return, blocks_of, walk
from opsmith.ir.sizes import Shape
from opsmith.operators.definition import Definition
from opsmith.operators.jit.examples import Array, Number, trace_example
from opsmith.operators.jit.procedures import ForLibrary, TracedProcedure
from opsmith.passes.schedule import written_operands

MAX_RANK = 32  # of a result
_RESULTS = "a built function gives None, an array, a number or a flat tuple of two or more of those"


class _Ending(NamedTuple):
    statement: Return
    are_pythons: tuple[bool, ...]
    location: Location | None


def _value(thing: Any) -> Value:
    if isinstance(thing, Either) and not isinstance(thing, Absorbed):
        kinds = " or ".join(x.type.name for x in thing.options)
        raise refusal(f"this result may be {kinds}, but C needs one dtype; cast it")
    if isinstance(thing, Absorbed):
        return Value(thing.node)
    if hasattr(thing, "__array__") and not isinstance(thing, Value):  # it is compiled in
        thing = current().reads.opened(thing)
    if not (isinstance(thing, Value | int | float | complex) or hasattr(thing, "__array__")):
        kind = thing.stands_for if isinstance(thing, StandIn) else type(thing)
        raise refusal(f"{_RESULTS}; this {kind.__name__} is none of them")
    x = lift(thing)
    if x.weak and x.type.is_integer:
        refuse_wide(x)
    if x.ndim > MAX_RANK:
        raise refusal(f"a result has more than {MAX_RANK} dimensions")
    return x if x.place or not x.ndim else handed_over(x)


class _Exit(Exit):
    """Each path hands its results to the library, which fills the caller's outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.endings: dict[Return, _Ending] = {}

    def arrive(self, value: Any = None) -> None:
        value = value.pair() if isinstance(value, Extreme) else value
        is_several = isinstance(value, tuple | list) and len(value) > 1
        values = list(map(_value, value if is_several else [] if value is None else [value]))
        results = [self.recorder.part(x.place) if x.place else x.node for x in values]
        statement = self.recorder.add(Return(None, results))
        self.endings[statement] = _Ending(statement, tuple(x.weak for x in values), user_location())


@dataclass(frozen=True)
class Result:
    """What all the paths give in one place of the result."""

    dtype: DType
    rank: int
    is_pythons: bool
    shape: Shape | None  # in the call's own sizes, or None if it depends on the data
    operand: int | None  # if it is always that whole array


@dataclass(frozen=True)
class Traced:
    request: Request
    trace: TracedProcedure
    returns: list[Return]
    results: list[Result]

    @property
    def names(self) -> list[str]:
        """Of the operands."""
        return [x.name for x in self.trace.paths]


def _dtype(x: Node | Part) -> DType:
    return x.dtype if isinstance(x, Node) else x[1].dtype


def _shape(x: Node | Part) -> Shape:
    return x.shape if isinstance(x, Node) else x[1].shape


def _disagreement(endings: Sequence[_Ending], texts: Sequence[str]) -> Unbuildable:
    other = next(k for k, text in enumerate(texts) if text != texts[0])
    one, two = (
        f"{texts[k]} at {endings[k].location or 'the end of the function'}" for k in (0, other)
    )
    return Unbuildable(f"it gives {one}, and {two}. C needs the same on every path")


def _converted(x: Node | Part, dtype: DType) -> Node | Part:
    """A constant such as `return 0` takes the dtype of the other paths, if that holds it."""
    if not isinstance(x, Node) or x.number is None or dtype.kind not in "iuf":
        return x
    if dtype.is_integer and not (
        x.dtype.is_integer and dtype.bounds[0] <= x.number <= dtype.bounds[1]
    ):
        return x
    number = dtype.numpy.type(x.number).item()
    is_exact = number == x.number or number != number
    return Node(Const(number), (), dtype) if is_exact else x


def _result(traced: TracedProcedure, endings: Sequence[_Ending], index: int) -> Result:
    parts = [ending.statement.results[index] for ending in endings]
    dtype = _dtype(max(parts, key=lambda x: not isinstance(x, Node) or x.number is None))
    for k, ending in enumerate(endings):
        if ending.are_pythons[index] and _dtype(parts[k]) is not dtype:
            parts[k] = ending.statement.results[index] = _converted(parts[k], dtype)
    texts = [f"a {_dtype(x)} of rank {len(_shape(x))}" for x in parts]
    if len(set(texts)) > 1:
        raise _disagreement(endings, texts)
    shape, *others = set(map(_shape, parts))
    is_known = not others and all(sizes.symbols(n) <= traced.examples.keys() for n in shape)
    wholes = {x[0].operand if isinstance(x, tuple) and x[1] == x[0].layout else None for x in parts}
    return Result(
        dtype,
        len(shape),
        all(ending.are_pythons[index] for ending in endings),
        shape if is_known else None,
        wholes.pop() if len(wholes) == 1 else None,
    )


def _without_python(block: Block) -> None:
    """A call that only formats an error goes, and the `Fail` after it stands for both."""
    for item in block:
        if isinstance(item, PythonCall) and not item.raises:
            raise Unbuildable(
                f"{item.location}: it calls {item.name} in Python, which a built library lacks. "
                "`explain` lists all such calls"
            )
        for inner in blocks_of(item):
            _without_python(inner)
    block[:] = [item for item in block if not isinstance(item, PythonCall)]


def _check_assumptions(request: Request, traced: TracedProcedure) -> None:
    """The library tests only dtypes, ranks, layouts and the procedure's own guards."""
    names = [name for name, x in request.example.items() if isinstance(x, Array | Number)]
    roots = [ARGUMENTS.item(k, name) for k, name in enumerate(request.example) if name in names]
    for path, test, _ in traced.captures.guards.all.values():
        if test not in (Test.OPERAND, Test.TYPE) and any(map(path.starts_with, roots)):
            raise Unbuildable(f"it asks Python about `{path}`, which a built library cannot check")
    if [x.name for x in traced.paths] != names:
        raise Unbuildable(f"of its arguments, only {traced.paths} can change from call to call")
    if request.free is None:
        return
    free = {
        symbol
        for name, operand in zip(names, traced.procedure.operands, strict=True)
        for d, symbol in (*enumerate(operand.shape), (-1, operand.number))
        if symbol and (name, d) in request.free
    }
    for guard in traced.procedure.guards:
        for symbol in sizes.symbols(guard) & free:
            if guard == symbol.size - traced.examples[symbol]:
                raise Unbuildable(
                    f"it needs {symbol} to be fixed, so give it a size or a default, or {TRACE}"
                )


def written(traced: TracedProcedure) -> set[str]:
    """The arguments that it names in a write, whatever they may overlap."""
    apart = replace(traced.procedure, overlaps=tuple(range(len(traced.paths))))
    return {traced.paths[k].name for k in written_operands(apart)}


def _check_identities(request: Request, traced: TracedProcedure, library: ForLibrary) -> None:
    """The trace took two arguments not to be one array. The library makes sure of that only for
    an argument that it writes to, which may overlap no other."""
    for pair in library.compared:
        names = {path.name for path in pair}
        arrays = [x for name in names if isinstance(x := request.example.get(name), Array)]
        are_apart = (
            len(arrays) == 2 and not any(x.shares for x in arrays) and names & written(traced)
        )
        if arrays and len(names) == 2 and not are_apart:
            raise Unbuildable(f"it tests `{pair[0]} is {pair[1]}`, which has no meaning in C")


def trace(definition: Definition, request: Request, for_any_integer: bool = False) -> Traced:
    exits: list[_Exit] = []

    def new_exit() -> _Exit:
        exits.append(_Exit())
        return exits[-1]

    library = ForLibrary(new_exit, request.free is not None, not for_any_integer)
    try:
        traced = trace_example(definition, request.example, request.framework, library)
    except Exception as error:
        call = ", ".join(f"{name}={_shown(x)}" for name, x in request.example.items())
        remedy = f". If it needs other values, {TRACE}" * (request.free is not None)
        raise Unbuildable(f"{error}\n  This is for ({call}){remedy}") from None
    body = traced.procedure.body
    _without_python(body)
    _check_assumptions(request, traced)
    _check_identities(request, traced, library)
    endings = [exits[-1].endings[item] for item in walk(body) if isinstance(item, Return)]
    if not endings:
        errors = [x.error for x in walk(body) if isinstance(x, Fail) and x.condition == 1]
        raise Unbuildable(f"it never returns{f': {errors[-1]}' if errors else ''}")
    counts = [f"{len(x.are_pythons)} result(s)" for x in endings]
    if len(set(counts)) > 1:
        raise _disagreement(endings, counts)
    results = [_result(traced, endings, k) for k in range(len(endings[0].are_pythons))]
    return Traced(request, traced, [x.statement for x in endings], results)


def _shown(x: Any) -> str:
    if isinstance(x, Array):
        return f"{x.dtype}{list(x.shape)}"
    return str(x.value if x.dtype.is_integer else x.dtype) if isinstance(x, Number) else str(x.text)
