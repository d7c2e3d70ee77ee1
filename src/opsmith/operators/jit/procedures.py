"""Traces a function that writes and loops, for the operands of a call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from opsmith import _core
from opsmith.errors import ArgumentError, OpsmithError, RangeError, is_refusal, refusals
from opsmith.frontend.capture import callables
from opsmith.frontend.capture.guards import Guard, Path, Test
from opsmith.frontend.capture.reads import Reads, is_number
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.capture.versions import Captures, Folding, History
from opsmith.frontend.staging import outlining
from opsmith.frontend.staging.joins import Exit, record
from opsmith.frontend.staging.lessons import Lessons
from opsmith.frontend.staging.ranges import LARGEST, RunningShapes
from opsmith.frontend.staging.recorder import Recorder
from opsmith.frontend.tracing.body import as_outermost, place_of, prepare
from opsmith.frontend.tracing.promotion import Promotion
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.orders import ranks_of
from opsmith.ir.procedure import (
    Allocate,
    Block,
    Buffer,
    Draft,
    Fail,
    Operand,
    Procedure,
    Variable,
    flattened,
)
from opsmith.ir.sizes import Dim, Symbol
from opsmith.native_tables import enumeration
from opsmith.operators.engine.retracing import CompiledIn, Concession, settled
from opsmith.operators.jit.calls import JitCall

_WRITABLE, _DENSE, _HAS_ROWS, _ORDER = enumeration("OperandFlag").values()
_SMALL = 2**31 - 1  # the product of two such sizes cannot wrap


@dataclass(frozen=True)
class TracedProcedure:
    procedure: Procedure[Node]
    captures: Captures  # whose guards give its operands, and then the objects that Python gets
    paths: list[Path]  # of its operands
    holds_objects: bool  # of either kind
    has_trials: bool
    key: bytes
    examples: dict[Symbol, Dim]


@dataclass(frozen=True)
class ForLibrary:
    """For a trace that must run with no Python. The arrays that it captures are compiled in."""

    exit: Callable[[], Exit] = Exit
    has_signed_integers: bool = False  # though the call's own are not negative
    has_sizes: bool = True  # its integers are sizes, of which it may assume what holds in the call
    compared: list[tuple[Path, Path]] = field(default_factory=list)  # by `is`; a trace adds them


class _Operands(Concession):
    """They outlast one trace, as the next may know that some of their sizes are equal."""

    def __init__(
        self, call: JitCall, adapt: Callable[[Any], Any], library: ForLibrary | None
    ) -> None:
        self.call, self.adapt, self.library = call, adapt, library
        self.withdraw()

    def withdraw(self) -> None:
        self.examples: dict[Symbol, Dim] = {}
        self.solved: dict[Symbol, Dim] = {}
        self.places: dict[Path, int] = {}
        self.things: list[Any] = []
        self.operands: list[Operand] = []

    def learn(self, trace: BodyTrace, error: Exception | None) -> bool:
        if error or trace.shapes.solved == self.solved:
            return False
        self.solved = trace.shapes.solved
        return True

    def _symbol(self, name: str, value: int, is_signed: bool = False) -> Symbol:
        most = _SMALL if abs(value) <= _SMALL else LARGEST
        self.examples[symbol := Symbol(name, -most if is_signed or value < 0 else 0, most)] = value
        return symbol

    def _add(self, path: Path, thing: Any) -> None:
        try:
            name, thing = path.name, self.adapt(thing)
        except ArgumentError as error:
            if path.is_argument:
                raise
            raise ArgumentError(f"{error} (`{path}`, which the function captures)") from None
        if _core.describe_operands([thing]) is None:
            raise self._refusal(f"{self.call.name}: {path}", thing)
        dtype, shape = as_dtype(np.asarray(thing).dtype), np.shape(thing)
        is_size = dtype.is_integer and not hasattr(thing, "__len__") and abs(int(thing)) <= LARGEST
        is_size &= not self.library or self.library.has_sizes
        is_signed = bool(self.library and self.library.has_signed_integers)
        operand = Operand(
            dtype,
            Symbol(name),
            tuple(self._symbol(f"{name}.shape[{d}]", n) for d, n in enumerate(shape)),
            tuple(Symbol(f"{name}.strides[{d}]") for d in range(len(shape))),
            self._symbol(name, int(thing), is_signed) if is_size else None,
        )
        self.places[path] = len(self.operands)
        self.things.append(thing)
        self.operands.append(operand)

    def _refusal(self, what: str, thing: Any) -> Exception:
        if type(thing) is int:
            return RangeError(f"{what} is an integer of {thing.bit_length()} bits")
        if type(thing) is not np.ndarray:
            return ArgumentError(
                f"{what} is a {type(thing).__name__}; pass a plain array or number"
            )
        return ArgumentError(f"{what} has dtype {thing.dtype}, which is not supported")

    def value(self, recorder: Recorder, arrays: dict[int, Value], path: Path, thing: Any) -> Any:
        if path not in self.places:
            self._add(path, thing)
        index, shapes = self.places[path], recorder.shapes
        thing, operand = self.things[index], self.operands[index]
        shapes.undeclared = frozenset(self.examples)
        if type(thing) is np.ndarray:
            if id(thing) not in arrays:
                arrays[id(thing)] = self._array(recorder, index)
            return arrays[id(thing)]
        size = sizes.substitute(operand.number.size, self.solved) if operand.number else None
        if size is not None and type(thing) is int:
            return from_dim(size)
        node = recorder.trace.emit(Variable(index), (), operand.dtype)
        recorder.examples[node] = thing
        if size is not None:
            recorder.integers[node] = size
        return Value(node, weak=not isinstance(thing, np.generic))

    def _array(self, recorder: Recorder, index: int) -> Value:
        operand, flags = self.operands[index], self.key(index)[2]
        shape = tuple(sizes.substitute(symbol.size, self.solved) for symbol in operand.shape)
        layout = Layout.dense(operand.address.size, shape, operand.dtype)
        if not flags & _DENSE:
            *outer, inner = (symbol.size for symbol in operand.strides)
            strides = (*outer, operand.dtype.size if flags & _HAS_ROWS else inner)
            layout = Layout(layout.address, shape, strides, operand.dtype)
        thing = self.things[index]
        ranks = (
            ranks_of(thing.shape, thing.strides)
            if flags >= _ORDER and recorder.keeps_orders
            else ()
        )
        return recorder.over(
            Buffer(layout, index, ranks=ranks), bool(flags & _DENSE), bool(flags & _WRITABLE)
        )

    def key(self, index: int | None = None) -> bytes:
        key = _core.describe_operands(self.things if index is None else [self.things[index]])
        assert key is not None
        return key

    def overlaps(self) -> tuple[int, ...]:
        return tuple(np.frombuffer(self.key()[4 * len(self.things) :], np.uint16).tolist())

    def symbols(self) -> set[Symbol]:
        return {*self.examples, *(s for x in self.operands for s in (x.address, *x.strides))}

    def guards(self) -> list[Dim]:
        """The bounds come first, so that no later guard can wrap."""
        # `largest` does not simplify, which would assume the very bounds that are tested.
        ends = (d for s in self.examples for d in (int(s.low) - s.size, s.size - int(s.high)))
        return [*(sizes.largest(d, 0) for d in ends), *(s.size - d for s, d in self.solved.items())]


class _Reads(Reads):
    """Every array is an operand. So is a captured number that has changed, unless it is folded."""

    def __init__(self, operands: _Operands, trace: BodyTrace) -> None:
        super().__init__(trace)
        self._operands = operands
        self._arrays: dict[int, Value] = {}

    def _operand(self, path: Path, thing: Any) -> Any:
        if self._operands.library and not path.is_argument:
            return None
        if is_number(thing) and not path.is_argument:
            if self.folding:
                return None
            self.used_operands = True
        value = self._operands.value(self.trace.staged(), self._arrays, path, thing)
        if not (is_plain := is_number(thing) or type(thing) is bool):
            self.name(value, path, type(thing))
        if not (is_plain or type(thing) is np.ndarray):  # the operands' key has the others
            self.guard(path, Test.TYPE, type(thing))
        return value

    def are_one(self, a: Path, b: Path) -> bool:
        """The operands' key tells the calls apart in which an array comes twice."""
        if library := self._operands.library:
            library.compared.append((a, b))
        if a in self._operands.places and b in self._operands.places:
            return self.fetch(a) is self.fetch(b)
        return self.are_one_now(a, b)


