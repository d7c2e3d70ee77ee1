"""The state of one trace: the nodes made so far, and the branch being followed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from opsmith.errors import (
    NeedsProcedure,
    ShapeError,
    TraceError,
    Undecidable,
    eager,
    separate_refusals,
)
from opsmith.frontend import frames
from opsmith.frontend.capture.versions import Captures
from opsmith.frontend.frames import user_location
from opsmith.frontend.tracing import ambient
from opsmith.frontend.tracing.dialect import Dialect
from opsmith.frontend.tracing.promotion import NUMPY, TORCH, Promotion
from opsmith.frontend.tracing.scopes import Scopes
from opsmith.frontend.tracing.shapes import Shapes
from opsmith.frontend.tracing.trace_state import (
    DataSizes,
    EagerFacts,
    Labelling,
    PythonNumbers,
    PythonState,
    Statements,
    Strategy,
)
from opsmith.ir.dtypes import BOOL, DType
from opsmith.ir.graph import Check, Location, Marker, Node, Override, ordered
from opsmith.ir.leaves import Captured, Const
from opsmith.ir.operation import Op
from opsmith.ir.primitives import AND, COMMUTATIVE, INVERT, OR, Elementwise
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Reduce, Slice, View

MAX_NODES = 100_000
MAX_PATHS = 512
MAX_RANK = 32
DETACHED = Marker(Override((), lambda g: (), True))
_active: ContextVar["Trace | None"] = ContextVar("trace", default=None)


def located(message: str) -> str:
    location = getattr(_active.get(), "_location", None) or user_location()
    return f"{location}: {message}" if location else message


def refusal(message: str) -> TraceError:
    return TraceError(located(message))


class Frozen:
    """Marks opsmith's own objects, which a body may hold but cannot change."""


@dataclass
class Path:
    """One run through code that branches on values."""

    known: dict[Node, bool] = field(default_factory=dict)
    taken: dict[Node, bool] = field(default_factory=dict)  # those of `known` met so far
    fresh: list[Node] = field(default_factory=list)  # conditions that no earlier run met
    habit: dict[Location | None, bool] = field(default_factory=dict)
    contents: dict[Any, Any] = field(default_factory=dict)  # of each `Memory` that was written


