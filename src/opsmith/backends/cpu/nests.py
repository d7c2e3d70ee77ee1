"""Writes a small step into its procedure as a nest of loops, which spares it a driver's cost."""

from collections.abc import Callable, Iterable

from opsmith.backends.cpp import braced, fold_identity, fold_of, fold_primitive, literal
from opsmith.backends.cpu import expressions, scalars
from opsmith.backends.cpu.expressions import Scope
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.indexed import Search
from opsmith.ir.iteration import Iterate
from opsmith.ir.leaves import Const, Input
from opsmith.ir.native import NativeCall
from opsmith.ir.primitives import ADD, MULTIPLY
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Fold, Reduce, Take
from opsmith.passes.kernels import Kernel, Product, Reduction, Standalone, retyped
from opsmith.passes.plan import Step

_LONGEST = 8192  # elements. Beyond that, a driver's threads and its order of sums are worth having.
_LONGEST_SEARCH = 256  # for an `argmax`, which reads its row twice
_ROW = 32  # elements that starting a row counts as
_COSTLIEST = 300
_FULL, _REST = "Full{}", "rest"


def _as_graph(step: Step) -> tuple[Graph, int]:
    """Its work on one element, and how many of its innermost loops are folded."""
    kernel = step.kernel
    if isinstance(kernel, Reduction):
        return kernel.graph, int(step.parameters[0])  # type: ignore[arg-type]
    if not isinstance(kernel, Product):
        return kernel.graph if isinstance(kernel, Kernel) else Graph((), ()), 0
    a, b, *others = inputs = [Node(Input(k), (), x.dtype) for k, x in enumerate(step.reads)]
    graph = kernel.epilogue.graph
    dtype = graph.inputs[0].dtype
    term = Node(MULTIPLY, (retyped(a, dtype), retyped(b, dtype)), dtype)
    new = dict(zip(graph.inputs, [Node(Reduce(ADD), (term,), dtype), *others], strict=True))
    graph = graph.rewrite(lambda node, args: new.get(node) or node.with_args(args))
    return Graph(tuple(inputs), graph.outputs, graph.checks), 1


