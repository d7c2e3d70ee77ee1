"""A number whose type depends on the path that a procedure took, where no one type would do.

`v = image[i]; if v > 128: v = 255` leaves a uint8 or a Python int, and `v + 10` wraps only for the
first. Python's operators are traced for both. Anything else sees the type that they promote to.

`total = 0.0` is Python's until a trip adds one of NumPy's numbers to it. One variable serves for
both wherever they compute the same, which keeps the test of its type out of most loops.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from opsmith.errors import NeedsProcedure
from opsmith.frontend.staging.branches import explore, merge
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.spelling import operated
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, constant, lift
from opsmith.ir.dtypes import BOOL, FLOAT64, INT64, DType
from opsmith.ir.graph import Node

Kind = tuple[DType, bool]  # the bool says that it is Python's
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


class Either(Value):
    __slots__ = ("is_first", "options")
    has_two_types = True

    def __init__(self, is_first: Node, options: Sequence[Value]) -> None:
        common = current().promotion.common(options)
        super().__init__(convert(constant(False, BOOL), common), all(x.weak for x in options))
        self.is_first, self.options = is_first, options

    @property
    def node(self) -> Node:
        def promoted(x: Value) -> Value:
            return Value(convert(x, self.type))

        return for_each_type(promoted, [self]).node  # type: ignore[no-any-return]


class Absorbed(Either):
    """Python's number or NumPy's. The second option has its value in either case."""

    __slots__ = ()

    def __init__(self, is_pythons: Node, pythons: Value, numpys: Value) -> None:
        is_twin = pythons.type is numpys.type and pythons.last_node.number is None
        super().__init__(
            is_pythons, (Value(numpys.last_node, True) if is_twin else pythons, numpys)
        )
        self.last_node = numpys.last_node

    @property
    def node(self) -> Node:
        return self.options[1].node


def pythons_part(x: Any) -> tuple[Node, Value | None]:
    """Whether it is Python's, and what it is then."""
    if type(x) is Absorbed:
        return x.is_first, x.options[0]
    return constant(lift(x).weak, BOOL).node, _one(x) if lift(x).weak else None


def are_absorbed(values: Sequence[Any], kinds: Sequence[Kind]) -> bool:
    """Python's integers that vary would need checks in every operation, and so are not."""
    own = [x for value in values for x in options_of(value) if x.weak]
    if len(kinds) != 1 or kinds[0][1] or not own or any(x.type is BOOL for x in own):
        return False
    return kinds[0][0].kind in "fc" or (
        own[0].node.number is not None and len({x.node.number for x in own}) == 1
    )


def options_of(x: Any) -> Sequence[Value]:
    return x.options if isinstance(x, Either) else [lift(x)]


def _absorbs(kind: Kind, x: Value) -> bool:
    """Whether it computes the same, but for rounding, as a number of another kind."""
    dtype, weak = kind
    if kind == (x.type, x.weak) or not x.weak or _RANKS[x.type.kind] > _RANKS[dtype.kind]:
        return False
    if x.type.is_integer and dtype.kind in "fc":  # as `total = 0` is, before a sum of floats
        return x.node.number is not None and abs(x.node.number) <= 2**24
    return not weak if x.type is dtype else dtype.kind in "fc" or dtype is INT64 or x.type is BOOL


def kinds_of(values: Iterable[Any]) -> list[Kind]:
    """Those that must be told apart, in an order that does not depend on the values'."""
    if current().dialect:
        return []
    options = [x for value in values for x in options_of(value)]
    kinds = {(x.type, x.weak) for x in options}
    kept = {(x.type, x.weak) for x in options if not any(_absorbs(kind, x) for kind in kinds)}
    if len(kept) > 2:
        names = ", ".join(sorted(dtype.name for dtype, _ in kept))
        raise NeedsProcedure(located(f"a number here may be any of {names}; cast it to one dtype"))
    return sorted(kept, key=lambda kind: (kind[0].name, kind[1]))


def split(x: Any, kinds: Sequence[Kind]) -> tuple[Node, list[list[Value]]]:
    """Whether it is of the first kind, and what it has of each."""
    found: list[list[Value]] = [[], []]
    places = []
    for option in options_of(x):
        own = option.type, option.weak
        places.append(kinds.index(own) if own in kinds else int(not _absorbs(kinds[0], option)))
        found[places[-1]].append(option)
    if len(set(places)) == 1:
        return constant(places[0] == 0, BOOL).node, [[_one(x)] * bool(own) for own in found]
    return x.is_first if places[0] == 0 else (~Value(x.is_first)).node, found


def _one(x: Any) -> Value:
    return Value(x.node, x.weak) if isinstance(x, Either) else lift(x)


@traced()
def chosen(condition: Node, yes: Any, no: Any) -> Any:
    if isinstance(yes, tuple):
        return tuple(chosen(condition, *pair) for pair in zip(yes, no, strict=True))
    kinds = [] if lift(yes).ndim or lift(no).ndim else kinds_of((yes, no))
    if are_absorbed((yes, no), kinds):
        flags, parts = zip(*map(pythons_part, (yes, no)), strict=True)
        own = [x for x in parts if x is not None]
        is_pythons = merge(condition, Value(flags[0]), Value(flags[1])).node
        return Absorbed(
            is_pythons, merge(condition, own[0], own[-1]), merge(condition, _one(yes), _one(no))
        )
    if len(kinds) < 2:
        return merge(condition, yes, no)
    (first, ours), (second, theirs) = split(yes, kinds), split(no, kinds)
    options = [merge(condition, (a + b)[0], (a + b)[-1]) for a, b in zip(ours, theirs, strict=True)]
    return Either(merge(condition, Value(first), Value(second)).node, options)


@traced()
def for_each_type(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    def picked(x: Any) -> Any:
        return x.options[not current().decide(x.is_first)] if isinstance(x, Either) else x

    return explore(lambda: function(*map(picked, operands)), chosen)


def _is_same_beside(x: Absorbed, other: Value) -> bool:
    common = current().promotion.common
    (pythons, numpys), wanted = x.options, common([x.options[1], other])
    is_exact = wanted is numpys.type or numpys.type.size == 8 or pythons.last_node.number == 0
    return (
        not (other.weak or other.has_two_types) and common([pythons, other]) is wanted and is_exact
    )


@traced()
def operated_on_either(name: str, operands: Sequence[Any]) -> Any:
    values = list(map(lift, operands))
    own = [x for x in values if type(x) is Absorbed]
    plain = [x.options[1] if type(x) is Absorbed else x for x in values]
    if len(own) == 1 and any(_is_same_beside(own[0], x) for x in values):
        return operated(name, *plain)
    found = for_each_type(partial(operated, name), operands)
    # Python's type may change the errors and the result's type, and yet not its value.
    is_alike = all(
        x.options[1].type in (FLOAT64, INT64)
        or (name == "multiply" and x.options[0].last_node.number == 0)
        for x in own
    )
    others = [x for x in values if type(x) is not Absorbed]
    if not is_alike or not all(x.weak and not x.has_two_types for x in others):
        return found
    if type(found) is Absorbed and (result := operated(name, *plain)).type is found.type:
        return Absorbed(found.is_first, found.options[0], result)
    return operated(name, *plain) if isinstance(found, Value) and found.type is BOOL else found
