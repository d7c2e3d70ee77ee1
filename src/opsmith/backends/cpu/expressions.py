"""Spells nodes as C++ statements over vectors."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from opsmith.backends.cpp import element_type, literal, storage_type
from opsmith.backends.headers import Need, table_name
from opsmith.ir.dtypes import BFLOAT16, BOOL, FLOAT32, DType
from opsmith.ir.graph import Node
from opsmith.ir.iteration import Lookup
from opsmith.ir.leaves import Const, Input
from opsmith.ir.native import NativeCall
from opsmith.ir.primitives import CAST, CONVERT, MAXIMUM, MINIMUM, MULTIPLY, SHORTEN, Elementwise
from opsmith.ir.regions import with_regions

_EXACT = {"where", "negative", "abs", "minimum", "maximum", "floor", "ceil", "trunc", "convert"}


def widest(nodes: Iterable[Node]) -> int:
    """The bytes in the widest lane, which sets how many lanes every value has."""
    return max((node.dtype.real.compute.size for node in with_regions(nodes)), default=1)


def cost(nodes: Iterable[Node]) -> int:
    """Vector instructions, roughly. Double precision takes longer polynomials."""
    own = {getattr(x.op, "trip", x): x for x in nodes}.values()  # a loop counts once
    costs = ((x.op.cost, x.dtype.size) for x in own if isinstance(x.op, Elementwise))
    return sum(cost * 3 // 2 if cost > 10 and size == 8 else cost for cost, size in costs)


def headers(nodes: Iterable[Node]) -> set[Need]:
    ops = [node.op for node in with_regions(nodes)]
    own = {op.header for op in ops if isinstance(op, Elementwise) and op.header}
    users = {op.on_cpu[0] for op in ops if isinstance(op, NativeCall) and op.on_cpu}
    return {"arithmetic.h", *own, *users, *(op.table for op in ops if isinstance(op, Lookup))}


def _holds(node: Node, half: DType, depth: int = 6) -> bool:
    """Whether its float32 lanes hold values of a half type, which then need no rounding."""
    if node.number is not None:
        with np.errstate(over="ignore"):
            return node.dtype.kind == "f" and float(half.numpy.type(node.number)) == node.number
    if isinstance(node.op, Input) or node.op in (CAST, SHORTEN):
        return node.dtype is half
    operands = (x for x in node.args if x.dtype is not BOOL)
    is_exact = node.op.name in _EXACT and node.dtype.compute is FLOAT32
    return bool(depth and is_exact and all(_holds(x, half, depth - 1) for x in operands))


def _low_word(node: Node) -> Node | None:
    """What it is the low 32 bits of, as in hashes and random generators."""
    if node.number is not None:
        return node if 0 <= node.number < 2**32 else None
    is_masked = node.op.name == "bitwise_and" and node.args[1].number == 2**32 - 1
    return node.args[0] if is_masked else None


class Scope:
    """Names for values whose vectors all have `lanes` lanes. Bools are masks of `width` bytes."""

    def __init__(self, prefix: str, lanes: str, width: int, outer: "Scope | None" = None) -> None:
        self.prefix, self.lanes, self.width = prefix, lanes, width
        self.names: dict[Node, str] = dict(outer.names) if outer else {}
        self.loops: dict[Any, list[str]] = dict(outer.loops) if outer else {}  # each one's state

    def inner(self, prefix: str) -> "Scope":
        return Scope(prefix, self.lanes, self.width, self)

    def type(self, dtype: DType) -> str:
        if dtype.kind == "c":
            return f"Complex<{self.type(dtype.real)}>"
        element = f"i{8 * self.width}" if dtype is BOOL else element_type(dtype.compute)
        return f"Vec<{element}, {self.lanes}>"

    def __getitem__(self, node: Node) -> str:
        if isinstance(node.op, Const):
            return f"splat<{self.type(node.dtype)}>({literal(node.op.value, node.dtype)})"
        return self.names[node]

    def define(self, node: Node, expression: str | None = None) -> str:
        expression = expression or self.expression(node)
        self.names[node] = name = f"{self.prefix}{len(self.names)}"
        return f"const auto {name} = {expression};"

    def memory(self, dtype: DType) -> str:
        return f"Memory<{storage_type(dtype)}, {self.type(dtype)}>"

    def load(self, node: Node, address: str, count: str) -> str:
        return self.define(node, f"{self.memory(node.dtype)}::load({address}, {count})")

    def store(self, node: Node, address: str, count: str) -> str:
        is_exact = node.dtype is BFLOAT16 and _holds(node, BFLOAT16)
        store = "store_exact" if is_exact else f"{self.memory(node.dtype)}::store"
        return f"{store}({address}, {self[node]}, {count});"

    def call(self, node: Node, op: NativeCall, count: str) -> str:
        """A user's C++ body."""
        args = ", ".join(self[arg] for arg in node.args)
        assert op.on_cpu
        header, function, vectorised = op.on_cpu
        name = f"::OPSMITH_JOIN(opsmith, {header.suffix})::{function}"
        if vectorised:
            body = "OPS_BOOL_VECTORS" if node.dtype is BOOL else "OPS_BODY"
            return self.define(node, f"on_vectors({body}({name}), {args})")
        body = "OPS_BOOL_SCALARS" if node.dtype is BOOL else "OPS_BODY"
        lanes = count if count.endswith("count") else self.lanes
        return self.define(node, f"on_scalars({body}({name}), {lanes}, {args})")

    def _clamped(self, node: Node) -> str | None:
        """A minimum or maximum with most constants needs no fix-up for NaN or signed zeros."""
        x, limit = sorted(node.args, key=lambda arg: isinstance(arg.op, Const))
        if node.dtype.kind != "f" or limit.number is None or math.isnan(limit.number):
            return None
        if limit.number == 0 and (math.copysign(1, limit.number) > 0) == (node.op is MAXIMUM):
            return f"positive_part({self[x]})" if node.op is MAXIMUM else None
        return f"{'at_least' if node.op is MAXIMUM else 'at_most'}({self[x]}, {self[limit]})"

    def expression(self, node: Node) -> str:
        args = ", ".join(self[arg] for arg in node.args)
        if isinstance(node.op, Lookup):
            return (
                f"{self.memory(node.dtype)}::load({table_name(node.op.table)}, at_indices({args}))"
            )
        if node.op is CAST and node.dtype.is_half:
            is_rounded = node.args[0].dtype.compute is FLOAT32 and _holds(node.args[0], node.dtype)
            return args if is_rounded else f"round_to({storage_type(node.dtype)}{{}}, {args})"
        if node.op in (MINIMUM, MAXIMUM) and (clamped := self._clamped(node)):
            return clamped
        is_long = node.dtype.is_integer and node.dtype.size == 8
        if node.op.name == MULTIPLY.name and is_long:
            a, b = map(_low_word, node.args)
            # A mask that an outer loop hoisted has left its operand behind.
            if a and b and all(x.number is not None or x in self.names for x in (a, b)):
                return f"multiply_words({self[a]}, {self[b]})"
        if node.op in (CAST, CONVERT):
            return f"convert<{self.type(node.dtype)}>({args})"
        if node.dtype is BOOL and node.args[-1].dtype is not BOOL:
            return f"lanes_as<{self.type(BOOL)}>({node.op.name}({args}))"
        if isinstance(node.op, Elementwise) and node.op.header is None:
            return f"OPS_LIBM({node.op.libm}, {args})"
        return f"{node.op.name}({args})"
