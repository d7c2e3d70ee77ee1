"""A number whose type depends on the path that a procedure took, where no one type would do.

`v = image[i]; if v > 128: v = 255` leaves a uint8 or a Python int, and `v + 10` wraps only for the
first. Python's operators are traced for both. Anything else sees the type that they promote to.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opsmith.errors import NeedsProcedure
from opsmith.frontend.branches import explore, merge
from opsmith.frontend.conversion import convert
from opsmith.frontend.functions import traced
from opsmith.frontend.trace import current, located
from opsmith.frontend.value import Value, constant, lift
from opsmith.ir.dtypes import BOOL, INT64, DType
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


def options_of(x: Any) -> Sequence[Value]:
    return x.options if type(x) is Either else [lift(x)]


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
    return Value(x.node, x.weak) if type(x) is Either else lift(x)


@traced()
def chosen(condition: Node, yes: Any, no: Any) -> Any:
    if isinstance(yes, tuple):
        return tuple(chosen(condition, *pair) for pair in zip(yes, no, strict=True))
    if lift(yes).ndim or lift(no).ndim or len(kinds := kinds_of((yes, no))) < 2:
        return merge(condition, yes, no)
    (first, ours), (second, theirs) = split(yes, kinds), split(no, kinds)
    options = [merge(condition, (a + b)[0], (a + b)[-1]) for a, b in zip(ours, theirs, strict=True)]
    return Either(merge(condition, Value(first), Value(second)).node, options)


@traced()
def for_each_type(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    def picked(x: Any) -> Any:
        return x.options[not current().decide(x.is_first)] if type(x) is Either else x

    return explore(lambda: function(*map(picked, operands)), chosen)