class Nest:
    """Vectors run along one loop, the `lane`. `spell` gives a size's text."""

    def __init__(self, step: Step, spell: Callable[[Dim], str]) -> None:
        self.step, self.spell, self.layouts = step, spell, (*step.reads, *step.writes)
        self.graph, folded = _as_graph(step)
        self.axes = [d for d, size in enumerate(step.shape) if size != 1]
        self.folded = [d for d in self.axes if d < folded]
        self.lane = min(self.axes, key=lambda d: len(self._strided(d)), default=None)
        self.count = 1 if self.lane is None else step.shape[self.lane]
        self.nodes = self.graph.nodes()
        self.folds = [node for node in self.nodes if isinstance(node.op, Fold)]
        self.varies: dict[Node, set[int]] = {}  # along which loops
        self.late: set[Node] = set()  # that need a fold's result
        for node in self.nodes:
            axes = set[int]().union(*(self.varies[arg] for arg in node.args))
            self.varies[node] = self._axes_of(node.op.index) if isinstance(node.op, Input) else axes
            if node in self.folds:
                self.varies[node] = axes - set(self.folded)
            if node in self.folds or not self.late.isdisjoint(node.args):
                self.late.add(node)
        # These go over the row again, once the others are known.
        self.searches = [x for x in self.folds if fold_of(x).finds_first]
        self.folds = [x for x in self.folds if x not in self.searches]
        outputs = dict(enumerate(self.graph.outputs, len(step.reads)))
        # Some are stored for each element of the folded loops, and the others after those.
        self.inner = {k: x for k, x in outputs.items() if self._axes_of(k) & {*self.folded}}
        self.outer = {k: x for k, x in outputs.items() if k not in self.inner}

    def _axes_of(self, k: int) -> set[int]:
        return {d for d in self.axes if self.layouts[k].strides[d] != 0}

    def _strided(self, axis: int | None) -> list[int]:
        pairs = enumerate(self.layouts) if axis is not None else ()
        return [k for k, x in pairs if x.strides[axis or 0] not in (0, x.dtype.size)]

    @property
    def excess(self) -> Dim:
        """Positive where a driver does better."""
        rows = sizes.product(self.step.shape[d] for d in self.axes if d != self.lane)
        # A reduction's driver is slow to start on many short loops.
        patience = 4 if isinstance(self.step.kernel, Reduction) and len(self.axes) > 2 else 1
        longest = _LONGEST_SEARCH if self.searches else _LONGEST
        return rows * (self.count + _ROW) - patience * (longest + _ROW)

    def is_possible(self) -> bool:
        kernel = self.step.kernel
        if len(self.axes) > 5 or sizes.bounds(self.excess)[0] > 0:
            return False
        if isinstance(kernel, Standalone):
            is_take = isinstance(kernel.op, Take) and len(self.step.parameters) <= 3
            return is_take or (isinstance(kernel.op, Search) and not self.axes)
        if self.searches and (self.folded != [self.lane] or not self.folds):
            return False
        if kernel.step_kind == "convolution" or (
            isinstance(kernel, Reduction) and kernel.column_sums
        ):
            return False
        early = (*self.inner.values(), *(fold.args[0] for fold in self.folds))
        return (
            not self.graph.checks
            and getattr(kernel, "b", True) is not None  # packed in panels
            and expressions.cost(self.nodes) <= _COSTLIEST
            and not any(isinstance(x.op, NativeCall | Iterate) for x in self.nodes)
            and all(isinstance(x.op, Reduce) for x in self.folds)
            and self.late.isdisjoint(early)
            and all(self.layouts[k].dtype.kind != "c" for k in self._strided(self.lane))
        )

    def lines(self, first_error: int) -> list[str]:
        lines = [f"const i64 p{k} = {self.spell(x.address)};" for k, x in enumerate(self.layouts)]
        lines.append(f"const i64 count = {self.spell(self.count)};")
        kept = [d for d in self.axes if d not in self.folded]
        if isinstance(kernel := self.step.kernel, Standalone):
            if isinstance(kernel.op, Search):
                return [*lines, self._search(kernel.op)]
            each = braced("for (i64 col = 0; col < count; col++)", self._take(first_error))
            return lines + self._loops(kept, each)
        self.names: dict[Node, str] = {}
        lines += self._scalars(x for x in self.nodes if not self.varies[x] and x not in self.late)
        if self.lane is None:
            for fold in self.folds:
                lines += self._scalars([fold], self._single(fold))
            return lines + self._stored()
        used = [*(x for x in self.nodes if x not in self.names), *self.graph.outputs]
        used += [arg for x in used if x not in self.names for arg in x.args]
        width = expressions.widest(used)
        scope = Scope("r", "N", width)
        # Loads from apart take as long for unused lanes.
        most = 32 if self._strided(self.lane) else 64
        lines.append(
            f"constexpr int N = (kVectorBytes < {most} ? kVectorBytes : {most}) / {width};"
        )
        for node in dict.fromkeys(x for x in used if x in self.names and x.number is None):
            lines.append(scope.define(node, scalars.spread(scope, node.dtype, self.names[node])))
        for j, fold in enumerate(self.folds):
            identity = literal(fold_identity(fold), fold.dtype)
            lines.append(f"const auto none{j} = splat<{scope.type(fold.dtype)}>({identity});")
        body = self._along(scope) if self.lane in self.folded else self._across(scope)
        return lines + self._loops(kept, body)

    def _single(self, fold: Node) -> str:
        """The fold of one element."""
        identity = scalars.number(fold_identity(fold), fold.dtype)
        both = Node(fold_of(fold).combine, fold.args * 2, fold.dtype)
        return scalars.expression(both, [identity, self.names[fold.args[0]]])

    def _loops(self, axes: list[int], lines: list[str]) -> list[str]:
        for d in (d for d in axes if d != self.lane):
            lines = braced(
                f"for (i64 i{d} = 0; i{d} < {self.spell(self.step.shape[d])}; i{d}++)", lines
            )
        return lines

    def _address(self, k: int) -> str:
        strides = self.layouts[k].strides
        offsets = (
            f"{'col' if d == self.lane else f'i{d}'} * {self.spell(strides[d])}"
            for d in self._axes_of(k)
        )
        return " + ".join([f"p{k}", *offsets])

    def _take(self, first_error: int) -> list[str]:
        source, index, result = map(self._address, range(3))
        length, stride = map(self.spell, self.step.parameters[:2])
        size = self.layouts[0].dtype.size
        return [
            f"i64 at = get<i64>({index});",
            f"if (at < 0) at += {length};",
            f"if (OPS_UNLIKELY(u64(at) >= u64({length}))) return {first_error + 1};",
            f"__builtin_memcpy((char*)({result}), (char*)({source} + at * {stride}), {size});",
        ]

    def _search(self, op: Search) -> str:
        length, stride = map(self.spell, self.step.parameters[:2])
        wanted = scalars.loaded(self.layouts[1].dtype, "p1")
        return f"put(p2, sorted_position<{op.options()[0]}>(p0, {length}, {stride}, {wanted}));"

    def _scalars(self, roots: Iterable[Node], given: str = "") -> list[str]:
        lines = []
        for node in ordered(roots, lambda x: x not in self.names and not given):
            if node in self.names:
                continue
            if isinstance(node.op, Const):
                value = scalars.number(node.op.value, node.dtype)
            elif isinstance(node.op, Input):
                value = scalars.loaded(node.dtype, self._address(node.op.index))
            else:
                value = given or scalars.expression(node, [self.names[arg] for arg in node.args])
            self.names[node] = f"x{len(self.names)}"
            lines.append(f"const {scalars.type_of(node.dtype)} {self.names[node]} = {value};")
        return lines

    def _stored(self) -> list[str]:
        lines = self._scalars(self.outer.values())
        return lines + [
            scalars.stored(x.dtype, self._address(k), self.names[x]) for k, x in self.outer.items()
        ]

    def _place(self, k: int, count: str) -> tuple[str, str]:
        if self.lane not in self._axes_of(k):
            count = "One{}"
        elif k in self._strided(self.lane):
            stride = self.spell(self.layouts[k].strides[self.lane or 0])
            count = f"Strided<{'int' if count == _REST else 'Full'}>{{{stride}, {count}}}"
        return f"(char*)({self._address(k)})", count

    def _vectors(
        self, scope: Scope, terms: list[Node], stores: dict[int, Node], count: str
    ) -> list[str]:
        nodes = ordered([*terms, *stores.values()], lambda x: x not in scope.names)
        lines = [
            scope.load(x, *self._place(x.op.index, count))
            if isinstance(x.op, Input)
            else scope.define(x)
            for x in nodes
            if x not in scope.names and x.number is None
        ]
        return lines + [scope.store(x, *self._place(k, count)) for k, x in stores.items()]

    def _folding(self, outer: Scope, count: str, total: str) -> list[str]:
        scope = outer.inner("e")
        lines = self._vectors(scope, [fold.args[0] for fold in self.folds], self.inner, count)
        for j, fold in enumerate(self.folds):
            term = scope[fold.args[0]]
            if count == _REST and self.lane in self.folded:
                term = f"where(live(splat<{scope.type(BOOL)}>(-1), rest), {term}, none{j})"
            lines.append(f"{total}{j} = {fold_primitive(fold)}({total}{j}, {term});")
        return braced("", lines)

    def _along(self, scope: Scope) -> list[str]:
        """There are two running results, so that neither waits for the other."""
        lines = [f"auto total{j} = none{j}, other{j} = none{j};" for j in range(len(self.folds))]
        first, second = (self._folding(scope, _FULL, total) for total in ("total", "other"))
        tail = ["const int rest = smaller(count - col, N);", *self._folding(scope, _REST, "total")]
        row = [
            "i64 col = 0;",
            *braced("for (; col + 2 * N <= count; col += N)", [*first, "col += N;", *second]),
            *braced("for (; col < count; col += N)", tail),
        ]
        lines += self._loops(self.folded, row)
        for j, (fold, name) in enumerate(
            zip(self.folds, map(fold_primitive, self.folds), strict=True)
        ):
            both = f"{name}(total{j}, other{j})"
            lines += self._scalars([fold], f"horizontal_reduce({both}, OPS_FUNCTION({name}))[0]")
        for search in self.searches:
            lines += self._first(scope, search)
        return lines + self._stored()

    def _first(self, outer: Scope, search: Node) -> list[str]:
        """It goes over the whole row, which costs less than a mispredicted way out."""
        outer, name, kind = outer.inner("s"), f"first{len(self.names)}", outer.type(BOOL)
        lines = [outer.define(x, scalars.spread(outer, x.dtype, self.names[x])) for x in self.folds]

        def step(count: str) -> list[str]:
            scope = outer.inner("e")
            test = self._vectors(scope, [search.args[0]], {}, count)
            hits = f"where({scope[search.args[0]]}, positions<{kind}>(col), {name}s)"
            return [*test, f"{name}s = minimum({name}s, {hits});"]

        lines += [
            *braced("for (col = 0; col + N <= count; col += N)", step(_FULL)),
            *braced("if (const int rest = count - col)", step(_REST)),
        ]
        self.names[search] = name
        return [
            f"auto {name}s = splat<{kind}>(count - 1);",
            *braced("", lines),
            f"const i64 {name} = horizontal_reduce({name}s, OPS_FUNCTION(minimum))[0];",
        ]

    def _across(self, outer: Scope) -> list[str]:
        def body(count: str) -> list[str]:
            scope, lines = outer.inner("k"), []
            if self.folds or self.inner:
                lines += [f"auto total{j} = none{j};" for j in range(len(self.folds))]
                lines += self._loops(self.folded, self._folding(scope, count, "total"))
            scope.names |= {fold: f"total{j}" for j, fold in enumerate(self.folds)}
            return lines + self._vectors(scope, [], self.outer, count)

        return [
            "i64 col = 0;",
            *braced("for (; col + N <= count; col += N)", body(_FULL)),
            *braced("if (const int rest = count - col)", body(_REST)),
        ]
