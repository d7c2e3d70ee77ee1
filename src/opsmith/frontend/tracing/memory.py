"""Which traced tensors would share memory, had the body run eagerly, and what that memory holds.

A tensor is a place in a memory: a chain of views, which is taken again when the content changes.
In a graph the content is a node, and a write gives it a new one. In a procedure it is a buffer.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import gcd

from opsmith.errors import TraceError
from opsmith.frontend.frames import user_location
from opsmith.frontend.tracing.lineage import Lineage
from opsmith.frontend.tracing.trace import current
from opsmith.ir import sizes
from opsmith.ir.graph import Location, Node, ordered
from opsmith.ir.indexed import TakeAlong, Update
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Input, Parameter
from opsmith.ir.operation import Op
from opsmith.ir.procedure import Allocate, Buffer, Load
from opsmith.ir.regions import Result
from opsmith.ir.sizes import Dim, Shape, Symbol
from opsmith.ir.structural import Matmul, Reshape, Slice, Take, View, Window

serials = itertools.count()
_graph_limit = ContextVar("graph_limit", default="has no gradient")


def graph_limit() -> str:
    """Why a `jit` function runs as a graph, as the end of a sentence on what it cannot do there."""
    return _graph_limit.get()


@contextmanager
def as_graph(limit: str) -> Iterator[None]:
    token = _graph_limit.set(limit)
    try:
        yield
    finally:
        _graph_limit.reset(token)


class Outdated(TraceError):
    """A read of a tensor that a write may or may not have changed."""

    def __init__(self, line: Location | str | None) -> None:
        super().__init__(
            f"{line}: this updates a tensor in place, and another that is used afterwards may or "
            "may not share its memory, which depends on the data or on the order in memory. "
            "Update a `.copy()`, or compute a new tensor, as in `y = y + b`"
        )


def _next_ordinal() -> int:
    (eager := current().eager).memories += 1
    return eager.memories


@dataclass(eq=False)
class Memory:
    first: Node
    in_c_order: bool | None = None  # eagerly; None leaves that to what it was computed from
    argument: str | None = None  # names it, if a write could not reach the caller's array
    is_numpys: bool = False  # beside another framework's arrays
    is_choice: bool = False  # a branch on the data picked it from others
    has_origin: bool = False  # as staging/origins.py says
    is_writable: bool = True
    is_changed: bool = False  # on any path, which spares most reads a closer look
    serial: int = field(default_factory=lambda: next(serials))
    ordinal: int = field(default_factory=_next_ordinal)  # the same when its code is run again
    # Others that eager code may have made one with it: each with a test of whether this call did.
    doubts: list[tuple["Memory", Callable[[], bool]]] = field(default_factory=list)
    twins: list["Memory"] = field(default_factory=list)  # as identity.py says
    # In a procedure.
    birth: Allocate | None = None
    buffer: Buffer | None = None
    is_of_list: bool = False  # so NumPy would have made it float64, if it is empty

    @classmethod
    def of(cls, node: Node) -> "Memory":
        memory, procedure = cls(node), current().procedure
        if procedure:
            memory.birth = procedure.add(Allocate(node))
        return memory

    def content(self) -> Node:
        if not self.is_changed:
            return self.first
        trace = current()
        found = trace.path.contents.get(self, self.first)
        if not isinstance(found, Node):
            raise Outdated(found)
        return trace.staged().load(self.buffer) if self.buffer else found

    def change(self, content: Node | Location | None) -> None:
        """A line stands for a content that is not known since then."""
        self.is_changed, current().path.contents[self] = True, content

    def refuse_if_constant(self, is_written: bool = True) -> None:
        if not (self.argument and is_written):
            return
        trace, line = current(), user_location()
        if trace.captures.policy.has_effects and not trace.recorder:
            raise TraceError(f"{line}: a function that writes to {self.argument} {graph_limit()}")
        is_argument = self.argument.startswith("the argument")
        remedy = "Name it in `mutates=` and return its new value, use" if is_argument else "Use"
        raise TraceError(
            f"{line}: this updates {self.argument}, but the caller's array would not change. "
            f"{remedy} @ops.jit, or update a copy"
        )

    def may_be(self, other: "Memory", test: Callable[[], bool] = lambda: True) -> None:
        self.doubts.append((other, test))
        other.doubts.append((self, test))
        if procedure := current().procedure:
            procedure.doubted[other] = None

    def likes(self) -> list["Memory"]:
        """Those among its doubts that it may be in a call that this trace serves."""
        return list(dict.fromkeys(x for x, test in self.doubts if test()))

    def outdate_others(self) -> None:
        """Before a write."""
        trace, found = current(), [self]
        found += trace.procedure.sharing(self) if trace.procedure else ()
        count = len(found)
        for memory in found:
            found += [other for other in memory.likes() if other not in found]
        for other in found[count:]:
            if trace.procedure:
                trace.procedure.outdate(other)
            other.change(user_location())

    def layout(self) -> Layout | None:
        """Eagerly. None if the order is not known."""
        if self.in_c_order is None:
            self.in_c_order = _is_in_c_order(self.first)
        shape = self.first.shape
        return Layout.dense(0, shape, self.first.dtype) if self.in_c_order else None


def _keeps_an_axis(reshape: Node) -> bool:
    """Whether its dimensions fall into groups that it reshapes apart. It can then be a view of an
    array that has those groups in another order."""
    old, new = ([n for n in x.shape if n != 1] for x in (reshape.args[0], reshape))
    before, after = ({sizes.product(x[k:]) for k in range(1, len(x))} for x in (old, new))
    heads = ({sizes.product(x[:k]) for k in range(1, len(x))} for x in (old, new))
    return bool(before & after or next(heads) & next(heads))


def _coincidences(old: Shape, new: Shape) -> list[Dim]:
    """Where one of these is zero, NumPy reshapes in smaller groups than the symbols show."""
    before, after = ([sizes.product(x[k:]) for k in range(1, len(x))] for x in (old, new))
    found = (*(sizes.positive_part(n - 1) for n in old), *(a - b for a in before for b in after))
    return [x for x in found if not isinstance(x, int)]


def _is_in_c_order(root: Node) -> bool:
    """NumPy's results mostly take the order of their operands."""

    def sets_order(node: Node) -> bool:
        if isinstance(node.op, Reshape) and not _keeps_an_axis(node):
            return True
        return isinstance(node.op, Matmul) or sum(n != 1 for n in node.shape) < 2

    if not root.shape:
        return True
    for node in ordered([root], lambda node: not sets_order(node)):
        match node.op:
            case _ if sets_order(node):
                pass
            case View(sources) if (kept := [d for d in sources if d is not None]) == sorted(kept):
                pass
            case Load(buffer) if buffer in current().staged().in_c_order:
                pass
            case Take() if len(node.args[0].shape) == 1:
                pass
            case Take() | TakeAlong():
                return False
            case View() | Window() | Load() | Input() | Parameter() | Result():
                return False
    return not (isinstance(root.op, Input) and root.shape)


