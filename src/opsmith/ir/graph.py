"""The Graph: one immutable node type, and the walks that every pass shares."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opsmith.ir.dtypes import DType
from opsmith.ir.leaves import Const
from opsmith.ir.operation import Op
from opsmith.ir.primitives import Elementwise
from opsmith.ir.sizes import Dim, Shape


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    op: Op
    args: tuple["Node", ...]
    dtype: DType
    shape: Shape = ()
    location: Location | None = None

    @classmethod
    def of(
        cls, op: Op, args: tuple["Node", ...], dtype: DType, location: Location | None = None
    ) -> "Node":
        """With the shape that its operation's rule gives."""
        return cls(op, args, dtype, op.result_shape(*(arg.shape for arg in args)), location)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.dtype}{list(self.shape)}>"

    @property
    def number(self) -> Any:
        """Its value if it is a constant, and else None."""
        return self.op.value if isinstance(self.op, Const) else None

    @property
    def squeezed_rank(self) -> int:
        """How many of its dimensions are not 1."""
        return sum(dim != 1 for dim in self.shape)

    def with_args(self, args: tuple["Node", ...]) -> "Node":
        if args == self.args:
            return self
        return Node(self.op, args, self.dtype, self.shape, self.location)


@dataclass(eq=False, repr=False)
class Override:
    """A gradient that is not what the primitives would give. `rule` takes the cotangents of the
    results, and returns one or None for each input."""

    inputs: Sequence[Node]
    rule: Callable[..., Sequence[Any]]
    elementwise: bool
    results: list[Node] = field(default_factory=list)

    def __repr__(self) -> str:
        return "override"


@dataclass(frozen=True)
class Marker(Elementwise):
    """Passes its operand on, as one result of an override."""

    override: Override
    index: int = 0

    name = "identity"
    arity = 1
    cost = 0


@dataclass(frozen=True)
class Check:
    """An error to raise if `failed` is true for any element."""

    failed: Node
    kind: type[Exception]
    message: str


@dataclass(frozen=True)
class Requirement:
    """An error to raise unless `violation` is zero. It is tested once its symbols have values."""

    violation: Dim
    kind: type[Exception]
    message: str


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    checks: tuple[Check, ...] = ()
    reached: frozenset[str] = frozenset()  # the operators whose bodies were traced into it
    bindings: tuple[Node, ...] = ()  # of the sizes that depend on the data, in the order they run
    requirements: tuple[Requirement, ...] = ()  # those that cannot be tested before anything runs

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*self.bindings, *(check.failed for check in self.checks), *self.outputs)

    def nodes(self) -> list[Node]:
        return ordered(self.roots)

    def rewrite(self, rule: Callable[[Node, tuple[Node, ...]], Node]) -> "Graph":
        """Replaces each node by `rule(node, its rewritten arguments)`, operands first."""
        new: dict[Node, Node] = {}
        for node in self.nodes():
            new[node] = rule(node, tuple(new[arg] for arg in node.args))
        checks = tuple(replace(check, failed=new[check.failed]) for check in self.checks)
        outputs, bindings = (tuple(new[x] for x in own) for own in (self.outputs, self.bindings))
        return replace(self, outputs=outputs, checks=checks, bindings=bindings)

    def uses(self) -> Counter[Node]:
        """How often each node is an operand or a root."""
        return Counter((*(arg for node in self.nodes() for arg in node.args), *self.roots))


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
