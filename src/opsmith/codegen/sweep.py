"""Writes a reduction's loops in C++: each sweep with lanes along the folded axes, and across."""

import math
from collections import Counter

from opsmith.codegen.expressions import Scope, literal, storage_type, widest
from opsmith.codegen.loop import FULL, ONE, Copy, LoopWriter, braced
from opsmith.ir.graph import Graph, Node
from opsmith.passes.kernels import Access, Kernel, Reduction, Sweep, Varies

# Running results start afresh after this many steps, which bounds a sum's error.
_ALONG_STEPS, _ACROSS_STEPS = 16, 8


def fold_primitive(fold: Node) -> str:
    return "minimum" if fold.attr == "first" else str(fold.attr)


def fold_identity(fold: Node) -> float:
    low, high = fold.dtype.bounds if fold.dtype.is_integer else (-math.inf, math.inf)
    zero = -0.0 if fold.op == "scan" and fold.dtype.kind == "f" else 0
    values = {
        "add": zero,
        "multiply": 1,
        "minimum": high,
        "maximum": low,
        "bitwise_or": 0,
        "bitwise_and": 1,
    }
    return values[fold_primitive(fold)]


def _identity(fold: Node, scope: Scope) -> str:
    return f"splat<{scope.type(fold.dtype)}>({literal(fold_identity(fold), fold.dtype)})"


class _SweepWriter(LoopWriter):
    streams = False
    access_by_variation: tuple[Access, ...]

    def __init__(self, sweep: Sweep, first_check: int) -> None:
        self.varies = sweep.varies
        self.folds = sweep.graph.outputs[len(sweep.graph.outputs) - sweep.folds :]
        self.uses = Counter(arg for node in sweep.graph.nodes() for arg in node.args)
        self.uses.update(sweep.graph.roots)
        access = tuple(self.access_by_variation[varies] for varies in sweep.varies)
        unroll = 4 if sweep.folds <= 2 else 2 if sweep.folds <= 4 else 1
        super().__init__(Kernel(sweep.graph, access), first_check, unroll)
        self.stored = range(self.first_output, len(self.operands) - sweep.folds)

    def level_of_operand(self, k: int) -> Access:
        return _Along.access_by_variation[self.varies[k]]

    def running(self, fold: Node, scope: Scope) -> str:
        return f"{scope.prefix}_fold{self.folds.index(fold)}"

    def result_operand(self, fold: Node) -> int:
        return self.stored.stop + self.folds.index(fold)

    def positions(self, copy: Copy) -> str:
        raise NotImplementedError

    def term(self, fold: Node, copy: Copy) -> str:
        """What one step adds to a running result."""
        term = copy.scope[fold.args[0]]
        if fold.attr != "first":
            return term
        return f"where({term}, {self.positions(copy)}, {_identity(fold, copy.scope)})"

    def step(self, fold: Node, copy: Copy) -> str:
        scope, arg = copy.scope, fold.args[0]
        running = self.running(fold, scope)
        is_sum = fold.attr == "add" and fold.dtype.kind == "f"
        fusable = arg.op == "multiply" and arg.attr != "strict" and self.uses[arg] == 1
        if is_sum and fusable and self.level[arg] is Access.ELEMENT:
            return f"{running} = fma({scope[arg.args[0]]}, {scope[arg.args[1]]}, {running});"
        return f"{running} = {fold_primitive(fold)}({running}, {self.term(fold, copy)});"


class _Along(_SweepWriter):
    """Lanes run along the folded loops. This class itself serves a sweep that only stores."""

    access_by_variation = (Access.SCALAR, Access.ROW, Access.ELEMENT, Access.ELEMENT)

    def __init__(self, sweep: Sweep, first_check: int, length: int | None) -> None:
        super().__init__(sweep, first_check)
        if length is not None and length <= 4096:  # one block of reduce.h
            self.cols = str(length)

    def positions(self, copy: Copy) -> str:
        return f"positions<Vec<i64, N>>(tile->first + {copy.column})"

    def term(self, fold: Node, copy: Copy) -> str:
        term, identity = super().term(fold, copy), _identity(fold, copy.scope)
        return term if copy.count == FULL else f"padded({term}, {identity}, {copy.count})"