def _traced_body(call: JitCall, exit: Callable[[], Exit], trace: BodyTrace) -> Block:
    recorder = trace.staged()
    draft: Draft = []
    trace.strict, trace.strategy.creates_values = call.definition.strict, True

    def body() -> None:
        args, kwargs = call.seen()
        end.arrive(callables.outermost(call.definition.function, *args, **kwargs))

    with trace.active():
        refusals.set(made := list[OpsmithError]())
        recorder.joins = [end := exit()]
        as_outermost(partial(record, draft, body), place_of(call.definition.function))
        for error in filter(is_refusal, made):  # which the body's own `except` has caught
            raise error
        block = flattened([*draft, recorder.end])
        return [*flattened(recorder.start), *outlining.definitions(block), *block]


class _InMemory(Concession):
    """Containers that must be kept in memory, and functions that must be subroutines."""

    def __init__(self, lessons: Lessons | None) -> None:
        self.lessons = lessons

    def learn(self, trace: BodyTrace, error: Exception | None) -> bool:
        return bool(self.lessons and self.lessons.learn(error))


class _AsInPython(Concession):
    """If those lead to a refusal: Python's own containers, with loops and recursion unrolled."""

    def __init__(self, in_memory: _InMemory) -> None:
        self._in_memory = in_memory
        self._refusal: Exception | None = None

    def learn(self, trace: BodyTrace, error: Exception | None) -> bool:
        lessons = self._in_memory.lessons
        if not (error and lessons and lessons.are_applied and is_refusal(error)):
            return False
        self._in_memory.lessons, self._refusal = None, lessons.refusal or error
        return True

    def blamed(self, error: Exception) -> Exception:
        return self._refusal if self._refusal and isinstance(error, OpsmithError) else error


