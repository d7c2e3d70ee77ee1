"""The state of one trace: the nodes made so far, and the branch being followed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from opsmith.errors import TraceError
from opsmith.frontend.promotion import NUMPY, Promotion
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.graph import Check, Location, Node

MAX_NODES = 100_000
MAX_PATHS = 512

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_active: ContextVar["Trace | None"] = ContextVar("trace", default=None)


def is_internal(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def user_location() -> Location | None:
    """The innermost line that is not opsmith's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_internal(frame):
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


class Trace:
    def __init__(self, promotion: Promotion = NUMPY) -> None:
        self.promotion = promotion
        self.strict = False
        self.path = Path()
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

    def emit(self, op: str, args: tuple[Node, ...], dtype: DType, attr: Any = None) -> Node:
        """The node for an operation. Equal operations share one node."""
        key = (op, args, dtype, repr(attr) if op == "const" else attr)  # -0.0 == 0.0
        node = self._nodes.get(key)
        if node is None:
            if len(self._nodes) >= MAX_NODES:
                raise TraceError(located(f"the body has more than {MAX_NODES:,} operations"))
            node = self._nodes[key] = Node(op, args, dtype, (), attr, user_location())
        return node

    def decide(self, condition: Node) -> bool:
        """The way that this run takes at a branch."""
        path, location = self.path, user_location()
        if condition.op == "const":
            return bool(condition.attr)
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


def is_tracing() -> bool:
    return _active.get() is not None


def current() -> Trace:
    trace = _active.get()
    if trace is None:
        raise TraceError(located("a traced value was used outside its operator's body"))
    return trace
