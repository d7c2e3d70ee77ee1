"""Structures of traced values, as they pass from a compiled function to Python."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from opsmith.errors import NeedsProcedure
from opsmith.frontend.capture import encoded, natives, structures
from opsmith.frontend.capture.guards import Path
from opsmith.frontend.capture.standins import Container, Deferred, Held, Range, StandIn
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import Kind, is_listed, kind_of
from opsmith.frontend.staging.ranges import LARGEST
from opsmith.frontend.staging.unions import Either
from opsmith.frontend.tracing import callers
from opsmith.frontend.tracing.conversion import refuse_wide
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.lineage import How, Lineage, lineage_of
from opsmith.frontend.tracing.memory import Memory
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.replay import replay_for
from opsmith.frontend.tracing.special_values import Extreme, Member
from opsmith.frontend.tracing.trace import Frozen, located, refusal
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir.graph import Node
from opsmith.ir.procedure import Part
from opsmith.ir.sizes import Size


class Context(NamedTuple):
    """What one call's Python parts share."""

    objects: Sequence[Any] = ()  # the captured ones that they use
    held: Any = ()  # a dict of the objects that they have made, by slot
    convert: Callable[[Any], Any] | None = None  # makes the caller's tensor of NumPy's array


class Lease:
    """A lock that a call holds until it ends, with the objects whose memory it uses meanwhile."""

    def __init__(self, lock: Any, kept: Any) -> None:
        self._lock, self._kept = lock, kept
        if lock:
            lock.acquire()

    def end(self) -> None:
        if lock := self._lock:
            self._lock = None
            lock.release()


Builder = Callable[[list[Any], Context], Any]
_SHARED = (Kind.CONSTANT, Kind.FIXED, Kind.SINK, Kind.OURS)

# A builder is a `partial` of one of these, and so can be stored.


def _constant(thing: Any, *_: Any) -> Any:
    return thing


def _root(path: Path, *_: Any) -> Any:
    return path.key


def _object(index: int, _: list[Any], context: Context) -> Any:
    return context.objects[index]


def _held(slot: int, _: list[Any], context: Context) -> Any:
    return context.held[slot]


def _number(index: int, cls: Any, operands: list[Any], _: Context) -> Any:
    return cls(operands[index].item()) if cls else operands[index].item()


def _array(index: int, converts: bool, operands: list[Any], context: Context) -> Any:
    if context.convert and converts:  # once, for it may be handed over twice, or have views
        operands[index] = context.convert(operands[index])
    return operands[index]


def _of_list(build: Builder, *given: Any) -> Any:
    array = build(*given)
    return array if len(array) or type(array) is not np.ndarray else np.array([])


def _read_only(build: Builder, *given: Any) -> Any:
    if isinstance(view := build(*given), np.ndarray):
        view.flags.writeable = False
    return view


def _derived(framework: str, how: int, has_gradient: bool, parts: Builder, *given: Any) -> Any:
    base, by = parts(*given)
    return replay_for(framework).derived(How(how), base, by, has_gradient)


def _either(flag: Builder, first: Builder, second: Builder, *given: Any) -> Any:
    return (first if flag(*given) else second)(*given)


def _called(function: Any, arguments: Builder, *given: Any) -> Any:
    args, kwargs = arguments(*given)
    return function(*args, **kwargs)


def _remembering(build: Builder, operands: list[Any], context: Context) -> Any:
    """The last operand then keeps what has been built."""
    return build([*operands, {}], context)


@dataclass
class _Structure:
    like: structures.Outline
    parts: list[Builder]
    key: int  # names it within a call
    is_kept: bool  # Python may keep it
    is_known: bool  # Python may have kept it, and then gets the same object again
    is_repeated: bool = False  # within what is passed

    def __call__(self, operands: list[Any], context: Context) -> Any:
        if self.is_known and self.key in context.held:
            return context.held[self.key]
        built = [part(operands, context) for part in self.parts]
        own = tuple(built) if self.like.cls is tuple else structures.build(self.like, built)
        own = operands[-1].setdefault(self.key, own) if self.is_repeated else own
        if self.is_kept:
            context.held[self.key] = own
        return own


@dataclass
class _Once:
    """Builds one object, however often that is among what is passed."""

    build: Builder
    key: int
    is_repeated: bool = False

    def __call__(self, operands: list[Any], context: Context) -> Any:
        own = self.build(operands, context)
        return operands[-1].setdefault(self.key, own) if self.is_repeated else own