def trace_procedure(
    call: JitCall,
    history: History,
    promotion: Promotion,
    adapt: Callable[[Any], Any],
    library: ForLibrary | None = None,
    on_gpu: bool = False,
) -> TracedProcedure:
    """`adapt` makes NumPy's array of another's."""
    operands = _Operands(call, adapt, library)
    in_memory = _InMemory(None if library or on_gpu else Lessons())

    def start() -> BodyTrace:
        examples = operands.examples
        shapes = RunningShapes(examples, frozenset(examples), dict(operands.solved))
        trace = BodyTrace(promotion, False, shapes, Captures(history))
        trace.recorder = Recorder(trace, shapes, not (library or on_gpu), in_memory.lessons)
        trace.on_gpu, trace.recorder.overlaps = on_gpu, operands.overlaps
        trace.recorder.operand_symbols = operands.symbols
        return prepare(trace, partial(_Reads, operands))

    run = partial(_traced_body, call, library.exit if library else Exit)
    concessions = in_memory, operands, CompiledIn(Folding.INTEGERS), _AsInPython(in_memory)
    trace, block = settled(call.name, start, run, concessions)
    shapes = trace.shapes
    match [item for item in block if not isinstance(item, Node | Allocate)]:
        case [Fail(1, certain)]:
            raise certain  # before it has done anything, so there is nothing to compile
    guards = (*operands.guards(), *shapes.guards)
    procedure = Procedure(tuple(operands.operands), block, guards, operands.overlaps())
    for path in (*operands.places, *trace.reads.objects):
        trace.captures.guards.add(Guard(path, Test.OPERAND))
    trace.captures.things.clear()  # only a backward pass would need them
    holds_objects = bool(trace.reads.objects or trace.staged().held)
    paths = list(operands.places)
    return TracedProcedure(
        procedure,
        trace.captures,
        paths,
        holds_objects,
        trace.staged().has_trials,
        operands.key(),
        operands.examples,
    )