class _AlongScan(_Along):
    def __init__(self, sweep: Sweep, first_check: int, length: int | None) -> None:
        super().__init__(sweep, first_check, length)
        self.unroll = 1

    def fold(self, node: Node, copy: Copy) -> str:
        scope, op = copy.scope, fold_primitive(node)
        lanes = f"scan_lanes({self.term(node, copy)}, {_identity(node, scope)}, OPS_FUNCTION({op}))"
        line = scope.define(node, f"{op}(total, {lanes})")
        return f"{line} total = last_lane({scope[node]});"

    def columns(self, scope: Scope) -> list[str]:
        (fold,) = self.folds
        memory, address = scope.memory(fold.dtype), f"p{self.result_operand(fold)}"
        earlier = f"{memory}::load({address}, {ONE})"
        return [
            f"auto total = tile->first ? {earlier} : {_identity(fold, scope)};",
            *super().columns(scope),
            f"{memory}::store({address}, total, {ONE});",
        ]


class _AlongSearch(_Along):
    """For a sweep that only finds a first position. It stops there, and needs no 64-bit lanes."""

    def __init__(self, sweep: Sweep, first_check: int, length: int | None) -> None:
        super().__init__(sweep, first_check, length)
        self.width = widest(node for node in self.level if node not in self.folds)

    @staticmethod
    def serves(sweep: Sweep) -> bool:
        graph = sweep.graph
        return [x.attr for x in graph.outputs] == ["first"] and not graph.checks

    def fold(self, node: Node, copy: Copy) -> str:
        return copy.scope.define(node, f"live({copy.scope[node.args[0]]}, {copy.count})")

    def columns(self, scope: Scope) -> list[str]:
        (fold,) = self.folds

        def search(copies: list[Copy]) -> list[str]:
            lines = self.statements(Access.ELEMENT, copies)
            hits = " | ".join(copy.scope[fold] for copy in copies)
            if copies[0].count == FULL:  # the tail then looks at each vector
                return [*lines, f"if (any({hits})) break;"]
            found = [f"found = tile->first + col + first_true({hits});", "break;"]
            return [*lines, *braced(f"if (any({hits}))", found)]

        return [
            f"i64 found = {literal(fold_identity(fold), fold.dtype)};",
            *self.over_columns(scope, search),
            f"__builtin_memcpy(p{self.result_operand(fold)}, &found, sizeof found);",
        ]


