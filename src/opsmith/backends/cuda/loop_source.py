"""Writes a procedure's parallel loop as one CUDA kernel, with a thread for each trip.

If it holds shared loops, each trip has a block instead. All of its threads run the other statements
alike, and barriers keep each write apart from the reads round it.

The launcher takes it for an elementwise kernel that has only numbers from the host. Those include
the addresses and strides of its arrays.
"""

from collections.abc import Sequence

from opsmith.backends.cpp import braced, storage_type, string
from opsmith.backends.cpu.scalars import Sizes, number, type_of
from opsmith.backends.cuda.host_values import MAX_VALUES, split_host
from opsmith.backends.cuda.kernel_source import device_headers, operation, unit_source
from opsmith.backends.cuda.units import DeviceUnit
from opsmith.backends.protocol import LoopCode
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64, DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Input, SizeValue
from opsmith.ir.procedure import (
    Bind,
    Fail,
    If,
    Index,
    Jump,
    Label,
    Loop,
    Move,
    Store,
    targets_of,
    walk,
)
from opsmith.ir.sizes import Dim, Symbol
from opsmith.native_tables import constant
from opsmith.passes.computes import Computation, Let, Scheduled

_BLOCK_THREADS = constant("kBlockThreads", "launch.h")
_BARRIER = "__syncthreads();"
# What `Sizes` calls.
_HELPERS = """namespace opsmith {
OPS_DEVICE i64 larger(i64 a, i64 b) { return maximum(a, b); }
OPS_DEVICE i64 divided(i64 a, i64 b) { return b > 0 ? floor_divide(a, b) : 0; }
}"""


def _dtype(variable: Node | Symbol) -> DType:
    return variable.dtype if isinstance(variable, Node) else INT64


