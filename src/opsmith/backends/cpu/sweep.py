"""Writes one sweep of a reduction in C++: what all sweeps share, and lanes across the folds."""

from opsmith.backends.cpp import braced, fold_identity, fold_of, fold_primitive, literal
from opsmith.backends.cpu.expressions import Scope
from opsmith.backends.cpu.loop import FULL, ONE, LoopWriter, Unrolled
from opsmith.ir.graph import Node
from opsmith.ir.primitives import ADD, MULTIPLY
from opsmith.ir.structural import Scan
from opsmith.passes.kernels import Access, Kernel, Sweep, Varies


def identity_vector(fold: Node, scope: Scope) -> str:
    return f"splat<{scope.type(fold.dtype)}>({literal(fold_identity(fold), fold.dtype)})"


class SweepWriter(LoopWriter):
    streamed = range(0)
    access_by_variation = (Access.SCALAR, Access.ROW, Access.ELEMENT, Access.ELEMENT)

    def __init__(self, sweep: Sweep, first_check: int) -> None:
        self.varies = sweep.varies
        self.folds = sweep.fold_nodes
        self.uses = sweep.graph.uses()
        access = tuple(self.access_by_variation[varies] for varies in sweep.varies)
        unroll = 4 if sweep.folds <= 2 else 2 if sweep.folds <= 4 else 1
        super().__init__(Kernel(sweep.graph, access), first_check, unroll)
        self.stored = range(self.first_output, len(self.operands) - sweep.folds)

    def level_of_operand(self, k: int) -> Access:
        return SweepWriter.access_by_variation[self.varies[k]]

    def is_prefetched(self, k: int) -> bool:
        return self.varies[k] == Varies.BOTH

    def accumulator(self, fold: Node, scope: Scope) -> str:
        return f"{scope.prefix}_acc{self.folds.index(fold)}"

    def result_operand(self, fold: Node) -> int:
        return self.stored.stop + self.folds.index(fold)

    def positions(self, copy: Unrolled) -> str:
        raise NotImplementedError

    def term(self, fold: Node, copy: Unrolled) -> str:
        """What one step adds to an accumulator."""
        term = copy.scope[fold.args[0]]
        if not fold_of(fold).finds_first:
            return term
        return f"where({term}, {self.positions(copy)}, {identity_vector(fold, copy.scope)})"

    def step(self, fold: Node, copy: Unrolled) -> str:
        scope, arg = copy.scope, fold.args[0]
        acc = self.accumulator(fold, scope)
        is_sum = fold_of(fold).combine is ADD and fold.dtype.kind == "f"
        fusable = arg.op is MULTIPLY and self.uses[arg] == 1
        if is_sum and fusable and self.level[arg] is Access.ELEMENT:
            return f"{acc} = fma({scope[arg.args[0]]}, {scope[arg.args[1]]}, {acc});"
        return f"{acc} = {fold_primitive(fold)}({acc}, {self.term(fold, copy)});"


class Across(SweepWriter):
    """An outer reduction: lanes are kept positions, and rows are reduced.

    for each kSteps rows, each few vectors of columns: ROW nodes, which here vary by column
        for each of those rows: ELEMENT nodes, into accumulators in registers
        add those to the accumulators in memory
    """

    access_by_variation = (Access.SCALAR, Access.ELEMENT, Access.ROW, Access.ELEMENT)

    def positions(self, copy: Unrolled) -> str:
        return "splat<Vec<i64, N>>(tile->first + row)"

    def address(self, k: int, copy: Unrolled) -> tuple[str, str]:
        by_column = self.access[k] is Access.ELEMENT
        address, count = super().address(k, copy if by_column else Unrolled(copy.scope, "", ONE))
        return f"{address} + row * stride{k}" if self.varies[k] & Varies.FOLDED else address, count

    def prefetches(self, copies: list[Unrolled]) -> list[str]:
        """Where rows follow on, the next few go in memory's order."""
        lines = []
        for k in filter(self.is_prefetched, range(self.first_output)):
            size = self.operands[k].dtype.size
            in_order = f"top * stride{k} + (col * steps + (row - top) * {len(copies)} * N) * {size}"
            offset = f"stride{k} == cols * {size} ? {in_order} : row * stride{k} + col * {size}"
            address = f"p{k} + rows_ahead * stride{k} + ({offset})"
            lines.append(f"prefetch_lines<N * {len(copies) * size}>({address});")
        later = braced("if (rows_ahead)", lines) if lines and copies[0].count == FULL else []
        return [*super().prefetches(copies), *later]

    def fold(self, node: Node, copy: Unrolled) -> str:
        line = self.step(node, copy)
        if not isinstance(node.op, Scan):
            return line
        return f"{line} {copy.scope.define(node, self.accumulator(node, copy.scope))}"

    def _register_tile(self, copies: list[Unrolled]) -> list[str]:
        lines = self.statements(Access.ROW, copies)
        after = []
        for fold in self.folds:
            for copy in copies:
                acc = self.accumulator(fold, copy.scope)
                identity = identity_vector(fold, copy.scope)
                memory, op = copy.scope.memory(fold.dtype), fold_primitive(fold)
                address, count = self.address(self.result_operand(fold), copy)
                earlier = f"{memory}::load({address}, {count})"
                if isinstance(fold.op, Scan):
                    lines.append(f"auto {acc} = tile->first + top ? {earlier} : {identity};")
                else:
                    lines.append(f"auto {acc} = {identity};")
                    after.append(f"if (top || continues) {acc} = {op}({earlier}, {acc});")
                after.append(f"{memory}::store({address}, {acc}, {count});")
        body = self.statements(Access.ELEMENT, copies)
        return [*lines, *braced("for (i64 row = top; row < bottom; row++)", body), *after]

    def rows(self, scope: Scope) -> list[str]:
        row_block = [
            "const i64 bottom = rows - top < steps ? rows : top + steps;",
            *self.over_columns(scope, self._register_tile),
        ]
        return [
            "constexpr i64 steps = Sweep::kSteps;",
            "const bool continues = tile->continues;",
            "const i64 rows_ahead = OPSMITH_PREFETCHES ? tile->prefetch_rows : 0;",
            *braced("for (i64 top = 0; top == 0 || top < rows; top += steps)", row_block),
        ]