@dataclass(frozen=True)
class Place:
    memory: Memory
    steps: tuple[Op, ...] = ()  # rearrangements, or the real or the imaginary part
    lineage: Lineage | None = field(default=None, compare=False)

    def then(self, step: Op, lineage: Lineage | None = None) -> "Place":
        return Place(self.memory, (*self.steps, step), lineage)

    def nodes(self, content: Node) -> list[Node]:
        """The content, and what each step makes of it."""
        nodes, trace = [content], current()
        for step in self.steps:
            dtype = nodes[-1].dtype if step.aliases else nodes[-1].dtype.real
            nodes.append(trace.emit(step, (nodes[-1],), dtype))
        return nodes

    def read(self, content: Node) -> Node:
        """Looks past updates of other parts, so that those need not be computed."""
        first, *rest = self.steps or [None]
        while isinstance(first, Slice) and isinstance(content.op, Update):
            if content.op.part == first:
                return Place(self.memory, tuple(rest)).nodes(content.args[1])[-1]  # type: ignore[arg-type]
            if not _are_apart(content.op.part, first):
                break
            content = content.args[0]
        return self.nodes(content)[-1]

    def within(self, layout: Layout) -> tuple[Layout, Dim]:
        """Its layout, given its memory's, and a number that is zero where that is right."""
        total: Dim = 0
        for step in self.steps:
            layout, gaps = layout.through(step)
            total += gaps
        return layout, total

    def gaps(self, when_dense: bool) -> Dim:
        """Zero where its reshapes are views, and if `when_dense` only where it is dense too. It is
        zero for any strides, or else has a symbol, where the order in memory is not known."""
        first = self.memory.first
        strides = tuple(Symbol("stride").size for _ in first.shape)
        layout, gaps = self.within(Layout(0, first.shape, strides, first.dtype))
        if (gaps != 0 or when_dense) and (known := self.memory.layout()):
            layout, gaps = self.within(known)
        return gaps + layout.gaps if when_dense else gaps

    def may_be_view(self, when_dense: bool) -> bool:
        """In a call that this trace serves. Sizes that happen to be 1 or equal make it one."""
        shapes, gaps = current().shapes, self.gaps(when_dense)
        if shapes.is_declared(gaps) or shapes.is_zero(gaps) or not (layout := self.memory.layout()):
            return True
        is_view = True
        for step in self.steps:
            if isinstance(step, Reshape):
                apart = _coincidences(layout.shape, step.shape)
                if any(map(shapes.is_declared, apart)):
                    return True
                if any(map(shapes.is_zero, apart)):
                    every = layout.shape, layout.strides, step.shape
                    old, strides, new = (tuple(map(shapes.pinned, x)) for x in every)
                    layout, step = Layout(0, old, strides, layout.dtype), Reshape(new)
            layout, gaps = layout.through(step)
            is_view = is_view and shapes.is_zero(gaps)
        return is_view and (not when_dense or shapes.is_zero(layout.gaps))

    @property
    def is_writable(self) -> bool:
        def repeats(step: Op) -> bool:
            if not isinstance(step, View):
                return isinstance(step, Window)
            return any(d is None and n != 1 for d, n in zip(step.sources, step.shape, strict=True))

        return self.memory.is_writable and not any(map(repeats, self.steps))


def _span(start: Dim, step: int, count: Dim) -> tuple[Dim, int, Dim]:
    """The least index, the step, and the greatest index."""
    last = start + step * (count - 1)
    return (start, step, last) if step > 0 else (last, -step, start)


def _are_apart(a: Slice, b: Slice) -> bool:
    """At every size."""
    ours, theirs = (map(_span, x.starts, x.steps, x.shape) for x in (a, b))
    for (low, step, high), (other_low, other_step, other_high) in zip(ours, theirs, strict=True):
        gap, unit = low - other_low, gcd(step, other_step)
        reasons = high - other_low, other_high - low, unit * sizes.floordiv(gap, unit) - gap
        if any(sizes.bounds(reason)[1] < 0 for reason in reasons):
            return True
    return False