class _Writer:
    def __init__(self, loop: Loop[Computation]) -> None:
        self.loop, self.errors = loop, list[Exception]()
        items: list[Scheduled] = list(walk(loop.body))
        items.insert(0, loop)
        self.nest = [x for x in items if isinstance(x, Loop) and x.is_parallel]
        self.own = {x.node for x in items if isinstance(x, Let)}
        self.own.update(x for item in items for x in targets_of(item))  # type: ignore[misc]
        self.has_blocks = any(isinstance(x, Loop) and x.is_shared for x in items)
        self.shared_end: Label | None = None  # of the shared loop at hand
        self.names: dict[Node | Symbol, str] = {}
        self.labels: dict[Label, str] = {}

    def _name(self, x: Node | Symbol) -> str:
        return self.names.setdefault(x, f"v{len(self.names)}")

    def _value(self, node: Node) -> str:
        if isinstance(node.op, SizeValue):
            return self._size(node.op.dim)
        return self._name(node) if node.number is None else number(node.number, node.dtype)

    def _label(self, label: Label) -> str:
        return self.labels.setdefault(label, f"label{len(self.labels)}")

    def _element(self, place: Layout) -> str:
        return f"*({storage_type(place.dtype)}*){self._size(place.address)}"

    def _failure(self, test: str, error: Exception) -> str:
        self.errors.append(error)
        call = f"fail(p.g, {len(self.errors)}, {string(str(error))})"
        if self.shared_end:  # the other threads wait for it at the barrier
            return f"if ({test}) {{ {call}; failed = true; goto {self._label(self.shared_end)}; }}"
        return f"if ({test}) return {call};"

    def _block(self, block: Sequence[Scheduled]) -> list[str]:
        lines = []
        for item in block:
            spell = self._size = Sizes(self._name)
            own = self._statement(item)
            # In braces, since a jump may not pass a declaration.
            lines += braced("", [*spell.lines, *own]) if len(spell.lines + own) > 1 else own
        return lines

    def _statement(self, item: Scheduled) -> list[str]:
        """It spells its own sizes before any of its blocks'."""
        match item:
            case Let(node, Layout() as place):
                return [f"{self._name(node)} = widen({self._element(place)});"]
            case Let(node, Node() as source):
                return [f"{self._name(node)} = {self._value(source)};"]
            case Let(node):
                return [f"{self._name(node)} = {operation(node, [*map(self._value, node.args)])};"]
            case Store(_, place, value):
                narrowed = f"narrow({storage_type(place.dtype)}{{}}, {self._value(value)})"
                line = f"{self._element(place)} = {narrowed};"
                if self.has_blocks and not self.shared_end:
                    return [_BARRIER, f"if (threadIdx.x == 0) {line}", _BARRIER]
                return [line]
            case Bind(symbol, value):
                return [f"{self._name(symbol)} = {self._value(value)};"]
            case Index(symbol, value, size, error):
                name, index, length = self._name(symbol), self._value(value), self._size(size)
                wrapped = f"{name} = {index} < 0 ? {index} + {length} : {index};"
                return [wrapped, self._failure(f"{name} < 0 || {name} >= {length}", error)]
            case Fail(test, error):
                own = self._value(test) if isinstance(test, Node) else self._size(test)
                return [self._failure(own, error)]
            case Move(scalars, symbols):
                pairs = [(self._name(to), self._value(x)) for to, x in scalars]
                pairs += ((self._name(to), self._size(x)) for to, x in symbols)
                held = [f"const auto {to}n = {x};" for to, x in pairs]
                return held + [f"{to} = {to}n;" for to, _ in pairs]
            case Label():
                return [f"{self._label(item)}:;"]
            case Jump(label):
                return [f"goto {self._label(label)};"]
            case If(test, yes, no):
                head = f"if ({self._value(test)})"
                return braced(head, self._block(yes)) + braced("else", self._block(no))
            case Loop():
                return self._repeated(item)
        raise AssertionError(f"a thread cannot run a {type(item).__name__}")

    def _repeated(self, loop: Loop[Computation]) -> list[str]:
        if not loop.counter:
            return braced("for (;;)", self._block(loop.body))
        name, count = self._name(loop.counter), self._size(loop.count)
        if loop.is_shared:
            return self._shared(loop, name, count)
        if not loop.is_parallel:
            head = f"for (const i64 end = ({name} = 0, {count}); {name} < end; {name}++)"
            return braced(head, self._block(loop.body))
        inner = self.nest[self.nest.index(loop) + 1 :]
        # The outer trip runs even if an inner loop has none, for it may fail.
        pitch = self._size(_threads(inner))
        first = f"{name} = trip / {pitch}, trip %= {pitch};"
        return [first, *braced(f"if ({name} < {count})", self._block(loop.body))]

    def _shared(self, loop: Loop[Computation], name: str, count: str) -> list[str]:
        self.shared_end = end = Label()
        head = f"for ({name} = threadIdx.x; {name} < {count}; {name} += kBlockThreads)"
        lines, self.shared_end = [_BARRIER, *braced(head, self._block(loop.body))], None
        if end not in self.labels:
            return [*lines, _BARRIER]
        wait = f"{self._label(end)}: if (__syncthreads_or(failed)) return;"
        return ["bool failed = false;", *lines, wait]

    def code(self) -> LoopCode:
        body = self._block([self.loop])
        given = [x for x in self.names if x not in self.own]
        starts = {
            x: f"*(const {type_of(_dtype(x))}*)p.values[{k}].bytes" for k, x in enumerate(given)
        }
        within = "" if self.has_blocks else " * i64(kBlockThreads) + threadIdx.x"
        lines = [
            f"i64 trip = blockIdx.x{within};",
            *(
                f"{type_of(_dtype(x))} {own} = {starts.get(x, '{}')};"
                for x, own in self.names.items()
            ),
            *body,
        ]
        assert len(given) < MAX_VALUES, "passes/gpu_loops.py allowed too many"
        inputs = tuple(Node(Input(k), (), _dtype(x)) for k, x in enumerate(given))
        unit = DeviceUnit(
            (*[0] * len(given), -1),
            unit_source(f"{device_headers(['gpu_threads.h'])}\n{_HELPERS}", 1, len(given), lines),
            prelude=split_host(Graph(inputs, inputs), [True] * len(given)).prelude,
            values=len(given),
            fails=bool(self.errors),
        )
        nodes = [x if isinstance(x, Node) else Node(SizeValue(x.size), (), INT64) for x in given]
        count = sizes.largest(self.loop.count, 0) * _threads(self.nest[1:])
        count *= _BLOCK_THREADS if self.has_blocks else 1
        return LoopCode(unit, count, nodes, self.errors)


def _threads(loops: Sequence[Loop[Computation]]) -> Dim:
    return sizes.product(sizes.largest(x.count, 1) for x in loops)


def loop_code(loop: Loop[Computation]) -> LoopCode:
    return _Writer(loop).code()
