"""Writes an inner reduction in C++: a sweep whose lanes run along the folded loops."""

from collections.abc import Mapping
from typing import NamedTuple

from opsmith.backends.cpp import (
    braced,
    fold_identity,
    fold_of,
    fold_primitive,
    literal,
    storage_type,
)
from opsmith.backends.cpu.expressions import Scope, widest
from opsmith.backends.cpu.loop import FULL, ONE, Unrolled
from opsmith.backends.cpu.sweep import SweepWriter, identity_vector
from opsmith.ir.graph import Node
from opsmith.ir.primitives import ADD, MINIMUM
from opsmith.ir.structural import Reduce
from opsmith.passes.kernels import Access, Sweep


class Share(NamedTuple):
    """What a sweep prefetches of the next tile, so that memory is busy through all the sweeps."""

    sizes: Mapping[int, int]  # of an element, for each array that it prefetches
    start: float  # these are fractions of the tile
    end: float


class Along(SweepWriter):
    """This class itself serves a sweep that only stores."""

    def __init__(self, sweep: Sweep, first_check: int, length: int | None, share: Share) -> None:
        super().__init__(sweep, first_check)
        self.share = share
        if not sweep.folds:
            self.streamed = range(self.first_output, len(self.operands) - sweep.column_sums)
        if length is not None:
            self.cols = str(length)
        # Short rows go four at a time, and a lone one is computed four times over. So a costly
        # body has a lower limit.
        self.max_short_row = 1024 if self.cost <= 10 else 256

    def prologue(self) -> list[str]:
        start, lines = round(self.share.start * 64), ["const auto upcoming = tile->upcoming;"]
        for k, size in self.share.sizes.items():
            address = f"upcoming[{k}] + rows * cols * {size * start} / 64"
            lines.append(f"const char* next{k} = upcoming ? {address} : nullptr;")
        return lines

    def _ahead(self, copies: list[Unrolled]) -> list[str]:
        """In memory's order, as the hardware prefetcher cannot follow several short streams."""
        part = round((self.share.end - self.share.start) * 64) * len(copies)
        lines = [
            f"prefetch_on<N * {size * part} / 64>(next{k});" for k, size in self.share.sizes.items()
        ]
        return braced("if (upcoming)", lines) if lines and part else []

    def prefetches(self, copies: list[Unrolled]) -> list[str]:
        return [*super().prefetches(copies), *self._ahead(copies)]

    def _rows_at_once(self, scope: Scope, row: str) -> tuple[list[Unrolled], list[str]]:
        """A copy for each, with its own pointers and ROW nodes. `row` spells the row of a copy from
        its index. Those that are past the last row repeat it."""
        copies = [Unrolled(scope.inner(f"r{x}"), "", ONE, f"{x}_") for x in "abcd"[: self.unroll]]
        pointers = [
            f"char* const {copy.row}p{k} = p{k} + {row.format(i)} * stride{k};"
            for i, copy in enumerate(copies)
            for k in range(self.stored.stop)
            if self.access[k]
        ]
        return copies, pointers + self.statements(Access.ROW, copies)

    def positions(self, copy: Unrolled) -> str:
        return f"positions<Vec<i64, N>>(tile->first + {copy.column})"

    def term(self, fold: Node, copy: Unrolled) -> str:
        term, identity = super().term(fold, copy), identity_vector(fold, copy.scope)
        return term if copy.count == FULL else f"padded({term}, {identity}, {copy.count})"


class AlongSums(Along):
    """For a sweep that adds to column sums. The copies of the body each take a row, so the sums
    are loaded and stored once for them all."""

    def __init__(self, sweep: Sweep, first_check: int, length: int | None, share: Share) -> None:
        super().__init__(sweep, first_check, length, share)
        self.stored = self.streamed
        self.sums = dict(enumerate(self.operands[self.stored.stop :], self.stored.stop))
        for total in self.sums.values():
            del self.level[total], self.level[total.args[0]]

    def prefetches(self, copies: list[Unrolled]) -> list[str]:
        return self._ahead(copies)

    def _step(self, rows: list[Unrolled], count: str) -> list[str]:
        copies = [Unrolled(x.scope.inner(x.row[0]), "col", count, x.row) for x in rows]
        lines = self.statements(Access.ELEMENT, copies)
        for k, total in self.sums.items():
            memory, address = rows[0].scope.memory(total.dtype), f"p{k} + col * {total.dtype.size}"
            lines.append(f"auto sum{k} = {memory}::load({address}, {count});")
            for i, copy in enumerate(copies):
                added = f"sum{k} = add(sum{k}, {copy.scope[total.args[1]]});"
                lines.append(f"if (row + {i} < rows) {added}")
            lines.append(f"{memory}::store({address}, sum{k}, {count});")
        return lines

    def rows(self, scope: Scope) -> list[str]:
        rows, lines = self._rows_at_once(scope, "(row + {0} < rows ? row + {0} : rows - 1)")
        lines += [
            "i64 col = 0;",
            *braced("for (; col + N <= cols; col += N)", self._step(rows, FULL)),
            *braced("if (const int count = cols - col)", self._step(rows, "count")),
        ]
        return braced(f"for (i64 row = 0; row < rows; row += {self.unroll})", lines)


