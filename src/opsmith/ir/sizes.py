"""Symbolic integers: sizes, strides and addresses. Equal polynomials compare equal."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import Any

_serials = itertools.count()
_LONGEST_TEXT = 120
_MOST_TERMS = 12  # a longer size becomes one shared atom, or its products would multiply out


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
    def key(self) -> tuple[int, int]:
        return 0, self.serial

    @property
    def symbols(self) -> frozenset["Symbol"]:
        return frozenset((self,))

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False)
class Call:
    """What no polynomial can say: `max` or `floordiv`. Equal calls are one object, which keeps
    what is known of it, so work on a size follows its distinct parts and not its written length."""

    op: str
    a: "Dim"
    b: "Dim"

    def __post_init__(self) -> None:
        self.key = 1, next(_serials)
        self.symbols = symbols(self.a) | symbols(self.b)
        (low, high), (other_low, other_high) = bounds(self.a), bounds(self.b)
        if self.op == "max":
            self.low, self.high = max(low, other_low), max(high, other_high)
        else:
            least = low // other_high if 0 < other_low <= other_high < math.inf > low > 0 else 0
            self.low, self.high = min(low, least), max(high, 0) / max(other_low, 1)

    @property
    def size(self) -> "Size":
        return Size({(self,): 1})

    @cached_property
    def _text(self) -> str:
        text = f"max({self.a}, {self.b})" if self.op == "max" else f"(({self.a}) // {self.b})"
        return text if len(text) <= _LONGEST_TEXT else f"{self.op}(...)"

    def __repr__(self) -> str:
        return self._text


Atom = Symbol | Call
Monomial = tuple[Atom, ...]


class Size:
    """A polynomial that is not a constant. Arithmetic gives a plain int wherever it can."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: [atom.key for atom in term[0]]))
        self._hash = hash(tuple(self.terms.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)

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
        return _collect([*self.terms.items(), *terms(other).items()]) if other else self

    def __mul__(self, other: "Dim") -> "Dim":
        if isinstance(other, int):
            if other in (0, 1):
                return other and self
            return Size({atoms: factor * other for atoms, factor in self.terms.items()})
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
Shape = tuple[Dim, ...]


def terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Size) else {(): dim} if dim else {}


_calls: weakref.WeakValueDictionary[tuple[str, Dim, Dim], Call] = weakref.WeakValueDictionary()
_sharing = threading.Lock()


def _call(op: str, a: Dim, b: Dim) -> Size:
    with _sharing:
        if (call := _calls.get((op, a, b))) is None:
            call = _calls[op, a, b] = Call(op, a, b)
    return call.size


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
            ends = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def at_most(dim: Dim, depth: int = 3) -> float:
    """A closer bound, from the ends of calls: neither `max(n - 1, 0)` nor `n // 2` is above n."""
    high = bounds(dim)[1]
    for atoms, factor in list(terms(dim).items())[::-1] if depth else ():
        match atoms:
            case (Call("max", a, b),):
                rest = dim - Size({atoms: factor})
                ends = [at_most(rest + factor * end, depth - 1) for end in (a, b)]
                return min(high, max(ends) if factor > 0 else min(ends))
            case (Call("floordiv", a, int(scale)),) if scale > 0:
                end = a if factor > 0 else a - scale + 1
                most = at_most((dim - Size({atoms: factor})) * scale + factor * end, depth - 1)
                return min(high, most // scale) if abs(most) < 2**53 else high
    return high


def _positive_part_by_kinks(dim: Dim) -> Dim | None:
    """A sum of one size n and of ramps `max(n - k, 0)` has a positive part of the same form. So
    slicing and joining again and again never nests. None for any other expression."""
    ramps: dict[int, int] = {}  # the change of slope at each k
    bases, slope = set[Atom](), 0
    for atoms, factor in terms(dim).items():
        match atoms:
            case (Call("max", a, 0),) if base := lone_atom(a - terms(a).get((), 0)):
                ramps[-terms(a).get((), 0)] = factor
                bases.add(base)
            case (base,):
                slope += factor
                bases.add(base)
            case (_, _, *_):
                return None
    n, *others = bases
    if others or not ramps or not math.isfinite(n.low):
        return None

    def at(x: int) -> int:
        return terms(dim).get((), 0) + slope * x + sum(f * max(x - k, 0) for k, f in ramps.items())

    low = int(n.low)
    kinks = {low, *ramps}
    for k in list(kinks):
        if rise := at(k + 1) - at(k):
            kinks.update(range((zero := k - at(k) // rise) - 1, zero + 2))
    result: Dim = max(at(low), 0)
    before = 0
    for k in sorted(k for k in kinks if low <= k < n.high):
        if (after := max(at(k + 1), 0) - max(at(k), 0)) != before:
            result += (after - before) * (n.size - k if k == low else largest(n.size - k, 0))
        before = after
    return result


@lru_cache(maxsize=4096)
def positive_part(dim: Dim) -> Dim:
    """max(dim, 0), in a form that makes the sizes of `x[1:]` and `x[:-1]` equal."""
    if len(terms(dim)) > _MOST_TERMS:
        return largest(dim, 0)
    if at_most(-dim) <= 0:
        return dim
    if at_most(dim) <= 0:
        return 0
    if (exact := _positive_part_by_kinks(dim)) is not None:
        return exact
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
    return a if a == b else _call("max", a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    return a - positive_part(a - b)


def least(dims: Iterable[Dim]) -> Dim:
    return reduce(minimum, dims)


def maximum(a: Dim, b: Dim) -> Dim:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else b + positive_part(a - b)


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
    match lone_atom(a), b:
        case Call("floordiv", inner, int(first)), int(second) if first > 0 < second:
            return floordiv(inner, first * second)
    return _call("floordiv", a, b)


def calls(dim: Dim) -> list[Call]:
    """Each after those that it is made of."""
    found: set[Call] = set()
    pending = [dim]
    while pending:
        for atom in itertools.chain.from_iterable(terms(pending.pop())):
            if isinstance(atom, Call) and atom not in found:
                found.add(atom)
                pending += atom.a, atom.b
    return sorted(found, key=lambda call: call.key)


def evaluate(dim: Dim, symbol: Callable[[Symbol], Any], larger: Any, divided: Any) -> Any:
    """Its value in any kind of number, given `max` and `floordiv` for that kind."""
    known: dict[Atom, Any] = {}

    def value(dim: Dim) -> Any:
        return sum(
            factor * math.prod(symbol(x) if isinstance(x, Symbol) else known[x] for x in atoms)
            for atoms, factor in terms(dim).items()
        )

    for call in calls(dim):
        known[call] = (larger if call.op == "max" else divided)(value(call.a), value(call.b))
    return value(dim)


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, int) or values.keys().isdisjoint(symbols(dim)):
        return dim
    result: Dim = evaluate(dim, lambda s: values[s] if s in values else s.size, maximum, floordiv)
    return result


def symbols(dim: Dim) -> frozenset[Symbol]:
    return frozenset().union(*(atom.symbols for atoms in terms(dim) for atom in atoms))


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
