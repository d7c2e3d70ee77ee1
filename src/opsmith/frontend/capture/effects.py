"""Keeps a body from changing its own objects in code that is traced once, but may run any number
of times. Each object has a time of birth, and such code stands behind a barrier."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opsmith.errors import NeedsProcedure
from opsmith.frontend import frames
from opsmith.frontend.capture import structures
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.capture.table import Kind, kind_of
from opsmith.frontend.staging.lessons import Site, wanting
from opsmith.frontend.tracing.trace import Frozen, located, refusal
from opsmith.frontend.tracing.value import Value

_IMMUTABLE = frozenset((int, float, complex, bool, str, bytes, range, type(None), Value))
_BEFORE_ALL = -1


@dataclass(eq=False)
class Barrier:
    """A strict one refuses a change to an older object. Another only notes that there was one."""

    time: int
    is_strict: bool
    is_broken: bool = False
    at_end: list[Callable[[], None]] = field(default_factory=list)


class Position(NamedTuple):
    """Within a procedure's control flow. Code at one position runs all together, or not at all."""

    barriers: tuple[Barrier, ...]  # the strict ones
    jumps: tuple[tuple[Any, int], ...]  # each join that a path has jumped to, and how many have

    def dominates(self, other: "Position") -> bool:
        return all(own == theirs[: len(own)] for own, theirs in zip(self, other, strict=True))


def _owner(thing: Any) -> Any:
    while isinstance(thing, np.ndarray) and isinstance(thing.base, np.ndarray):
        thing = thing.base
    return thing


class Effects:
    def __init__(self, trace: BodyTrace) -> None:
        self._trace, self._clock = trace, itertools.count()
        self._births: dict[int, tuple[Any, int]] = {}
        self._barriers: list[Barrier] = []
        self._sealed: dict[int, Any] = {}
        self._spoiled: dict[int, Any] = {}  # iterators, each with the join after which it is
        self._unchanged: list[tuple[Any, Callable[[Any], Any], Any, str]] = []
        self._sites: dict[int, tuple[Any, Site]] = {}
        self.changes = 0

    def site_of(self, thing: Any) -> Site | None:
        """For a list, a dict or a set that a procedure could have made in memory instead."""
        return self._sites.get(id(thing), (None, None))[1]

    def made_at(self, site: Site, thing: Any) -> Any:
        self._sites[id(thing)] = thing, site
        return self.born(thing)

    def now(self) -> int:
        return next(self._clock)

    def is_local(self, thing: Any) -> bool:
        return id(thing) in self._births

    def born(self, thing: Any) -> Any:
        """Notes a result, and what it holds. An object that was never noted counts as old."""
        if (
            type(thing) in _IMMUTABLE
            or id(thing) in self._births
            or isinstance(thing, Value | Frozen)
        ):
            return thing
        if self._trace.reads.path_of(thing) or kind_of(type(thing)) in (Kind.CONSTANT, Kind.FIXED):
            return thing
        if type(thing) is not tuple:
            self._births.setdefault(id(own := _owner(thing)), (own, self.now()))
        if structures.is_collection(thing) and structures.outline(thing):
            for part in structures.parts(thing):
                self.born(part)
        return thing

    def seal(self, thing: Any) -> Any:
        """Python has a copy of it, or it is a copy of Python's, so a change would be lost."""
        if structures.outline(thing) and not self._trace.reads.path_of(thing):
            self._sealed[id(thing)] = thing
            for part in structures.parts(thing):
                if id(part) not in self._sealed:
                    self.seal(part)
        return thing

    def is_sealed(self, thing: Any) -> bool:
        return id(thing) in self._sealed

    def keep_unchanged(self, copy: Any, version: Callable[[Any], Any], name: str) -> None:
        """For a tensor that has no read-only flag."""
        self._unchanged.append((copy, version, version(copy), name))

    def refuse_changed_copies(self) -> None:
        for copy, version, first, name in self._unchanged:
            if version(copy) != first:
                raise refusal(f"this body writes to the captured `{name}`; use @ops.jit")

    @contextmanager
    def barrier(self, is_strict: bool) -> Iterator[Barrier]:
        self._barriers.append(barrier := Barrier(self.now(), is_strict))
        try:
            yield barrier
            for finish in barrier.at_end:
                finish()
        finally:
            self._barriers.pop()

    def _joins_since(self, birth: int) -> list[Any]:
        """Those that some path has jumped to since then, and so skips the code at hand."""
        joins = self._trace.recorder.joins if self._trace.recorder else ()
        return [join for join in joins if join.arrivals and join.since > birth]

    def is_conditional(self) -> bool:
        """In a procedure, whether the code at hand may run other than once."""
        return any(x.is_strict for x in self._barriers) or bool(self._joins_since(_BEFORE_ALL))

    def position(self) -> Position:
        jumps = ((join, len(join.arrivals)) for join in self._joins_since(_BEFORE_ALL))
        return Position(tuple(x for x in self._barriers if x.is_strict), tuple(jumps))

    def _birth(self, thing: Any) -> int:
        return self._births.get(id(_owner(thing)), (None, _BEFORE_ALL))[1]

    def touch(self, thing: Any, name: str | None = None) -> None:
        """Before a change to it."""
        if id(thing) in self._sealed:
            raise refusal("this object is shared with Python by copy, so it cannot be changed")
        self._cross(thing, name, bool(self._joins_since(self._birth(thing))))

    def advance(self, iterator: Any) -> None:
        """A loop that may `break` can go over one, but nothing can tell where that leaves it."""
        joins, spoiler = self._joins_since(self._birth(iterator)), self._spoiled.get(id(iterator))
        self._cross(iterator, None, spoiler is not None and spoiler not in joins)
        if joins:
            self._spoiled[id(iterator)] = joins[-1]

    def _cross(self, thing: Any, name: str | None, is_refused: bool) -> None:
        birth = self._birth(thing)
        crossed = [x for x in self._barriers if x.time > birth]
        if is_refused or any(x.is_strict for x in crossed):
            name = name or frames.name_of(thing)
            what = f"`{name}`" if name else f"this {type(thing).__name__}"
            problem = (
                f"{what} changes under a loop or a branch that only goes its way as the function "
                "runs. Use an array or a plain variable in its place"
            )
            raise wanting(self.site_of(thing), NeedsProcedure(located(problem)))
        self.changes += bool(crossed)
        for barrier in crossed:
            barrier.is_broken = True
