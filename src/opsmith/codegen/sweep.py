"""Writes a reduction's loops in C++: each sweep with lanes along the folded axes, and across."""

import math
from collections import Counter

from opsmith.codegen.expressions import Scope, literal
from opsmith.codegen.loop import Copy, LoopWriter, braced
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

    def __init__(self, sweep: Sweep, access: dict[Varies, Access], first_check: int) -> None:
        self.varies = sweep.varies
        self.folds = sweep.graph.outputs[len(sweep.graph.outputs) - sweep.folds :]
        self.uses = Counter(arg for node in sweep.graph.nodes() for arg in node.args)
        self.uses.update(sweep.graph.roots)
        super().__init__(Kernel(sweep.graph, tuple(access[v] for v in sweep.varies)), first_check)
        self.stored = range(self.first_output, len(self.operands) - sweep.folds)
        self.unroll = min(self.unroll, max(1, 8 // max(1, sweep.folds)))

    def level_of_operand(self, k: int) -> Access:
        return (Access.SCALAR, Access.ROW, Access.ELEMENT, Access.ELEMENT)[self.varies[k]]

    def running(self, fold: Node, scope: Scope) -> str:
        return f"{scope.prefix}_fold{self.folds.index(fold)}"

    def result_operand(self, fold: Node) -> int:
        return self.stored.stop + self.folds.index(fold)

    def positions(self, column: str) -> str:
        raise NotImplementedError

    def term(self, fold: Node, copy: Copy) -> str:
        """What one step adds to a running result."""
        scope, column = copy
        if fold.attr != "first":
            return scope[fold.args[0]]
        return f"where({scope[fold.args[0]]}, {self.positions(column)}, {_identity(fold, scope)})"

    def step(self, fold: Node, copy: Copy) -> str:
        scope, arg = copy[0], fold.args[0]
        running = self.running(fold, scope)
        fusable = arg.op == "multiply" and arg.attr != "strict" and self.uses[arg] == 1
        if (
            fold.attr == "add"
            and fold.dtype.kind == "f"
            and fusable
            and self.level[arg] is Access.ELEMENT
        ):
            return f"{running} = fma({scope[arg.args[0]]}, {scope[arg.args[1]]}, {running});"
        return f"{running} = {fold_primitive(fold)}({running}, {self.term(fold, copy)});"


class _Along(_SweepWriter):
    def __init__(self, sweep: Sweep, first_check: int, length: int | None) -> None:
        access = dict(
            zip(
                map(Varies, range(4)),
                (Access.SCALAR, Access.ROW, *[Access.ELEMENT] * 2),
                strict=True,
            )
        )
        super().__init__(sweep, access, first_check)
        self.scans = any(fold.op == "scan" for fold in self.folds)
        self.unroll = 1 if self.scans else self.unroll
        if length is not None and length <= 4096:  # one block of reduce.h
            self.cols = str(length)

    def positions(self, column: str) -> str:
        return f"positions<Vec<i64, N>>(tile->first + {column})"

    def fold(self, node: Node, copy: Copy, count: str) -> str:
        scope, total = copy[0], f"r_fold{self.folds.index(node)}"
        term, identity, op = self.term(node, copy), _identity(node, scope), fold_primitive(node)
        term = term if count == "Full{}" else f"padded({term}, {identity}, count)"
        if node.op == "scan":
            line = scope.define(
                node, f"{op}({total}, scan_lanes({term}, {identity}, OPS_FUNCTION({op})))"
            )
            return f"{line} {total} = last_lane({scope[node]});"
        return self.step(node, copy) if count == "Full{}" else f"{total} = {op}({total}, {term});"

    def columns(self, scope: Scope) -> list[str]:
        copies, stride = self.copies(scope), f"{self.unroll} * N"
        before, start, gather, after = ["i64 col = 0;"], [], [], []
        for fold in self.folds:
            total, identity, op = (
                self.running(fold, scope),
                _identity(fold, scope),
                fold_primitive(fold),
            )
            memory, address = scope.memory(fold.dtype), f"p{self.result_operand(fold)}"
            if fold.op == "scan":
                before.append(
                    f"auto {total} = tile->first ? {memory}::load({address}, One{{}}) : {identity};"
                )
                after.append(f"{memory}::store({address}, {total}, One{{}});")
                continue
            parts = [self.running(fold, inner) for inner, _ in copies]
            before.append(f"auto {total} = {identity};")
            start += [f"auto {part} = {identity};" for part in parts]
            while len(parts) > 1:
                parts = [*parts[2:], f"{op}({parts[0]}, {parts[1]})"]
            gather.append(f"{total} = {op}({total}, {parts[0]});")
            after.append(
                f"{memory}::store({address}, fold_lanes({total}, OPS_FUNCTION({op})), One{{}});"
            )
        body = self.statements(Access.ELEMENT, copies, "Full{}")
        most = f"{_ALONG_STEPS} * {stride}"
        chunk = [
            f"const i64 end = cols - col < {most} ? cols : col + {most};",
            *start,
            *braced(f"for (; col + {stride} <= end; col += {stride})", body),
            *gather,
        ]
        tail = self.tail(self.statements(Access.ELEMENT, [(scope.inner("t"), "col")], "count"))
        return [*before, *braced(f"while (col + {stride} <= cols)", chunk), *tail, *after]


class _Across(_SweepWriter):
    """Here `Access.ROW` as a level means once for each column, outside the loop over rows."""

    def __init__(self, sweep: Sweep, first_check: int) -> None:
        access = dict(
            zip(
                map(Varies, range(4)),
                (Access.SCALAR, Access.ELEMENT, Access.ROW, Access.ELEMENT),
                strict=True,
            )
        )
        super().__init__(sweep, access, first_check)

    def positions(self, column: str) -> str:
        return "splat<Vec<i64, N>>(tile->first + row)"

    def place(self, k: int, column: str, count: str) -> tuple[str, str]:
        by_column = self.access[k] is Access.ELEMENT
        address, count = super().place(
            k, column if by_column else "", count if by_column else "One{}"
        )
        return f"{address} + row * stride{k}" if self.varies[k] & Varies.FOLDED else address, count

    def fold(self, node: Node, copy: Copy, count: str) -> str:
        line = self.step(node, copy)
        return (
            f"{line} {copy[0].define(node, self.running(node, copy[0]))}"
            if node.op == "scan"
            else line
        )

    def _strip(self, copies: list[Copy], count: str) -> list[str]:
        lines = self.statements(Access.ROW, copies, count)
        after = []
        for fold in self.folds:
            for scope, column in copies:
                running, identity, memory = (
                    self.running(fold, scope),
                    _identity(fold, scope),
                    scope.memory(fold.dtype),
                )
                address, _ = self.place(self.result_operand(fold), column, count)
                earlier = f"{memory}::load({address}, {count})"
                if fold.op == "scan":
                    lines.append(f"auto {running} = tile->first + top ? {earlier} : {identity};")
                else:
                    lines.append(f"auto {running} = {identity};")
                    after.append(
                        f"if (top) {running} = {fold_primitive(fold)}({earlier}, {running});"
                    )
                after.append(f"{memory}::store({address}, {running}, {count});")
        body = self.statements(Access.ELEMENT, copies, count)
        return [*lines, *braced("for (i64 row = top; row < bottom; row++)", body), *after]

    def rows(self, scope: Scope) -> list[str]:
        stride = f"{self.unroll} * N"
        band = [
            f"const i64 bottom = rows - top < {_ACROSS_STEPS} ? rows : top + {_ACROSS_STEPS};",
            "i64 col = 0;",
            *braced(
                f"for (; col + {stride} <= cols; col += {stride})",
                self._strip(self.copies(scope), "Full{}"),
            ),
            *self.tail(self._strip([(scope.inner("t"), "col")], "count")),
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

    sweeps, first_check = [], 0
    scans = any(node.op == "scan" for node in reduction.sweeps[0].graph.outputs)
    for index, sweep in enumerate(reduction.sweeps):
        label = f"{name}_{index}"
        along = _Along(sweep, first_check, reduction.length) if reduction.along else None
        across = _Across(sweep, first_check) if reduction.across else None
        combine = LoopWriter(_combine(sweep), unroll=1) if sweep.folds and not scans else None
        loops = [
            define(along, f"{label}_along"),
            define(across, f"{label}_across"),
            define(combine, f"{label}_combine"),
        ]
        lines.append(_bytes(f"{label}_operands", sweep.operands))
        sweeps.append(f"{{{', '.join(loops)}, {label}_operands, {sweep.folds}}}")
        first_check += len(sweep.graph.checks)
    finish = "{}, nullptr"
    if last := reduction.finish:
        first_output = len(last.graph.inputs)
        access = (
            Access.ELEMENT if varies or k >= first_output else Access.SCALAR
            for k, varies in enumerate(last.varies)
        )
        define(
            LoopWriter(Kernel(last.graph, tuple(access)), first_check, unroll=1), f"{name}_finish"
        )
        lines.append(_bytes(f"{name}_finish_operands", last.operands))
        finish = f"{name}_finish, {name}_finish_operands"
    counts = f"{reduction.results}, {reduction.stashes}, {str(scans).lower()}"
    return [
        *lines,
        _bytes(f"{name}_sizes", tuple(dtype.size for dtype in reduction.dtypes)),
        f"static const Sweep {name}_sweeps[] = {{{', '.join(sweeps)}}};",
        f"static constexpr Reduction {name} = "
        f"{{{name}_sweeps, {len(sweeps)}, {finish}, {name}_sizes, {counts}}};",
    ]
