"""Symbolic integers: sizes, strides and addresses. Equal polynomials compare equal."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Symbol:
    name: str
    low: float = -math.inf
    high: float = math.inf
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def size(self) -> "Size":
        return Size({(self,): 1})

    @property
    def key(self) -> tuple[object, ...]:
        return 0, self.serial

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call:
    """What no polynomial can say: `max` or `floordiv`."""

    op: str
    a: "Dim"
    b: "Dim"

    @cached_property
    def key(self) -> tuple[object, ...]:
        return 1, self.op, _key(self.a), _key(self.b)

    def __repr__(self) -> str:
        return f"max({self.a}, {self.b})" if self.op == "max" else f"(({self.a}) // {self.b})"


Atom = Symbol | Call
Monomial = tuple[Atom, ...]


class Size:
    """A polynomial that is not a constant. Arithmetic gives a plain int wherever it can."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: [atom.key for atom in term[0]]))
        self._hash = hash(tuple(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._hash == other._hash and self.terms == other.terms

    def __repr__(self) -> str:
        def term(atoms: Monomial, factor: int) -> str:
            sign, size = " - " if factor < 0 else " + ", abs(factor)
            return sign + "*".join(map(str, [size] * (size != 1 or not atoms) + list(atoms)))

        text = "".join(term(*item) for item in reversed(self.terms.items()))
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def __add__(self, other: "Dim") -> "Dim":
        return _collect([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: "Dim") -> "Dim":
        pairs = itertools.product(self.terms.items(), terms(other).items())
        return _collect(
            (tuple(sorted(a + b, key=lambda atom: atom.key)), f * g) for (a, f), (b, g) in pairs
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other


Dim = int | Size


def terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Size) else {(): dim} if dim else {}


def _key(dim: Dim) -> list[object]:
    return [([atom.key for atom in atoms], factor) for atoms, factor in terms(dim).items()]


def _collect(items: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for atoms, factor in items:
        sums[atoms] = sums.get(atoms, 0) + factor
    sums = {atoms: factor for atoms, factor in sums.items() if factor}
    return Size(sums) if any(sums) else sums.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def lone_atom(dim: Dim) -> Atom | None:
    match list(terms(dim).items()):
        case [((atom,), 1)]:
            return atom
    return None


def bounds(dim: Dim) -> tuple[float, float]:
    low = high = 0.0
    for atoms, factor in terms(dim).items():
        ends: list[float] = [factor]
        for atom in atoms:
            ends = [a * b if a and b else 0 for a in ends for b in _atom_bounds(atom)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    (low, high), (other_low, other_high) = bounds(atom.a), bounds(atom.b)
    if atom.op == "max":
        return max(low, other_low), max(high, other_high)
    return min(low, 0), max(high, 0) / max(other_low, 1)


def _bounds_by_cases(dim: Dim) -> tuple[float, float]:
    """Closer ones, from trying each side of one `max`: `max(n - 1, 0) - n` is not positive."""
    low, high = bounds(dim)
    for atoms, factor in terms(dim).items():
        match atoms:
            case (Call("max", a, b),):
                rest = dim - Size({atoms: factor})
                lows, highs = zip(bounds(rest + factor * a), bounds(rest + factor * b), strict=True)
                return max(low, min(lows)), min(high, max(highs))
    return low, high


def positive_part(dim: Dim) -> Dim:
    """max(dim, 0), in a form that makes the sizes of `x[1:]` and `x[:-1]` equal."""
    low, high = _bounds_by_cases(dim)
    if low >= 0 or high <= 0:
        return dim if low >= 0 else 0
    offset = terms(dim).get((), 0)
    inner = lone_atom(dim - offset)
    if isinstance(inner, Call) and inner.op == "max" and inner.b == 0:
        return positive_part(inner.a + offset)
    if list(terms(dim).values())[-1] < 0:
        return dim + positive_part(-dim)
    return largest(dim, 0)


def largest(a: Dim, b: Dim) -> Dim:
    """max(a, b), with no attempt at a canonical form."""
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return a if a == b else Size({(Call("max", a, b),): 1})


def minimum(a: Dim, b: Dim) -> Dim:
    return a - positive_part(a - b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b + positive_part(a - b)


def magnitude(dim: Dim) -> Dim:
    return largest(dim, -dim)


def floordiv(a: Dim, b: Dim) -> Dim:
    """For b > 0. Any other divisor gives 0 when the program runs."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b > 0 else 0
    if len(terms(b)) == 1:
        ((divisors, count),) = terms(b).items()
        quotient = []
        for atoms, factor in terms(a).items():
            rest = list(atoms)
            for atom in divisors:
                if atom in rest:
                    rest.remove(atom)
            if factor % count or len(rest) + len(divisors) != len(atoms):
                break
            quotient.append((tuple(rest), factor // count))
        else:
            return _collect(quotient)
    return Size({(Call("floordiv", a, b),): 1})


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    def value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.size)
        a, b = substitute(atom.a, values), substitute(atom.b, values)
        return maximum(a, b) if atom.op == "max" else floordiv(a, b)

    if isinstance(dim, int):
        return dim
    return sum(factor * product(map(value, atoms)) for atoms, factor in dim.terms.items())


def symbols(dim: Dim) -> Iterator[Symbol]:
    for atom in itertools.chain.from_iterable(terms(dim)):
        if isinstance(atom, Symbol):
            yield atom
        else:
            yield from itertools.chain(symbols(atom.a), symbols(atom.b))


def bind(declared: Iterable[Dim], actual: Iterable[Dim]) -> dict[Symbol, Dim]:
    """The value of each symbol that stands alone in `declared`, from where it first does."""
    values: dict[Symbol, Dim] = {}
    for dim, value in zip(declared, actual, strict=True):
        if isinstance(symbol := lone_atom(dim), Symbol):
            values.setdefault(symbol, value)
    return values


@dataclass(frozen=True)
class Example:
    """Stands for a tensor where only its shape and dtype matter."""

    shape: tuple[int, ...]
    dtype: object

    @property
    def ndim(self) -> int:
        return len(self.shape)