class _AlongFolds(_Along):
    """The copies of the body each take a short row, or a part of one long row.

    Short rows so share their branches and the folding of their lanes, and a long row is read as
    several streams. Which it is depends on the length alone, and so do the bits of the result.
    """

    def fold(self, node: Node, copy: Copy) -> str:
        if copy.count == FULL:
            return self.step(node, copy)
        total = self._total(node, copy)
        return f"{total} = {fold_primitive(node)}({total}, {self.term(node, copy)});"

    def _total(self, fold: Node, copy: Copy) -> str:
        return f"{copy.row}total{self.folds.index(fold)}"

    def _pointers(self, index: int, copy: Copy) -> list[str]:
        # Copies that are past the last row repeat it.
        row = f"(grouped && row + {index} < rows ? row + {index} : grouped ? rows - 1 : row)"
        return [
            f"char* const {copy.row}p{k} = p{k} + {row} * stride{k};"
            for k in range(self.stored.stop)
            if self.access[k]
        ]

    def _results(self, fold: Node, copies: list[Copy]) -> list[str]:
        op, address = fold_primitive(fold), f"p{self.result_operand(fold)}"
        store = (
            f"store_folds<{storage_type(fold.dtype)}>"
            f"({address} + row * {fold.dtype.size}, OPS_FUNCTION({op}), {{}});"
        )
        totals = parts = [self._total(fold, copy) for copy in copies]
        while len(parts) > 1:
            parts = [*parts[2:], f"{op}({parts[0]}, {parts[1]})"]
        return [f"if (grouped) {store.format(', '.join(totals))}", f"else {store.format(*parts)}"]

    def rows(self, scope: Scope) -> list[str]:
        names = "abcd"[: self.unroll]
        rows = [Copy(scope.inner(f"r{x}"), "", ONE, f"{x}_") for x in names]
        lines = [line for i, copy in enumerate(rows) for line in self._pointers(i, copy)]
        lines += self.statements(Access.ROW, rows)
        whole, tails, counts = [], [], []
        for i, (x, copy) in enumerate(zip(names, rows, strict=True)):
            whole.append(Copy(copy.scope.inner(x), f"{i} * gap + col", FULL, copy.row))
            column = f"rest + {i} * rest_gap"
            tails.append(Copy(copy.scope.inner(f"t{x}"), column, f"{x}_count", copy.row))
            counts.append(f"const int {x}_count = live_count(cols - ({column}), N);")
        start, gather = [], []
        for fold in self.folds:
            for copy in whole:
                total, part = self._total(fold, copy), self.running(fold, copy.scope)
                lines.append(f"auto {total} = {_identity(fold, scope)};")
                start.append(f"auto {part} = {_identity(fold, scope)};")
                gather.append(f"{total} = {fold_primitive(fold)}({total}, {part});")
        most = f"{_ALONG_STEPS} * N"
        chunk = [
            f"const i64 end = span - col < {most} ? span : col + {most};",
            *start,
            *braced("for (; col < end; col += N)", self.statements(Access.ELEMENT, whole)),
            *gather,
        ]
        lines += [
            *braced("for (i64 col = 0; col < span;)", chunk),
            *braced("if (rest < cols)", self.statements(Access.ELEMENT, tails)),
            *(line for fold in self.folds for line in self._results(fold, whole)),
        ]
        # A lone row repeats its work in every copy, which a costly body affords only if it is short.
        longest = 1024 if self.cost <= 10 else 256
        return [
            f"const bool grouped = cols <= {longest};",
            f"const i64 span = (grouped ? cols : cols / {self.unroll}) / N * N;",
            "const i64 gap = grouped ? 0 : span, rest_gap = grouped ? 0 : N;",
            f"const i64 rest = span + {self.unroll - 1} * gap;",
            *counts,
            *braced(f"for (i64 row = 0; row < rows; row += grouped ? {self.unroll} : 1)", lines),
        ]


class _Across(_SweepWriter):
    """Here `Access.ROW` as a level means once for each column, outside the loop over rows."""

    access_by_variation = (Access.SCALAR, Access.ELEMENT, Access.ROW, Access.ELEMENT)

    def positions(self, copy: Copy) -> str:
        return "splat<Vec<i64, N>>(tile->first + row)"

    def place(self, k: int, copy: Copy) -> tuple[str, str]:
        by_column = self.access[k] is Access.ELEMENT
        address, count = super().place(k, copy if by_column else Copy(copy.scope, "", ONE))
        return f"{address} + row * stride{k}" if self.varies[k] & Varies.FOLDED else address, count

    def fold(self, node: Node, copy: Copy) -> str:
        line = self.step(node, copy)
        if node.op != "scan":
            return line
        return f"{line} {copy.scope.define(node, self.running(node, copy.scope))}"

    def _strip(self, copies: list[Copy]) -> list[str]:
        lines = self.statements(Access.ROW, copies)
        after = []
        for fold in self.folds:
            for copy in copies:
                running, identity = self.running(fold, copy.scope), _identity(fold, copy.scope)
                memory, op = copy.scope.memory(fold.dtype), fold_primitive(fold)
                address, count = self.place(self.result_operand(fold), copy)
                earlier = f"{memory}::load({address}, {count})"
                if fold.op == "scan":
                    lines.append(f"auto {running} = tile->first + top ? {earlier} : {identity};")
                else:
                    lines.append(f"auto {running} = {identity};")
                    after.append(f"if (top) {running} = {op}({earlier}, {running});")
                after.append(f"{memory}::store({address}, {running}, {count});")
        body = self.statements(Access.ELEMENT, copies)
        return [*lines, *braced("for (i64 row = top; row < bottom; row++)", body), *after]

    def rows(self, scope: Scope) -> list[str]:
        band = [
            f"const i64 bottom = rows - top < {_ACROSS_STEPS} ? rows : top + {_ACROSS_STEPS};",
            *self.over_columns(scope, self._strip),
        ]
        return braced(f"for (i64 top = 0; top == 0 || top < rows; top += {_ACROSS_STEPS})", band)


