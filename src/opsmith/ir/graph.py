"""The Graph: one immutable node type, and the walks that every pass shares."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opsmith.ir.dtypes import DType
from opsmith.ir.sizes import Dim

Shape = tuple[Dim, ...]


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """One operation: a primitive, whose operands broadcast, or one of these, with its `attr`.

    input    its position                const    a number
    array    a `Constant`                size     a symbolic size, as an int64
    view     for each dimension, the operand's that it is, or None if it is new or broadcast
    slice    (starts, steps)             reshape  nothing
    concat   the axis                    take     the axis; its operands are a source and indices
    reduce   (primitive, axes), which are kept with size 1; "first" finds the first true position
    native   a `NativeCall`; it is in the table of primitives, but has no reference
    scan     (primitive, axes)           matmul   nothing; its operands have its batch dimensions
    attention  (scale, causal, the result's dimension for the queries). Its operands are queries,
             keys, values and perhaps a mask, which all have its batch dimensions
    """

    op: str
    args: tuple["Node", ...]
    dtype: DType
    shape: Shape = ()
    attr: Any = None
    location: Location | None = None

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def with_args(self, args: tuple["Node", ...]) -> "Node":
        if args == self.args:
            return self
        return Node(self.op, args, self.dtype, self.shape, self.attr, self.location)


@dataclass(eq=False, repr=False)
class Override:
    """A gradient that is not what the primitives would give. It is in the `attr` of the "identity"
    nodes of its results. `rule` takes their cotangents, and returns one or None for each input."""

    inputs: Sequence[Node]
    rule: Callable[..., Sequence[Any]]
    elementwise: bool
    results: list[Node] = field(default_factory=list)

    def __repr__(self) -> str:
        return "override"


@dataclass(frozen=True)
class Check:
    """An error to raise if `failed` is true for any element."""

    failed: Node
    kind: type[Exception]
    message: str


@dataclass(frozen=True)
class Requirement:
    """An error to raise, before anything runs, unless `violation` is zero."""

    violation: Dim
    kind: type[Exception]
    message: str


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    checks: tuple[Check, ...] = ()
    reached: frozenset[str] = frozenset()  # the operators whose bodies were traced into it

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*(check.failed for check in self.checks), *self.outputs)

    def nodes(self) -> list[Node]:
        return ordered(self.roots)

    def rewrite(self, rule: Callable[[Node, tuple[Node, ...]], Node]) -> "Graph":
        """Replaces each node by `rule(node, its rewritten arguments)`, operands first."""
        new: dict[Node, Node] = {}
        for node in self.nodes():
            new[node] = rule(node, tuple(new[arg] for arg in node.args))
        checks = tuple(replace(check, failed=new[check.failed]) for check in self.checks)
        return Graph(self.inputs, tuple(new[node] for node in self.outputs), checks)

    def __str__(self) -> str:
        names: dict[Node, str] = {}
        lines = []
        for node in ordered((*self.inputs, *self.roots)):
            names[node] = f"%{len(names)}"
            operands = [names[arg] for arg in node.args]
            operands += [] if node.attr is None else [repr(node.attr)]
            shape = str(list(node.shape)) if node.shape else ""
            line = f"{names[node]}: {node.dtype}{shape} = {node.op}({', '.join(operands)})"
            lines.append(f"{line:<56} # {node.location}" if node.location else line)
        lines += [f"fail if {names[check.failed]}: {check.message}" for check in self.checks]
        return "\n".join([*lines, "return " + ", ".join(names[node] for node in self.outputs)])


def broadcast_sources(shape: Shape, rank: int) -> tuple[int | None, ...]:
    """The `attr` of a view that broadcasts `shape`."""
    return (*[None] * (rank - len(shape)), *(None if n == 1 else d for d, n in enumerate(shape)))


def ordered(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that `roots` need, operands first. The walk stops where `enter` is false."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enter is None or enter(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order
