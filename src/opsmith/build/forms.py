"""Says how one trace of a built-in operator serves every rank, axis and integer.

A form's pattern has the dimensions of each tensor argument, and after `->` those of each result,
as the body sees them. native/library/forms.h views a caller's arrays so. With `=>`, the views do
all the work, and the program only copies.

    a letter    one dimension
    *  +        any number, as many in each tensor;  & is a * that broadcasts both ways
    @           those that the axis arguments name
    !           as many as @, but in a row
    ?           a 1 at each axis if `keepdim`, which the body does not see
    #           as many as a list of sizes has items

A number after a group is the most dimensions that it takes. Before it, `~` lets it broadcast, `^`
puts it at the first axis, and `'` gives it sizes of its own, as `@` always has.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any, NamedTuple

from opsmith.native_tables import enumeration

RANK = 8  # the most dimensions that are not of size 1

_HEADER = "forms.h"
_LENGTHS = {
    sign: enumeration("Length", _HEADER)[name]
    for sign, name in zip("*&+@!?#", "Free Free Other Axes Axes Kept Listed".split(), strict=True)
}
ELASTIC, STRETCHES, _AT_AXES, _SPLICED = enumeration("Flag", _HEADER).values()
AXIS, FIXED_AXIS, AXES, KEEP, INTEGERS, TENSOR = enumeration("Kind", _HEADER).values()
_RULES = enumeration("Rule", _HEADER)


class Rule(IntFlag):
    ALL_IF_NONE = _RULES["AllIfNone"]
    ALL_IF_EMPTY = _RULES["AllIfEmpty"]
    ADDS_AXIS = _RULES["AddsAxis"]
    TAKES_SCALARS = _RULES["TakesScalars"]
    SWAPS = _RULES["Swaps"]
    SPANS = _RULES["Spans"]
    UNITS_ONLY = _RULES["UnitsOnly"]
    SPLICES_FIRST = _RULES["SplicesFirst"]


class Group(NamedTuple):
    length: int
    slots: int
    flags: int
    symbol: int


class Role(NamedTuple):
    kind: int
    item: int = 0
    value: int = 0
    groups: tuple[Group, ...] = ()


@dataclass(frozen=True)
class Integers:
    """An int, or a list of them, that is passed when the library runs."""

    group: str = "n"  # a letter with a number is a list of that length
    fill: int = 1  # for the slots that the list leaves
    least: float = float("-inf")
    example: int | None = None


@dataclass(frozen=True)
class Floats:
    """A list that the body gets as a vector."""

    length: int


@dataclass(frozen=True)
class Axis:
    """Names axes. The body gets `seen`, or else the last dimensions."""

    seen: Any = ...
    kinds: tuple[str, ...] = ()  # of argument, if it is not for all that its type allows


@dataclass(frozen=True)
class Unused:
    """Any value will do. The body gets this one."""

    seen: Any


@dataclass(frozen=True, eq=False)
class Form:
    pattern: str
    rules: Rule
    # For an argument that its name and type do not settle: one of the above, a dtype, a value, or
    # a list of such, in which `...` is the usual. For tensors, a tuple says which items are there.
    arguments: Mapping[str, Any]
    example: int = 2  # of each size, for a body that must ask

    @property
    def sides(self) -> list[list[str]]:
        return [
            [text.strip() for text in side.split(",")] for side in re.split("[-=]>", self.pattern)
        ]


def form(pattern: str, rules: int = 0, example: int = 2, **arguments: Any) -> Form:
    return Form(pattern, Rule(rules), arguments, example)


@dataclass
class Reader:
    """Reads the patterns of one call, in the order in which they are applied."""

    slots: dict[str, int]
    symbols: dict[str, int] = field(default_factory=dict)
    used: int = 0

    def groups(self, pattern: str, is_list: bool = False) -> tuple[Group, ...]:
        tokens = re.findall(r"([~^']*)([a-z*&+@!?#])(\d*)", pattern)
        fixed = sum(sign.isalpha() or self.slots.get(sign) == 1 for _, sign, _ in tokens)
        return tuple(
            self._group(marks, sign, most, RANK - fixed, is_list) for marks, sign, most in tokens
        )

    def _group(self, marks: str, sign: str, most: str, free: int, is_list: bool) -> Group:
        name = {"&": "*", "!": "@"}.get(sign, sign)
        usual = 1 if sign.isalpha() else free if name in "*+" else RANK * (sign != "?")
        slots = int(most) if most else self.slots.get(name, usual)
        is_first = name not in self.symbols
        if is_first and not sign.isalpha():
            self.slots[name] = slots
        is_elastic = sign == "&" or (is_first and (name in "*+" or (is_list and name == "#")))
        flags = ELASTIC * is_elastic + STRETCHES * ("~" in marks or sign == "&")
        flags += _AT_AXES * (sign in "@?") + _SPLICED * ("^" in marks)
        symbol = self.symbols.setdefault(name, self.used)
        if is_first or name == "@" or "'" in marks:
            symbol, self.used = self.used, self.used + slots
        return Group(_LENGTHS.get(sign, 0), slots, flags, symbol)
