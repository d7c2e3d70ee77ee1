"""Splits a reduction group's scalar graph into passes over the folded loops.

A reduction's result is only whole after its pass, so what uses it belongs to a later one. Work
that two passes share is recomputed if it is cheap, and else stashed in a buffer for the tile.
"""

from dataclasses import dataclass, field, replace

from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Check, Graph, Node, ordered
from opsmith.ir.leaves import Input
from opsmith.ir.primitives import ADD, MAXIMUM, MINIMUM, NEGATIVE, Elementwise
from opsmith.ir.structural import Fold, Reduce
from opsmith.passes.fuse import CHEAP
from opsmith.passes.kernels import Reduction, Sweep, Varies, retyped

MAX_STASHES = MAX_PREPARED = 8


@dataclass
class _Pass:
    stores: list[tuple[Node, int]] = field(default_factory=list)  # a value, and its operand
    folds: list[Node] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    column_sums: int = 0  # the last of `stores`


def _through_minimum(node: Node, args: tuple[Node, ...]) -> Node:
    """max(x) as -min(-x): with NaN and signed zeros, a minimum takes half the instructions."""
    if node.op != Reduce(MAXIMUM) or node.dtype.kind != "f":
        return node.with_args(args)
    least = Node(Reduce(MINIMUM), (Node(NEGATIVE, args, node.dtype),), node.dtype)
    return Node(NEGATIVE, (least,), node.dtype)


