"""Upper bounds for sizes that depend on the data, in terms of those that do not."""

from collections.abc import Iterator, Mapping

from opsmith.ir import sizes
from opsmith.ir.sizes import Atom, Call, Dim, Size, Symbol

Limits = Mapping[Symbol, Dim | None]
_MOST_TRIES = 2000


def _ends(atom: Atom, is_upper: bool, limits: Limits) -> list[Dim]:
    """Sizes that it never exceeds, or that never exceed it."""
    match atom:
        case Symbol() if is_upper:
            return [] if (limit := limits[atom]) is None else [limit]
        case Call("max", a, b) if not is_upper:
            return [a, b]
        case Call("floordiv", a, int(b)) if is_upper and b > 0:
            return [] if (most := ceiling(a, limits)) is None else [sizes.floordiv(most, b)]
    return [int(atom.low)] if not is_upper and abs(atom.low) < 2**53 else []


def _larger(dim: Dim, atom: Atom, limits: Limits) -> Iterator[list[Dim]]:
    """Ways to be rid of one factor `atom`. In each, the greatest is not less than `dim`."""
    rest: Dim = 0
    factor: Dim = 0
    for atoms, count in sizes.terms(dim).items():
        if atom in atoms:
            at = atoms.index(atom)
            factor += count * sizes.product(x.size for x in atoms[:at] + atoms[at + 1 :])
        else:
            rest += Size({atoms: count}) if atoms else count
    low, high = sizes.bounds(factor)
    if low >= 0 and isinstance(atom, Call) and atom.op == "max":
        yield [rest + factor * atom.a, rest + factor * atom.b]
    elif low >= 0 or high <= 0:
        yield from ([rest + factor * end] for end in _ends(atom, low >= 0, limits))


def ceiling(dim: Dim, limits: Limits) -> Dim | None:
    """A size that has none of these symbols, and that `dim` never exceeds. None if none is found.
    Each symbol is at most its limit, if it has one."""
    tries = iter(range(_MOST_TRIES))

    def search(dim: Dim) -> Dim | None:
        atoms = [x for own in sizes.terms(dim) for x in own if not x.symbols.isdisjoint(limits)]
        if not atoms or next(tries, None) is None:
            return None if atoms else dim
        # A call is newer than its parts, so this takes the outermost first.
        for options in _larger(dim, max(atoms, key=lambda x: x.key), limits):
            found = [x for x in map(search, options) if x is not None]
            if len(found) == len(options):
                return sizes.maximum(found[0], found[-1])
        return None

    return search(dim)
