"""Writes a kernel's loop over a tile, in C++. `native/runtime/abi.h` is the contract.

SCALAR nodes
for each row: ROW nodes
    for each 1, 2 or 4 vectors: ELEMENT nodes, unrolled
    for each vector of the tail: ELEMENT nodes, masked
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from opsmith.backends.cpp import braced
from opsmith.backends.cpu import expressions
from opsmith.backends.cpu.expressions import Scope
from opsmith.backends.cpu.iteration import iterated
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Node
from opsmith.ir.iteration import Iterate
from opsmith.ir.leaves import Input
from opsmith.ir.native import NativeCall
from opsmith.ir.structural import Fold
from opsmith.passes.kernels import Access, Kernel

FULL, ONE = "Full{}", "One{}"


def designated(**fields: object) -> str:
    """A C++ initialiser that names its fields, which must be in the struct's order."""
    spelled = (str(x).lower() if isinstance(x, bool) else x for x in fields.values())
    return "{" + ", ".join(f".{name} = {x}" for name, x in zip(fields, spelled, strict=True)) + "}"


@dataclass(frozen=True)
class Unrolled:
    """One copy of an unrolled body."""

    scope: Scope
    column: str
    count: str  # of its live lanes
    row: str = ""  # the prefix of its own pointers, if it has any
    index: int = 0  # among the copies that are adjacent in memory


