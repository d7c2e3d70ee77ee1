"""Decides which nodes share a kernel.

Going through the graph in order, a node joins the latest group that it reads from, if its
labels fit. Elementwise work that fits none waits, and is computed by whichever group needs it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from opsmith.ir.convolution import Convolution
from opsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from opsmith.ir.graph import Check, Graph, Node
from opsmith.ir.leaves import Const
from opsmith.ir.primitives import ADD, CONVERT, Elementwise
from opsmith.ir.regions import Bind, Control, Result
from opsmith.ir.sizes import Shape
from opsmith.ir.structural import Anchor, Concat, Fold, Reduce, Reshape, View, beneath, is_rounded
from opsmith.passes.groups import (
    Fusion,
    Group,
    Labels,
    Store,
    Use,
    dimensions,
    natural_labels,
    stands_alone,
)
from opsmith.passes.pairs import rows_first

# One kernel's limits. They keep its compile time short, and its operands within the ABI's 64.
MAX_NODES, MAX_ARRAYS, MAX_FOLDS, MAX_COLUMN_SUMS, MAX_WAITING_DEPTH = 400, 40, 12, 4, 100
CHEAP = 6  # instructions that cost less to repeat than to store

_FULL = f"one kernel holds at most {MAX_NODES} operations and {MAX_ARRAYS} arrays"


class Policy(NamedTuple):
    """What differs between targets."""

    is_for_gpu: bool = False
    # The nodes that a matmul's kernel cannot take. It gets `on_host` too.
    outside_epilogues: Callable[[Graph, tuple[bool, ...]], set[Node]] = lambda *_: set()
    cheap: int = CHEAP
    keeps_kernels: bool = False  # those for C order serve operands in every order
    is_bare: bool = False  # its loops read weights as they lie
    on_host: tuple[bool, ...] = ()  # for the first inputs, whether each is a number on a GPU's host
    repeats: bool = False  # in a procedure's loop, where small products are spared a driver

    @property
    def pairs(self) -> bool:
        """Whether sums along both axes of a matrix share a kernel."""
        return not (self.is_for_gpu or self.is_bare or self.repeats)


def _would_scatter(group: Group, use: Use) -> bool:
    """Each phase of a strided, transposed convolution writes every other pixel. In another order
    than channels-last, that takes single elements, which costs more than a second pass."""
    op = group.anchor and group.anchor.op
    if not isinstance(op, Convolution) or not op.transposed:
        return False
    labels = [x for x in use[1] if x is not None]
    return op.axes[-1].stride != 1 and labels != sorted(labels)


def _transposes_folds(group: Group, labels: Labels) -> bool:
    """A reduction stores its results a row at a time, where a map would transpose in blocks."""
    loops = [x for x in labels if x is not None]
    return bool(group.folds) and group.folded.isdisjoint(loops) and loops != sorted(loops)


def _built_for(output: Node) -> Node:
    """What may be written to an output in its place."""
    if isinstance(view := output.op, View) and isinstance((source := output.args[0]).op, Concat):
        kept = [n for n, d in zip(view.shape, view.sources, strict=True) if d is None]
        return source if set(kept) <= {1} else output
    return output.args[0] if isinstance(output.op, Reshape) else output


def _widens(node: Node) -> bool:
    """Whether it is a conversion whose operand takes less memory, and so is the one to store."""
    if node.op is not CONVERT:
        return False
    source = node.args[0]
    return (
        node.dtype.compute.size
        > (source.dtype if is_rounded(source) else source.dtype.compute).size
    )


class _Fuser:
    def __init__(self, graph: Graph, policy: Policy) -> None:
        self.policy = policy
        self.graph, self.nodes = graph, rows_first(graph) if policy.pairs else graph.nodes()
        self.uses = graph.uses()
        self.outside_epilogues = policy.outside_epilogues(graph, policy.on_host)
        self.groups: list[Group] = []
        self.owners: dict[Node, tuple[Group, Labels]] = {}
        # Nodes that any group may compute, with the cost and depth of all that would come along.
        self.waiting: dict[Node, tuple[int, int]] = {}
        self.in_memory: set[Node] = set()  # that a fold's kernel stores anyway
        self.written: dict[Node, int] = {}  # the last group to write a node that none owns
        self.inner: dict[Node, tuple[Node, int]] = {}
        self.latest: dict[Any, Group] = {}  # by shape, and by shape and reduced axes
        # The last binding's group. Later nodes may need its size, so they join no earlier group.
        self.floor = -1
        self.floors: dict[Node, int] = {}  # as it was when each concat was made
        self.checks = list(graph.checks)  # that no group has yet

    def run(self) -> Fusion:
        for position, node in enumerate(self.nodes):
            if isinstance(node.op, Control):
                self._control(node, position)
            elif isinstance(node.op, Result):
                self.written[node] = self.written[node.args[0]]
            elif isinstance(node.op, Elementwise | View | Const):
                self._elementwise(node)
            elif isinstance(node.op, Fold):
                if not self._sum_columns(node, node.op):
                    self._fold(node, node.op)
            elif isinstance(node.op, Concat):
                self.written[node] = max(self._piece(node, i) for i in range(len(node.args)))
                self.floors[node] = self.floor
            else:
                for arg in node.args:
                    self._put_in_memory(arg, f"the {node.op.name} reads its result from memory")
                if isinstance(node.op, Anchor):
                    self._anchor(node)
        direct: dict[Node, int] = {}
        for index, output in enumerate(self.graph.outputs):
            node = _built_for(output)
            if node not in direct and self._can_build_in_output(node, output):
                direct[node] = index
            else:
                node = output if isinstance(output.op, View) else node
                self._store(node, index, "no earlier kernel loops over this result's shape")
        for check in self.checks:
            self._check(check)
        results = [node for node in self.written if isinstance(node.op, Result)]
        unravels = not (self.policy.is_for_gpu or self.policy.is_bare)
        return Fusion(self.groups, self.owners, direct, self.inner, results, unravels)

    def _control(self, node: Node, position: int) -> None:
        """Checks that are ready come first: what they catch might keep a loop from ending."""
        earlier = set(self.nodes[:position]) if self.checks else set()
        for check in [check for check in self.checks if check.failed in earlier]:
            self.checks.remove(check)
            self._check(check)
        is_known = not isinstance(node.op, Bind) and node.args[0].number is not None
        for arg in node.args[is_known:]:
            self._put_in_memory(arg, f"the {node.op.name} reads its result from memory")
        self._anchor(node)
        if isinstance(node.op, Bind):
            self.floor = self.written[node]

    def _piece(self, concat: Node, index: int) -> int:
        """The last group that writes it."""
        if self.floors.get(arg := concat.args[index]) == self.floor and self.uses[arg] == 1:
            self.inner[arg] = concat, index
            return self.written[arg]
        return self._store(arg, (concat, index), "it fills one piece of a concat").index

    def _can_build_in_output(self, node: Node, output: Node) -> bool:
        if not (isinstance(node.op, Concat | Result) or stands_alone(node)):
            return False
        # Between kernels a half type may be held in float32, which the output is not.
        alone = isinstance(node.op, Concat) and self.uses[node] == self.uses[output] == 1
        return not node.dtype.is_half or is_rounded(node) or alone

    def _new_group(self, shape: Shape, reason: str) -> Group:
        return Group(len(self.groups), [dim for dim in shape if dim != 1], reason)

    def _elementwise(self, node: Node) -> None:
        cost = node.op.cost if isinstance(node.op, Elementwise) else 0
        for source in map(beneath, () if self.policy.is_for_gpu or node.op.aliases else node.args):
            is_costly = self.waiting.get(source, (0, 0))[0] > self.policy.cheap
            gap = node.squeezed_rank - source.squeezed_rank if source.squeezed_rank else 0
            if (is_costly and gap >= 2) or (gap > 0 and self._is_wide_test(source, node)):
                self._put_in_memory(source, "a much larger loop would repeat its work")
                self.waiting.pop(source)
        # A fold's result, and what follows from it, is small: storing that beats storing its users.
        large = [x for x in node.args if not self._is_folded(beneath(x), node)]
        below = [self.waiting[arg] for arg in large if arg in self.waiting]
        depths = (
            self.waiting[a][1] for a in node.args if a in self.waiting and a not in self.owners
        )
        self.waiting[node] = min(cost + sum(c for c, _ in below), 1000), 1 + max(depths, default=0)
        if self._join(node):
            sources = [s for s in map(beneath, node.args) if s.squeezed_rank >= node.squeezed_rank]
            if not (node.op.aliases or _widens(node)) and any(
                s in self.owners and s not in self.waiting for s in sources
            ):
                del self.waiting[node]  # to compute it again, a fold or a product would be stored
        elif self.waiting[node][1] >= MAX_WAITING_DEPTH:
            self._compute(node, _FULL)

    def _is_wide_test(self, source: Node, user: Node) -> bool:
        """A mask from positions, as a triangle's is, would halve the lanes of a loop."""
        is_test = source.dtype is BOOL and source in self.waiting and source.args
        is_narrower = user.dtype.compute.size < INT64.size and not self.policy.is_bare
        return bool(is_test and source.args[0].dtype is INT64 and is_narrower)

    def _is_folded(self, source: Node, user: Node) -> bool:
        is_smaller = source.squeezed_rank < user.squeezed_rank
        return is_smaller and source in self.owners and not self.policy.is_for_gpu

    def _join(self, node: Node) -> bool:
        """Adds a waiting node to the latest group that it reads from."""
        homes = [self.owners[arg][0] for arg in node.args if arg in self.owners]
        if not homes:
            return False
        group = max(homes, key=lambda home: home.index)
        labels: list[int | None] = [None] * len(node.shape)
        for arg in node.args:
            if arg in self.owners and self.owners[arg][0] is group:
                for d, label in zip(dimensions(node, arg), self.owners[arg][1], strict=True):
                    if d is not None and labels[d] is None and label not in labels:
                        labels[d] = label
        for d, dim in enumerate(node.shape):
            if labels[d] is None and dim != 1:
                free = [i for i, size in enumerate(group.sizes) if size == dim and i not in labels]
                if not free:
                    return False
                labels[d] = free[0]
        return group.can_store(tuple(labels)) and self._place(group, (node, tuple(labels)))

    def _is_read(self, group: Group, node: Node) -> bool | None:
        """Whether the group reads a node from memory or computes it. None if it can do neither."""
        source = beneath(node)
        made = (
            self.owners[source][0].index if source in self.owners else self.written.get(source, -1)
        )
        if node not in self.waiting:
            return True if made < group.index else None
        stored = not node.op.aliases and node in self.owners and made < group.index
        return stored and (node in self.in_memory or self.waiting[node][0] > self.policy.cheap)

    def _place(self, group: Group, root: Use, own_root: bool = True) -> bool:
        """Adds a node, and all that it waits on, to a group. Changes nothing if they do not fit."""
        if group.index < self.floor or _would_scatter(group, root):
            return False
        inline: dict[Use, None] = {}
        reads: set[Use] = set()
        stack = [root]
        while stack:
            use = stack.pop()
            if use in inline or use in group.inline:
                continue
            new_fold = use is root and use[0] in group.folds and use[0] not in self.owners
            read = False if new_fold else self._is_read(group, use[0])
            if read is None or len(inline) + len(group.inline) >= MAX_NODES:
                return False
            if read:
                reads.add(use)
            elif group.anchor and use[0] in self.outside_epilogues:
                return False
            else:
                inline[use] = None
                stack.extend(group.operands(use))

        owned = {
            node: labels
            for node, labels in reversed([root, *inline])
            if node not in self.owners
            and ((node, labels) in inline or (node, labels) in group.inline)
            and group.can_store(labels)
            and ((own_root and node is root[0]) or set(labels) - {None})
        }
        needed = group.needed | {node: self.uses[node] for node in owned}
        for arg in (arg for node in owned for arg in node.args if arg in needed):
            needed[arg] -= 1
        needed = {node: count for node, count in needed.items() if count > 0}
        if len(group.reads | reads) + len(needed) + len(group.stores) >= MAX_ARRAYS:
            return False
        group.inline.update(inline)
        group.reads |= reads
        group.needed = needed
        self.owners.update({node: (group, labels) for node, labels in owned.items()})
        return True

    def _compute(self, node: Node, reason: str) -> tuple[Group, Labels]:
        """Finds or starts a group that has the node's value for each of its elements."""
        if node in self.waiting and node not in self.owners and self._join(node):
            return self.owners[node]
        labels = natural_labels(node.shape)
        if latest := self.latest.get(node.shape):
            if self._place(latest, (node, labels)):
                return latest, labels
            reason = _FULL if len(latest.inline) > MAX_NODES / 2 else reason
        while not self._place(group := self._new_group(node.shape, reason), (node, labels)):
            self._cut_below(node)
        self.groups.append(group)
        self.latest[node.shape] = group
        return group, labels

    def _cut_below(self, node: Node) -> None:
        """Makes a node's operands come from memory, since all that it waits on is too much."""
        for arg in node.args:
            self._put_in_memory(arg, _FULL)
            self.waiting.pop(beneath(arg), None)

    def _put_in_memory(self, node: Node, reason: str) -> None:
        source = beneath(node)
        if source in self.owners and self.owners[source][0].folds:
            self.in_memory.add(source)
        if source in self.waiting and source not in self.owners:
            self._compute(source, reason)

    def _store(self, node: Node, target: int | tuple[Node, int], reason: str) -> Group:
        home = self.owners.get(node)
        if (
            home is None
            or (_transposes_folds(*home) and not (self.policy.is_for_gpu or self.policy.is_bare))
            or (home[0].index < self.floor and not isinstance(target, int))
            or len(home[0].stores) + len(home[0].needed) + len(home[0].reads) >= MAX_ARRAYS
        ):
            home = self._compute(node, reason)
        home[0].stores.append(Store((node, home[1]), target))
        return home[0]

    def _homes_for_fold(self, node: Node, op: Fold) -> Iterator[tuple[Group, Labels]]:
        (arg,), reduces = node.args, isinstance(op, Reduce)
        if arg in self.owners:
            yield self.owners[arg]
        labels = natural_labels(arg.shape)
        if reduces and (arg.shape, op.axes) in self.latest:
            yield self.latest[arg.shape, op.axes], labels
        reason = f"it {op.name}s axes {list(op.axes)} of {list(arg.shape)}"
        yield self._new_group(arg.shape, f"{reason}, and no earlier kernel does"), labels
        self._cut_below(node)
        yield self._new_group(arg.shape, _FULL), labels

    def _sum_columns(self, node: Node, op: Fold) -> bool:
        """Adds a sum over rows to a kernel that reduces each of them, which saves reading them
        again."""
        (arg,) = node.args
        if self.policy.is_for_gpu or self.policy.is_bare or op != Reduce(ADD, op.axes):
            return False
        group, labels = self.owners.get(arg) or (
            self.latest.get(arg.shape),
            natural_labels(arg.shape),
        )
        if not (group and group.reduces and group.spans(labels)):
            return False
        left = {label for d, label in enumerate(labels) if d not in op.axes} - {None}
        if not left == group.folded == {len(group.sizes) - 1} or len(group.sizes) == 1:
            return False
        fits = len(group.column_sums) < MAX_COLUMN_SUMS and node.dtype in (FLOAT32, FLOAT64)
        if not (fits and self._place(group, (arg, labels))):
            return False
        group.column_sums[node], self.written[node] = labels, group.index
        return True

    def _fold(self, node: Node, op: Fold) -> None:
        (arg,), reduces = node.args, isinstance(op, Reduce)
        for group, labels in self._homes_for_fold(node, op):
            folded = frozenset(label for d in op.axes if (label := labels[d]) is not None)
            before = group.folded
            fits = group.is_map or (reduces and group.reduces and before == folded)
            looped = len(folded) == len(op.axes) and group.spans(labels)
            if op.finds_first:  # it counts positions in the order of the loops
                looped = looped and [labels[d] for d in op.axes] == sorted(folded)
            if not (fits and looped and len(group.folds) < MAX_FOLDS):
                continue
            group.folded, group.folds[node] = folded, labels
            kept = tuple(None if label in folded else label for label in labels)
            if self._place(group, (node, kept if reduces else labels)):
                if group.index == len(self.groups):
                    self.groups.append(group)
                    self.latest[arg.shape] = self.latest[arg.shape, op.axes] = group
                return
            group.folded = before
            del group.folds[node]
        raise AssertionError("a fold of one array always fits a new group")

    def _anchor(self, node: Node) -> None:
        group = self._new_group(node.shape, f"the {node.op.name} reads its operands from memory")
        group.anchor = node
        self.groups.append(group)
        if stands_alone(node):
            self.written[node] = group.index
            return
        self.latest[node.shape] = group
        self.owners[node] = group, natural_labels(node.shape)
        group.inline.add((node, natural_labels(node.shape)))
        group.needed[node] = self.uses[node]

    def _check(self, check: Check) -> None:
        """A check of scalars goes into every kernel that can hold it, to fail before any write."""
        node, placed = check.failed, False
        if not node.shape and node not in self.owners:
            for group in self.groups:
                if not stands_alone(group.anchor) and self._place(group, (node, ()), False):
                    group.checks.append((check, ()))
                    placed = True
        if not placed:
            group, labels = self.owners.get(node) or self._compute(node, "it checks values")
            group.checks.append((check, labels))


def fuse(graph: Graph, policy: Policy) -> Fusion:
    return _Fuser(graph, policy).run()
