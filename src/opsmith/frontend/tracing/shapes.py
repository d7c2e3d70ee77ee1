"""What a trace knows about its symbolic sizes, and what it asks of them.

A declared size stands for every value, so the body must hold for all of them. An undeclared one
has the value of the call being traced to go by: where the body needs more than that it be some
size, the trace assumes what holds now, and is only used again for calls where that still holds.
A question that must be answered now, such as which axes to squeeze, is treated so for both kinds.
No answer is ever "unknown".
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opsmith.errors import TraceError
from opsmith.ir import sizes
from opsmith.ir.graph import Requirement
from opsmith.ir.sizes import Call, Dim, Shape, Symbol


@dataclass
class Shapes:
    examples: Mapping[Symbol, Dim] = field(default_factory=dict)
    undeclared: frozenset[Symbol] = frozenset()
    solved: dict[Symbol, Dim] = field(default_factory=dict)  # undeclared sizes, in terms of others
    guards: dict[Dim, None] = field(default_factory=dict)  # assumed to be zero
    requirements: dict[Dim, Requirement] = field(default_factory=dict)
    apart: bool = True  # whether it is an error to need two declared sizes to be the same

    def resolve(self, dim: Dim) -> Dim:
        return sizes.substitute(dim, self.solved) if self.solved else dim

    def example(self, dim: Dim) -> int | None:
        """Its value in this call, if the trace may rely on that."""
        dim = self.resolve(dim)
        if isinstance(dim, int) or self.undeclared.isdisjoint(sizes.symbols(dim)):
            return dim if isinstance(dim, int) else None
        value = sizes.substitute(dim, self.examples)
        return value if isinstance(value, int) else None

    def now(self, dim: Dim) -> int:
        """Its value in this call. Whoever acts on that must add a guard."""
        value = sizes.substitute(self.resolve(dim), self.examples)
        if not isinstance(value, int):
            raise TraceError(f"{dim} may be any size, and there is no call to go by")
        return value

    def pinned(self, dim: Dim) -> int:
        """Its value in this call. The trace then serves only calls where it has that value."""
        if dim != (value := self.now(dim)):
            self.guards[dim - value] = None
        return value

    def pin_all(self) -> None:
        for symbol in self.examples:
            self.pinned(symbol.size)

    def describe(self, shape: Shape) -> str:
        dims = (dim if (value := self.example(dim)) is None else value for dim in shape)
        return f"({', '.join(map(str, dims))}{',' * (len(shape) == 1)})"

    def assume_equal(self, a: Dim, b: Dim) -> None:
        a, b = self.resolve(a), self.resolve(b)
        match sizes.lone_atom(a), sizes.lone_atom(b):
            # `x[1:-1]` and `y[1:-1]`. With one symbol for both lengths, their kernels can fuse.
            case Call("max", x, 0), Call("max", y, 0) if self.example(a):
                offset = sizes.terms(x).get((), 0)
                a, b = x - offset, y - offset
        for side, other in ((b, a), (a, b)):
            symbol = sizes.lone_atom(side)
            if symbol in self.undeclared and symbol not in sizes.symbols(other):
                self.solved = {
                    s: sizes.substitute(d, {symbol: other}) for s, d in self.solved.items()
                }
                self.solved[symbol] = other
                return
        if a != b:
            self.guards[a - b] = None

    def positive_part(self, dim: Dim) -> Dim:
        return sizes.positive_part(dim)

    def is_same(self, a: Dim, b: Dim) -> bool:
        """For sizes that an operation has already matched, unless one of them is 1."""
        return a == b or self.example(a) != 1 or self.example(b) == 1

    def is_declared(self, dim: Dim) -> bool:
        """Whether the body must hold for every value of it."""
        return self.example(dim) is None

    def is_negative(self, dim: Dim) -> bool:
        low, high = sizes.bounds(dim)
        if low >= 0 or high < 0:
            return high < 0
        negative = self.now(dim) < 0
        if (guard := sizes.positive_part(dim + 1 if negative else -dim)) != 0:
            self.guards[guard] = None
        return negative

    def holds(self, dim: Dim) -> bool:
        """Whether a shortcut may take it to be zero. The long way must be right for any value."""
        if self.example(dim) == 0:
            self.assume_equal(dim, 0)
        return self.example(dim) == 0

    def is_zero(self, dim: Dim) -> bool:
        return not self.is_negative(dim) and self.is_negative(dim - 1)

    def require(self, violation: Dim, kind: type[Exception], message: str) -> bool:
        """Makes a call fail unless `violation` is zero. Returns False if it never is."""
        low, high = sizes.bounds(violation)
        if low > 0 or high < 0:
            return False
        if violation != 0:
            self.requirements.setdefault(violation, Requirement(violation, kind, message))
        return True

    def match(self, a: Dim, b: Dim, kind: type[Exception], message: str) -> bool:
        """Makes two sizes equal. Returns False if they cannot be."""
        a, b = self.resolve(a), self.resolve(b)
        if (difference := self.example(a - b)) is not None:
            if difference == 0:
                self.assume_equal(a, b)
            return difference == 0
        # Sizes that were declared apart are not the same. Derived ones, such as halves, may be.
        declared = all(isinstance(d, int) or isinstance(sizes.lone_atom(d), Symbol) for d in (a, b))
        return not (declared and self.apart) and self.require(a - b, kind, message)

    def stretches(self, dim: Dim, other: Dim, kind: type[Exception], message: str) -> bool:
        """Whether `dim` is 1, and so broadcasts against `other`."""
        dim, other = self.resolve(dim), self.resolve(other)
        if dim == 1 or dim == other:
            return dim == 1
        if self.example(dim) == 1 and sizes.substitute(other, self.examples) != 1:
            self.assume_equal(dim, 1)
            return True
        # `x[:1]` has one row, unless x has none.
        probe = sizes.substitute(dim, {s: int(min(s.high, 10**6)) for s in sizes.symbols(dim)})
        return (
            probe == 1
            and self.example(dim) is None
            and self.require((1 - dim) * other, kind, message)
        )
