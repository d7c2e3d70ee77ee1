"""The state of one trace: the nodes made so far, and the branch being followed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from opsmith.errors import TraceError
from opsmith.frontend.promotion import NUMPY, Promotion
from opsmith.frontend.shapes import Shapes
from opsmith.ir.constants import Constants
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.graph import Check, Location, Node, Shape, broadcast_sources
from opsmith.ir.sizes import Dim

MAX_NODES = 100_000
MAX_PATHS = 512
MAX_RANK = 32
COMMUTATIVE = ("add", "multiply", "minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
_active: ContextVar["Trace | None"] = ContextVar("trace", default=None)


def is_internal(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def user_location() -> Location | None:
    """The innermost line that is not opsmith's own, or NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith((_PACKAGE, _NUMPY)):
        frame = frame.f_back
    return frame and Location(frame.f_code.co_filename, frame.f_lineno)


def located(message: str) -> str:
    return f"{user_location()}: {message}"


@dataclass
class Path:
    """One run through code that branches on values."""

    known: dict[Node, bool] = field(default_factory=dict)
    taken: dict[Node, bool] = field(default_factory=dict)  # those of `known` met so far
    fresh: list[Node] = field(default_factory=list)  # conditions that no earlier run met
    habit: dict[Location | None, bool] = field(default_factory=dict)
    # For each `Memory` of aliases.py, the parts that were updated in place, and where.
    updates: dict[object, dict[tuple[Node, ...], Location | None]] = field(default_factory=dict)


