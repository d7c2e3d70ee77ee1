"""Records a procedure's statements as its body is traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from opsmith.errors import BoundsError, RangeError, TraceError, refusals
from opsmith.frontend.array import indexing
from opsmith.frontend.capture.state import BodyTrace
from opsmith.frontend.frames import user_location
from opsmith.frontend.staging.lessons import Lessons, Site
from opsmith.frontend.staging.ranges import LARGEST, RunningShapes
from opsmith.frontend.tracing.conversion import refuse_wide
from opsmith.frontend.tracing.memory import Memory, Outdated, Place
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import SizeValue
from opsmith.ir.primitives import CONVERT
from opsmith.ir.procedure import (
    Allocate,
    Bind,
    Buffer,
    Draft,
    Fail,
    Index,
    Item,
    Load,
    Move,
    Part,
    RuntimeCall,
    Store,
    Variable,
)
from opsmith.ir.sizes import Dim, Shape, Symbol
from opsmith.ir.structural import resized

T = TypeVar("T", bound="Item[Node | Draft]")
MAX_STATEMENTS = 200_000


def in_cpp(*_: Any) -> Any:
    raise NotImplementedError("only compiled code can call the runtime")


class Mark(NamedTuple):
    nodes: int
    known: int


class Recorder:
    def __init__(
        self, trace: BodyTrace, shapes: RunningShapes, keeps_orders: bool, lessons: Lessons | None
    ) -> None:
        self.trace, self.shapes, self.path = trace, shapes, trace.path
        self.lessons = lessons  # None if it can have no containers in memory, and no recursion
        self.used_sites: set[Site] = set()  # whose items' type it has relied on
        self.written_sites: set[Site] = set()
        self.kept: list[Buffer] = []  # all that containers may hold
        self.block: Draft = []
        self.start: Draft = []  # the statements that come before all others
        self.end: Draft = []  # and those that come after, from a `Finally` on
        self.overlaps: Callable[[], Sequence[int]] = tuple  # of the operands so far
        self.operand_symbols: Callable[[], set[Symbol]] = set
        self.started: dict[Any, Any] = {}  # what calls of Python have given, that are made once
        self.made_in: dict[Any, Draft] = {}  # for each generator that one gives, what follows that
        self.entered: dict[Any, list[Any]] = {}  # for recursion.py
        self.joins: list[Any] = []  # that the code at hand may jump to, innermost last
        self.in_c_order: set[Buffer] = set()  # eagerly
        self.doubted: dict[Memory, None] = {}  # that another may or may not be a view of
        self.demoted: list[Memory] = []  # whose first node no longer says what they hold
        self.examples: dict[Node, Any] = {}  # the call's own numbers
        self.integers: dict[Node, Dim] = {}  # those that are NumPy's, as sizes
        self.guesses: dict[Symbol, Dim] = {}  # for sizes that calls of Python give
        self.held: list[Any] = []  # the objects that calls of Python give
        self.has_trials = False  # of such calls, which go by this call's sizes and numbers
        self.keeps_orders = keeps_orders  # new arrays follow their operands' order in memory
        self.loops = 0  # round the code at hand
        self.is_threaded = False  # one of those is a `prange`
        # For outlining.py: the statements in all of a helper's copies, and in its last.
        self.inlined: dict[CodeType, tuple[int, int]] = {}
        self.shared: dict[tuple[Any, ...], Any] = {}
        self.count = 0  # of all the statements that it has recorded
        self._moment = 0
        self._planned: dict[Memory, Buffer] = {}
        self._births: set[Allocate] = set()  # since control last parted or met
        self._known: dict[Any, Any] = {}  # the symbols and checks that all paths to here have

    def add(self, item: T) -> T:
        self.count += 1
        if self.count > MAX_STATEMENTS:
            raise TraceError(located(f"the body has more than {MAX_STATEMENTS:,} steps"))
        self.block.append(item)
        if isinstance(item, Allocate):
            self._births.add(item)
        return item

    def turn(self) -> None:
        """Control parts or meets here."""
        self._moment += 1
        self._births = set()

    def mark(self) -> Mark:
        return Mark(self.trace.node_count(), len(self._known))

    def forget(self, mark: Mark) -> None:
        """Later code may run without the code since then, and so must share nothing with it."""
        self.trace.forget_nodes(mark.nodes)
        while len(self._known) > mark.known:
            self._known.popitem()
        self.turn()

    @contextmanager
    def inside(self, block: Draft) -> Iterator[None]:
        outer, self.block, mark = self.block, block, self.mark()
        self.turn()
        try:
            yield
        finally:
            self.block = outer
            self.forget(mark)

    @contextmanager
    def looping(self, is_threaded: bool = False) -> Iterator[None]:
        outer = self.loops, self.is_threaded
        self.loops, self.is_threaded = self.loops + 1, self.is_threaded or is_threaded
        try:
            yield
        finally:
            self.loops, self.is_threaded = outer

    @contextmanager
    def apart(self) -> Iterator[None]:
        """The block may run from anywhere, and so takes nothing as known."""
        known, self._known = self._known, {}
        try:
            with self.trace.sharing_no_nodes():
                yield
        finally:
            self._known = known

    def is_operand(self, thing: Any) -> bool:
        """Whether the call gives this node or symbol its value."""
        if isinstance(thing, Node):
            return isinstance(thing.op, Variable) and thing.op.operand is not None
        return thing in self.operand_symbols()

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """The block is traced only to learn its types."""
        stores, made = self.trace.stores, refusals.set([])
        contents = dict(stores.contents)
        try:
            with self.inside([]):
                yield
        finally:
            stores.contents = contents
            refusals.reset(made)

    def call(
        self,
        header: str,
        name: str,
        operands: Sequence[Value],
        results: Sequence[DType | Buffer] = (),
        writes: bool = False,
    ) -> list[Any]:
        """Of a function of the runtime. Each result is a number or an array."""
        given = [self.part(x.placed()) if x.place else x.node for x in operands]
        own = [self.any_number(x).node if isinstance(x, DType) else x for x in results]
        self.add(RuntimeCall(in_cpp, name, user_location(), given, own, writes, header=header))
        if writes:
            self.written()
        return [Value(x) if isinstance(x, Node) else self.over(x, False) for x in own]

    def any_number(self, dtype: DType) -> Value:
        return Value(self.trace.emit(Variable(), (), dtype))

    def written(self) -> None:
        """Any buffer may have changed."""
        self._moment += 1

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Whoever catches a refusal from the block has another way."""
        made = refusals.get()
        assert made is not None
        count = len(made)
        try:
            yield
        except Exception:
            del made[count:]
            raise

    def fail(self, condition: Node | Dim, error: Exception) -> None:
        self.refuse_in_try()
        if self._known.setdefault(("fail", condition), error) is error:
            self.add(Fail(condition, error))

    def refuse_in_try(self) -> None:
        if self.trace.handlers():
            raise TraceError(
                located("this can fail as the function runs, where no `except` or `with` sees that")
            )

    def load(self, buffer: Buffer) -> Node:
        return self.trace.emit(Load(buffer, self._moment), (), buffer.layout.dtype)

    def over(self, buffer: Buffer, in_c_order: bool, is_writable: bool = True) -> Value:
        """The array that a buffer points at."""
        self.in_c_order.update([buffer] * in_c_order)
        node = self.load(buffer)
        memory = Memory(node, in_c_order, is_writable=is_writable, is_changed=True, buffer=buffer)
        return Value(node).at(Place(memory), node)

    def buffer_for(self, memory: Memory) -> Buffer:
        """The one that it has, or will get if it needs one."""
        if memory.buffer:
            return memory.buffer
        if memory not in self._planned:
            eager = self.trace.eager.of_orders(self.trace.promotion.name)
            follows = self.keeps_orders and not memory.layout()
            self._planned[memory] = Buffer.holding(memory.first, eager if follows else None)
        return self._planned[memory]

    def part(self, place: Place) -> Part:
        """Where it lies. From now on its memory has a buffer."""
        memory = place.memory
        memory.content()
        if memory.buffer is None:
            if memory.birth is None:
                raise TraceError(located("this array cannot be updated or kept; use a `.copy()`"))
            memory.buffer = memory.birth.buffer = self.buffer_for(memory)
            memory.is_changed = True
            self.in_c_order.update([memory.buffer] * bool(memory.layout()))
            self.demoted.append(memory)
        layout, gaps = place.within(memory.buffer.layout)
        self.trace.require(gaps, "this view of a tensor would need a copy")
        return memory.buffer, layout

    def stepped(self, x: Value, axis: int, step: Dim) -> Value:
        """`x[::step]` along an axis, for a step that no `Slice` can hold."""
        place, positive = x.placed(), self.shapes.positive_part
        self.trace.require(positive(1 - step), "a step that varies must be positive here")
        old = self.part(place)[1]
        count = sizes.floordiv(old.shape[axis] + step - 1, sizes.maximum(step, 1))
        strides = resized(old.strides, axis, old.strides[axis] * step)
        return self.relaid(place, resized(old.shape, axis, count), strides, old.dtype)

    def relaid(
        self, place: Place, shape: Shape, strides: Shape, dtype: DType, offset: int = 0
    ) -> Value:
        """Another array, which starts `offset` bytes after that one does."""
        source, old = self.part(place)
        layout = Layout(Symbol("buffer").size, shape, strides, dtype)
        ranks = source.ranks * (not place.steps and len(shape) == len(old.shape))
        buffer = Buffer(layout, sources=[source], ranks=ranks, owner=source.owner or source)
        self.add(Move(symbols=[(buffer.address, old.address + offset)], buffers=[(buffer, source)]))
        return self.over(buffer, False, place.is_writable)

    def is_new(self, memory: Memory) -> bool:
        """Whether it was made since control last parted or met."""
        return memory.birth in self._births

    def store(self, place: Place, value: Node) -> None:
        memory = place.memory
        if not place.steps and memory.buffer is None and self.is_new(memory):
            memory.birth = self.add(Allocate(value))  # it is as good as a new array
            return memory.change(value)
        self.add(Store(*self.part(place), value, user_location(), place.steps))
        self.written()

    def sharing(self, memory: Memory) -> list[Memory]:
        """Those with doubts that a write to this one may change too."""

        def may_share(a: Buffer | None, b: Buffer | None) -> bool:
            if a is None or b is None:
                return False
            both = a.operand is not None and b.operand is not None
            return a.sources is not None or b.sources is not None or both

        return [x for x in self.doubted if x is not memory and may_share(x.buffer, memory.buffer)]

    def may_overlap(self, a: Memory, b: Memory) -> bool:
        if a is b or not (a.buffer and b.buffer):
            return a is b
        if a.buffer.operand is None or b.buffer.operand is None:
            return a.buffer.sources is not None or b.buffer.sources is not None
        groups = self.overlaps()
        return groups[a.buffer.operand] == groups[b.buffer.operand]

    def outdate(self, memory: Memory) -> None:
        buffer = memory.buffer
        if buffer and (buffer.operand is not None or buffer.sources is not None):
            raise Outdated(user_location())  # others may read it, and nothing would stop them
        if isinstance(self.path.contents.get(memory, memory.first), Node):
            self.demoted.append(memory)

    def exactly(self, node: Node) -> Dim | None:
        """An integer as a size, if it is arithmetic on sizes that cannot wrap."""
        if not node.dtype.is_integer or node.shape:
            return None
        if node in self.integers:
            return self.integers[node]
        if node.number is not None or isinstance(node.op, SizeValue):
            return node.op.dim if isinstance(node.op, SizeValue) else int(node.number)
        rule = _ARITHMETIC.get(node.op.name) if node.op is not CONVERT else lambda x: x
        if not rule or not self._is_shallow(node):
            return None
        dims = list(map(self.exactly, node.args))
        if None in dims:
            return None
        (low, high), (least, most) = sizes.bounds(found := rule(*dims)), node.dtype.bounds
        return found if least <= low and high <= most else None

    def _is_shallow(self, node: Node, depth: int = 5) -> bool:
        return not node.args or (
            depth > 0 and all(self._is_shallow(x, depth - 1) for x in node.args)
        )

    def size_of(self, value: Value, is_count: bool = False) -> Dim:
        if value.weak:
            refuse_wide(value)
        node = value.node
        if (found := self.exactly(node)) is not None:
            return found
        if node not in self._known:
            low, high = (0, LARGEST) if is_count else node.dtype.bounds
            if high > LARGEST:
                outside = (Value(node) > LARGEST) | (Value(node) < -LARGEST)
                self.trace.check(outside.node, RangeError, located("a size is over 48 bits"))
            symbol = self._known[node] = Symbol("n", max(low, -LARGEST), min(high, LARGEST))
            self.add(Bind(symbol, indexing.integers(Value(node)).node))
        size: Dim = self._known[node].size
        return size

    def index(self, item: Any, size: Dim, axis: int) -> Dim | None:
        """From 0 up. None for an index that is fixed for the call."""
        if not isinstance(item, Value):
            return None
        node, proves = item.node, self.shapes.never_positive
        if (dim := self.exactly(node)) is not None:
            if not self.shapes.is_running(dim):
                return None
            if proves(-dim) and proves(dim + 1 - size):
                return dim
        return self.checked_index(item, size, f"an index is out of bounds for dimension {axis}")

    def checked_index(self, item: Value, size: Dim, problem: str) -> Dim:
        if (node := item.node, size) not in self._known:
            self.refuse_in_try()
            symbol = self._known[node, size] = self.shapes.up_to("k", size - 1)
            error = BoundsError(located(problem))
            self.add(Index(symbol, indexing.integers(item).node, size, error))
        position: Dim = self._known[node, size].size
        return position


_ARITHMETIC: dict[str, Any] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
}