def _lineage(x: Value) -> Lineage | None:
    """In a procedure, the way that Python can take it again. None for what is surely a copy."""
    if not (lineage := lineage_of(x)) or lineage.how is How.CHOICE:
        return None
    if lineage.how is How.STEP and not replay_for(callers.framework()).described(lineage.by):
        return None
    own, base = x.placed().memory, lineage.bases[0].place
    return lineage if base and (base.memory is own or base.memory in own.likes()) else None


def is_from_list(x: Value) -> bool:
    return bool(x.place and x.place.memory.is_of_list and not x.place.steps)


def _root_of(x: Value) -> Value:
    while lineage := _lineage(x):
        x = lineage.bases[0]
    return x


def _arrays_in(thing: Any) -> Iterator[Value]:
    thing = thing.held if isinstance(thing, encoded.Encoded) else thing
    if isinstance(thing, Value):
        yield from [thing] if thing.place else ()
    elif not current().reads.path_of(thing) and structures.outline(thing):
        for part in structures.parts(thing):
            yield from _arrays_in(part)


class _Fixed(Frozen):
    """A call in a lineage, which is passed on as it is."""

    def __init__(self, function: Any) -> None:
        self.function = function


def _as_given(by: Any) -> Any:
    if isinstance(by, tuple | list):
        return tuple(map(_as_given, by))
    return from_dim(by) if isinstance(by, Size) else _Fixed(by) if callable(by) else by


