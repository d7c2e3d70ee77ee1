"""A body's changes to the objects that it captures.

A procedure has Python make each one as it runs. A graph has no such step, so it takes only those
that a call need not repeat: filling a cache, setting a constant, keeping count of its traces, and
any change that the body undoes.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from opsmith import _core
from opsmith.errors import NeedsProcedure, TraceError, is_refusal, separate_refusals
from opsmith.frontend.capture import natives, outside, structures
from opsmith.frontend.capture.effects import Position
from opsmith.frontend.capture.guards import ABSENT, NEVER, Path, Step, Test, equals
from opsmith.frontend.capture.locks import Locks
from opsmith.frontend.capture.standins import Unavailable
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.capture.table import Kind, kind_of
from opsmith.frontend.frames import user_location
from opsmith.frontend.tracing.memory import graph_limit
from opsmith.frontend.tracing.trace import refusal
from opsmith.ir.graph import Location

WHOLE = object()  # as a key, all of a container, whose items may have moved
_EDITS = object()  # as a key, the calls that have changed a container so far
_LOANS = object()  # as a key, the changes to it that are still to be undone, innermost last
_UNKNOWN = object()  # what a place holds after a store that may or may not have run

Place = tuple[Path, Any]  # an object, and a key or a name in it


class _Store(NamedTuple):
    place: Place
    path: Path
    line: Location | None
    call: tuple[Any, ...]  # the function that makes it, and its arguments
    refusal: TraceError | None  # unless the body undoes it
    is_conditional: bool


@dataclass(eq=False)
class _Loan:
    """A procedure's changes to one object, under a loop or a branch. The code there may read them,
    if it undoes them before its paths meet others. If not, the object's state is unknown."""

    position: Position
    before: dict[Any, Any]  # the object's `contents`, by key
    paths: dict[Any, Path] = field(default_factory=dict)  # of the keys that have changed
    use: tuple[Location | None, Path] | None = None  # that needs them undone


def refuse_under_branch(trace: BodyTrace, what: str) -> None:
    """For a graph."""
    if trace.captures.policy.has_effects and not trace.recorder:
        raise refusal(f"a function that {what} {graph_limit()}")
    for condition in trace.path.taken:
        raise refusal(
            f"this {what} under the branch on the data at {condition.location}, but both sides of "
            "such a branch run, and only once. Return a value that says which way it went"
        )