class LoopWriter:
    """Each node is hoisted to the outermost loop, its `level`, that its operands allow."""

    cols = "tile->cols"
    vector_bytes = "kVectorBytes"

    def __init__(self, kernel: Kernel, first_check: int = 0, unroll: int = 4) -> None:
        self.graph, self.access, self.first_check = kernel.graph, kernel.access, first_check
        self.operands = (*self.graph.inputs, *self.graph.outputs)
        self.first_output = len(self.graph.inputs)
        self.stored = range(self.first_output, len(self.operands))
        self.level: dict[Node, Access] = {}
        for node in self.graph.nodes():
            below = max((self.level[arg] for arg in node.args), default=Access.SCALAR)
            if isinstance(node.op, Input):
                below = self.level_of_operand(node.op.index)
            self.level[node] = Access.ELEMENT if isinstance(node.op, Fold) else below
        varying = [node for node, level in self.level.items() if level > Access.SCALAR]
        used = (*(arg for node in varying for arg in node.args), *self.graph.outputs)
        self.hoisted = [n for n in dict.fromkeys(used) if self.level[n] is Access.SCALAR]
        self.width = expressions.widest([*varying, *self.hoisted])
        self.cost = expressions.cost(self._nodes(Access.ELEMENT))
        # Independent vectors in flight hide latency, but each copy costs compile time.
        self.unroll = min(unroll, 4 if self.cost <= 80 else 2 if self.cost <= 300 else 1)

    @property
    def streamed(self) -> range:
        """The operands that a large call stores past the caches."""
        return self.stored

    def _nodes(self, level: Access) -> list[Node]:
        return [node for node, at in self.level.items() if at is level and node.number is None]

    def level_of_operand(self, k: int) -> Access:
        return self.access[k]

    def address(self, k: int, copy: Unrolled) -> tuple[str, str]:
        """The address and the count for loading or storing an operand."""
        bypasses = k in self.streamed and copy.count == FULL
        offset = f" + ({copy.column}) * {self.operands[k].dtype.size}" if copy.column else ""
        return f"{copy.row}p{k}{offset}", "nontemporal" if bypasses else copy.count

    def fold(self, node: Node, copy: Unrolled) -> str:
        raise NotImplementedError("only a sweep has folds")

    def is_prefetched(self, k: int) -> bool:
        """Whether an operand is likely to come from beyond L1."""
        return self.access[k] is Access.ELEMENT

    def prefetches(self, copies: list[Unrolled]) -> list[str]:
        lines = []
        for k in filter(self.is_prefetched, range(self.stored.stop)):
            for copy in copies:
                if copy.count == FULL:
                    run = f"{copy.index}, N * {self.operands[k].dtype.size}"
                    lines.append(f"prefetch_ahead<{run}>({', '.join(self.address(k, copy))});")
        return braced("if (prefetches)", lines) if lines else []

    def statements(self, level: Access, copies: list[Unrolled]) -> list[str]:
        """One level's work. The copies are interleaved, and all loads come before any store."""
        lines = self.prefetches(copies) if level is Access.ELEMENT else []
        for node in self._nodes(level):
            if isinstance(node.op, Iterate):
                masks = (f"live(splat<{c.scope.type(BOOL)}>(-1), {c.count})" for c in copies)
                lines += iterated(node, [(c.scope, x) for c, x in zip(copies, masks, strict=True)])
                continue
            for copy in copies:
                if isinstance(node.op, Input):
                    lines.append(copy.scope.load(node, *self.address(node.op.index, copy)))
                elif isinstance(node.op, Fold):
                    lines.append(self.fold(node, copy))
                elif isinstance(node.op, NativeCall):
                    lines.append(copy.scope.call(node, node.op, copy.count))
                else:
                    lines.append(copy.scope.define(node))
        for status, check in enumerate(self.graph.checks, self.first_check + 1):
            if self.level[check.failed] is level:
                failed = " | ".join(f"live({c.scope[check.failed]}, {c.count})" for c in copies)
                lines.append(f"if (OPS_UNLIKELY(any({failed}))) return {status};")
        for k in self.stored:
            if self.level_of_operand(k) is level:
                lines += [c.scope.store(self.operands[k], *self.address(k, c)) for c in copies]
        return lines

    def copies(self, scope: Scope) -> list[Unrolled]:
        columns = ["col", *(f"col + {i} * N" for i in range(1, self.unroll))]
        return [Unrolled(scope.inner("abcd"[i]), at, FULL, index=i) for i, at in enumerate(columns)]

    def over_columns(self, scope: Scope, body: Callable[[list[Unrolled]], list[str]]) -> list[str]:
        lines, stride = ["i64 col = 0;"], f"{self.unroll} * N"
        if self.cost <= 300:  # a costlier body hides the cost of masks, so it needs only the tail
            lines += braced(
                f"for (; col + {stride} <= cols; col += {stride})", body(self.copies(scope))
            )
        tail = [
            "const int count = cols - col < N ? cols - col : N;",
            *body([Unrolled(scope.inner("t"), "col", "count")]),
        ]
        return lines + braced("for (; col < cols; col += N)", tail)

    def columns(self, scope: Scope) -> list[str]:
        return self.over_columns(scope, partial(self.statements, Access.ELEMENT))

    def rows(self, scope: Scope) -> list[str]:
        row = self.statements(Access.ROW, [Unrolled(scope, "", ONE)])
        if Access.ELEMENT in (*self.access, *self.level.values()):
            row += self.columns(scope)
        row += [f"p{k} += stride{k};" for k, access in enumerate(self.access) if access]
        return braced("for (i64 row = 0; row < rows; row++)", row)

    def prologue(self) -> list[str]:
        return []

    def function(self, name: str) -> list[str]:
        once_width = expressions.widest(self._nodes(Access.SCALAR))
        once = Scope("s", str(16 // once_width), once_width)
        scope = Scope("r", "N", self.width)
        bypasses = "tile->nontemporal" if self.streamed else "false"
        lines = [
            f"constexpr int N = {self.vector_bytes} / {self.width};",
            f"const i64 rows = tile->rows, cols = {self.cols};",
            "const bool prefetches = OPSMITH_PREFETCHES && tile->prefetches;",
            f"const NonTemporal nontemporal{{{bypasses}}};",
            *(f"char* p{k} = tile->data[{k}];" for k in range(len(self.operands))),
            *(
                f"const i64 stride{k} = tile->row_strides[{k}];"
                for k, a in enumerate(self.access)
                if a
            ),
            *self.prologue(),
            *self.statements(Access.SCALAR, [Unrolled(once, "", ONE)]),
            *(
                scope.define(node, f"broadcast_first<{scope.type(node.dtype)}>({once[node]})")
                for node in self.hoisted
                if node.number is None
            ),
            *self.rows(scope),
        ]
        return braced(
            f"static int {name}(const Tile* tile)",
            [*lines, "store_fence(nontemporal);", "return 0;"],
        )

    def definition(self, name: str, **others: str) -> list[str]:
        """The loop, and the `Kernel` called `name` that describes it to the runtime."""
        args = ", ".join(
            f"{{{node.dtype.size}, k{access.name.title()}}}"
            for node, access in zip(self.operands, self.access, strict=True)
        )
        fields = designated(
            loop=f"{name}_loop",
            args=f"{name}_args",
            inputs=self.first_output,
            outputs=len(self.graph.outputs),
            lanes=f"kVectorBytes / {self.width}",
            cost=self.cost,
            **others,
        )
        return [
            *self.function(f"{name}_loop"),
            f"static const KernelArg {name}_args[] = {{{args}}};",
            f"static constexpr Kernel {name} = {fields};",
        ]
