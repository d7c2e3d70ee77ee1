"""What a trace assumes of the objects that its body reads. A guard is data: a path, a test and a
value. native/extension/guards.cpp checks them on each call."""

import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from opsmith import _core
from opsmith.native_tables import enumeration

ABSENT = _core.ABSENT  # what a path gives if it leads nowhere
equals = _core.Guards.equals
_FROM_ROOT, _FROM_ARGUMENTS = enumeration("GuardParent").values()
_STEPS, _TESTS = enumeration("GuardStep"), enumeration("GuardTest")


class Step(IntEnum):
    ROOT = _STEPS["Self"]  # a path starts at one object
    ATTRIBUTE = _STEPS["Attribute"]
    ITEM = _STEPS["Item"]  # as dict, list or tuple has it, whatever a subclass says
    DESCRIPTOR = _STEPS["Descriptor"]  # an attribute whose descriptor is known: no search
    APPLY = _STEPS["Apply"]  # the result of a function of it


class Test(IntEnum):
    ANY = _TESTS["Any"]
    IS = _TESTS["Is"]
    TYPE = _TESTS["Type"]  # it is of exactly this class
    EQUALS = _TESTS["Equals"]  # in type and in bits, through tuples and lists
    CONTENT = _TESTS["Content"]  # it is an array with these elements
    ALIAS = _TESTS["Alias"]  # it is what another path gives
    NO_ALIAS = _TESTS["NoAlias"]
    OPERAND = _TESTS["Operand"]  # the call passes it on. Any value is its class.


def _exactly(key: Any) -> Any:
    return (type(key), tuple(map(_exactly, key))) if type(key) is tuple else (type(key), key)


class Path:
    """The way to an object, from a root or from the call's arguments. `name` is for messages."""

    __slots__ = ("_hash", "_identity", "is_argument", "key", "name", "parent", "step")

    def __init__(
        self, parent: "Path | None", step: Step, key: Any, name: str, identity: Any
    ) -> None:
        self.parent, self.step, self.key, self.name = parent, step, key, name
        self.is_argument: bool = parent.is_argument if parent else key is ABSENT
        self._identity = parent, step, identity
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Path) and self._identity == other._identity

    def __repr__(self) -> str:
        return self.name

    @classmethod
    def root(cls, thing: Any, name: str = "") -> "Path":
        return cls(None, Step.ROOT, thing, name, id(thing))

    def attribute(self, name: str) -> "Path":
        shown = self.name if name == "__dict__" else f"{self.name}.{name}"
        return Path(self, Step.ATTRIBUTE, name, shown, name)

    def item(self, key: Any, name: str | None = None) -> "Path":
        return Path(self, Step.ITEM, key, name or f"{self.name}[{key!r:.40}]", _exactly(key))

    def member(self, name: str) -> "Path":
        """An item of the dict that holds a module's, a class's or an object's attributes."""
        return self.item(name, f"{self.name}.{name}".lstrip("."))

    def descriptor(self, descriptor: Any) -> "Path":
        return Path(self, Step.DESCRIPTOR, descriptor, self.name, descriptor)

    def apply(self, function: Callable[..., Any], *first: Any) -> "Path":
        own = partial(function, *first) if first else function
        return Path(self, Step.APPLY, own, self.name, (function, _exactly(first)))

    def last_step(self) -> tuple[Any, ...]:
        """What `then` takes, to make this path from its parent."""
        if self.step is not Step.APPLY:
            return int(self.step), self.name, self.key
        function = self._identity[2][0]
        return int(self.step), self.name, function, *(() if self.key is function else self.key.args)

    def then(self, step: int, name: str, key: Any, *first: Any) -> "Path":
        if step == Step.APPLY:
            return self.apply(key, *first)
        return Path(self, Step(step), key, name, _exactly(key) if step == Step.ITEM else key)

    def starts_with(self, other: "Path") -> bool:
        return self == other or bool(self.parent and self.parent.starts_with(other))

    def fetch(self, arguments: Sequence[Any]) -> Any:
        if self.parent is None:
            return arguments if self.is_argument else self.key
        return _core.Guards.fetch(self.step, self.parent.fetch(arguments), self.key)


ARGUMENTS = Path.root(ABSENT)


class Guard(NamedTuple):
    path: Path
    test: Test
    value: Any = None

    def holds(self, arguments: Sequence[Any]) -> bool:
        return Guards([self]).check(arguments) is not None


NEVER = Guard(Path.root(True).apply(operator.not_), Test.IS, True)


class Guards:
    """They are checked in the order in which they were added, so that an object's class is known
    before anything is read from it."""

    def __init__(self, guards: Sequence[Guard] = ()) -> None:
        self.all: dict[Any, Guard] = {}
        self.native = _core.Guards()
        self.check = self.native.check  # gives the operands, or None
        self._entries: dict[Path, int] = {}
        for guard in guards:
            self.add(guard)

    def add(self, guard: Guard) -> None:
        path, test, value = guard
        is_pair = test in (Test.ALIAS, Test.NO_ALIAS)
        if self.all.setdefault((path, test, value if is_pair else None), guard) is guard:
            self._add(path, test, self._entry(value) if is_pair else value)

    def _entry(self, path: Path) -> int:
        return self._entries[path] if path in self._entries else self._add(path, Test.ANY, None)

    def _add(self, path: Path, test: Test, value: Any) -> int:
        start, step = (path, Step.ROOT) if path in self._entries else (path.parent, path.step)
        start = start or path
        if start.parent:
            parent, root = self._entry(start), None
        else:
            parent, root = _FROM_ARGUMENTS if start.is_argument else _FROM_ROOT, start.key
        index = self.native.add(parent, root, step, path.key, test, value)
        return self._entries.setdefault(path, index)
