"""Loop versioning: a fast copy of a loop for the trips that pass some tests, beside its plain form.

The fast copy has no borders (borders.py) and no checks that can be made before it (bounds.py). Its
costly terms (fission.py) or its inner loops (outer_lanes.py) run ahead in vectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opsmith.backends.cpp import braced
from opsmith.backends.cpu.borders import Interior, interior_of
from opsmith.backends.cpu.bounds import SteadyIndices, is_simple
from opsmith.backends.cpu.fission import Fission
from opsmith.backends.cpu.outer_lanes import OuterLanes
from opsmith.backends.cpu.variables import Variables
from opsmith.ir.procedure import Index, Loop, walk
from opsmith.passes.computes import Aliases, Computation, Compute


@dataclass
class FastVersion:
    interior: Interior
    steady: SteadyIndices
    ahead: Fission | OuterLanes

    @classmethod
    def of(
        cls,
        plain: Loop[Computation],
        outer: Sequence[Loop[Computation]],
        is_outer: bool,
        aliases: Aliases,
    ) -> "FastVersion | None":
        """None for an outer loop whose inner ones cannot run ahead."""
        if is_simple(plain):
            interior = interior_of(plain, outer)
        elif is_outer:
            return None
        else:
            interior = Interior(plain, [], [], [])
        steady = SteadyIndices(interior.loop)
        if not is_outer:
            return cls(interior, steady, Fission(interior.loop, steady, aliases))
        lanes = OuterLanes(interior.loop, steady, aliases)
        if lanes.body is None:
            return None
        rest = interior._replace(loop=plain.around(lanes.body), facts=interior.facts + lanes.facts)
        return cls(rest, steady, lanes)

    @property
    def _is_split(self) -> bool:
        return bool(self.interior.firsts or self.interior.stops or self.ahead.may_fail)

    @property
    def differs(self) -> bool:
        return bool(self._is_split or self.steady.settled or self.ahead.terms)

    def _trips(self, own: Variables, start: str, stop: str, trip: list[str]) -> list[str]:
        if self.ahead.terms:
            return self.ahead.around(own, start, stop, trip)
        items, settled = list(walk(self.interior.loop.body)), self.steady.settled
        # One that looks its indices up is not vectorised.
        looks_up = any(isinstance(x, Index) and x not in settled for x in items)
        is_small = len(items) < 20 and {Loop, Compute}.isdisjoint(map(type, items))
        return ["#pragma GCC unroll 4"] * (looks_up and is_small) + self._for(
            own, start, stop, trip
        )

    def _for(self, own: Variables, start: str, stop: str, trip: list[str]) -> list[str]:
        assert self.interior.loop.counter
        i = own.name(self.interior.loop.counter)
        return braced(f"for ({i} = {start}; {i} < {stop}; {i}++)", trip)

    def lines(
        self, own: Variables, start: str, stop: str, plain: list[str], fast: list[str]
    ) -> list[str]:
        """Given a trip of each version."""
        _, firsts, stops, facts = self.interior
        low, high = (f"{start}_inside", f"{stop}_inside") if self._is_split else (start, stop)
        trips = self._trips(own, low, high, fast)
        if not self.differs:
            return trips
        tests = self.steady.tests(own, low, high, facts, self.ahead.fewest_trips)
        if not self._is_split:
            otherwise = self._for(own, start, stop, plain)
            return [*tests, *braced("if (is_inside)", trips), *braced("else", otherwise)]
        narrowed = own.statement(
            lambda: [
                *(f"{low} = larger({low}, {own.size(x)});" for x in firsts),
                *(f"{high} = larger({low}, smaller({high}, {own.size(x)}));" for x in stops),
            ]
        )
        # The one plain copy serves the trips before the interior, and then those after it.
        first = f"i64 begin = {start}, end = is_inside ? {low} : {stop}"
        turn = [*self._for(own, "begin", "end", plain), f"if (end == {stop}) break;", *trips]
        return [
            f"i64 {low} = {start}, {high} = {stop};",
            *narrowed,
            *tests,
            *braced(f"for ({first};; begin = {high}, end = {stop})", turn),
        ]
