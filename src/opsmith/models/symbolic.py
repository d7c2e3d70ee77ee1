"""Follows a model's arithmetic on shapes, which it does in small tensors, as symbolic sizes."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any, cast

import numpy as np

from opsmith.frontend.tracing.size_calls import LOGIC, TESTS
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from opsmith.ir.graph import Node, ordered
from opsmith.ir.leaves import SizeValue
from opsmith.ir.primitives import CAST, CONVERT, Primitive
from opsmith.ir.regions import symbols_of
from opsmith.ir.sizes import Dim, Size
from opsmith.ir.structural import Array, Concat, Rearrangement, Reduce, Structural
from opsmith.models.folding import Folder

_MOST_ELEMENTS = 64
_DTYPES = BOOL, INT32, INT64, FLOAT32, FLOAT64  # a float holds any size that a model divides
ENDLESS = 2**62  # exporters write the end of a slice as the largest integer


@dataclass(frozen=True)
class Unknown:
    """An element of a node, which is only known when the model runs."""

    node: Node
    position: tuple[int, ...]


@dataclass(frozen=True)
class _Quotient:
    """A float that is about to be rounded."""

    size: Dim
    divisor: int


def is_size(x: Any) -> bool:
    return isinstance(x, int | Size)


def _bounded(pick: Callable[[Dim, Dim], Dim], end: int) -> Callable[[Dim, Dim], Dim]:
    def rule(a: Dim, b: Dim) -> Dim:
        others = [x for x in (a, b) if not (isinstance(x, int) and x * end >= ENDLESS)]
        return others[0] if len(others) == 1 else pick(a, b)

    return rule


def _dividing(rule: Callable[[Dim, Dim], Any]) -> Callable[[Dim, Dim], Any]:
    return lambda a, b: rule(a, b) if sizes.bounds(b)[0] > 0 else None


def _remainder(a: Dim, b: Dim) -> Dim:
    return a - b * sizes.floordiv(a, b)


def _quotient(a: Dim, b: Dim) -> Any:
    if (whole := sizes.floordiv(a, b)) * b == a:
        return whole
    return _Quotient(a, b) if isinstance(b, int) else None


_RULES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "abs": lambda a: sizes.maximum(a, -a),
    "where": LOGIC["where"],
    "minimum": _bounded(sizes.minimum, 1),
    "maximum": _bounded(sizes.maximum, -1),
    "floor_divide": _dividing(sizes.floordiv),
    "remainder": _dividing(_remainder),
    "fmod": _dividing(lambda a, b: _remainder(a, b) if sizes.bounds(a)[0] >= 0 else None),
    "divide": _dividing(_quotient),
}


def _rounded(name: str, x: _Quotient) -> Dim | None:
    if name == "floor" or (name == "trunc" and sizes.bounds(x.size)[0] >= 0):
        return sizes.floordiv(x.size, x.divisor)
    return sizes.floordiv(x.size + x.divisor - 1, x.divisor) if name == "ceil" else None


def _applied(node: Node, *args: Any) -> Any:
    """One element of a primitive's result, or None if it is no size."""
    name, first = node.op.name, args[0]
    if node.op in (CAST, CONVERT):
        if isinstance(first, _Quotient):
            return _rounded("trunc", first) if node.dtype.is_integer else first
        is_kept = not isinstance(first, int) or abs(first) < 2**24 or node.dtype is INT64
        return first if is_size(first) and is_kept else None
    if name == "where" and isinstance(first, int):
        return args[2 - first]
    if isinstance(first, _Quotient) and len(args) == 1:
        return _rounded(name, first)
    if name == "multiply" and {*map(type, args)} == {Size, float}:
        size, factor = args if isinstance(first, Size) else args[::-1]
        # Only a short binary fraction gives an exact product.
        if math.isfinite(factor) and (own := Fraction(factor)).denominator <= 1024:
            return _quotient(size * own.numerator, own.denominator)
    if not all(map(is_size, args)):
        return None
    if name in TESTS:
        return TESTS[name](args[1] - first)
    if name in ("floor", "ceil", "trunc", "rint"):
        return first
    rule = (LOGIC if node.dtype is BOOL else _RULES).get(name)
    return rule(*args) if rule else None


def _element(x: Any) -> Any:
    is_whole = not isinstance(x, float) or (x.is_integer() and abs(x) < 2**24)
    return int(x) if is_whole else x


def _marked(elements: Array, node: Node, unknown: type) -> Array:
    for position in np.ndindex(elements.shape):
        if isinstance(elements[position], unknown):
            elements[position] = Unknown(node, position)
    return elements


def is_small(node: Node) -> bool:
    is_fixed = all(isinstance(n, int) for n in node.shape)
    return is_fixed and node.dtype in _DTYPES and math.prod(node.shape) <= _MOST_ELEMENTS  # type: ignore[operator]


class SymbolicSizes:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._known = folder, dict[Node, Array]()

    def _follows(self, node: Node) -> bool:
        if node in self._known or self._folder.is_constant(node) or symbols_of(node):
            return False
        is_simple = isinstance(node.op, Primitive | Rearrangement | Concat | Reduce)
        return is_simple and all(map(is_small, node.args))

    def _evaluated(self, node: Node) -> Any:
        if self._folder.is_constant(node):
            return np.frompyfunc(_element, 1, 1)(self._folder.array(node).astype(object))
        if isinstance(op := node.op, SizeValue):
            return op.dim
        if not self._follows(node):
            return None
        args = [self._known[x] for x in node.args]
        if isinstance(op, Reduce):
            rule = _RULES.get(op.combine.name)
            is_whole = rule and not (op.finds_first or node.squeezed_rank) and args[0].size
            return (
                reduce(rule, args[0].flat)
                if rule and is_whole and all(map(is_size, args[0].flat))
                else None
            )
        if isinstance(op, Structural):
            return op.reference(lambda n: n, *args)
        return np.frompyfunc(lambda *own: _applied(node, *own), len(args), 1)(*args)

    def elements(self, root: Node) -> Array:
        """For a node that `is_small`. Each is a size, a float or `Unknown`."""
        for node in (x for x in ordered([root], self._follows) if x not in self._known):
            found: Array = np.empty(cast(Any, node.shape), object)
            found[...] = self._evaluated(node)
            self._known[node] = _marked(found, node, type(None))
        return _marked(self._known[root].copy(), root, _Quotient)
