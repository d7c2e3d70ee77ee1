"""Encodes a scheduled procedure as a program, for a GPU's host to run.

Each variable has registers that steps set: a symbol one, and a host scalar two, which hold its
bytes. A statement's instructions start from copies of those, so none is shared across a change.
Each buffer has a slot, and slots may share memory.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import groupby
from typing import NamedTuple, assert_never

import numpy as np

from opsmith.backends.program import Encoded, StepLabel, StepWriter, step_words
from opsmith.backends.protocol import LoopCode, Needs, Program, StepCode
from opsmith.backends.registers import Register, Registers, Word
from opsmith.backends.tables import INSTRUCTIONS, STATUSES, STEP_KINDS
from opsmith.ir import sizes
from opsmith.ir.dtypes import UINT8, DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Const, Input, SizeValue
from opsmith.ir.procedure import (
    Allocate,
    Bind,
    Buffer,
    Fail,
    If,
    Index,
    Jump,
    Label,
    Loop,
    Move,
    Part,
    Procedure,
    PythonCall,
    Return,
    Store,
    Variable,
)
from opsmith.ir.sizes import Atom, Dim, Symbol
from opsmith.passes.computes import Computation, Compute, Detour, Let, Scheduled
from opsmith.passes.kernels import Access, Kernel
from opsmith.passes.memory import buffers, plan_workspace
from opsmith.passes.plan import Plan, Step

_MOST_SCALARS = 12  # in one kernel, whose operands the runtime limits
Code = Callable[[Plan, tuple[bool, ...]], Sequence[StepCode]]  # given which inputs are the host's
Loops = Callable[[Loop[Computation]], LoopCode]


class HostProgram(NamedTuple):
    """Its first registers are, for each operand, the words of its `Operand` and then two for its
    bytes. Its first slots hold the operands."""

    program: Program  # its table also has the CPU's kernels, for scalars
    raised: dict[int, Exception]  # by their statuses, the errors of statements
    calls: list[
        PythonCall | Return
    ]  # each gets two words for a scalar, and a layout's for an array


def scalar_words(value: object, dtype: DType) -> list[int]:
    with np.errstate(all="ignore"):
        content = np.array(value).astype(dtype.numpy).tobytes()
    return np.frombuffer(content.ljust(16, b"\0"), np.int64).tolist()  # type: ignore[no-any-return]


def _is_positive(dim: Dim) -> Dim:
    return 1 - sizes.largest(1 - sizes.largest(dim, 0), 0)


def _overlaps(a: Layout, b: Layout) -> Dim:
    """1 if their extents meet, and else 0."""

    def end(layout: Layout, sign: int) -> Dim:
        reaches = (sign * (n - 1) * x for n, x in zip(layout.shape, layout.strides, strict=True))
        return sum(sizes.largest(reach, 0) for reach in reaches)

    def passes(low: Layout, high: Layout) -> Dim:
        room = end(low, 1) + low.dtype.size + end(high, -1)
        return _is_positive(low.address - high.address + room)

    return passes(a, b) * passes(b, a)


class _Registers(Registers):
    def __init__(self) -> None:
        super().__init__()
        self.cells: dict[Hashable, list[Register]] = {}
        self.used: set[Symbol] = set()

    def cell(self, variable: Hashable, count: int = 1) -> list[Register]:
        """In the block after the call's own. They start as zero."""
        if variable not in self.cells:
            self.cells[variable] = [Register(self.blocks[2]) for _ in range(count)]
            self.blocks[2].given += self.cells[variable]
        return self.cells[variable]

    def _atom(self, atom: Atom) -> Register:
        is_known = atom in self.atoms or atom in self.constants or atom in self.held_sizes
        if isinstance(atom, Symbol) and not is_known:
            self.used.add(atom)
            self.atoms[atom] = self.copy(self.cell(atom)[0])
        return super()._atom(atom)


