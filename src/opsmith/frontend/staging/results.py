"""Python's structures of traced values, as they pass from a procedure to Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from opsmith.errors import TraceError
from opsmith.frontend import python_calls
from opsmith.frontend.conversion import refuse_wide
from opsmith.frontend.staging.unions import Either
from opsmith.frontend.trace import current, located
from opsmith.frontend.value import Value, handed_over, lift
from opsmith.ir import dtypes
from opsmith.ir.graph import Node
from opsmith.ir.procedure import Part

_CONVERSIONS: dict[str, Callable[[Any], str]] = {"s": str, "r": repr, "a": ascii}
_DTYPES = {dtype.numpy: dtype.name for dtype in dtypes.ALL}


def with_leaves(thing: Any, change: Callable[[Any], Any]) -> Any:
    """The same tuples, lists, dicts and slices, of other things."""
    if type(thing) is dict:
        return {key: with_leaves(item, change) for key, item in thing.items()}
    if type(thing) is slice:
        return slice(*map(change, (thing.start, thing.stop, thing.step)))
    if isinstance(thing, tuple) or type(thing) is list:
        make = getattr(type(thing), "_make", type(thing))
        return make([with_leaves(item, change) for item in thing])
    return change(thing)


def leaves(thing: Any) -> list[Any]:
    found: list[Any] = []
    with_leaves(thing, found.append)
    return found


def kind_of(x: Any) -> str | None:
    """None for anything but an array or a number."""
    if not (type(x) is np.ndarray or isinstance(x, int | float | complex | np.generic)):
        return None
    array = np.asarray(x)
    dtype = _DTYPES.get(array.dtype)
    return dtype and f"{type(x).__name__}({dtype}, ndim={array.ndim})"


def as_result(x: Any) -> Any:
    """One that each call can have for itself."""
    x = python_calls.plain(x)
    if isinstance(x, Value | Number | np.generic | str | bytes | Enum | np.dtype | type | None):
        return x
    if type(x) is np.ndarray:
        return handed_over(lift(x))
    kind = type(getattr(x, "stands_for", x)).__name__
    raise TraceError(
        located(f"a result is of arrays, numbers, tuples, lists and dicts, not a {kind}")
    )


class Text(NamedTuple):
    """An f-string that `print` gets. A field is its value, its conversion and its format."""

    parts: tuple[str | tuple[Any, int, str], ...]

    def __str__(self) -> str:
        def field(value: Any, conversion: int, spec: str) -> str:
            return format(_CONVERSIONS[chr(conversion)](value) if conversion > 0 else value, spec)

        return "".join(x if isinstance(x, str) else field(*x) for x in self.parts)


@dataclass(frozen=True)
class _Hole:
    index: int
    is_pythons: bool


@dataclass(frozen=True)
class _Choice:
    is_first: _Hole
    first: _Hole
    second: _Hole


class Passed:
    def __init__(self, structure: Any) -> None:
        self.operands: list[Node | Part] = []
        self._holes: dict[int, _Hole] = {}
        self._seen: list[Value] = []
        self.structure = with_leaves(structure, self._hole)

    def _hole(self, x: Any) -> Any:
        if type(x) is Either:
            return _Choice(self._hole(Value(x.is_first)), *map(self._hole, x.options))
        if not isinstance(x, Value):
            return x
        self._seen.append(x)  # so that no other gets its id
        if id(x) not in self._holes:
            self._holes[id(x)] = _Hole(len(self.operands), x.weak)
            if x.weak and x.type.is_integer:
                refuse_wide(x)
            node, held = x.node, x if x.place or not x.ndim else handed_over(x)
            self.operands.append(current().staged().part(held.place) if held.place else node)
        return self._holes[id(x)]

    def rebuilt(self, operands: Sequence[Any]) -> Any:
        if type(self.structure) is _Hole:
            return _filled(operands, self.structure)
        return with_leaves(self.structure, partial(_filled, operands))


def _filled(operands: Sequence[Any], x: Any) -> Any:
    if type(x) is _Hole:
        return operands[x.index].item() if x.is_pythons else operands[x.index]
    if type(x) is _Choice:
        return _filled(operands, x.first if operands[x.is_first.index] else x.second)
    return x
