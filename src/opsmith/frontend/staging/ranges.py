"""Sizes that change while a procedure runs, such as a loop's counter.

What must hold of one is proved from its range, by a guard on the call's own sizes. Where that
fails, a statement checks it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from opsmith.errors import NeedsProcedure, eager
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.shapes import Shapes
from opsmith.frontend.tracing.trace import located
from opsmith.ir import sizes
from opsmith.ir.sizes import Call, Dim, Symbol

LARGEST = 2**48  # no memory holds more elements
_MOST_STEPS = 8  # of one proof


@dataclass
class RunningShapes(Shapes):
    ends: dict[Symbol, Dim] = field(default_factory=dict)  # each is from 0 up to this, inclusive

    def up_to(self, name: str, end: Dim) -> Symbol:
        symbol = Symbol(name, 0, max(min(sizes.bounds(end)[1], LARGEST), 1))
        self.ends[symbol] = end
        return symbol

    def is_running(self, dim: Dim) -> bool:
        return not sizes.symbols(dim) <= self.examples.keys()

    def never_positive(self, dim: Dim) -> bool:
        limits = self._limits(dim, _MOST_STEPS)
        for limit in limits or ():
            self.is_negative(limit - 1)
        return limits is not None

    def _limits(self, dim: Dim, steps: int) -> list[Dim] | None:
        """Sizes of this call that are not positive, and so show that `dim` never is."""
        if sizes.bounds(dim)[1] <= 0:
            return []
        if not self.is_running(dim):
            return [dim] if self.now(dim) <= 0 else None
        for larger in self._larger(dim) if steps else ():
            found = [self._limits(part, steps - 1) for part in larger]
            if None not in found:
                return [limit for limits in found for limit in limits or ()]
        return None

    def _larger(self, dim: Dim) -> Iterator[list[Dim]]:
        """Ways to be rid of its innermost part. In each, the greatest is not less than `dim`."""
        atoms = {atom for atoms in sizes.terms(dim) for atom in atoms if self.is_running(atom.size)}
        atom = max(atoms, key=lambda x: (max(s.serial for s in x.symbols), x.key))
        rest: Dim = 0
        factor: Dim = 0
        for own, count in sizes.terms(dim).items():
            if own.count(atom) > 1:
                return
            term = sizes.product(x.size for x in own if x is not atom) * count
            rest, factor = (rest, factor + term) if atom in own else (rest + term, factor)
        low, high = sizes.bounds(factor)
        if low < 0 < high:
            return
        match atom:
            case Symbol() if atom in self.ends:
                yield [rest + factor * self.ends[atom] if high > 0 else rest]
            case Symbol(low=0) if high <= 0:
                yield [rest]
            case Call("max", a, b):
                both = [rest + factor * a, rest + factor * b]
                yield from [both] if high > 0 else ([end] for end in both)
            case Call("floordiv", a, int(scale)) if scale > 0:
                yield [rest * scale + factor * (a if high > 0 else a - scale + 1) - (scale - 1)]

    def positive_part(self, dim: Dim) -> Dim:
        if self.is_running(dim) and self.never_positive(-dim):
            return dim
        return 0 if self.is_running(dim) and self.never_positive(dim) else sizes.positive_part(dim)

    def now(self, dim: Dim) -> int:
        if self.is_running(dim):
            raise NeedsProcedure(located("this needs a size that does not change as the body runs"))
        return super().now(dim)

    def is_negative(self, dim: Dim) -> bool:
        if self.is_running(dim) and (self.never_positive(dim + 1) or self.never_positive(-dim)):
            return self.never_positive(dim + 1)
        return super().is_negative(dim)

    def require(self, violation: Dim, kind: type[Exception], message: str) -> bool:
        if not self.is_running(violation):
            return self.is_zero(violation)
        low, high = sizes.bounds(violation)
        if low > 0 or high < 0:
            return False
        if not (self.never_positive(violation) and self.never_positive(-violation)):
            current().staged().fail(violation, eager(kind, message))
        return True

    def match(self, a: Dim, b: Dim, kind: type[Exception], message: str) -> bool:
        if not self.is_running(a - b):
            return super().match(a, b, kind, message)
        return self.require(a - b, kind, f"{message}. A size that varies here is not broadcast")

    def stretches(self, dim: Dim, other: Dim, kind: type[Exception], message: str) -> bool:
        if not self.is_running(dim):
            return super().stretches(dim, other, kind, message)
        return dim != other and self.never_positive(dim - 1) and self.never_positive(1 - dim)