class Stores:
    def __init__(self, trace: BodyTrace) -> None:
        self._trace = trace
        self.contents: dict[Place, Any] = {}  # of the places that were stored to
        self.twins: dict[Path, Any] = {}  # of the generators that the body has seeded
        self.settings: dict[Any, list[Any]] = {}  # of context variables
        self.locks = Locks(trace)
        self._changed: set[Path] = set()
        self._reads: Counter[Place] = Counter()  # but for the one in each `+=`
        self._guarded: set[Place] = set()  # that were read before any store
        self._pending: list[_Store] = []
        self._replayed: list[Path] = []
        # Containers whose changes the results depend on, so that the body must undo them.
        self._borrowed: dict[Path, Location | None] = {}
        self._copies: dict[int, tuple[Any, Any, list[Any]]] = {}  # with their first state and edits
        self._kept: dict[Place, Any] = {}  # the contents where a graph's last path returned
        self._lasting: list[_Store] = []  # and its changes
        self._left: set[Path] = set()  # changed, by any path
        self._scratch: dict[Place, _Store] = {}  # that hold a traced value for the body's own use

    @contextmanager
    def path(self) -> Iterator[None]:
        """Each path through a graph's body starts from the same state."""
        self._replayed = []
        try:
            yield
            self._settle()
        except Exception as error:
            if not is_refusal(error):  # the call fails, so only the branch's own changes count
                self._settle(only_conditional=True)
            raise
        finally:
            self.locks.release_all()
            if self._pending or self.settings:
                captures = self._trace.captures
                captures.has_changes, captures.is_portable = True, False
            for owner in self._changed:
                self._trace.reads.forget_copy(owner)
            self.contents, self.twins, self.settings, self._pending = {}, {}, {}, []

    def replay(self, path: Path) -> None:
        """Its last step has an effect, which each call's check of the guards then has too."""
        self._replayed.append(path)

    def read(self, owner: Path, key: Any, path: Path) -> Any:
        if self.has_moved(owner):
            return _core.Guards.fetch(Step.ITEM, self.opened(owner), key)
        self.note_read(owner, key)
        return (
            self.contents[owner, key]
            if (owner, key) in self.contents
            else self._trace.reads.see(path)
        )

    def note_read(self, owner: Path, key: Any = WHOLE) -> None:
        self._reads[owner, key] += 1
        for loan in self.contents.get((owner, _LOANS), ()):
            if key is WHOLE or not loan.paths.keys().isdisjoint((key, WHOLE)):
                if not loan.position.dominates(self._trace.effects.position()):
                    raise self._depends(user_location(), owner)
                loan.use = loan.use or (user_location(), owner)
        if self.contents.get((owner, key)) is _UNKNOWN:
            raise self._depends(user_location(), owner)
        if (owner, key) not in self.contents or key is WHOLE:
            self._guarded.add((owner, key))

    def is_changed(self, owner: Path) -> bool:
        return (owner, _EDITS) in self.contents

    def has_moved(self, owner: Path) -> bool:
        return (owner, WHOLE) in self.contents

    def opened(self, owner: Path, thing: Any = ABSENT) -> Any:
        """A copy of all of an object, with the body's changes so far."""
        self.note_read(owner)
        edits = self.contents.get((owner, _EDITS), ())
        if edits is _UNKNOWN or self.is_changed(owner.attribute("__dict__")):
            raise self._depends(user_location(), owner)
        if edits:
            self._borrowed.setdefault(owner, user_location())
        return self._edited(owner, edits, thing)

    def _edited(self, owner: Path, edits: tuple[Any, ...], thing: Any = ABSENT) -> Any:
        """The copy changes in place, so that its views and iterators follow."""
        reads = self._trace.reads
        copy = reads.opened(reads.see(owner) if thing is ABSENT else thing)
        if not edits and id(copy) not in self._copies:
            return copy
        if id(copy) not in self._copies:
            self._copies[id(copy)] = copy, structures.remade(copy), []
        done = self._copies[id(copy)][2]
        if len(done) > len(edits) or (done and done[-1] is not edits[len(done) - 1]):
            reads.forget_copy(owner)  # that code is being traced again
            return self._edited(owner, edits, thing)
        for edit in edits[len(done) :]:
            edit[0](copy, *edit[2:])
            done.append(edit)
        return copy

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
        is_known = not (trace.procedure and trace.effects.is_conditional())
        if loan := None if is_known else self._loan(owner):
            loan.paths[key], is_known = path, True
        if (key is WHOLE or (trace.procedure and trace.procedure.loops)) and next(others, None):
            if not is_known:
                raise self._depends(user_location(), path)
            if loan:
                loan.use = loan.use or (user_location(), path)
            else:
                self._borrowed.setdefault(owner, user_location())
        if trace.procedure:
            outside.effect(call[0], call[1:], {})
        else:
            trace.effects.touch(path, path.name)
            self._pending.append(self._deferred(place, path, call))
        self.contents[place] = value if is_known else _UNKNOWN
        self._changed.add(owner)
        edits = self.contents.get((owner, _EDITS), ())
        is_edit = natives.is_container(call[1]) and trace.reads.path_of(call[1]) == owner
        if not (is_known and is_edit) or edits is _UNKNOWN:
            self.contents[owner, _EDITS] = _UNKNOWN
        else:
            self.contents[owner, _EDITS] = edits = (*edits, call)
            if self._reads[owner, WHOLE]:
                self._edited(owner, edits, call[1])
        if loan and self._is_returned(owner, loan):
            self.contents[owner, _LOANS] = self.contents[owner, _LOANS][:-1]

    def _loan(self, owner: Path) -> _Loan | None:
        """For a change at this position. None if nothing here could undo it."""
        position, loans = self._trace.effects.position(), self.contents.get((owner, _LOANS), ())
        if loans and loans[-1].position == position:
            return loans[-1]  # type: ignore[no-any-return]
        while loans and loans[-1].position.barriers == position.barriers:  # a jump came between
            self._forfeit(owner, loans[-1])
            loans = loans[:-1]
        before = {key: x for (own, key), x in self.contents.items() if own == owner}
        if not position.barriers or before.get(WHOLE) is _UNKNOWN:
            return None
        self.contents[owner, _LOANS] = (*loans, loan := _Loan(position, before))
        position.barriers[-1].at_end.append(partial(self._forfeit, owner, loan))
        return loan

    def _is_returned(self, owner: Path, loan: _Loan) -> bool:
        """It reads nothing that the body has not, so a log or a counter gets no guard."""
        if WHOLE in loan.paths:
            is_seen = self._reads[owner, WHOLE] and self.contents[owner, _EDITS] is not _UNKNOWN
            return bool(is_seen) and self._is_restored(owner, len(loan.before.get(_EDITS, ())))
        for key, path in loan.paths.items():
            now = self.contents[owner, key]
            if not (key in loan.before or (owner, key) in self._guarded or now is ABSENT):
                return False
            old = loan.before[key] if key in loan.before else self._trace.reads.see(path)
            if not self._is_same(now, old):
                return False
        return True

    def _forfeit(self, owner: Path, loan: _Loan) -> None:
        if loan not in (loans := self.contents.get((owner, _LOANS), ())):
            return
        if loan.use:
            raise self._depends(*loan.use)
        self.contents[owner, _LOANS] = tuple(x for x in loans if x is not loan)
        self.contents |= {(owner, key): _UNKNOWN for key in (*loan.paths, _EDITS)}

    def _deferred(self, place: Place, path: Path, call: tuple[Any, ...]) -> _Store:
        trace, refused = self._trace, None
        try:
            with separate_refusals():
                call = tuple(natives.lasting(x, path) for x in call)
                refuse_under_branch(trace, f"changes `{path}`")
        except TraceError as error:
            refused = error
        return _Store(place, path, user_location(), call, refused, bool(trace.path.taken))

    def _is_same(self, a: Any, b: Any) -> bool:
        origin = self._trace.reads.origin
        return a is b or _is_equal(a, b) or bool(origin(a) and origin(a) == origin(b))

    def _is_restored(self, owner: Path, kept: int = 0) -> bool:
        """Whether it is as it was after its first edits, of which there were `kept`."""
        if not (edits := self.contents.get((owner, _EDITS))) or edits is _UNKNOWN:
            return not edits
        copy = self._edited(owner, edits, edits[0][1])
        first = structures.remade(self._copies[id(copy)][1])
        for function, _, *args in edits[:kept]:
            function(first, *args)
        if isinstance(copy, set):
            return bool(set.__eq__(copy, first))
        old, new = structures.parts(first), structures.parts(copy)
        return (
            structures.outline(first) == structures.outline(copy)
            and len(old) == len(new)
            and all(map(self._is_same, old, new))
        )

    def _settle(self, only_conditional: bool = False) -> None:
        """Where a path ends, forgets the changes that it has undone."""
        pending = [x for x in self._pending if x.is_conditional or not only_conditional]
        owners = {x.place[0] for x in pending} if only_conditional else self._borrowed
        for owner in (x for x in self._borrowed if x in owners and not self._is_restored(x)):
            raise self._depends(self._borrowed[owner], owner)
        pending = [x for x in pending if x.place[0] not in self._borrowed]
        last, dropped = {x.place: x for x in pending}, set()
        for store in (x for x in pending if x.refusal and x.place not in dropped):
            place, now = store.place, self.contents[store.place]
            assert store.refusal
            if place[1] is WHOLE:
                raise store.refusal
            if natives.is_traced(now) and self._reads[place] and place not in self._guarded:
                self._scratch[place] = last[place]
            elif not self._is_same(now, self._trace.reads.see(store.path)):
                raise store.refusal
            dropped.add(place)
        if only_conditional:
            return
        self._kept, self._lasting = self.contents, [x for x in pending if x.place not in dropped]
        self._left |= {x.place[0] for x in self._lasting}
        self.locks.refuse_held()
        for variable in filter(self.settings.get, self.settings):
            raise refusal(
                f"the body sets the context variable `{variable.name}`, and must reset it"
            )

    def _holds(self, place: Place, path: Path, value: Any) -> bool:
        now = self.contents[place] if place in self.contents else self._trace.reads.see(path)
        return now is value and kind_of(type(value)) is not Kind.CONSTANT

    def finish(self) -> set[Path]:
        """Makes a graph's changes. Gives the counters, on whose values nothing depends."""
        reads, counters = self._trace.reads, set()
        if self._trace.recorder:
            self._settle()
        for owner in self._left & self._borrowed.keys():
            raise self._depends(self._borrowed[owner], owner)
        for place, store in self._scratch.items():
            self._mark_unavailable(place, store)
        self._guard_aliases()
        for place, path, line, *_ in self._lasting:
            if place[1] is WHOLE:
                continue
            old, new = reads.fetch(path), self._kept[place]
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
        reads.captures.is_portable &= not (self._lasting or self._replayed or self.locks.were_taken)
        for store in self._lasting if reads.is_current else ():
            store.call[0](*store.call[1:])
        for path in self._replayed:
            reads.guard(path, Test.IS, reads.fetch(path))
        self._lasting, self._replayed, self._scratch = [], [], {}
        return counters

    def _mark_unavailable(self, place: Place, store: _Store) -> None:
        """No call can store the value, so each leaves a mark where an old one would mislead."""
        if self._guarded & {place, (place[0], WHOLE)}:
            raise store.refusal or self._depends(store.line, store.path)
        function, thing, key, _ = store.call
        owner = self._trace.reads.path_of(thing)
        assert owner
        self.replay(owner.apply(_put, function, key, Unavailable(f"{store.line}: `{store.path}`")))

    def _guard_aliases(self) -> None:
        """A later call may bring one object by two paths, where this one brought two."""
        reads = self._trace.reads
        for owner in (x for x in self._changed if x.parent):
            cls = type(reads.fetch(owner))
            for thing, path in reads.captured():
                if type(thing) is cls and path != owner:
                    reads.guard(owner, Test.NO_ALIAS, path)


def _put(function: Callable[..., Any], key: Any, value: Any, thing: Any) -> None:
    function(thing, key, value)


def _is_equal(a: Any, b: Any) -> bool:
    return kind_of(type(a)) is Kind.CONSTANT and equals(a, b)