class AlongScan(Along):
    def __init__(self, sweep: Sweep, first_check: int, length: int | None, share: Share) -> None:
        super().__init__(sweep, first_check, length, share)
        self.unroll = 1

    def fold(self, node: Node, copy: Unrolled) -> str:
        scope, op = copy.scope, fold_primitive(node)
        term, identity = self.term(node, copy), identity_vector(node, scope)
        lanes = f"scan_lanes({term}, {identity}, OPS_FUNCTION({op}))"
        line = scope.define(node, f"{op}(total, {lanes})")
        return f"{line} total = last_lane({scope[node]});"

    def columns(self, scope: Scope) -> list[str]:
        (fold,) = self.folds
        memory, address = scope.memory(fold.dtype), f"p{self.result_operand(fold)}"
        earlier = f"{memory}::load({address}, {ONE})"
        return [
            f"auto total = tile->first ? {earlier} : {identity_vector(fold, scope)};",
            *super().columns(scope),
            f"{memory}::store({address}, total, {ONE});",
        ]


class AlongSearch(Along):
    """For a sweep that only finds a first position. It stops there, and needs no 64-bit lanes."""

    def __init__(self, sweep: Sweep, first_check: int, length: int | None, share: Share) -> None:
        super().__init__(sweep, first_check, length, share)
        self.width = widest(node for node in self.level if node not in self.folds)

    @staticmethod
    def serves(sweep: Sweep) -> bool:
        graph = sweep.graph
        return [x.op for x in graph.outputs] == [
            Reduce(MINIMUM, finds_first=True)
        ] and not graph.checks

    def fold(self, node: Node, copy: Unrolled) -> str:
        return copy.scope.define(node, f"live({copy.scope[node.args[0]]}, {copy.count})")

    def columns(self, scope: Scope) -> list[str]:
        (fold,) = self.folds

        def search(copies: list[Unrolled]) -> list[str]:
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


class AlongFolds(Along):
    """The copies of the body each take a short row, or vectors of one long row in turn.

    Short rows then share their branches and their horizontal reduction. Which it is depends on the
    length alone, so a row's bits do not depend on its batch.
    """

    def fold(self, node: Node, copy: Unrolled) -> str:
        if copy.count == FULL:
            return self.step(node, copy)
        total = self._total(node, copy)
        return f"{total} = {fold_primitive(node)}({total}, {self.term(node, copy)});"

    def prefetches(self, copies: list[Unrolled]) -> list[str]:
        return self._ahead(copies)

    def _total(self, fold: Node, copy: Unrolled) -> str:
        return f"{copy.row}total{self.folds.index(fold)}"

    def _results(self, fold: Node, copies: list[Unrolled]) -> list[str]:
        op, address = fold_primitive(fold), f"p{self.result_operand(fold)}"
        store = (
            f"store_reduced<{storage_type(fold.dtype)}>"
            f"({address} + row * {fold.dtype.size}, OPS_FUNCTION({op}), {{}});"
        )
        totals = parts = [self._total(fold, copy) for copy in copies]
        while len(parts) > 1:
            parts = [*parts[2:], f"{op}({parts[0]}, {parts[1]})"]
        return [f"if (is_short) {store.format(', '.join(totals))}", f"else {store.format(*parts)}"]

    def rows(self, scope: Scope) -> list[str]:
        names = "abcd"[: self.unroll]
        row = "(is_short && row + {0} < rows ? row + {0} : is_short ? rows - 1 : row)"
        rows, lines = self._rows_at_once(scope, row)
        whole, tails, counts = [], [], []
        for i, (x, copy) in enumerate(zip(names, rows, strict=True)):
            whole.append(Unrolled(copy.scope.inner(x), f"{i} * gap + col", FULL, copy.row))
            column = f"rest + {i} * gap"
            tails.append(Unrolled(copy.scope.inner(f"t{x}"), column, f"{x}_count", copy.row))
            counts.append(f"const int {x}_count = live_count(cols - ({column}), N);")
        start, flush = [], []
        for fold in self.folds:
            for copy in whole:
                total, part = self._total(fold, copy), self.accumulator(fold, copy.scope)
                lines.append(f"auto {total} = {identity_vector(fold, scope)};")
                start.append(f"auto {part} = {identity_vector(fold, scope)};")
                flush.append(f"{total} = {fold_primitive(fold)}({total}, {part});")
        # Only a float sum's error grows with its steps, and each restart stalls the loads.
        rounds = any(x.dtype.kind == "f" and fold_of(x).combine is ADD for x in self.folds)
        most = "Sweep::kSteps * step" if rounds else "rest"
        chunk = [
            f"const i64 end = rest - col < {most} ? rest : col + {most};",
            *start,
            *braced("do", [*self.statements(Access.ELEMENT, whole), "col += step;"]),
            "while (col < end);",
            *flush,
        ]
        lines += [
            *braced("for (i64 col = 0; col < rest;)", chunk),
            *braced("if (rest < cols)", self.statements(Access.ELEMENT, tails)),
            *(line for fold in self.folds for line in self._results(fold, whole)),
        ]
        return [
            f"const bool is_short = cols <= {self.max_short_row};",
            f"const i64 gap = is_short ? 0 : N, step = is_short ? N : {self.unroll} * N;",
            f"const i64 rest = is_short ? cols / N * N : cols / ({self.unroll} * N) * step;",
            *counts,
            *braced(f"for (i64 row = 0; row < rows; row += is_short ? {self.unroll} : 1)", lines),
        ]