class Passed:
    """`build` makes the structure anew, from the contents of its `values`. For a pure function,
    arrays stay NumPy's, and a captured container is the copy that the body has read."""

    def __init__(self, structure: Any, is_for_pure: bool = False, is_kept: bool = False) -> None:
        self._is_kept = is_kept
        self.values: list[Value] = []
        self.outline: list[Any] = []  # equal for two that build the same
        self.is_constant = True
        self._all = structure
        self._wholes: dict[Memory, Builder] = {}
        self._is_for_pure = is_for_pure
        self._builders: dict[int, tuple[Any, Builder]] = {}
        build, every = self._builder(structure), self._builders.values()
        repeats = any(isinstance(x, _Structure | _Once) and x.is_repeated for _, x in every)
        self.build: Builder = partial(_remembering, build) if repeats else build

    def operands(self) -> list[Node | Part]:
        """For a statement of a procedure."""
        held = (x if x.place or not x.ndim else handed_over(x) for x in self.values)
        return [current().staged().part(x.place) if x.place else x.node for x in held]

    def _builder(self, thing: Any) -> Builder:
        if type(thing) is int and abs(thing) <= LARGEST and not current().procedure:
            thing = lift(thing)  # another trace of the graph may have a size in its place
        if id(thing) in self._builders:
            if isinstance(own := self._builders[id(thing)][1], _Structure | _Once):
                own.is_repeated |= not isinstance(thing, Value | tuple)
            self.outline.append(list(self._builders).index(id(thing)))
        else:
            self._builders[id(thing)] = thing, self._new_builder(thing)
        return self._builders[id(thing)][1]

    def _value(self, x: Value) -> Builder:
        self.is_constant = False
        if x.may_be_none:
            own: Any = x
            return partial(_either, *map(self._builder, (own.is_none(), None, own.given())))
        if isinstance(x, Either):
            return partial(_either, *map(self._builder, (Value(x.is_first, weak=True), *x.options)))
        if x.place and not (current().procedure or x.place.steps or x.place.lineage):
            if path := current().reads.owner(x.place.memory):
                return self._captured(path)
        if x.place and current().procedure and not self._is_for_pure:
            if (lineage := _lineage(x)) and self._is_shared(x):
                return self._retaken(lineage)
            if not (x.place.steps or x.place.lineage):
                if x.is_distinct and not x.place.memory.birth:  # such as `x[:]`, a new object
                    whole = Value(x.node).at(x.place, x.seen)
                    return partial(_called, operator.getitem, self._builder(((whole, ...), {})))
                if x.place.memory not in self._wholes:
                    self._wholes[x.place.memory] = self._operand(x)
                return self._wholes[x.place.memory]
        return self._operand(x)

    def _operand(self, x: Value) -> Builder:
        if x.weak and x.type.is_integer:
            refuse_wide(x)
        index = len(self.values)
        self.values.append(x if type(x) is Value else Value(x.node, x.weak).at(x.place, x.seen))
        self.outline.append((Value, x.weak))
        if x.weak:
            return partial(_number, index, x.cls if isinstance(x, Member) else None)
        build = partial(_array, index, not self._is_for_pure)
        if is_from_list(x) and not self._is_for_pure:
            return partial(_of_list, build)
        return (
            partial(_read_only, build)
            if x.place and x.place.steps and not x.place.is_writable
            else build
        )

    def _is_shared(self, x: Value) -> bool:
        """Whether Python may reach what it comes from by another way."""
        memory = _root_of(x).placed().memory
        roots = (_root_of(y).placed().memory for y in _arrays_in(self._all))
        return not memory.birth or sum(own is memory for own in roots) > 1

    def _retaken(self, lineage: Lineage) -> Builder:
        framework = callers.framework()
        by = replay_for(framework).described(lineage.by) if lineage.how is How.STEP else lineage.by
        parts = self._builder((lineage.bases[0], _as_given(by)))
        return partial(_derived, framework, lineage.how.value, lineage.has_gradient, parts)

    def _new_builder(self, thing: Any) -> Builder:
        trace, kind = current(), kind_of(type(thing))
        if isinstance(thing, Extreme):
            return self._builder(thing.pair())
        if isinstance(thing, Value):
            return self._value(thing)
        if isinstance(thing, Container) and thing.header.may_be_none:
            raise refusal(
                "Python cannot be handed what is a container on one path, and None on another"
            )
        if isinstance(thing, _Fixed):
            return partial(_constant, thing.function)
        if isinstance(thing, StandIn):
            return self._stand_in(thing)
        if isinstance(thing, callers.SharedDType):
            return self._builder(thing.theirs)
        path = trace.reads.path_of(thing)
        if path and not (self._is_for_pure and natives.is_container(thing)):
            return self._captured(path)
        if kind is Kind.ARRAY and (value := natives.traced_array(thing)) is not thing:
            return self._builder(value)
        is_fixed = kind in _SHARED or is_listed(thing) or isinstance(thing, type)
        if thing is NotImplemented:
            raise refusal("a compiled function cannot give NotImplemented")
        if is_fixed or (self._is_for_pure and kind in (Kind.ARRAY, Kind.LIBRARY)):
            self.outline.append(thing if is_fixed else id(thing))
            return partial(_constant, thing)
        like = (
            None
            if isinstance(thing, FunctionType | MethodType | Iterator)
            else structures.outline(thing)
        )
        if like is None or kind not in (None, Kind.CONTAINER):
            if isinstance(thing, Iterator):
                raise refusal(
                    "a compiled function cannot give Python an iterator; fill a list instead"
                )
            what = "function" if callable(thing) else type(thing).__name__
            raise refusal(
                f"Python can be handed arrays, numbers and structures of them, not a {what}"
            )
        return self._structure(thing, like)

    def _structure(self, thing: Any, like: structures.Outline) -> Builder:
        if isinstance(like.setting, FunctionType):
            self._builder(like.setting)  # which refuses one of the body's own
        parts = list(map(self._builder, structures.parts(thing)))
        self.outline.append((like, len(parts)))
        is_mutable, trace = not isinstance(thing, tuple), current()
        is_known = is_mutable and bool(trace.procedure) and trace.effects.is_sealed(thing)
        return _Structure(like, parts, id(thing), is_mutable and self._is_kept, is_known)

    def _captured(self, path: Path) -> Builder:
        self.outline.append(path)
        if not path.parent:
            return partial(_root, path)
        self.is_constant, objects = False, current().reads.objects
        return partial(_object, objects.setdefault(path, len(objects)))

    def _stand_in(self, thing: StandIn) -> Builder:
        self.is_constant = False
        if isinstance(thing, Held):
            return partial(_held, thing.slot)
        if isinstance(thing, encoded.Encoded) and thing.held.may_be_none:
            own: Any = thing.held
            options = own.is_none(), None, thing.like(own.given())
            return partial(_either, *map(self._builder, options))
        if isinstance(thing, encoded.Encoded):
            parts = thing.held, thing.dtype, _Fixed(thing.stands_for)
            build = partial(_called, encoded.decode, self._builder((parts, {})))
            # Its memory is an operand in any case, so that a write by Python is known of.
            whole = current().reads.wholes.get(id(thing))
            return self._captured(whole[1]) if whole else build
        if isinstance(thing, Container):
            if self._is_kept:
                raise NeedsProcedure(
                    located(
                        f"Python cannot keep {thing} that changes as the function runs; return it"
                    )
                )
            return _Once(self._builder(FUNCTIONS["for_python"](thing)), id(thing))
        if not isinstance(thing, Deferred | Range):
            raise refusal(f"Python cannot be handed this {thing.stands_for.__name__}")
        call = (
            (range, thing.bounds, {})
            if isinstance(thing, Range)
            else (thing.function, thing.args, thing.kwargs)
        )
        return partial(_called, call[0], self._builder(call[1:]))
