"""What a body sees of its arguments, globals and captured variables.

An array becomes an operand, which each call fetches, and so does a number that varies. Any other
object comes as it is. The path to it is kept, so that whatever is read from it gets a guard.
"""

import copy
import pickle
import sys
from collections.abc import Callable, Iterator, MappingView, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from opsmith.errors import OpsmithError, separate_refusals
from opsmith.frontend.capture import encoded, structures
from opsmith.frontend.capture.constants import is_constant
from opsmith.frontend.capture.guards import ABSENT, Guard, Path, Test
from opsmith.frontend.capture.standins import StandIn
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.capture.table import Kind, is_listed, is_shortcut, kind_of, translated
from opsmith.frontend.capture.versions import Captures, Folding
from opsmith.frontend.frames import is_traced, outwards
from opsmith.frontend.registry import SNAPSHOTS, framework_of, is_on_gpu
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.constants import frozen
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.leaves import Input

_arguments: ContextVar[Sequence[Any]] = ContextVar("arguments", default=())
_MOST_ITEMS = 64  # of a sequence whose numbers may each become an operand
_MOST_OPERANDS = 24, 200  # of an elementwise operator, and of a function
_SPARE_INPUT = 1000  # numbers the operands that a version does not take yet
_PINNED = (Kind.FIXED, Kind.MODE, Kind.SINK, Kind.LOCK, Kind.OURS)
_SIMPLE = frozenset((int, float, complex, bool, str, bytes, type(None)))


@contextmanager
def calling_with(arguments: Sequence[Any]) -> Iterator[None]:
    """For the traces that a call starts, whose paths may begin at its arguments."""
    token = _arguments.set(arguments)
    try:
        yield
    finally:
        _arguments.reset(token)


def is_number(thing: Any) -> bool:
    is_numpys = isinstance(thing, np.number | np.bool_) and not isinstance(thing, np.timedelta64)
    return is_numpys or type(thing) in (int, float, complex)


def _is_simple(thing: Any, sequences: tuple[type, ...] = (list, tuple)) -> bool:
    if type(thing) in sequences:
        return all(_is_simple(item, sequences) for item in thing)
    return type(thing) in _SIMPLE or is_number(thing)


def _is_pinned(thing: Any) -> bool:
    """Whether it is guarded by its identity. Other objects may be new in each call."""
    if type(thing) is FunctionType and "<locals>" not in thing.__qualname__:
        return True
    kinds = type, ModuleType, Enum, int, float, str, bytes
    return isinstance(thing, kinds) or kind_of(type(thing)) in _PINNED or is_listed(thing)


def dtype_of(thing: Any) -> Any:
    """None if no kernel takes it."""
    with suppress(OpsmithError), separate_refusals():
        return as_dtype(thing.dtype if hasattr(thing, "dtype") else np.asarray(thing).dtype)
    return None


