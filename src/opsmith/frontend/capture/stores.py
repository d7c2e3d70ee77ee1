"""A body's changes to the objects that it captures.

A procedure has Python make each one as it runs. A graph has no such step, so it takes only those
that a call need not repeat: filling a cache, setting a constant, and keeping count of its traces.
"""

import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from opsmith.errors import NeedsProcedure, TraceError
from opsmith.frontend.capture import natives, outside, structures
from opsmith.frontend.capture.guards import ABSENT, NEVER, Path, Test, equals
from opsmith.frontend.capture.table import Kind, kind_of
from opsmith.frontend.frames import user_location
from opsmith.frontend.memory import GRAPH_LIMIT
from opsmith.frontend.trace import Trace, refusal
from opsmith.ir.graph import Location

WHOLE = object()  # as a key, all of a container
_UNKNOWN = object()  # what a place holds after a store that may or may not have run

Place = tuple[Path, Any]  # an object, and a key or a name in it


class _Store(NamedTuple):
    place: Place
    path: Path
    line: Location | None
    run: Callable[[], Any]


def refuse_under_branch(trace: Trace, what: str) -> None:
    """For a graph."""
    if trace.captures.history.is_jit and not trace.recorder:
        raise refusal(f"a function that {what} {GRAPH_LIMIT}")
    for condition in trace.path.taken:
        raise refusal(
            f"this {what} under the branch on the data at {condition.location}, but both sides of "
            "such a branch run, and only once. Return a value that says which way it went"
        )


class Stores:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.contents: dict[Place, Any] = {}  # of the places that were stored to
        self.twins: dict[Path, Any] = {}  # of the generators that the body has seeded
        self.settings: dict[Any, list[Any]] = {}  # of context variables
        self._changed: set[Path] = set()
        self._reads: Counter[Place] = Counter()  # but for the one in each `+=`
        self._guarded: set[Place] = set()  # that were read before any store
        self._pending: list[_Store] = []
        self._replayed: list[Path] = []

    def restart(self) -> None:
        """Each path through a graph's body starts from the same state."""
        for variable in filter(self.settings.get, self.settings):
            raise refusal(
                f"the body sets the context variable `{variable.name}`, and must reset it"
            )
        self.contents, self.twins, self._changed, self._pending = {}, {}, set(), []
        self._replayed = []

    def replay(self, path: Path) -> None:
        """Its last step has an effect, which each call's check of the guards then has too."""
        self._replayed.append(path)

    def read(self, owner: Path, key: Any, path: Path) -> Any:
        self.note_read(owner, key)
        return (
            self.contents[owner, key]
            if (owner, key) in self.contents
            else self._trace.reads.see(path)
        )

    def note_read(self, owner: Path, key: Any = WHOLE) -> None:
        self._reads[owner, key] += 1
        found = self.contents.get((owner, key), self.contents.get((owner, WHOLE), ABSENT))
        if found is _UNKNOWN or (key is WHOLE and owner in self._changed):
            raise self._depends(user_location(), owner)
        if (owner, key) not in self.contents:
            self._guarded.add((owner, key))

    def _depends(self, line: Location | None, path: Path) -> TraceError:
        if self._trace.procedure:
            return NeedsProcedure(
                f"{line}: the function reads `{path}` and changes it, in an order that is only "
                "known as it runs. Work on a local variable, and store that at the end"
            )
        return TraceError(
            f"{line}: this changes `{path}`, which the results depend on, but a body runs once. "
            "Pass that value in as an argument, or use @ops.jit"
        )

    def store(
        self, owner: Path, key: Any, path: Path, value: Any, is_update: bool, *call: Any
    ) -> None:
        """`call` has the function that makes the change, and its arguments."""
        trace, place = self._trace, (owner, key)
        self._reads.subtract([place] * is_update)
        is_again = is_update or trace.reads.origin(value) == path
        if key is not WHOLE and is_again and self._holds(place, path, value):
            return  # an array or a list was changed in place
        others = (
            x for x in self._reads if x[0] == owner and (key is WHOLE or x[1] in (key, WHOLE))
        )
        if (key is WHOLE or (trace.procedure and trace.procedure.loops)) and next(others, None):
            raise self._depends(user_location(), path)
        if trace.procedure:
            outside.effect(call[0], call[1:], {})
            is_known = not trace.effects.is_conditional()
        else:
            refuse_under_branch(trace, f"changes `{path}`")
            trace.effects.touch(path, path.name)
            function, *args = (natives.lasting(x, path) for x in call)
            self._pending.append(_Store(place, path, user_location(), lambda: function(*args)))
            is_known = True
        self.contents[place] = value if is_known and key is not WHOLE else _UNKNOWN
        self._changed.add(owner)

    def _holds(self, place: Place, path: Path, value: Any) -> bool:
        now = self.contents[place] if place in self.contents else self._trace.reads.see(path)
        return now is value and kind_of(type(value)) is not Kind.CONSTANT

    def finish(self) -> set[Path]:
        """Makes a graph's changes. Gives the counters, on whose values nothing depends."""
        reads, counters = self._trace.reads, set()
        self._guard_aliases()
        for place, path, line, _ in self._pending:
            if place[1] is WHOLE:
                continue
            old, new = reads.fetch(path), self.contents[place]
            if (
                place in self._guarded
                and not self._reads[place]
                and (place[0], WHOLE) not in self._guarded
            ):
                counters.add(path)
            elif not self._guarded & {place, (place[0], WHOLE)}:
                is_constant = kind_of(type(new)) is Kind.CONSTANT
                reads.guard(path, Test.EQUALS if is_constant else Test.IS, new)
                if not reads.path_of(new) and (
                    structures.is_collection(new) or kind_of(type(new)) is Kind.ARRAY
                ):
                    reads.fixed(Path.root(new).apply(pickle.dumps))
            elif not (old is ABSENT or old is None or old is new or _is_equal(old, new)):
                raise self._depends(line, path)
            elif old is not new and (old is ABSENT or old is None):
                reads.guards.append(NEVER)  # if the cache is emptied, a new trace must fill it
        for store in self._pending if reads.is_current else ():
            store.run()
        for path in self._replayed:
            reads.guard(path, Test.IS, reads.fetch(path))
        self.restart()
        return counters

    def _guard_aliases(self) -> None:
        """A later call may bring one object by two paths, where this one brought two."""
        reads = self._trace.reads
        for owner in (x for x in self._changed if x.parent):
            cls = type(reads.fetch(owner))
            for thing, path in reads.captured():
                if type(thing) is cls and path != owner:
                    reads.guard(owner, Test.NO_ALIAS, path)


def _is_equal(a: Any, b: Any) -> bool:
    return kind_of(type(a)) is Kind.CONSTANT and equals(a, b)
