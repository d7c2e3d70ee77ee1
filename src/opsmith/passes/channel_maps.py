"""Scales and shifts for each channel, which fold into those that are there already.

An integer product's scale, its bias, a skip connection, a ReLU and the next product's step would
each take an instruction in the epilogue. Together they take one multiply-add for each tensor.
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import FLOAT32, UINT8
from opsmith.ir.graph import Node
from opsmith.ir.leaves import Captured
from opsmith.ir.primitives import ADD, FMA, MAXIMUM, MINIMUM, MULTIPLY, QUANTISE
from opsmith.ir.structural import Array, View
from opsmith.passes.pack import held_by, is_fixed


class Linear(NamedTuple):
    """The sum of each tensor times its factors, plus the offsets."""

    terms: list[tuple[Node, Array]]
    offsets: Array

    def node(self) -> Node:
        total = _constant(self.offsets) if self.offsets.any() else None
        for x, factors in reversed(self.terms):
            args = x, _constant(factors), *filter(None, [total])
            total = Node.of(FMA if total else MULTIPLY, args, FLOAT32, x.location)
        assert total
        return total


def _constant(values: Array) -> Node:
    """Even one number is read from memory, so that layers share their kernels."""
    values = np.asarray(values, np.float32).reshape(-1)
    own = values[0, ...].copy() if (values == values[0]).all() else values
    return Node.of(Captured(Constant(own)), (), FLOAT32)


def channel_values(node: Node) -> Array | None:
    """Of a finite constant that changes along the last dimension at most."""
    while (
        isinstance(node.op, View)
        and set(node.op.sources[:-1]) <= {None}
        and node.op.sources[-1:] == (len(node.args[0].shape) - 1,)
    ):
        node = node.args[0]
    if node.number is not None:
        values = np.array(node.number, float)
    elif is_fixed(node) and set(node.shape[:-1]) <= {1}:
        values = held_by(node)[2].astype(float).reshape(-1)
    else:
        return None
    return values if np.isfinite(values).all() else None


def linear(x: Node, factors: Array, offsets: Array, shared: Container[Node]) -> Linear:
    """`x * factors + offsets`. It looks into no `shared` operand, as that is stored anyway."""

    def inner(arg: Node, factors: Array, offsets: Array) -> Linear:
        if (values := channel_values(arg)) is not None:
            return Linear([], values * factors + offsets)
        is_whole = arg in shared or arg.shape != x.shape
        return (
            Linear([(arg, factors)], offsets) if is_whole else linear(arg, factors, offsets, shared)
        )

    scale = (
        channel_values(x.args[1])
        if x.op in (MULTIPLY, FMA)
        else np.ones(())
        if x.op is ADD
        else None
    )
    if scale is None or x.dtype is not FLOAT32:
        return Linear([(x, factors)], offsets)
    first = inner(x.args[0], factors * scale, offsets)
    second = (
        Linear([], first.offsets) if x.op is MULTIPLY else inner(x.args[-1], factors, first.offsets)
    )
    terms = first.terms + second.terms
    is_whole = any(own.shape == x.shape for own, _ in terms)
    return Linear(terms, second.offsets) if is_whole else Linear([(x, factors)], offsets)


def nearest_bytes(x: Node, factors: Array, offsets: Array, shared: Container[Node]) -> Node:
    """To `x * factors + offsets`, where the factors are positive. A clamp goes after that map, or
    is left to the bytes' own range."""

    def mapped(x: Node) -> Node:
        limit = x.args[1].number if x.op in (MINIMUM, MAXIMUM) and x.args[0] not in shared else None
        if limit is None or np.isnan(limit) or x.dtype is not FLOAT32:
            return linear(x, factors, offsets, shared).node()
        limits, inner = limit * factors + offsets, mapped(x.args[0])
        if (limits >= 254.5 if x.op is MINIMUM else limits <= 0.5).all():
            return inner
        return Node.of(x.op, (inner, _constant(limits)), FLOAT32, x.location)

    return Node.of(QUANTISE, (mapped(x),), UINT8, x.location)