class Reads:
    """Those of one trace of a graph. A procedure has its own operands."""

    def __init__(self, trace: BodyTrace) -> None:
        self.trace, self.captures, self.arguments = trace, trace.captures, _arguments.get()
        # If not, this traces the backward pass of an earlier call, and sees what that saw.
        self.is_current = self.captures.guards.check(self.arguments) is not None
        self.guards: list[Guard] = []
        self.folding, self.used_operands = Folding.NONE, False
        self.static: set[Path] = set()  # numbers that are always compiled in
        self.wanted: dict[Path, type] = {}  # operands that this version does not take
        # A trace may ask for a version that fetches more, if its call can still start again.
        self.may_outgrow = self.is_outgrown = False
        self.room = _MOST_OPERANDS[not trace.elementwise]  # for those, less the call's own inputs
        self.relied: list[Captures] = []  # of the operators that ran on constants
        self.objects: dict[Path, int] = {}  # that the function hands to Python
        self.elements: dict[int, tuple[Value, Path]] = {}  # of the arguments, by their `id`
        self.wholes: dict[int, tuple[encoded.Encoded, Path]] = {}  # the caller's, likewise
        self._given: dict[Path, Value] | None = None
        self._seen: dict[tuple[Path, bool], Any] = {}
        self._copies: dict[tuple[Path, bool], Any] = {}
        self._paths: dict[int, tuple[Any, Path]] = {}
        self._origins: dict[int, tuple[Any, Path, type | None]] = {}
        self._numbers: list[Guard] = []
        self._remade: dict[Path, Any] = {}

    def take_operands(self, values: Sequence[Value]) -> None:
        if self.captures.operands is not None:
            self._given = dict(zip(self.captures.operands, values, strict=True))
            self.forget()

    def forget(self) -> None:
        """The body runs again, and must share no traced value with its earlier run."""
        self._seen, self._copies = {}, {}

    def copies(self) -> list[Any]:
        return list(self._copies.values())

    def forget_copy(self, path: Path) -> None:
        for is_elementwise in (False, True):
            self._copies.pop((path, is_elementwise), None)

    def commit(self, unguarded: set[Path]) -> None:
        """Once the trace has succeeded."""
        self.guards += (x for version in self.relied for x in version.guards.all.values())
        self.captures.is_portable &= all(version.is_portable for version in self.relied)
        for guard in self.guards:
            if guard.path not in unguarded:
                self.captures.guards.add(guard)
        self.captures.numbers += (x for x in self._numbers if x.path not in unguarded)
        self.captures.things |= self._remade
        self.guards, self._numbers = [], []

    def guard(self, path: Path, test: Test, value: Any) -> None:
        if path.parent:
            self.guards.append(Guard(path, test, value))

    def fetch(self, path: Path) -> Any:
        things = self.captures.things
        if self.is_current or path not in things:
            things[path] = path.fetch(self.arguments)
        return things[path]

    def fixed(self, path: Path) -> Any:
        """A constant, or a tuple of them, that is never an operand."""
        self.guard(path, Test.EQUALS, thing := self.fetch(path))
        return thing

    def path_of(self, thing: Any) -> Path | None:
        """None for what the body has made."""
        if known := self._paths.get(id(thing)):
            return known[1]
        return Path.root(thing, thing.__name__) if isinstance(thing, type | ModuleType) else None

    def captured(self) -> list[tuple[Any, Path]]:
        return list(self._paths.values())

    def adopt(self, thing: Any, name: str) -> Any:
        """For an object that is part of the trace's key, or of a guard's value."""
        is_known = type(thing) in _SIMPLE or id(thing) in self._paths
        return thing if is_known else self.see(Path.root(thing, name))

    def note_order(self, thing: Any) -> None:
        """A set's order follows its items' hashes, and most of those change with the process."""
        if isinstance(thing, set | frozenset) and not all(type(x) is int for x in thing):
            self.captures.is_portable = False

    def pin(self, thing: Any) -> None:
        """From here on the trace relies on which object it is."""
        if path := self.path_of(thing):
            self.guard(path, Test.IS, self.fetch(path))

    def see(self, path: Path) -> Any:
        if (key := (path, self.trace.elementwise)) not in self._seen:
            self._seen[key] = self._taken(path) or (self._classified(path, self.fetch(path)),)
        return self._seen[key][0]

    def see_as_operand(self, path: Path) -> Any:
        """For a number that would else be compiled in, as a bool is."""
        found = self._taken(path) or (self._operand(path, self.fetch(path)),)
        return self.see(path) if found[0] is None else found[0]

    def _classified(self, path: Path, thing: Any) -> Any:
        if (own := translated(thing)) is not thing:
            self.guard(path, Test.IS, thing)
            return self.adopt(own, path.name)
        cls = type(thing)
        if isinstance(thing, Value | StandIn) or self.trace.effects.is_local(thing):
            return thing  # in a closure that a library has made during this trace
        if thing is None or thing is ABSENT or cls is bool:
            self.guard(path, Test.IS, thing)
            return thing
        if self.trace.records_statements and (own := self._encoded(path, thing)):
            return own
        if is_number(thing):
            if self._varies(path, thing):
                if (value := self._operand(path, thing)) is not None:
                    return value
            self._numbers.append(Guard(path, Test.EQUALS, thing))
        if (kind := kind_of(cls)) is Kind.CONSTANT:
            return self.fixed(path)
        if isinstance(thing, tuple | frozenset | slice) and structures.outline(thing):
            is_long = (
                type(thing) is tuple and len(thing) > _MOST_ITEMS and _is_simple(thing, (tuple,))
            )
            is_long |= cls is type(sys.version_info)
            return self.fixed(path) if is_long else self._rebuilt(path, thing)
        if _is_pinned(thing) or (
            kind is Kind.ARRAY and is_constant(thing) and not path.is_argument
        ):
            self.guard(path, Test.IS, thing)
            self._paths.setdefault(id(thing), (thing, Path.root(thing, path.name)))
            return thing
        if kind is Kind.ARRAY and not self.trace.elementwise:
            if (value := self._operand(path, thing)) is not None:
                return value
        if (first := self._paths.setdefault(id(thing), (thing, path))[1]) != path:
            self.guard(path, Test.ALIAS, first)
        else:
            self.guard(path, Test.TYPE, cls)
        return thing

    def _encoded(self, path: Path, thing: Any) -> encoded.Encoded | None:
        """A captured date or duration is compiled in."""
        is_time = isinstance(thing, np.datetime64 | np.timedelta64)
        if not encoded.can_encode(thing) or (is_time and not path.is_argument):
            return None
        self.guard(path, Test.TYPE, type(thing))
        dtype, inner = self.fixed(path.attribute("dtype")), path.apply(encoded.encode)
        if (held := self._operand(inner, self.fetch(inner))) is None:
            return None
        if dtype.names:
            self.trace.shapes.assume_equal(held.node.shape[-1], dtype.itemsize)
        own = encoded.wrapped(held, dtype, type(thing))
        self.wholes[id(own)] = own, path
        return own

    def _rebuilt(self, path: Path, thing: Any) -> Any:
        """A copy of a structure, of what the body sees of its parts."""
        if (cls := type(thing)) in (list, dict) or structures.is_plain_tuple(cls):
            self.guard(path, Test.TYPE, cls)
            keys = self.fixed(path.apply(tuple if cls is dict else len))
            like = structures.Outline(cls, structures.native_base(cls), keys if cls is dict else ())
            parts = [self.see(path.item(key)) for key in (keys if cls is dict else range(keys))]
        else:
            if (like := self.fixed(path.apply(structures.outline))) is None:
                raise refusal(f"opsmith cannot see inside `{path}`, a {cls.__name__}")
            inside = path.apply(structures.parts)
            parts = [
                self.see(inside.item(k, path.name)) for k in range(self.fixed(inside.apply(len)))
            ]
        for key in (*like.keys, like.setting):
            self.adopt(key, path.name)
        return structures.build(like, parts)

    def opened(self, thing: Any) -> Any:
        """A captured object as code that we do not trace may see it: a copy, with guards on all
        that it holds. The copy has the same path, so a write to it is not lost."""
        if (path := self.path_of(thing)) is None:
            return thing
        if (key := (path, self.trace.elementwise)) not in self._copies:
            self._copies[key] = copy = self._copy(path, self.fetch(path))
            if not isinstance(copy, np.ndarray) and structures.is_collection(copy):
                self._paths[id(copy)] = copy, path
        found = self._copies[key]
        if type(found) is np.ndarray and self.trace.procedure and dtype_of(found):
            found = handed_over(lift(found))
            found.placed().memory.argument = f"the constant `{path}`"
        return found

    def _copy(self, path: Path, thing: Any) -> Any:
        if (kind := kind_of(type(thing))) is Kind.ARRAY:
            return self._snapshot(path, thing)
        if kind is Kind.LIBRARY:
            self.captures.is_portable = False  # a pickle has classes by name alone
            return pickle.loads(self.fixed(path.apply(pickle.dumps)))
        if type(thing) is list and len(thing) > _MOST_ITEMS and _is_simple(thing):
            whole = self._remembered(path.apply(copy.deepcopy), lambda: copy.deepcopy(thing))
            self.guard(path, Test.EQUALS, whole)
            return list(map(self._own, whole))
        if isinstance(thing, MappingProxyType | MappingView):
            path = path.apply(dict if isinstance(thing, MappingProxyType) else list)
        return self._rebuilt(path, self.fetch(path))

    def _own(self, row: Any) -> Any:
        """The rows of a long table cannot be written to."""
        return self.trace.effects.seal(copy.deepcopy(row))

    def _remembered(self, key: Path, make: Callable[[], Any]) -> Any:
        """A copy. Other traces may share it only once it has its guard."""
        if key not in self._remade:
            things = self.captures.things
            self._remade[key] = things[key] if key in things else make()
        return self._remade[key]

    def _snapshot(self, path: Path, array: Any) -> Any:
        if not (name := framework_of(array)):
            if array.dtype.hasobject:
                items = self.fetch(own_items := path.apply(np.ndarray.tolist))
                if not _is_simple(items):
                    raise refusal(f"`{path}` has dtype object, which is not supported")
                self.guard(own_items, Test.EQUALS, items)
                return np.broadcast_to(np.array(items, object), array.shape)
            if is_constant(array):
                return array
            own = self._remembered(path.apply(frozen), lambda: frozen(array))
            self.guard(
                path if type(array) is np.ndarray else path.apply(np.asarray), Test.CONTENT, own
            )
            return own
        tools = SNAPSHOTS[name]
        own = self._remembered(path.apply(tools.copy), lambda: tools.copy(array))
        self.fixed(path.apply(tools.version if is_constant(array) else tools.description))
        if not is_constant(array):
            self.guard(
                path.apply(tools.elements), Test.CONTENT, np.array(tools.elements(own), order="C")
            )
        self.trace.effects.keep_unchanged(own, tools.version, path.name)
        return own

    # Operands.

    def _varies(self, path: Path, number: Any) -> bool:
        if not path.is_argument:
            return self.captures.history.varies(path, number)
        return not any(map(path.starts_with, self.static))

    def _is_folded(self, cls: type) -> bool:
        return self.folding >= (
            Folding.INTEGERS if issubclass(cls, int | np.integer) else Folding.ALL
        )

    def _taken(self, path: Path) -> tuple[Value] | None:
        if not self._given or path not in self._given:
            return None
        cls = (self.captures.operands or {})[path]
        if self._is_folded(cls) or (self.trace.elementwise and kind_of(cls) is Kind.ARRAY):
            return None
        return (self._handed(path, self._given[path], cls),)

    def _handed(self, path: Path, value: Value, cls: type) -> Any:
        self.used_operands, is_array = True, kind_of(cls) is Kind.ARRAY
        value = Value(value.node, value.weak)
        if is_array:
            value.is_boxed = True
            value = handed_over(value)
            value.placed().memory.argument = (
                f"`{path}`" if path.is_argument else f"the captured `{path}`"
            )
            self.name(value, path, cls)
        if is_array and (foreign := self.trace.foreign):
            tensor = foreign.captured(value, path.name)
            self.name(tensor, path, cls)
            return tensor
        return value

    def _operand(self, path: Path, thing: Any) -> Any:
        """It stands in for one that this version lacks, so that the trace goes on to meet all."""
        trace, dtype = self.trace, dtype_of(thing)
        if self._given is None or not dtype or self._is_folded(type(thing)):
            return None
        count = len(self._given) + len(self.wanted)
        if (
            trace.differentiating
            or not (self.may_outgrow and self.is_current)
            or count >= self.room
        ):
            return None
        if not is_number(thing) and not self.suits(thing):
            return None
        self.wanted[path], self.is_outgrown = type(thing), True
        node = trace.emit(
            Input(_SPARE_INPUT + count, tuple(getattr(thing, "shape", ()))), (), dtype
        )
        return self._handed(path, Value(node, type(thing) in (int, float, complex)), type(thing))

    def outgrow(self, wanted: str) -> None:
        """The body needs something of each call that this version does not find out."""
        if not self.may_outgrow:
            raise refusal(f"only a derivative or a transform of this call depends on {wanted}")
        self.is_outgrown = True

    def suits(self, array: Any) -> bool:
        """Another framework's array keeps its own meaning only as a constant."""
        trace, own = self.trace, framework_of(array) or "numpy"
        callers = "jax" if trace.promotion.name == "jax" else trace.ambient.framework
        is_callers = own == callers or (own, callers) == ("cupy", "numpy")
        return self.captures.policy.fetches_arguments or (
            is_callers and is_on_gpu(array) == trace.on_gpu
        )

    def name(self, value: Any, path: Path, cls: type | None = None) -> None:
        """Says which of the caller's arrays a value is."""
        self._origins[id(value)] = value, path, cls

    def name_like(self, value: Any, other: Any) -> None:
        if id(other) in self._origins:
            self.name(value, *self._origins[id(other)][1:])

    def owner(self, memory: Any) -> Path | None:
        """Which of the caller's arrays has this memory."""
        return next(
            (
                path
                for x, path, _ in self._origins.values()
                if isinstance(x, Value) and x.placed().memory is memory
            ),
            None,
        )

    def operand_paths(self) -> list[Path]:
        return [path for _, path, _ in self._origins.values() if framework_of(self.fetch(path))]

    def class_of(self, value: Any) -> type | None:
        return self._origins.get(id(value), (None,) * 3)[2]

    def is_operand(self, thing: Any) -> bool:
        return id(thing) in self._origins

    def as_key(self, operand: Any) -> Any:
        """The caller's own tensor, which a dict hashes by its identity."""
        path = self._origins[id(operand)][1]
        self.guard(path, Test.IS, thing := self.fetch(path))
        self._paths.setdefault(id(thing), (thing, path))
        return thing

    def origin(self, thing: Any) -> Path | None:
        return self._origins[id(thing)][1] if id(thing) in self._origins else self.path_of(thing)

    def named_paths(self) -> list[Path]:
        return list(dict.fromkeys(path for _, path, _ in self._origins.values()))

    @property
    def has_call(self) -> bool:
        """A build has none to go by, and neither has a framework's dispatcher."""
        return self._given is not None

    def answer(self, path: Path, guess: Any) -> Any:
        """For a path from an argument that the body does not fetch. A version has one answer, and
        a trace that must `guess` it is run again."""
        if not self.has_call:
            raise refusal(
                f"`{path}` is not known in a built library or to PyTorch's dispatcher; pass it as "
                "a keyword"
            )
        if path not in self.captures.answers:
            self.outgrow(f"`{path}`")
            self.captures.history.questions.add(path)
        found = self.captures.answers.get(path, guess)
        if not (found is ABSENT or isinstance(found, type) or _is_simple(found, ())):
            raise refusal(
                f"`{path}` is a {type(found).__name__}, and only a number, a string or None can be "
                "read from an argument here. Pass it in, or use @ops.jit"
            )
        return found

    def are_one_now(self, a: Path, b: Path) -> bool:
        """For paths that a guard can follow in every call that this trace serves."""
        is_same, (a, b) = self.fetch(a) is self.fetch(b), (a, b) if a.parent else (b, a)
        self.guard(a, Test.ALIAS if is_same else Test.NO_ALIAS, b)
        return is_same

    def are_one(self, a: Path, b: Path) -> bool:
        """Whether two paths lead to the same object."""
        if a == b:
            return True
        if self._given is None:  # such as a build, which has no call to go by
            if a.is_argument and b.is_argument:
                if is_shortcut(next(filter(is_traced, outwards(sys._getframe())))):
                    return False
                raise refusal(
                    f"whether `{a}` is `{b}` is not known in a built library or to PyTorch's "
                    "dispatcher; pass the answer as a keyword"
                )
            raise refusal(
                f"whether `{a}` is `{b}` is not known here, where a captured array is compiled in"
            )
        if (a, b) not in self.captures.aliases and (self.is_current or self.may_outgrow):
            self.outgrow(f"whether `{a}` is `{b}`")
            self.captures.history.pairs.add((a, b))
        return self.captures.aliases.get((a, b), False)
