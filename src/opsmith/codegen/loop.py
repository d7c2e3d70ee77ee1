"""Writes a kernel's loop over a tile, in C++. `include/abi.h` is the contract."""

from dataclasses import dataclass
from enum import IntEnum

from opsmith.codegen import expressions, headers
from opsmith.codegen.expressions import Scope
from opsmith.ir.graph import Graph, Node


class Access(IntEnum):
    """How often an operand's value changes, and so in which loop a node is computed."""

    SCALAR = 0
    ROW = 1
    ELEMENT = 2


@dataclass(frozen=True)
class Kernel:
    """A graph of scalars, and how each of its inputs and then each of its outputs is accessed."""

    graph: Graph
    access: tuple[Access, ...]

    def __str__(self) -> str:
        return f"kernel({', '.join(access.name.lower() for access in self.access)})\n{self.graph}"


def indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def braced(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *indented(lines), "}"]


def _unroll(cost: int) -> int:
    """Independent vectors in flight hide latency, but each copy of the body costs compile time."""
    return 4 if cost <= 80 else 2 if cost <= 500 else 1


class LoopWriter:
    def __init__(self, kernel: Kernel) -> None:
        self.graph, self.access = kernel.graph, kernel.access
        self.operands = (*self.graph.inputs, *self.graph.outputs)
        self.first_output = len(self.graph.inputs)
        self.level: dict[Node, Access] = {}
        for node in self.graph.nodes():
            below = max((self.level[arg] for arg in node.args), default=Access.SCALAR)
            self.level[node] = self.access[node.attr] if node.op == "input" else below
        varying = [node for node, level in self.level.items() if level > Access.SCALAR]
        used = (*(arg for node in varying for arg in node.args), *self.graph.outputs)
        self.hoisted = [n for n in dict.fromkeys(used) if self.level[n] is Access.SCALAR]
        self.width = expressions.widest([*varying, *self.hoisted])
        self.cost = expressions.cost(self._nodes(Access.ELEMENT))

    def _nodes(self, level: Access) -> list[Node]:
        return [node for node, at in self.level.items() if at is level and node.op != "const"]

    def _statements(self, level: Access, copies: list[tuple[Scope, str]], count: str) -> list[str]:
        """One level's work, for each copy's scope and column. The copies advance together."""

        def address(k: int, column: str) -> str:
            return f"p{k} + ({column}) * {self.operands[k].dtype.size}" if column else f"p{k}"

        lines = []
        for node in self._nodes(level):
            for scope, column in copies:
                if node.op == "input":
                    lines.append(scope.load(node, address(node.attr, column), count))
                else:
                    lines.append(scope.define(node))
        for status, check in enumerate(self.graph.checks, 1):
            if self.level[check.failed] is level:
                failed = " | ".join(scope[check.failed] for scope, _ in copies)
                lines.append(f"if (OPS_UNLIKELY(any(live({failed}, {count})))) return {status};")
        for k in range(self.first_output, len(self.operands)):
            if self.access[k] is level:
                how = "stream" if count == "Full{}" else count
                lines += [
                    s.store(self.operands[k], address(k, column), how) for s, column in copies
                ]
        return lines

    def _columns(self, scope: Scope) -> list[str]:
        unroll = _unroll(self.cost)
        copies = [(scope.inner("abcd"[i]), f"col + {i} * N" if i else "col") for i in range(unroll)]
        rest = self._statements(Access.ELEMENT, [(scope.inner("t"), "col")], "count")
        return [
            "i64 col = 0;",
            *braced(
                f"for (; col + {unroll} * N <= cols; col += {unroll} * N)",
                self._statements(Access.ELEMENT, copies, "Full{}"),
            ),
            *braced(
                "for (; col < cols; col += N)",
                ["const int count = cols - col < N ? cols - col : N;", *rest],
            ),
        ]

    def function(self, name: str) -> list[str]:
        once_width = expressions.widest(self._nodes(Access.SCALAR))
        once = Scope("s", str(16 // once_width), once_width)
        scope = Scope("r", "N", self.width)
        lines = [
            f"constexpr int N = kVectorBytes / {self.width};",
            "const i64 rows = tile->rows, cols = tile->cols;",
            "const Stream stream{tile->stream};",
            *(f"char* p{k} = tile->data[{k}];" for k in range(len(self.operands))),
            *self._statements(Access.SCALAR, [(once, "")], "One{}"),
            *(
                scope.define(node, f"spread<{scope.type(node.dtype)}>({once[node]})")
                for node in self.hoisted
                if node.op != "const"
            ),
        ]
        row = self._statements(Access.ROW, [(scope, "")], "One{}")
        if Access.ELEMENT in self.access:
            row += self._columns(scope)
        row += [f"p{k} += tile->row_strides[{k}];" for k, at in enumerate(self.access) if at]
        lines += braced("for (i64 row = 0; row < rows; row++)", row)
        return braced(
            f"static int {name}(const Tile* tile)", [*lines, "finish(stream);", "return 0;"]
        )

    def definition(self, name: str) -> list[str]:
        """The loop, and the `Kernel` called `name` that describes it to the runtime."""
        slots = ", ".join(
            f"{{{node.dtype.size}, k{access.name.title()}}}"
            for node, access in zip(self.operands, self.access, strict=True)
        )
        counts = f"{self.first_output}, {len(self.graph.outputs)}"
        return [
            *self.function(f"{name}_loop"),
            f"static const Slot {name}_slots[] = {{{slots}}};",
            f"static constexpr Kernel {name} = "
            f"{{{name}_loop, {name}_slots, {counts}, kVectorBytes / {self.width}, {self.cost}}};",
        ]


def translation_unit(needs: set[str], lines: list[str]) -> str:
    return "\n".join([headers.joined(needs), "namespace opsmith {", "", *lines, "", "}", ""])


def kernel_source(kernel: Kernel) -> str:
    """A translation unit that exports `kernel` as `opsmith_entry`."""
    lines = LoopWriter(kernel).definition("kernel")
    lines.append('extern "C" const Kernel opsmith_entry = kernel;')
    return translation_unit(expressions.headers(kernel.graph.nodes()), lines)