class _Splitter:
    def __init__(self, graph: Graph, varies: tuple[Varies, ...], column_sums: int) -> None:
        self.column_sums = column_sums
        self.whole, graph = graph, graph.rewrite(_through_minimum)
        self.graph, self.arrays = graph, (*graph.inputs, *graph.outputs)
        self.varies: dict[Node, Varies] = {}
        self.after: dict[Node, int] = {}  # how many passes must end before it can be computed
        self.cost: dict[Node, int] = {}
        for node in graph.nodes():
            below = Varies.NEVER
            for arg in node.args:
                below |= self.varies[arg]
            op, reduces = node.op, isinstance(node.op, Reduce)
            own = Varies.KEPT if reduces else Varies.BOTH if isinstance(op, Fold) else below
            self.varies[node] = varies[op.index] if isinstance(op, Input) else own
            self.after[node] = max((self.after[a] for a in node.args), default=0) + reduces
            steps = sum(self.cost[arg] for arg in node.args if self.varies[arg] & Varies.FOLDED)
            self.cost[node] = min(steps + op.cost, 1000) if isinstance(op, Elementwise) else 0
        self.operand_varies = list(varies)
        self.dtypes: list[DType] = [node.dtype for node in self.arrays]
        self.held: dict[Node, tuple[float, int]] = {}  # its writer's index, and its operand

    def _hold(self, node: Node, writer: float, varies: Varies) -> int:
        self.held[node] = writer, len(self.dtypes)
        self.dtypes.append(node.dtype.compute)
        self.operand_varies.append(varies)
        return len(self.dtypes) - 1

    def _assign(self) -> tuple[list[_Pass], _Pass]:
        first = len(self.graph.inputs)
        folds = [node for node in self.varies if isinstance(node.op, Fold)]
        full = [
            (n, k)
            for k, n in enumerate(self.graph.outputs, first)
            if self.operand_varies[k] & Varies.FOLDED
        ]
        checked = [c.failed for c in self.graph.checks if self.varies[c.failed] & Varies.FOLDED]
        swept = (*(node.args[0] for node in folds), *(node for node, _ in full), *checked)
        if self.column_sums:  # a pass with folds may compute a row twice, so they need one without
            swept += tuple(folds)
        passes = [_Pass() for _ in range(1 + max((self.after[node] for node in swept), default=0))]
        for node in folds:
            passes[self.after[node.args[0]]].folds.append(node)
            self._hold(node, self.after[node.args[0]], Varies.KEPT)
        # Storing last lets an output be the same array as an input.
        passes[-1].stores, passes[-1].column_sums = full, self.column_sums
        finish = _Pass(
            [
                (n, k)
                for k, n in enumerate(self.graph.outputs, first)
                if not self.operand_varies[k] & Varies.FOLDED
            ]
        )
        for check in self.graph.checks:
            varies, late = self.varies[check.failed], self.after[check.failed] >= len(passes)
            (finish if late else passes[-1] if varies else passes[0]).checks.append(check)
        return passes, finish

    def _nodes(self, part: _Pass, index: float) -> list[Node]:
        roots = (*(c.failed for c in part.checks), *(node for node, _ in part.stores), *part.folds)
        return ordered(roots, lambda node: not self._is_loaded(node, index))

    def _is_loaded(self, node: Node, index: float) -> bool:
        return isinstance(node.op, Input) or (node in self.held and self.held[node][0] < index)

    def _prepare(self, passes: list[_Pass]) -> list[_Pass]:
        """Takes costly work on kept positions out of each pass, to run just before it.

        There a vector holds several positions, where the pass would spend a whole vector on each.
        The preparation for pass `i` has the index `i - 0.5`.
        """
        preparations = [_Pass() for _ in passes]
        limit = len(self.dtypes) + MAX_PREPARED
        for index, part in enumerate(passes):
            swept = (node for node in self._nodes(part, index) if self.varies[node] & Varies.FOLDED)
            for node in dict.fromkeys(arg for user in swept for arg in user.args):
                if self.varies[node] is not Varies.KEPT or len(self.dtypes) == limit:
                    continue
                own = self._nodes(_Pass([(node, 0)]), index)
                steps = (n.op for n in own if not self._is_loaded(n, index))
                if sum(op.cost for op in steps if isinstance(op, Elementwise)) > CHEAP:
                    operand = self._hold(node, index - 0.5, Varies.KEPT)
                    preparations[index].stores.append((node, operand))
        return preparations

    def _stash(self, passes: list[_Pass]) -> None:
        computed: dict[Node, int] = {}
        limit = len(self.dtypes) + MAX_STASHES
        for index, part in enumerate(passes):
            for node in reversed(self._nodes(part, index)):  # users first, so that they win
                worth = self.varies[node] & Varies.FOLDED and self.cost[node] > CHEAP
                if (
                    worth
                    and node in computed
                    and node not in self.held
                    and len(self.dtypes) < limit
                ):
                    if node in self._nodes(part, index):
                        operand = self._hold(node, computed[node], Varies.BOTH)
                        passes[computed[node]].stores.append((node, operand))
            computed = dict.fromkeys(self._nodes(part, index), index) | computed

    def _sweep(self, part: _Pass, index: float) -> Sweep:
        new: dict[Node, Node] = {}
        inputs: list[Node] = []
        operands = []

        for node in self._nodes(part, index):
            if self._is_loaded(node, index):
                operands.append(node.op.index if isinstance(node.op, Input) else self.held[node][1])
                inputs.append(Node(Input(len(inputs)), (), self.dtypes[operands[-1]]))
                new[node] = retyped(inputs[-1], node.dtype)
            else:
                new[node] = node.with_args(tuple(new[arg] for arg in node.args))
        outputs = [*part.stores, *((node, self.held[node][1]) for node in part.folds)]
        stored = [retyped(new[node], self.dtypes[operand]) for node, operand in outputs]
        sums = [operand for _, operand in outputs[len(outputs) - part.column_sums :]]
        for k, operand in enumerate(sums, -len(sums)):
            inputs.append(Node(Input(len(inputs)), (), self.dtypes[operand]))
            stored[k] = Node(ADD, (inputs[-1], stored[k]), self.dtypes[operand])
        operands += [*sums, *(operand for _, operand in outputs)]
        graph = Graph(
            tuple(inputs),
            tuple(stored),
            tuple(replace(check, failed=new[check.failed]) for check in part.checks),
        )
        # Across the folds, each lane has partial sums of its own.
        varies = tuple(Varies.BOTH if k in sums else self.operand_varies[k] for k in operands)
        return Sweep(graph, tuple(operands), varies, len(part.folds), column_sums=len(sums))

    def run(self, length: int | None, along: bool, across: bool, may_stash: bool) -> Reduction:
        passes, finish = self._assign()
        preparations = self._prepare(passes)
        results = len(self.held)
        if may_stash:
            self._stash(passes)
        sweeps = tuple(
            replace(
                self._sweep(part, index),
                prepare=self._sweep(before, index - 0.5) if before.stores else None,
            )
            for index, (before, part) in enumerate(zip(preparations, passes, strict=True))
        )
        last = self._sweep(finish, len(passes)) if finish.stores or finish.checks else None
        stashes, arrays = len(self.held) - results, tuple(self.operand_varies[: len(self.arrays)])
        return Reduction(
            sweeps,
            last,
            tuple(self.dtypes),
            results,
            stashes,
            length,
            along,
            across,
            self.whole,
            arrays,
            column_sums=self.column_sums,
        )


def split_into_sweeps(
    graph: Graph,
    varies: tuple[Varies, ...],
    length: int | None,
    along: bool,
    across: bool,
    may_stash: bool = True,
    column_sums: int = 0,
) -> Reduction:
    return _Splitter(graph, varies, column_sums).run(length, along, across, may_stash)
