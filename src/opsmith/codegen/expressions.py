"""Spells nodes as C++ statements over vectors."""

import math
from collections.abc import Iterable

from opsmith.errors import ArgumentError
from opsmith.ir.dtypes import BFLOAT16, BOOL, FLOAT16, DType
from opsmith.ir.graph import Node
from opsmith.ir.native import Header
from opsmith.ir.primitives import PRIMITIVES

_ESCAPED = [
    chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
    for byte in range(256)
]


def string(text: str | bytes) -> str:
    """A C string literal."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    lines = (data[start : start + 2000] for start in range(0, len(data) or 1, 2000))
    return "\n".join('"' + "".join(map(_ESCAPED.__getitem__, line)) + '"' for line in lines)


def element_type(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.size}"


def storage_type(dtype: DType) -> str:
    if dtype.kind == "c":
        return f"Complex<{element_type(dtype.real)}>"
    return {BOOL: "Bool", FLOAT16: "Half", BFLOAT16: "BFloat"}.get(dtype) or element_type(dtype)


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        if math.isfinite(number):
            return repr(float(number))  # the shortest text that reads back exactly
        return ("-" if math.copysign(1, number) < 0 else "") + (
            "kNan" if number != number else "kInf"
        )
    if dtype is BOOL:
        return str(-int(number))
    return (
        f"{number}" if abs(number) < 2**31 else f"{element_type(dtype)}({int(number) % 2**64}ull)"
    )


def lacking_loop(node: Node, tensors: str) -> ArgumentError:
    return ArgumentError(f"no inner loop of {node.attr.name} serves {tensors} of {node.dtype}")


def widest(nodes: Iterable[Node]) -> int:
    """The bytes in the widest lane, which sets how many lanes every value has."""
    return max((node.dtype.real.compute.size for node in nodes), default=1)


def cost(nodes: Iterable[Node]) -> int:
    """Vector instructions, roughly. Double precision takes longer polynomials."""
    costs = ((PRIMITIVES[node.op].cost, node.dtype.size) for node in nodes if node.op in PRIMITIVES)
    return sum(cost * 3 // 2 if cost > 10 and size == 8 else cost for cost, size in costs)


def headers(nodes: Iterable[Node]) -> set[str | Header]:
    needs: set[str | Header] = {"arithmetic.h"}
    for node in (node for node in nodes if node.op in PRIMITIVES):
        needs |= {
            PRIMITIVES[node.op].header or "arithmetic.h",
            *([node.attr.on_cpu[0]] if node.op == "native" else []),
        }
    return needs


class Scope:
    """Names for values whose vectors all have `lanes` lanes. Bools are masks of `width` bytes."""

    def __init__(self, prefix: str, lanes: str, width: int, outer: "Scope | None" = None) -> None:
        self.prefix, self.lanes, self.width = prefix, lanes, width
        self.names: dict[Node, str] = dict(outer.names) if outer else {}

    def inner(self, prefix: str) -> "Scope":
        return Scope(prefix, self.lanes, self.width, self)

    def type(self, dtype: DType) -> str:
        if dtype.kind == "c":
            return f"Complex<{self.type(dtype.real)}>"
        element = f"i{8 * self.width}" if dtype is BOOL else element_type(dtype.compute)
        return f"Vec<{element}, {self.lanes}>"

    def __getitem__(self, node: Node) -> str:
        if node.op == "const":
            return f"splat<{self.type(node.dtype)}>({literal(node.attr, node.dtype)})"
        return self.names[node]

    def define(self, node: Node, expression: str | None = None) -> str:
        expression = expression or self._expression(node)
        self.names[node] = name = f"{self.prefix}{len(self.names)}"
        return f"const auto {name} = {expression};"

    def memory(self, dtype: DType) -> str:
        return f"Memory<{storage_type(dtype)}, {self.type(dtype)}>"

    def load(self, node: Node, address: str, count: str) -> str:
        return self.define(node, f"{self.memory(node.dtype)}::load({address}, {count})")

    def store(self, node: Node, address: str, count: str) -> str:
        return f"{self.memory(node.dtype)}::store({address}, {self[node]}, {count});"

    def call(self, node: Node, count: str) -> str:
        """A user's C++ body."""
        args = ", ".join(self[arg] for arg in node.args)
        header, function, vectorised = node.attr.on_cpu
        name = f"::OPSMITH_JOIN(opsmith, {header.suffix})::{function}"
        if vectorised:
            body = "OPS_BOOL_VECTORS" if node.dtype is BOOL else "OPS_BODY"
            return self.define(node, f"on_vectors({body}({name}), {args})")
        body = "OPS_BOOL_SCALARS" if node.dtype is BOOL else "OPS_BODY"
        lanes = count if count.endswith("count") else self.lanes
        return self.define(node, f"on_scalars({body}({name}), {lanes}, {args})")

    def _limited(self, node: Node) -> str | None:
        """Against most constants, NaN and signed zeros need no care of their own."""
        x, limit = sorted(node.args, key=lambda arg: arg.op == "const")
        if node.dtype.kind != "f" or limit.op != "const" or math.isnan(limit.attr):
            return None
        if limit.attr == 0 and (math.copysign(1, limit.attr) > 0) == (node.op == "maximum"):
            return f"positive_part({self[x]})" if node.op == "maximum" else None
        return f"{'at_least' if node.op == 'maximum' else 'at_most'}({self[x]}, {self[limit]})"

    def _expression(self, node: Node) -> str:
        args = ", ".join(self[arg] for arg in node.args)
        if node.op == "cast" and node.dtype.is_half:
            return f"round_to({storage_type(node.dtype)}{{}}, {args})"
        if node.op in ("minimum", "maximum") and (limited := self._limited(node)):
            return limited
        if node.op in ("cast", "convert"):
            return f"convert<{self.type(node.dtype)}>({args})"
        if node.dtype is BOOL and node.args[-1].dtype is not BOOL:
            return f"lanes_as<{self.type(BOOL)}>({node.op}({args}))"
        if PRIMITIVES[node.op].header is None:
            return f"OPS_LIBM({PRIMITIVES[node.op].libm}, {args})"
        return f"{node.op}({args})"
