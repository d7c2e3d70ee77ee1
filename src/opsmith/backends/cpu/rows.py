"""Writes a step that has one short loop into its procedure, which spares it a driver's cost."""

from collections.abc import Callable

from opsmith.backends.cpp import braced, fold_identity, fold_primitive, literal
from opsmith.backends.cpu import expressions, scalars
from opsmith.backends.cpu.expressions import Scope
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Graph, Node
from opsmith.ir.iteration import Iterate
from opsmith.ir.leaves import Const, Input
from opsmith.ir.native import NativeCall
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Fold, Reduce, Take
from opsmith.passes.kernels import Kernel, Reduction, Standalone
from opsmith.passes.plan import Step

LONGEST = 8192  # elements. Beyond that, a driver's threads and its order of sums are worth having.
_COSTLIEST = 300
_ONCE, _EACH, _AFTER = range(3)  # before the loop, for each element, and from its results


class Row:
    """`spell` gives a size's text. The lines need `count`, the loop's length."""

    def __init__(self, step: Step, spell: Callable[[Dim], str]) -> None:
        self.step, self.spell = step, spell
        self.axes = [d for d, size in enumerate(step.shape) if size != 1]
        self.count = step.shape[self.axes[0]] if self.axes else 1
        self.layouts = (*step.reads, *step.writes)
        self.strides = [x.strides[self.axes[0]] if self.axes else 0 for x in self.layouts]
        kernel = step.kernel
        self.graph = kernel.graph if isinstance(kernel, Kernel | Reduction) else Graph((), ())
        self.level: dict[Node, int] = {}
        for node in self.graph.nodes():
            self.level[node] = max((self.level[arg] for arg in node.args), default=_ONCE)
            if isinstance(node.op, Input):
                self.level[node] = _ONCE if self.strides[node.op.index] == 0 else _EACH
            elif isinstance(node.op, Fold):
                self.level[node] = _AFTER
        self.folds = [node for node in self.level if isinstance(node.op, Fold)]
        self.outputs = list(enumerate(self.graph.outputs, len(step.reads)))

    def is_possible(self) -> bool:
        kernel, level = self.step.kernel, self.level
        if len(self.axes) > 1 or (isinstance(self.count, int) and self.count > LONGEST):
            return False
        if isinstance(kernel, Standalone):
            return isinstance(kernel.op, Take)
        if isinstance(kernel, Reduction) and any(d >= self.step.parameters[0] for d in self.axes):  # type: ignore[operator]
            return False
        after = (x for x in level if level[x] == _AFTER and x not in self.folds)
        pairs = zip(self.layouts, self.strides, strict=True)
        return (
            isinstance(kernel, Kernel | Reduction)
            and not self.graph.checks
            and expressions.cost(level) <= _COSTLIEST
            and not any(isinstance(x.op, NativeCall | Iterate) for x in level)
            and all(isinstance(x.op, Reduce) and level[x.args[0]] < _AFTER for x in self.folds)
            and all(level[arg] != _EACH for x in after for arg in x.args)
            and all(level[x] < _AFTER or self.strides[k] == 0 for k, x in self.outputs)
            and all(x.dtype.kind != "c" or stride in (0, x.dtype.size) for x, stride in pairs)
        )

    def lines(self, first_error: int) -> list[str]:
        lines = [f"const i64 p{k} = {self.spell(x.address)};" for k, x in enumerate(self.layouts)]
        if isinstance(self.step.kernel, Standalone):
            return lines + self._take(first_error)
        self.names: dict[Node, str] = {}
        lines += self._scalars(_ONCE)
        if self.folds or any(self.strides[k] != 0 for k, _ in self.outputs):
            lines += self._loop()
        lines += self._scalars(_AFTER)
        single = ((k, node) for k, node in self.outputs if self.strides[k] == 0)
        return lines + [scalars.stored(x.dtype, f"p{k}", self.names[x]) for k, x in single]

    def _take(self, first_error: int) -> list[str]:
        source, index, result = (
            f"p{k} + col * {self.spell(x)}" for k, x in enumerate(self.strides)
        )
        length, stride = map(self.spell, self.step.parameters)
        return braced(
            "for (i64 col = 0; col < count; col++)",
            [
                f"i64 at = get<i64>({index});",
                f"if (at < 0) at += {length};",
                f"if (OPS_UNLIKELY(u64(at) >= u64({length}))) return {first_error + 1};",
                f"__builtin_memcpy((char*)({result}), (char*)({source} + at * {stride}), "
                f"{self.layouts[0].dtype.size});",
            ],
        )

    def _scalars(self, level: int) -> list[str]:
        lines = []
        for node in (x for x, own in self.level.items() if own == level):
            if isinstance(node.op, Const):
                value = scalars.number(node.op.value, node.dtype)
            elif isinstance(node.op, Input):
                value = scalars.loaded(node.dtype, f"p{node.op.index}")
            elif node in self.folds:
                value = f"total{self.folds.index(node)}[0]"
            else:
                value = scalars.expression(node, [self.names[arg] for arg in node.args])
            self.names[node] = f"x{len(self.names)}"
            lines.append(f"const {scalars.type_of(node.dtype)} {self.names[node]} = {value};")
        return lines

    def _loop(self) -> list[str]:
        each = [node for node, level in self.level.items() if level == _EACH]
        varying = (node for k, node in self.outputs if self.strides[k] != 0)
        used = dict.fromkeys((*(arg for x in (*each, *self.folds) for arg in x.args), *varying))
        width = expressions.widest([*each, *used])
        scope = Scope("r", "N", width)
        lines = [f"constexpr int N = kVectorBytes / {width};", "i64 col = 0;"]
        for node in (x for x in used if self.level[x] == _ONCE and x.number is None):
            lines.append(scope.define(node, scalars.spread(scope, node.dtype, self.names[node])))
        for j, fold in enumerate(self.folds):
            identity = (
                f"splat<{scope.type(fold.dtype)}>({literal(fold_identity(fold), fold.dtype)})"
            )
            lines.append(f"auto none{j} = {identity}, total{j} = none{j}, other{j} = none{j};")
        if self.folds:  # two running results, so that neither waits for the other
            twice = [
                *self._body(scope, each, "Full{}", "total"),
                *self._body(scope, each, "Full{}", "other"),
            ]
            lines += braced("while (col + 2 * N <= count)", twice)
        else:
            lines += braced("while (col + N <= count)", self._body(scope, each, "Full{}", ""))
        tail = [
            "const int rest = smaller(count - col, N);",
            *self._body(scope, each, "rest", "total"),
        ]
        lines += braced(f"{'while' if self.folds else 'if'} (col < count)", tail)
        for j, name in enumerate(map(fold_primitive, self.folds)):
            lines.append(
                f"total{j} = fold_lanes({name}(total{j}, other{j}), OPS_FUNCTION({name}));"
            )
        return lines

    def _place(self, k: int, count: str) -> tuple[str, str]:
        stride = self.spell(self.strides[k])
        if self.strides[k] != self.layouts[k].dtype.size:
            count = f"Strided<{'int' if count == 'rest' else 'Full'}>{{{stride}, {count}}}"
        return f"(char*)(p{k} + col * {stride})", count

    def _body(self, outer: Scope, each: list[Node], count: str, total: str) -> list[str]:
        scope = outer.inner("e")
        lines = [
            scope.load(x, *self._place(x.op.index, count))
            if isinstance(x.op, Input)
            else scope.define(x)
            for x in each
        ]
        for j, fold in enumerate(self.folds):
            value = scope[fold.args[0]]
            if count == "rest":
                value = f"where(live(splat<{scope.type(BOOL)}>(-1), rest), {value}, none{j})"
            lines.append(f"{total}{j} = {fold_primitive(fold)}({total}{j}, {value});")
        lines += [
            scope.store(x, *self._place(k, count)) for k, x in self.outputs if self.strides[k] != 0
        ]
        return [*braced("", lines), "col += N;"]