class Trace:
    def __init__(
        self,
        promotion: Promotion = NUMPY,
        elementwise: bool = True,
        shapes: Shapes | None = None,
        captures: Captures | None = None,
    ) -> None:
        self.promotion = promotion
        self.elementwise = elementwise  # whether the body at hand sees one element at a time
        self.shapes = shapes or Shapes()
        self.captures = captures or Captures()
        self.constant = self.captures.history.constants.of
        self.ambient = promotion.ambient or ambient.Ambient()
        self.python, self.strategy = PythonState(), Strategy()
        self.numbers, self.eager, self.labelling = PythonNumbers(), EagerFacts(), Labelling()
        self.strict = False
        self.dialect: Dialect | None = None
        self.differentiating = 0  # how many times
        self.on_gpu = self.is_bare = False
        self._location: Location | None = None
        self.path, self.scopes = Path(), Scopes()
        self.reached: set[str] = set()
        self.recorder: Statements | None = None  # if the body's writes and loops are statements
        self.data_sizes = DataSizes()
        self.foreign: Any = None  # while PyTorch traces the body, what turns values into tensors
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._plain: dict[Node, Node] = {}
        self._checks: dict[tuple[type[Exception], str, Shape], dict[Node, None]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.resumed(), separate_refusals(), ambient.restored(self.ambient):
            yield

    @contextmanager
    def resumed(self, tracing: bool = True) -> Iterator[None]:
        """Another framework's tracer runs with this trace set aside."""
        token = _active.set(self if tracing else None)
        try:
            yield
        finally:
            _active.reset(token)

    @property
    def procedure(self) -> Statements | None:
        """The recorder, unless the code at hand is a part of the body that must stay pure."""
        return self.recorder if self.recorder and self.path is self.recorder.path else None

    @property
    def records_statements(self) -> bool:
        """Whether the code at hand is a procedure's own, whose calls Python can make as it runs.
        That of a `ufunc` inside it is not."""
        return bool(self.procedure) and not self.elementwise

    @property
    def is_exact(self) -> bool:
        """Whether an update that eager code refuses is refused here too."""
        return self.recorder is not None

    def staged(self) -> Statements:
        assert self.recorder
        return self.recorder

    def node_count(self) -> int:
        return len(self._nodes)

    def forget_nodes(self, kept: int) -> None:
        while len(self._nodes) > kept:
            self._nodes.popitem()

    def sharing_no_nodes(self) -> AbstractContextManager[None]:
        return self.setting(_nodes={})

    def nodes(self) -> list[Node]:
        """In the order of their making."""
        return list(self._nodes.values())

    @contextmanager
    def setting(self, **fields: Any) -> Iterator[None]:
        """Gives these fields other values, for a block."""
        before = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(before)

    def at(self, location: Location | None) -> AbstractContextManager[None]:
        """Gives the block's nodes this line, rather than the user's innermost."""
        return self.setting(_location=location)

    def following(self, promotion: Promotion | None) -> AbstractContextManager[None]:
        wanted = self.promotion.as_torch() if promotion is TORCH else promotion
        return self.setting(promotion=wanted or self.promotion)

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Forgets what the block assumes and checks."""
        shapes = Shapes(self.shapes.examples, self.shapes.undeclared, self.shapes.solved)
        with self.setting(shapes=shapes, _checks={}), separate_refusals():
            yield

    def emit(
        self,
        op: Op,
        args: tuple[Node, ...],
        dtype: DType,
        shape: Shape | None = None,
        location: Location | None = None,
    ) -> Node:
        """The node for an operation. Equal operations share one node."""
        if self.differentiating and not isinstance(op, Marker) and not ambient.records_gradients():
            args = tuple(map(self.detached, args))
        if shape is None and isinstance(op, Elementwise):
            args, shape = self.broadcast(args)
        elif shape is None:
            shape = op.result_shape(*(arg.shape for arg in args))
        return self._shared(op, args, dtype, shape, location)

    def twin(self, node: Node) -> Node:
        """The same operation as another node, for facts that do not hold of the first."""
        return self._shared(node.op, node.args, node.dtype, node.shape, None, is_twin=True)

    def _shared(
        self,
        op: Op,
        args: tuple[Node, ...],
        dtype: DType,
        shape: Shape,
        location: Location | None,
        is_twin: bool = False,
    ) -> Node:
        key = op, frozenset(args) if op in COMMUTATIVE else args, dtype, shape, is_twin
        node = self._nodes.get(key)
        if node is None:
            if len(self._nodes) >= MAX_NODES or len(shape) > MAX_RANK:
                limits = f"{MAX_NODES:,} operations or {MAX_RANK} dimensions"
                raise TraceError(located(f"the body has more than {limits}"))
            node = self._nodes[key] = Node(
                op, args, dtype, shape, location or self._location or user_location()
            )
            if not self.eager.arrays.isdisjoint(args):
                self.eager.arrays.add(node)
            if self.recorder:
                self.recorder.add(node)
        return node

    def detached(self, node: Node) -> Node:
        """The same value, which is a constant to the backward pass."""
        if not self.differentiating or node.dtype.kind not in "fc":
            return node
        if isinstance(node.op, Const | Captured):
            return node
        return self.emit(DETACHED, (node,), node.dtype)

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
            whole = Slice((0,) * rank, (1,) * rank, shape)
            return arg if shape == arg.shape else self.emit(whole, (arg,), arg.dtype)

        return tuple(map(narrowed, args)), tuple(result)

    def expand(self, node: Node, *others: Node) -> Node:
        """`node`, broadcast as if it had met `others`."""
        (node, *_), shape = self.broadcast((node, *others))
        if node.shape == shape:
            return node
        return self.emit(View.broadcasting(node.shape, shape), (node,), node.dtype)

    def mismatch(self, template: str, *details: Any) -> TraceError:
        shown = (self.shapes.describe(x) if isinstance(x, tuple) else x for x in details)
        self.shapes.pin_all()  # the body may go on, as after an untaken branch
        return ShapeError(located(template.format(*shown)))

    def match(self, a: Dim, b: Dim, template: str, *details: Any) -> None:
        if a == b:
            return
        if self.shapes.is_declared(a - b) and self.is_conditional():
            matches = self.shapes.is_zero(a - b)
        else:
            matches = self.shapes.match(a, b, TraceError, located(template.format(*details)))
        if not matches:
            raise self.mismatch(template, *details)

    def stretches(self, dim: Dim, other: Dim, template: str, *details: Any) -> bool:
        if dim == 1 or dim == other:
            return dim == 1
        return self.shapes.stretches(dim, other, TraceError, located(template.format(*details)))

    def require(
        self, violation: Dim, template: str, *details: Any, kind: type[Exception] = ShapeError
    ) -> None:
        if violation == 0:
            return
        message = located(template.format(*details))
        if self.is_conditional():  # only the calls that come this way may fail
            holds = self.shapes.is_zero(violation)
        else:
            holds = self.shapes.require(violation, kind, message)
        if not holds:
            raise kind(message)

    def handlers(self) -> list[FrameType]:
        return frames.handlers(self.python.root) + [
            x.frame for x in self.python.managers if x.sees_errors
        ]

    def is_conditional(self) -> bool:
        """Whether an error here need not end the call: it is under a branch, or in a `try`."""
        return bool(self.path.taken or self.handlers())

    def is_reached(self) -> Node:
        """Whether an element takes the branches that lead here."""
        reached = self.emit(Const(True), (), BOOL)
        for condition, choice in self.path.taken.items():
            held = condition if choice else self.emit(INVERT, (condition,), BOOL)
            reached = held if reached.number else self.emit(AND, (held, reached), BOOL)
        return reached

    def decide(self, condition: Node) -> bool:
        """The way that this run takes at a branch."""
        path, location = self.path, user_location()
        if condition.number is not None:
            return bool(condition.number)
        if condition.shape and not self.elementwise:
            raise TraceError(
                located("a whole tensor has no one truth value; use ops.where, or .any() or .all()")
            )
        if self.procedure:
            raise Undecidable(
                located(
                    "here a value that is only known when the function runs cannot decide. Test "
                    "it with `if` or `while`, outside any `try`, in a function with a source file"
                )
            )
        if self.differentiating:
            condition = self.unmarked(condition)
        if condition not in path.known:
            if len(path.known) >= MAX_PATHS:
                raise NeedsProcedure(
                    located(
                        f"this condition was tested more than {MAX_PATHS} times in a row. For a "
                        "loop that depends on the data, use @ops.jit"
                    )
                )
            # Repeating the last choice made here finds an endless loop in one or two runs.
            path.known[condition] = path.habit.get(location, True)
            path.fresh.append(condition)
        choice = path.habit[location] = path.taken[condition] = path.known[condition]
        return choice

    def unmarked(self, root: Node) -> Node:
        """Without overrides of gradients, which each run of a body makes anew."""
        plain = self._plain
        for x in ordered([root], lambda node: node not in plain):
            if x in plain or not x.args or isinstance(x.op, Marker):
                plain.setdefault(x, plain.get(x.args[0], x) if x.args else x)
            else:
                args = tuple(plain[arg] for arg in x.args)
                plain[x] = self._shared(x.op, args, x.dtype, x.shape, x.location)
        return plain[root]

    def check(
        self, failed: Node, kind: type[Exception], message: str, error: Exception | None = None
    ) -> None:
        """Makes the call fail for elements that take this path and have `failed` set. In a `try`
        that is a branch, on one side of which Python raises the `error`."""
        if failed.number == 0:
            return
        if self._location and not message.startswith(str(self._location)):
            message = located(message)
        if self.handlers() and not self.procedure:
            if self.decide(failed if self.elementwise else self._any(failed)):
                raise error or eager(kind, message)
            return
        if self.path.taken:
            failed = self.emit(AND, (self.is_reached(), failed), BOOL)
        if self.recorder:
            return self.recorder.fail(self._any(failed), error or eager(kind, message))
        self._checks.setdefault((kind, message, failed.shape), {})[failed] = None

    def _any(self, node: Node) -> Node:
        if axes := tuple(d for d, size in enumerate(node.shape) if size != 1):
            node = self.emit(Reduce(OR, axes), (node,), BOOL)
        return self.emit(View((), ()), (node,), BOOL) if node.shape else node

    def checks(self) -> tuple[Check, ...]:
        result = []
        for (kind, message, _), (failed, *others) in self._checks.items():
            for other in others:
                failed = self.emit(OR, (failed, other), BOOL)
            result.append(Check(failed, kind, message))
        return tuple(result)


def is_tracing() -> bool:
    return _active.get() is not None


def current() -> Trace:
    trace = _active.get()
    if trace is None:
        raise TraceError(located("a traced value was used outside its operator's body"))
    return trace
