"""The states in which an operator has found what its body captures.

All the traces of one version agree, so a backward pass sees what its forward pass saw. A call
takes the version whose guards hold, or starts another.
"""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import IntEnum
from numbers import Number
from typing import Any, NamedTuple

from opsmith.frontend.capture.guards import ABSENT, NEVER, Guard, Guards, Path, Test
from opsmith.ir.constants import Constants

MOST_VERSIONS = 16


class Policy(NamedTuple):
    """The options of capture. The defaults are for a pure body."""

    # Its arguments are fetched as what it captures is, so they too must become operands.
    fetches_arguments: bool = False
    # It may write to its caller's arrays and objects, and to the arrays that it makes.
    has_effects: bool = False
    # How often an integer changes before it is an operand. It often picks a branch, and as an
    # operand it makes a graph compute both sides.
    changes_of_an_integer: int = 3


PURE = Policy()
IMPERATIVE = Policy(fetches_arguments=True, has_effects=True, changes_of_an_integer=1)


class Folding(IntEnum):
    """Which operands a trace compiles in instead, since the body needs their values."""

    NONE = 0
    INTEGERS = 1
    ALL = 2


class Captures:
    """One version. `operands` has the class of each array and number that a call passes in. If it
    is None there are none: they are compiled in, and guarded by their contents."""

    def __init__(
        self,
        history: "History | None" = None,
        operands: Mapping[Path, type] | None = None,
        policy: Policy = PURE,  # of a new history
    ) -> None:
        self.history, self.operands = history or History(policy), operands
        self.policy = self.history.policy
        self.guards = Guards([Guard(x, Test.OPERAND, kind) for x, kind in (operands or {}).items()])
        self.things: dict[Path, Any] = {}  # as they were read
        self.numbers: list[Guard] = []  # on those that are compiled in, and could be operands
        self.aliases: dict[tuple[Path, Path], bool] = {}
        self.answers: dict[Path, Any] = {}  # to its history's questions
        # Whether another process, where the guards hold, could do without the traces. They have had
        # no effects, and have relied on no address, no hash and no code that was not traced.
        self.is_portable = True
        self.has_changes = False  # to objects, which an error may leave half made
        self.locks: list[Any] = []  # that each call holds
        # By the number of results, what makes the body's tuple of them, or None for a bare one.
        self.packings: dict[int, Any] = {}
        self.makers: dict[int, Any] = {}  # those that a call must apply
        self.engines: dict[Any, Any] = {}  # that run it, by the engine that each is a version of
        self.is_retired = False  # no new call takes it
        if history is None:
            self.history.versions[False].append(self)

    @property
    def has_answers(self) -> bool:
        """To all that the body is known to ask of a call."""
        history = self.history
        return history.pairs <= self.aliases.keys() and history.questions <= self.answers.keys()

    def retire(self) -> None:
        self.guards.add(NEVER)
        self.engines, self.is_retired = {}, True


class History:
    """An operator's versions, newest first: those that take operands, and those that do not."""

    def __init__(self, policy: Policy = PURE) -> None:
        self.policy = policy
        self.versions: dict[bool, list[Captures]] = {False: [], True: []}
        self.constants = Constants()
        self.pairs: set[tuple[Path, Path]] = set()  # that the body compares with `is`
        self.questions: set[Path] = set()  # that it asks of arguments that it does not fetch
        self._changes: Counter[Path] = Counter()
        self._lock = threading.RLock()

    def varies(self, path: Path, number: Any) -> bool:
        """A number is compiled in until it changes."""
        least = self.policy.changes_of_an_integer if isinstance(number, int) else 1
        return self._changes[path] >= least

    def note_changes(self, version: Captures, arguments: Sequence[Any]) -> None:
        self._changes.update({x.path for x in version.numbers if not x.holds(arguments)})

    def find(
        self, takes_operands: bool, arguments: Sequence[Any] = ()
    ) -> tuple[Captures, list[Any]]:
        """The version for this moment, and its operands."""
        versions = self.versions[takes_operands]
        for version in versions:
            if (operands := version.guards.check(arguments)) is not None:
                return version, operands
        with self._lock:
            for newest in versions[:1]:
                self.note_changes(newest, arguments)
                contents = (x for x in newest.guards.all.values() if x.test is Test.CONTENT)
                if not all(x.holds(arguments) for x in contents):  # its copies are large
                    self._replace(newest, None)
            return self._start({} if takes_operands else None, arguments), []

    def outgrow(self, version: Captures, more: Mapping[Path, type]) -> None:
        """The next call starts a version that has these operands too."""
        with self._lock:
            self._replace(version, more if version.has_answers else None)

    def _replace(self, version: Captures, more: Mapping[Path, type] | None) -> None:
        takes_operands = version.operands is not None
        self.versions[takes_operands] = [
            x for x in self.versions[takes_operands] if x is not version
        ]
        version.retire()
        if more is not None:
            successor = self._start({**(version.operands or {}), **more}, None)
            successor.aliases, successor.locks = version.aliases, version.locks
            successor.answers = version.answers
            self._guard_answers(successor)

    def _start(
        self, operands: Mapping[Path, type] | None, arguments: Sequence[Any] | None
    ) -> Captures:
        version, takes_operands = Captures(self, operands), operands is not None
        for a, b in self.pairs if takes_operands and arguments is not None else ():
            first, second = (path.fetch(arguments or ()) for path in (a, b))
            version.aliases[a, b] = first is second is not ABSENT
        for path in self.questions if takes_operands and arguments is not None else ():
            version.answers[path] = path.fetch(arguments or ())
        self._guard_answers(version)
        self.versions[takes_operands] = [version, *self.versions[takes_operands]]
        for oldest in self.versions[takes_operands][MOST_VERSIONS:]:
            self._replace(oldest, None)
        return version

    @staticmethod
    def _guard_answers(version: Captures) -> None:
        for path, answer in version.answers.items():
            is_value = isinstance(answer, Number | str | bytes)
            version.guards.add(Guard(path, Test.EQUALS if is_value else Test.IS, answer))
        for (a, b), is_same in version.aliases.items():
            version.guards.add(Guard(a, Test.ALIAS if is_same else Test.NO_ALIAS, b))