class _Writer(StepWriter):
    registers: _Registers

    def __init__(self, procedure: Procedure[Computation], code: Code, loops: Loops) -> None:
        super().__init__(_Registers(), (), [])
        self.code, self.loops, self.end = code, loops, StepLabel()
        self.raised: dict[int, Exception] = {}
        self.calls: list[PythonCall | Return] = []
        self.labels: dict[Label, StepLabel] = {}
        self.slots: dict[Hashable, int] = {k: k for k in range(len(procedure.operands))}
        self.operands: list[list[Register]] = []  # the bytes of those that are numbers
        self.registers.constants |= procedure.constants
        for x in procedure.operands:
            symbols = (x.address, *x.shape, *x.strides, *[x.number] * bool(x.number))
            self.registers.given(symbol.size for symbol in symbols if symbol)
            self.operands.append(self.registers.given([0, 0]))

    @contextmanager
    def _fresh(self) -> Iterator[None]:
        """Sizes in it see the variables as they are now."""
        with self.registers.scope():
            self.items.append(self.registers.new_block())
            yield

    def _slot(self, user: Hashable) -> int:
        if isinstance(user, Buffer):
            self.registers.used.add(user.address)
            user = user if user.operand is None else user.operand
        return self.slots.setdefault(user, len(self.slots))

    def _status(self, error: Exception) -> int:
        self.errors.append((type(error), ""))
        self.raised[len(self.errors)] = error
        return len(self.errors)

    def _set(self, symbol: Symbol, register: Register) -> None:
        self._emit("move", self.registers.cell(symbol)[0], register)

    def _jump(self, label: StepLabel) -> None:
        self._emit("branch", self.registers.value(0), target=label)

    def _bytes(self, node: Node) -> list[Register]:
        registers = self.registers
        match node.op:
            case Const(value):
                return list(map(registers.value, scalar_words(value, node.dtype)))
            case SizeValue(dim):
                return [registers.value(dim), registers.value(0)]
            case Variable(int(operand)):
                return self.operands[operand]
        return registers.cell(node, 2)

    def _address(self, node: Node) -> Register:
        """Only a complex number needs its second register, and no constant is one."""
        return self.registers.instruction(INSTRUCTIONS["AddressOf"], self._bytes(node)[0])

    def _assign(self, node: Node, sources: Sequence[Register]) -> None:
        for pair in zip(self._bytes(node), sources[: 1 + (node.dtype.size > 8)], strict=False):
            self._emit("move", *pair)

    def _read(self, node: Node, address: Dim) -> None:
        size = node.dtype.size
        for offset, register in zip(range(0, size, 8), self._bytes(node), strict=False):
            self._emit("read", register, self.registers.checked(address + offset), min(size, 8))

    def body(self, block: Sequence[Scheduled]) -> None:
        """Memory goes after the last of the outermost statements that uses it."""
        ends: list[list[Encoded]] = []
        last: dict[Symbol, int] = {}
        parts = []
        for group in _groups(block):
            self.registers.used, self.items = set(), []
            self._block(group)
            last |= dict.fromkeys(self.registers.used, len(ends))
            parts.append(self.items)
            ends.append([])
        nothing = self._slot("nothing")
        for user, slot in self.slots.items():
            if isinstance(user, Buffer):
                ends[last[user.address]].append(Encoded([STEP_KINDS["share"], slot, nothing]))
        steps = (x for pair in zip(parts, ends, strict=True) for part in pair for x in part)
        self.items = [self.registers.blocks[2], *steps, self.end]

    def _block(self, block: Sequence[Scheduled]) -> None:
        for group in _groups(block):
            with self._fresh():
                if lets := [x.node for x in group if isinstance(x, Let) and not x.source]:
                    self._scalars(lets)
                else:
                    self._statement(group[0])

    def _scalars(self, nodes: Sequence[Node]) -> None:
        """One kernel of the CPU computes them."""
        sources = dict.fromkeys(
            x for node in nodes for x in node.args if x not in nodes and x.number is None
        )
        new = {x: Node(Input(k), (), x.dtype) for k, x in enumerate(sources)}
        inputs = tuple(new.values())
        for node in nodes:
            new[node] = Node(node.op, tuple(new.get(x, x) for x in node.args), node.dtype)
        operands = [self._address(x) for x in (*sources, *nodes)]
        graph = Graph(inputs, tuple(new[x] for x in nodes))
        unit = self.registers.entry(Kernel(graph, (Access.SCALAR,) * len(operands)))
        self._emit("scalars", unit, len(operands), *operands)

    def _statement(self, item: Scheduled) -> None:
        registers = self.registers
        match item:
            case Let(node, Layout() as part):
                self._read(node, part.address)
            case Let(node, source):
                assert isinstance(source, Node)
                self._assign(node, self._bytes(source))
            case Compute():
                self._compute(item)
            case Allocate(_, buffer):
                assert buffer and not item.is_cleared
                size = buffer.layout.dtype.size * sizes.product(buffer.layout.shape)
                self._set(buffer.address, self._allocated(buffer, size))
            case Bind(symbol, value):
                self._set(symbol, self._bytes(value)[0])
            case Index():
                self._index(item)
            case Fail(test, error):
                failed = self._bytes(test)[0] if isinstance(test, Node) else registers.value(test)
                self._emit("require", failed, self._status(error))
            case Move():
                self._move(item)
            case Label():
                self.items.append(self.labels.setdefault(item, StepLabel()))
            case Jump(label):
                self._jump(self.labels.setdefault(label, StepLabel()))
            case If(condition, yes, no):
                otherwise, end = StepLabel(), StepLabel()
                self._emit("branch", self._bytes(condition)[0], target=otherwise)
                self._block(yes)
                self._jump(end)
                self.items.append(otherwise)
                self._block(no)
                self.items.append(end)
            case Loop(is_parallel=True):
                self._launch(self.loops(item))
            case Loop():
                self._repeat(item)
            case PythonCall(operands=operands):
                self._call(item, operands)
            case Return(function, results):
                if function:
                    self._call(item, results)
                self._jump(self.end)
            case Store():
                raise AssertionError("on a GPU, each store is a kernel")
            case _:
                assert_never(item)

    def _allocated(self, user: Hashable, size: Dim) -> Register:
        return self._set_by("allocate", self._slot(user), self.registers.checked(size))

    def _index(self, item: Index) -> None:
        registers, given = self.registers, Symbol("index")
        registers.atoms[given] = registers.copy(self._bytes(item.value)[0])
        # Clipped first, so that no sum can overflow.
        clipped = -sizes.largest(-sizes.largest(given.size, -1 - item.size), -item.size)
        at = clipped + item.size * _is_positive(-clipped)
        outside = sizes.largest(sizes.largest(-at, at - item.size + 1), 0)
        self._emit("require", registers.value(outside), self._status(item.error))
        self._set(item.symbol, registers.value(at))

    def _move(self, move: Move) -> None:
        """It reads all of its sources before it sets anything."""
        registers = self.registers
        scalars = [(to, list(map(registers.copy, self._bytes(x)))) for to, x in move.scalars]
        symbols = [(to, registers.value(dim)) for to, dim in move.symbols]
        for to, sources in scalars:
            self._assign(to, sources)
        for symbol, register in symbols:
            self._set(symbol, register)
        spares = [self._slot(("moved", k)) for k in range(len(move.buffers))]
        for spare, (_, buffer) in zip(spares, move.buffers, strict=True):
            self._emit("share", spare, self._slot(buffer))
        for spare, (buffer, _) in zip(spares, move.buffers, strict=True):
            self._emit("share", self._slot(buffer), spare)
            self._emit("share", spare, self._slot("nothing"))

    def _repeat(self, loop: Loop[Computation]) -> None:
        registers, top, end = self.registers, StepLabel(), StepLabel()
        (counter,), (count,) = registers.cell(loop.counter or loop), registers.cell((loop, "count"))
        with self._fresh():
            self._emit("move", count, registers.checked(loop.count if loop.counter else 2**63 - 1))
        self._emit("move", counter, registers.value(0))
        self._emit("branch", count, target=end)
        self.items.append(top)
        self._block(loop.body)
        self._emit("loop", counter, count, registers.value(1), target=top)
        self.items.append(end)

    def _launch(self, code: LoopCode) -> None:
        """As an elementwise kernel, whose one result is never stored."""
        registers, shape, reads = self.registers, (code.threads,), []
        for node in code.numbers:
            registers.atoms[cell := Symbol("cell")] = self._address(node)
            reads.append(Layout(cell.size, shape, (0,), node.dtype))
        registers.checked(code.threads)
        step = Step(
            "map", Kernel(Graph((), ()), ()), shape, (*reads,), (Layout(0, shape, (1,), UINT8),)
        )
        units = [registers.entry(code.unit)]
        self.items.append(Encoded(step_words(step, units, len(self.errors), registers.value)))
        self.kinds.add(step.kernel.step_kind)
        if list(map(self._status, code.errors)):
            self._emit("wait")

    def _call(self, statement: PythonCall | Return, operands: Sequence[Node | Part]) -> None:
        words: list[Word] = []
        slots = [self._slot(x[0]) for x in operands if not isinstance(x, Node)]
        for x in operands:
            if isinstance(x, Node):
                words += self._bytes(x)
            else:
                words += map(self.registers.value, (x[1].address, *x[1].shape, *x[1].strides))
        self._emit("call", len(self.calls), len(words), len(slots), *words, *slots)
        self.calls.append(statement)

    def _compute(self, compute: Compute) -> None:
        registers, plan, detour = self.registers, compute.plan, compute.detour
        for symbol, node in compute.reads.items():
            registers.atoms[symbol] = self._address(node)
        for symbol, node in compute.writes.items():
            registers.atoms[symbol] = self._allocated(symbol, node.dtype.size)
        strays = self._aim(plan.outputs[0], detour) if detour else 0
        self._run(plan, tuple(not buffers(x).isdisjoint(compute.reads) for x in plan.inputs))
        if detour and detour.copy:
            self._emit("branch", registers.value(strays), target=(end := StepLabel()))
            self._run(detour.copy, (False,))
            self.items.append(end)
        for symbol, node in compute.writes.items():
            self._read(node, symbol.size)

    def _aim(self, out: Layout, detour: Detour) -> Dim:
        """Sets the symbols of the plan's output. Gives 1 if that is a temporary, and else 0."""
        registers, target, strays = self.registers, detour.target, Symbol("strays", 0, 1)
        aside = dense = Layout.dense(0, out.shape, out.dtype)
        meets = (_overlaps(target, x) for x in detour.hazards or ())
        is_unfit = int(detour.hazards is None)
        registers.atoms[strays] = registers.value(reduce(sizes.largest, [is_unfit, *meets]))
        if detour.copy:
            aside = Layout.dense((place := Symbol("detour")).size, out.shape, out.dtype)
            registers.atoms[place] = self._allocated("detour", strays.size * dense.bytes)
        sides = ((x.address, *x.strides) for x in (out, dense, target, aside))
        for own, fixed, direct, other in zip(*sides, strict=True):
            if own != fixed:
                (symbol,) = sizes.symbols(own)
                registers.atoms[symbol] = registers.value(direct + strays.size * (other - direct))
        return strays.size

    def _run(self, plan: Plan, on_host: tuple[bool, ...]) -> None:
        self.codes, slots = iter(self.code(plan, on_host)), plan_workspace(plan)[0]
        self.plan(
            plan, self._allocated("workspace", sum(slots)) if slots else self.registers.value(0)
        )

    def _kernel(self, step: Step) -> None:
        """No write may follow an error, so the host waits for each kernel that checks its data."""
        errors, end = len(self.errors), StepLabel()
        source, to = step.reads[0] if step.reads else None, step.writes[0]
        if step.label == "start" and source and source.dtype is to.dtype:
            # A scatter in place has nothing to start from.
            pairs = zip((source.address, *source.strides), (to.address, *to.strides), strict=True)
            differs = sum(sizes.magnitude(a - b) for a, b in pairs)
            self._emit("branch", self.registers.value(differs), target=end)
        super()._kernel(step)
        if len(self.errors) > errors:
            self._emit("wait")
        self.items.append(end)


def _groups(block: Sequence[Scheduled]) -> Iterator[list[Scheduled]]:
    """Each statement alone, but runs of operations on scalars together."""
    for is_run, group in groupby(block, lambda x: isinstance(x, Let) and not x.source):
        items, most = list(group), _MOST_SCALARS if is_run else 1
        yield from (items[k : k + most] for k in range(0, len(items), most))


def encode_procedure(procedure: Procedure[Computation], code: Code, loops: Loops) -> HostProgram:
    writer = _Writer(procedure, code, loops)
    registers = writer.registers
    tests = [word for x in procedure.guards for word in (registers.value(x), STATUSES["Unfit"])]
    no_workspace = registers.value(0)
    early, late = registers.blocks[0], registers.new_block()
    registers.given([0])  # the workspace
    registers.new_block()
    writer.body(procedure.body)
    words = [registers.number(), *early.words()[0], len(tests) // 2, *tests, no_workspace]
    words += *(word for own in late.words() for word in own), *writer.words()
    numbers = [word.number if isinstance(word, Register) else word for word in words]
    program = Program(numbers, registers.table, writer.errors, [], frozenset(writer.kinds), Needs())
    return HostProgram(program, writer.raised, writer.calls)
