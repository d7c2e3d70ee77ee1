"""Writes a scheduled procedure as one C++ function. `native/runtime/frame.h` is the contract."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, assert_never

from opsmith.backends import headers
from opsmith.backends.cpp import braced
from opsmith.backends.cpu import scalars
from opsmith.backends.cpu.bounds import SteadyIndices
from opsmith.backends.cpu.costs import cost_of, is_seldom_taken, is_slower_in_vectors
from opsmith.backends.cpu.fission import Ahead
from opsmith.backends.cpu.plans import PlanWriter, tried
from opsmith.backends.cpu.polling import LOOK, in_polled_strips, polled
from opsmith.backends.cpu.scalars import Sizes
from opsmith.backends.cpu.variables import Variables
from opsmith.backends.cpu.versions import FastVersion
from opsmith.backends.protocol import StepCode
from opsmith.backends.tables import STATUSES
from opsmith.ir import dtypes, sizes
from opsmith.ir.graph import Node
from opsmith.ir.layouts import Layout
from opsmith.ir.procedure import (
    Allocate,
    Bind,
    Buffer,
    Fail,
    Finally,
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
    RuntimeCall,
    Store,
    Subroutine,
    SubroutineCall,
    blocks_of,
    walk,
)
from opsmith.passes.computes import Aliases, Computation, Compute, Let, Scheduled
from opsmith.passes.plan import Step

# A nest of scalar loops is the one kind of code that the compiler vectorises for us.
FLAGS = ("-O3", "-ftree-vectorize", "-fstrict-aliasing")
_OTHER_CALLS, _NO_MEMORY = STATUSES["OtherShapes"], STATUSES["NoMemory"]
_KERNEL_TRIPS = 256  # that a step counts as, between two looks for Ctrl-C
_MOST_KERNELS = 1024  # that count, so that a trip always fits between two looks
_MOST_UNROLLED = 400
_BARRIER = 'asm volatile("" : :);'  # the compiler neither vectorises nor if-converts round it


def _weight(loop: Loop[Computation]) -> int:
    kernels = sum(isinstance(x, Compute) for x in walk(loop.body))
    return 1 + _KERNEL_TRIPS * min(kernels, _MOST_KERNELS)


def _size(item: Scheduled) -> float:
    """In statements, once all of its loops are unrolled."""
    blocks: tuple[list[Scheduled], ...] = blocks_of(item)
    inner = sum(_size(x) for block in blocks for x in block)
    own = _MOST_UNROLLED if isinstance(item, Compute) else 1
    return own + inner * (sizes.bounds(item.count)[1] if isinstance(item, Loop) else 1)


def _is_short(loop: Loop[Computation]) -> bool:
    return bool(loop.counter) and sizes.bounds(loop.count)[1] * _weight(loop) <= 64


class ProcedureWriter:
    def __init__(
        self, procedure: Procedure[Computation], code_of: Callable[[Step], StepCode]
    ) -> None:
        self.procedure, self.own = procedure, Variables(procedure)
        self.plans = PlanWriter(self.own, code_of)
        self.calls: list[Callable[[list[Any], Any], Any]] = []
        self.formats: dict[int, bytes] = {}  # of those that only make a plain result
        self._labels: dict[Label, str] = {}
        self._subroutines: dict[Subroutine, str] = {}
        self._inside: set[Index | Fail] = set()  # that a test before their loop has settled
        self._aliases = Aliases(procedure.overlaps)
        self._ahead: Ahead | None = None  # of the loop at hand
        self._memories: dict[Buffer, int] = {}
        self._depth = 0  # of loops
        self._outer: list[Loop[Computation]] = []  # those round the code at hand that are not short
        self._is_watched = False  # a loop round the code at hand looks for Ctrl-C on each trip

    def source(self) -> str:
        needs, function = self.definition()
        export = 'extern "C" const Procedure opsmith_entry = run;'
        return "\n".join(
            [headers.joined(needs), "namespace opsmith {", "", *function, export, "", "}", ""]
        )

    def definition(self) -> tuple[set[headers.Need], list[str]]:
        """The headers that it needs, and the function `run`."""
        own, body, definitions = self.own, self.procedure.body, list[str]()
        with own.function() as declarations:
            lines = [line for guard in self.procedure.guards for line in self._guard(guard)]
            parts: list[list[str]] = []
            for own.position, item in enumerate(body):
                if isinstance(item, Loop) and item.subroutine and not item.subroutine.error:
                    own.position = len(body) - 1  # what it uses must last until any call
                    definitions += self._shared(item.subroutine, item.body)
                    parts.append([])
                else:
                    parts.append(self._block([item]))
            status = "0"
            for item, part, released in zip(body, parts, own.releases(len(body)), strict=True):
                if isinstance(item, Finally):
                    status, part = "ending", [f"if (ending == {_NO_MEMORY}) return ending;"]
                    head = "const int ending = [&]() __attribute__((always_inline)) -> int"
                    lines = [*braced(head, [*lines, "return 0;"]), "();"]
                lines += part + released
        lines = [*own.operands(), *declarations, *definitions, *lines, f"return {status};"]
        return {"procedure.h", *own.headers}, braced("static int run(Frame* frame)", lines)

    def _guard(self, guard: sizes.Dim) -> list[str]:
        return self.own.statement(
            lambda: [f"if (OPS_UNLIKELY({self.own.size(guard)})) return {_OTHER_CALLS};"]
        )

    def _block(self, block: list[Scheduled]) -> list[str]:
        lines = []
        for item in block:
            lines += self.own.statement(partial(self._statement, item))
        return lines

    def _label(self, label: Label) -> str:
        return self._labels.setdefault(label, f"label{len(self._labels)}")

    def _statement(self, item: Scheduled) -> list[str]:
        own = self.own
        match item:
            case Let(node) if self._ahead and node in self._ahead.terms:
                return [f"{own.value(node)} = {self._ahead.looked_up(node, own)};"]
            case Let(node, Layout() as part, Buffer() as buffer) if element := self._element(
                buffer, part
            ):
                return [f"{own.value(node)} = {element};"]
            case Let(node, source):
                return [f"{own.value(node)} = {self._let(node, source)};"]
            case Store(buffer, layout, value) if element := self._element(buffer, layout):
                return [f"{element} = {own.value(value)};"]
            case Store(_, layout, value):
                return [scalars.stored(layout.dtype, own.size(layout.address), own.value(value))]
            case Compute():
                return self.plans.compute(item, self._depth > 0)
            case Allocate(_, buffer):
                assert buffer
                size = buffer.layout.dtype.size * sizes.product(buffer.layout.shape)
                return own.allocation(buffer, own.name(buffer.address), size, item.is_cleared)
            case Bind(symbol, value):
                return [f"{own.name(symbol)} = {own.value(value)};"]
            case Index(symbol, value) if item in self._inside:
                return [f"{own.name(symbol)} = {own.value(value)};"]
            case Index(symbol, value, size, error):
                at, length = own.name(symbol), own.size(size)
                outside = f"OPS_UNLIKELY(u64({at}) >= u64({length}))"
                wrapped = [f"{at} += {length};", f"if ({outside}) return {own.status(error)};"]
                return [f"{at} = {own.value(value)};", *braced(f"if ({outside})", wrapped)]
            case Fail() if item in self._inside:
                return []
            case Fail(condition, error):
                failed = (
                    own.value(condition) if isinstance(condition, Node) else own.size(condition)
                )
                return [f"if (OPS_UNLIKELY({failed})) return {own.status(error)};"]
            case Move():
                return self._move(item)
            case Jump(label):
                return [f"goto {self._label(label)};"]
            case If(condition, yes, no):
                kept = [_BARRIER] * is_seldom_taken(item)
                return [
                    *braced(f"if ({own.value(condition)})", kept + self._block(yes)),
                    *braced("else", self._block(no)),
                ]
            case Loop():
                self._depth += 1
                if item.subroutine:
                    lines = self._subroutine(item.subroutine, item.body)
                elif item.is_parallel:
                    lines = self._parallel(item)
                else:
                    lines = self._loop(item, "0", own.size(item.count))
                self._depth -= 1
                return lines
            case SubroutineCall(subroutine=Subroutine() as subroutine):
                name = self._subroutines[subroutine]
                return [tried(f"{name}({name if subroutine.error else 'budget'})")]
            case RuntimeCall():
                return self._runtime_call(item)
            case PythonCall():
                return self._call(item)
            case Label():
                return [f"{self._label(item)}:;"]
            case Return():
                return self._return(item)
        assert_never(item)

    def _return(self, item: Return) -> list[str]:
        if not item.function:
            return ["return 0;"]
        if item.format:
            self.formats[len(self.calls)] = item.format
        self.calls.append(item.function)
        words = self._words(item.results)
        return [*words, f"return frame->call(frame, {len(self.calls) - 1}, words, nullptr);"]

    def _element(self, buffer: Buffer, layout: Layout) -> str | None:
        """One that the compiler knows to be in no other buffer, and so may keep in a register."""
        overlaps, dtype = self.procedure.overlaps, layout.dtype
        is_shared = buffer.operand is not None and overlaps.count(overlaps[buffer.operand]) > 1
        is_plain = dtype is buffer.layout.dtype and dtype.kind in "iuf" and not dtype.is_half
        if is_shared or buffer.sources is not None or not is_plain:
            return None
        number = self._memories.setdefault(buffer, len(self._memories))
        kind = f"Element<{number}, {scalars.type_of(dtype)}>"
        return f"(({kind}*){self.own.size(layout.address)})->value"

    def _let(self, node: Node, source: Node | Layout | None) -> str:
        if isinstance(source, Layout):
            return scalars.loaded(node.dtype, self.own.size(source.address))
        if source:
            return self.own.value(source)
        self.own.needs([node])
        return scalars.expression(node, list(map(self.own.value, node.args)))

    def _move(self, move: Move) -> list[str]:
        own = self.own
        for view in (to for to, _ in move.buffers if to.owner):
            own.borrow(view)
        pairs = [(own.value(to), own.value(value)) for to, value in move.scalars]
        pairs += [(own.name(to), own.size(dim)) for to, dim in move.symbols]
        blocks = [(own.block(to), own.block(x)) for to, x in move.buffers if not to.owner]
        return [
            *(f"const auto new{k} = {value};" for k, (_, value) in enumerate(pairs)),
            *(f"Block* const block{k} = shared({block});" for k, (_, block) in enumerate(blocks)),
            *(f"{to} = new{k};" for k, (to, _) in enumerate(pairs)),
            *(f"replace(frame, {to}, block{k});" for k, (to, _) in enumerate(blocks)),
        ]

    def _loop(self, loop: Loop[Computation], begin: str, end: str) -> list[str]:
        """A look for Ctrl-C is a call, across which no float stays in a register. So an innermost
        loop looks only between strips of trips. If an array's size bounds it, it leaves that to
        the loop round it."""
        if loop.counter:
            self.own.name(loop.counter)  # or a parallel loop in the body would take it for its own
        depth, weight = self._depth, _weight(loop)

        def poll(trips: str) -> list[str]:
            return polled(f"{trips} * {weight}")

        items = list(walk(loop.body))
        is_outer = any(isinstance(x, Loop) and not _is_short(x) for x in items)
        if not loop.counter and is_outer:
            return braced("for (;;)", [*poll("1"), *self._trip(loop)])
        if not loop.counter:
            strip = braced(f"while ((budget -= {weight}) >= 0)", self._trip(loop))
            return braced("for (;;)", [*strip, *LOOK])
        i, start, stop = self.own.name(loop.counter), f"start{depth}", f"stop{depth}"
        trips = None if _is_short(loop) else self._versions(loop, is_outer, start, stop)
        if trips is None:
            head = f"for (i64 {stop} = ({i} = {begin}, {end}); {i} < {stop}; {i}++)"
            is_tiny = not is_outer and isinstance(loop.count, int) and _size(loop) <= _MOST_UNROLLED
            unrolled = [f"#pragma GCC unroll {loop.count}"] * is_tiny
            return [*unrolled, *braced(head, [*poll("1") * is_outer, *self._trip(loop)])]
        if not (is_outer or SteadyIndices(loop).is_bounded_by_memory()):
            return in_polled_strips((begin, end), str(depth), weight, trips)
        count = f"({stop} - {start})"
        spent = [f"budget -= {count};"] if self._is_watched else poll(count)
        ends = f"const i64 {start} = {begin}, {stop} = {end};"
        return braced("", [ends, *braced(f"if ({start} < {stop})", [*spent, *trips])])

    def _versions(
        self, plain: Loop[Computation], is_outer: bool, start: str, stop: str
    ) -> list[str] | None:
        """None for an outer loop that has only its plain form."""
        if not (fast := FastVersion.of(plain, self._outer, is_outer, self._aliases)):
            return None
        loop, checked = fast.interior.loop, []
        if fast.differs:
            checked = [*polled("1") * is_outer, *self._trip(plain)]
            for label in (x for x in walk(loop.body) if isinstance(x, Label)):
                self._labels[label] = f"{self._label(label)}_again"
            self._inside |= fast.steady.settled
        self._ahead = fast.ahead
        trip, self._ahead = self._trip(loop), None
        return fast.lines(self.own, start, stop, checked, trip)

    def _trip(self, loop: Loop[Computation]) -> list[str]:
        outer, self._is_watched = self._is_watched, True
        around, self._outer = self._outer, self._outer + [loop] * (not _is_short(loop))
        lines, self._is_watched, self._outer = self._block(loop.body), outer, around
        looked_up = self._ahead.terms if self._ahead else ()
        is_scalar = not _is_short(loop) and is_slower_in_vectors(loop, looked_up)
        return [_BARRIER] * is_scalar + lines

    def _function(self, subroutine: Subroutine, block: list[Scheduled]) -> tuple[str, list[str]]:
        """Its name, and its body."""
        own, name = self.own, f"call{len(self._subroutines)}"
        self._subroutines[subroutine] = name
        for x in subroutine.shared:  # so that they are declared outside
            declare: Any = {Node: own.value, Buffer: own.block}.get(type(x), own.name)
            declare(x)
        with own.function(has_budget=not subroutine.error) as declarations:
            lines = self._block(block)
        return name, [*declarations, *lines, "return 0;"]

    def _shared(self, subroutine: Subroutine, block: list[Scheduled]) -> list[str]:
        """Calls may nest without loops, so each counts towards the next look for Ctrl-C."""
        self._depth += 1
        name, body = self._function(subroutine, block)
        self._depth -= 1
        head = f"const auto {name} = [&](i64& budget) __attribute__((noinline)) -> int"
        return [*braced(head, [*polled(str(_KERNEL_TRIPS)), *body]), ";"]

    def _subroutine(self, subroutine: Subroutine, block: list[Scheduled]) -> list[str]:
        own, watch = self.own, f"watch{len(self._subroutines)}"
        name, body = self._function(subroutine, block)
        assert subroutine.error
        enter = tried(f"{watch}.enter(frame, {own.status(subroutine.error)})")
        function = braced(f"const auto {name}_ = [&](const auto& {name}) -> int", [enter, *body])
        return [f"CallWatch {watch};", *function, ";", tried(f"{name}_({name}_)")]

    def _parallel(self, loop: Loop[Computation]) -> list[str]:
        own, roughly = self.own, Sizes(self.own.name, "f64")
        sums = [(scalars.type_of(x.dtype), own.value(x), x) for x in loop.sums]
        cost = roughly(cost_of([loop]))
        lines = [*roughly.lines, f"const i64 trips = {own.size(loop.count)};"]
        lines.append(f"const Cut cut(frame, trips, {cost}, {loop.is_asked:d}, {bool(sums):d});")
        lines += [
            f"{x[0]} sums{k}[kChunks], *const parts{k} = sums{k};" for k, x in enumerate(sums)
        ]
        with own.function() as body:
            trips = self._loop(loop, "cut.start(chunk)", "cut.start(chunk + 1)")
        body += [
            f"{kind} {name} = {'true' if x.dtype is dtypes.BOOL else f'-{kind}(0)'};"
            for kind, name, x in sums
        ]
        body += [*trips, *(f"parts{k}[chunk] = {name};" for k, (_, name, _) in enumerate(sums))]
        head = (
            "const auto work = [=](Frame* frame, i64 chunk) __attribute__((always_inline)) -> int"
        )
        lines += [*braced(head, [*body, "return 0;"]), ";", tried("cut.run(frame, work)")]
        for k, (_, name, node) in enumerate(sums):
            add = f"{name} {'&' if node.dtype is dtypes.BOOL else '+'}= sums{k}[chunk];"
            if node.dtype.is_integer:
                add = f"__builtin_add_overflow({name}, sums{k}[chunk], &{name})"
                error = loop.sums[node]
                add = f"if ({add}) return {own.status(error)};" if error else f"{add};"
            lines.append(f"for (i64 chunk = 0; chunk < cut.chunks; chunk++) {add}")
        return lines

    def _words(self, operands: Sequence[Node | Part]) -> list[str]:
        own, lines, words = self.own, [], [str(len(operands))]
        for k, operand in enumerate(operands):
            if isinstance(operand, Node):
                lines += own.cell(f"cell{k}", operand, True)
                words += ["0", f"(i64)cell{k}", str(dtypes.ALL.index(operand.dtype)), "0"]
                continue
            buffer, x = operand
            dims = (x.address, dtypes.ALL.index(x.dtype), len(x.shape), *x.shape, *x.strides)
            words += [f"(i64){own.block(buffer)}", *map(own.size, dims)]
        return [*lines, f"const i64 words[] = {{{', '.join(words)}}};"]

    def _call(self, call: PythonCall) -> list[str]:
        own, taken, at = self.own, [], 0
        self.calls.append(call.function)
        for result in call.results:
            block = f"((Block*)results[{at}])"
            if isinstance(result, Node):
                value = scalars.loaded(result.dtype, f"(i64){block}->data")
                taken += [f"{own.value(result)} = {value};", f"frame->release({block});"]
            else:
                taken += [f"replace(frame, {own.block(result)}, {block});"]
                taken += [f"{own.name(result.address)} = (i64){block}->data;"]
                shape, strides = result.layout.shape, result.layout.strides
                for k, dim in enumerate((*shape, *strides * (result.sources is not None)), at + 1):
                    taken.append(f"{own.name(*sizes.symbols(dim))} = results[{k}];")
                at += 2 * len(shape)
            at += 1
        run = tried(f"frame->call(frame, {len(self.calls) - 1}, words, results)")
        return [*self._words(call.operands), f"i64 results[{at + 1}];", run, *taken]

    def _runtime_call(self, call: RuntimeCall) -> list[str]:
        own, lines, args, taken = self.own, [], ["frame"], []
        own.headers.add(call.header)
        for k, result in enumerate(call.results):
            if isinstance(result, Node):
                args.append(own.value(result))
                continue
            layout, part = result.layout, f"part{k}"
            lines.append(f"Part<{len(layout.shape)}> {part};")
            args.append(part)
            fields = {result.address: "address"}
            for name, dims in ("strides", layout.strides), ("shape", layout.shape):
                atoms = enumerate(map(sizes.lone_atom, dims))
                fields |= {x: f"{name}[{d}]" for d, x in atoms if isinstance(x, sizes.Symbol)}
            if result.owner:
                own.borrow(result)
            else:
                taken.append(f"replace(frame, {own.block(result)}, {part}.block);")
            taken += (f"{own.name(symbol)} = {part}.{field};" for symbol, field in fields.items())
        args += (own.value(x) if isinstance(x, Node) else self._part(*x) for x in call.operands)
        return [*lines, tried(f"{call.name}({', '.join(args)})"), *taken]

    def _part(self, buffer: Buffer, layout: Layout) -> str:
        shape, strides = (", ".join(map(self.own.size, x)) for x in (layout.shape, layout.strides))
        fields = (
            f"{self.own.block(buffer)}, {self.own.size(layout.address)}, {{{shape}}}, {{{strides}}}"
        )
        return f"Part<{len(layout.shape)}>{{{fields}}}"