def _combine(sweep: Sweep) -> Kernel:
    folds = sweep.graph.outputs[-sweep.folds :]
    inputs = tuple(Node("input", (), fold.dtype, (), k) for k, fold in enumerate(folds * 2))
    outputs = tuple(
        Node(fold_primitive(fold), (inputs[k], inputs[k + len(folds)]), fold.dtype)
        for k, fold in enumerate(folds)
    )
    return Kernel(Graph(inputs, outputs), (Access.ELEMENT,) * (3 * len(folds)))


def _bytes(name: str, values: tuple[int, ...]) -> str:
    return f"static const u8 {name}[] = {{{', '.join(map(str, values))}}};"


def reduction_definition(reduction: Reduction, name: str) -> list[str]:
    lines: list[str] = []

    def define(writer: LoopWriter | None, label: str) -> str:
        lines.extend(writer.definition(label) if writer else [])
        return label if writer else "{}"

    def over_kept(part: Sweep | None, label: str, first_check: int = 0) -> str:
        if part is None:
            return "{}"
        access = (
            Access.ELEMENT if varies or k >= len(part.graph.inputs) else Access.SCALAR
            for k, varies in enumerate(part.varies)
        )
        define(LoopWriter(Kernel(part.graph, tuple(access)), first_check, unroll=1), label)
        lines.append(_bytes(f"{label}_operands", part.operands))
        return f"{{{label}, {label}_operands}}"

    sweeps, first_check = [], 0
    scans = any(node.op == "scan" for node in reduction.sweeps[0].graph.outputs)
    for index, sweep in enumerate(reduction.sweeps):
        label = f"{name}_{index}"
        writer = _AlongScan if scans else _AlongFolds if sweep.folds else _Along
        writer = _AlongSearch if _AlongSearch.serves(sweep) else writer
        along = writer(sweep, first_check, reduction.length) if reduction.along else None
        across = _Across(sweep, first_check) if reduction.across else None
        combine = LoopWriter(_combine(sweep), unroll=1) if sweep.folds and not scans else None
        members = [
            define(along, f"{label}_along"),
            define(across, f"{label}_across"),
            define(combine, f"{label}_combine"),
            f"{label}_operands, {sweep.folds}",
            over_kept(sweep.prepare, f"{label}_prepare"),
        ]
        lines.append(_bytes(f"{label}_operands", sweep.operands))
        sweeps.append(f"{{{', '.join(members)}}}")
        first_check += len(sweep.graph.checks)
    finish = over_kept(reduction.finish, f"{name}_finish", first_check)
    counts = f"{reduction.results}, {reduction.stashes}, {str(scans).lower()}"
    return [
        *lines,
        _bytes(f"{name}_sizes", tuple(dtype.size for dtype in reduction.dtypes)),
        f"static const Sweep {name}_sweeps[] = {{{', '.join(sweeps)}}};",
        f"static constexpr Reduction {name} = "
        f"{{{name}_sweeps, {len(sweeps)}, {finish}, {name}_sizes, {counts}}};",
    ]