class Trace:
    def __init__(
        self,
        promotion: Promotion = NUMPY,
        elementwise: bool = True,
        shapes: Shapes | None = None,
        constants: Constants | None = None,
    ) -> None:
        self.promotion = promotion
        self.elementwise = elementwise  # whether the body at hand sees one element at a time
        self.shapes = shapes or Shapes()
        self.constants = constants or Constants()
        self.constant = partial(self.constants.of, seen={})
        self.strict = False
        self.differentiating = False
        self.on_gpu = False
        self._location: Location | None = None
        self.path = Path()
        self.arrays: set[Node] = set()  # that stand for an element of one, in an elementwise trace
        self.reached: set[str] = set()
        self.in_c_order: set[Node] = set()  # whatever the order of their operands' memory
        self.choices: set[Node] = set()  # selects between Python numbers
        self.whole: dict[Node, Node] = {}  # Python integers, and the floats they were cut from
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._checks: dict[tuple[type[Exception], str], dict[Node, None]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def nodes(self) -> list[Node]:
        """In the order of their making."""
        return list(self._nodes.values())

    @contextmanager
    def at(self, location: Location | None) -> Iterator[None]:
        """Gives the block's nodes this line, rather than the user's innermost."""
        before, self._location = self._location, location
        try:
            yield
        finally:
            self._location = before

    @contextmanager
    def following(self, promotion: Promotion | None) -> Iterator[None]:
        before, self.promotion = self.promotion, promotion or self.promotion
        try:
            yield
        finally:
            self.promotion = before

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Forgets what the block assumes and checks."""
        shapes, checks = self.shapes, self._checks
        self.shapes, self._checks = Shapes(shapes.examples, shapes.undeclared, shapes.solved), {}
        try:
            yield
        finally:
            self.shapes, self._checks = shapes, checks

    def emit(
        self,
        op: str,
        args: tuple[Node, ...],
        dtype: DType,
        attr: Any = None,
        shape: Shape | None = None,
        location: Location | None = None,
    ) -> Node:
        """The node for an operation. Equal operations share one node."""
        if shape is None:
            args, shape = self.broadcast(args)
        operands = frozenset(args) if op in COMMUTATIVE else args
        key = (op, operands, dtype, repr(attr) if op == "const" else attr, shape)  # -0.0 == 0.0
        node = self._nodes.get(key)
        if node is None:
            if len(self._nodes) >= MAX_NODES or len(shape) > MAX_RANK:
                limits = f"{MAX_NODES:,} operations or {MAX_RANK} dimensions"
                raise TraceError(located(f"the body has more than {limits}"))
            node = self._nodes[key] = Node(
                op, args, dtype, shape, attr, location or self._location or user_location()
            )
            if not self.arrays.isdisjoint(args):
                self.arrays.add(node)
        return node

    def broadcast(self, args: tuple[Node, ...]) -> tuple[tuple[Node, ...], Shape]:
        """Their common shape. A size that turns out to be 1 becomes a plain 1 in its operand."""
        shapes = list(dict.fromkeys(arg.shape for arg in args if arg.shape))
        if len(shapes) < 2:
            return args, shapes[0] if shapes else ()
        template = "cannot broadcast " + " with ".join(["{}"] * len(shapes))
        result: list[Dim] = []
        ones: set[tuple[int, Dim]] = set()
        for d in range(-max(map(len, shapes)), 0):
            size, *others = dict.fromkeys(s[d] for s in shapes if len(s) >= -d and s[d] != 1) or [1]
            for other in others:
                if self.stretches(size, other, template, *shapes):
                    ones.add((d, size))
                    size = other
                elif self.stretches(other, size, template, *shapes):
                    ones.add((d, other))
                else:
                    self.match(size, other, template, *shapes)
            result.append(size)

        def narrowed(arg: Node) -> Node:
            rank = len(arg.shape)
            shape = tuple(1 if (d, n) in ones else n for d, n in enumerate(arg.shape, -rank))
            whole = ((0,) * rank, (1,) * rank)
            return (
                arg if shape == arg.shape else self.emit("slice", (arg,), arg.dtype, whole, shape)
            )

        return tuple(map(narrowed, args)), tuple(result)

    def expand(self, node: Node, *others: Node) -> Node:
        """`node`, broadcast as if it had met `others`."""
        (node, *_), shape = self.broadcast((node, *others))
        if node.shape == shape:
            return node
        return self.emit(
            "view", (node,), node.dtype, broadcast_sources(node.shape, len(shape)), shape
        )

    def mismatch(self, template: str, *details: Any) -> TraceError:
        shown = (self.shapes.describe(x) if isinstance(x, tuple) else x for x in details)
        return TraceError(located(template.format(*shown)))

    def match(self, a: Dim, b: Dim, template: str, *details: Any) -> None:
        if a != b and not self.shapes.match(a, b, TraceError, located(template.format(*details))):
            raise self.mismatch(template, *details)

    def stretches(self, dim: Dim, other: Dim, template: str, *details: Any) -> bool:
        if dim == 1 or dim == other:
            return dim == 1
        return self.shapes.stretches(dim, other, TraceError, located(template.format(*details)))

    def require(
        self, violation: Dim, template: str, *details: Any, kind: type[Exception] = TraceError
    ) -> None:
        if violation != 0:
            message = located(template.format(*details))
            if not self.shapes.require(violation, kind, message):
                raise kind(message)

    def decide(self, condition: Node) -> bool:
        """The way that this run takes at a branch."""
        path, location = self.path, user_location()
        if condition.op == "const":
            return bool(condition.attr)
        if condition.shape and not self.elementwise:
            raise TraceError(
                located("a whole tensor has no one truth value; use ops.where, or .any() or .all()")
            )
        if condition not in path.known:
            if len(path.known) >= MAX_PATHS:
                raise TraceError(
                    located(
                        f"this condition was tested more than {MAX_PATHS} times in a row; a loop "
                        "cannot have a bound that depends on the data. Give it a fixed bound, "
                        "such as `for _ in range(20)`"
                    )
                )
            # Repeating the last choice made here finds an endless loop in one or two runs.
            path.known[condition] = path.habit.get(location, True)
            path.fresh.append(condition)
        choice = path.habit[location] = path.taken[condition] = path.known[condition]
        return choice

    def check(self, failed: Node, kind: type[Exception], message: str) -> None:
        """Makes the call fail for elements that take this path and have `failed` set."""
        if failed.op == "const" and not failed.attr:
            return
        for condition, choice in self.path.taken.items():
            held = condition if choice else self.emit("bitwise_invert", (condition,), BOOL)
            failed = self.emit("bitwise_and", (held, failed), BOOL)
        self._checks.setdefault((kind, message), {})[failed] = None

    def checks(self) -> tuple[Check, ...]:
        result = []
        for (kind, message), (failed, *others) in self._checks.items():
            for other in others:
                failed = self.emit("bitwise_or", (failed, other), BOOL)
            result.append(Check(failed, kind, message))
        return tuple(result)


@contextmanager
def untraced() -> Iterator[None]:
    """For a body that another framework traces."""
    token = _active.set(None)
    try:
        yield
    finally:
        _active.reset(token)


def is_tracing() -> bool:
    return _active.get() is not None


def current() -> Trace:
    trace = _active.get()
    if trace is None:
        raise TraceError(located("a traced value was used outside its operator's body"))
    return trace
