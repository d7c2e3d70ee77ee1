"""Turns fused groups into steps: a kernel each, and the layout of every operand over its loops."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from typing import NamedTuple

from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.convolution import Convolution
from opsmith.ir.dtypes import INT64, UINT8, DType
from opsmith.ir.graph import Graph, Location, Node, Requirement
from opsmith.ir.indexed import Update
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Captured, Input, SizeValue
from opsmith.ir.operation import Op
from opsmith.ir.orders import Order, picked
from opsmith.ir.regions import Bind, Control, Result, bound_symbols
from opsmith.ir.sizes import Dim, Shape, Symbol
from opsmith.ir.structural import (
    Anchor,
    Concat,
    Fold,
    Loops,
    Reshape,
    Slice,
    Take,
    View,
    beneath,
    is_rounded,
)
from opsmith.passes.groups import Fusion, Group, Labels, Use, natural_labels, stands_alone
from opsmith.passes.kernels import Access, Kernel, Product, Reduction, Standalone, Varies, retyped
from opsmith.passes.sweeps import split_into_sweeps

_JOINS = "a reshape joins dimensions that do not follow each other in memory"
_MAX_UNRAVELLED = 8  # dimensions, whose sizes and strides fit in a step's parameters


class Nested(NamedTuple):
    """What a branch or a loop runs. Its addresses are in terms of its ports."""

    test: Dim | bool  # the predicate, or whether the loop starts: a bool's address, or its value
    goes_on: Dim | bool = False  # likewise, after a trip
    trips: Symbol | None = None  # after a loop, how many it made
    # A branch's two sides. Or what a loop does once, if it starts, and then its body.
    plans: tuple["Plan", ...] = ()
    ports: tuple[Symbol, ...] = ()  # stand for the addresses of its step's reads and writes
    workspace: Dim = 0  # of those plans


@dataclass(frozen=True)
class Step:
    # "map", a structural operation's name, "start" for the copy of what one overwrites, or "copy"
    # if it runs only for some strides.
    label: str
    kernel: Kernel | Reduction | Product | Standalone
    shape: Shape  # innermost loop first
    reads: tuple[Layout, ...]
    writes: tuple[Layout, ...]
    parameters: tuple[Dim, ...] = ()  # for its driver
    lines: tuple[Location, ...] = ()
    reason: str = ""
    whole: int = 0  # how many of the first operands it reads in any order
    nested: Nested | None = None

    @property
    def is_control(self) -> bool:
        return isinstance(self.kernel, Standalone) and isinstance(self.kernel.op, Control)


@dataclass
class Plan:
    inputs: list[Layout]
    outputs: list[Layout]
    steps: list[Step] = field(default_factory=list)
    orders: dict[int, Order] = field(default_factory=dict)  # of the outputs, where that is not C's
    contiguous: set[int] = field(default_factory=set)  # outputs that must be dense, in their order
    # What each remaining address symbol stands for.
    temporaries: dict[Symbol, Dim] = field(default_factory=dict)  # this many bytes
    constants: dict[Symbol, Constant] = field(default_factory=dict)
    held_sizes: dict[Symbol, Dim] = field(default_factory=dict)  # an int64 with this value
    # The sizes that get their values as it runs, each with its limit.
    running: dict[Symbol, Dim | None] = field(default_factory=dict)
    requirements: tuple[Requirement, ...] = ()

    def kernel_steps(self) -> Iterator[Step]:
        """Those that run a kernel, in its regions too."""
        for step in self.steps:
            for plan in step.nested.plans if step.nested else ():
                yield from plan.kernel_steps()
            if not step.is_control:
                yield step


PlanControl = Callable[["Planner", Node], Step]


def argument_layout(name: str, node: Node) -> Layout:
    strides = tuple(
        0 if n == 1 else Symbol(f"{name}.strides[{d}]").size for d, n in enumerate(node.shape)
    )
    return Layout(Symbol(name).size, node.shape, strides, node.dtype)


def argument_layouts(graph: Graph) -> list[Layout]:
    return [
        *(argument_layout(f"in{k}", node) for k, node in enumerate(graph.inputs)),
        *(argument_layout(f"out{k}", node) for k, node in enumerate(graph.outputs)),
    ]


def copy_step(label: str, source: Layout, to: Layout, *repeats: Dim) -> Step:
    value = Node(Input(0), (), source.dtype)
    access = Access.ELEMENT if repeats or set(source.strides) - {0} else Access.SCALAR
    kernel = Kernel(Graph((value,), (retyped(value, to.dtype),)), (access, Access.ELEMENT))
    loops = (*reversed(range(len(to.shape))), *[None] * len(repeats))
    shape = (*to.shape[::-1], *repeats)
    return Step(label, kernel, shape, (source.picked(loops, shape),), (to.picked(loops, shape),))


def _is_nonzero(count: Dim) -> Dim:
    """0 or 1, in terms that are no larger, so that a product with it cannot overflow."""
    return 1 - sizes.largest(1 - count, 0)


class Planner:
    def __init__(
        self,
        graph: Graph,
        fusion: Fusion,
        arrays: Sequence[Layout] | None,
        control: PlanControl,
        orders: Sequence[Order],
    ) -> None:
        self.orders = {x: own for x, own in zip(graph.inputs, orders, strict=False) if own}
        self.graph, self.fusion, self.plan_control = graph, fusion, control
        arrays = arrays or argument_layouts(graph)
        self.plan = Plan([*arrays[: len(graph.inputs)]], [*arrays[len(graph.inputs) :]])
        self.plan.running, self.plan.requirements = bound_symbols(graph), graph.requirements
        self.results: dict[Node, dict[int, Node]] = defaultdict(dict)  # of each branch and loop
        for node in fusion.results:
            assert isinstance(node.op, Result)
            self.results[node.args[0]][node.op.index] = node
        self.picks: dict[tuple[Node, Op], list[Node]] = defaultdict(list)  # each table's indices
        for take in (x.anchor for x in fusion.groups if x.anchor and type(x.anchor.op) is Take):
            self.picks[take.args[0], take.op].append(take.args[1])
        self.unravelled: dict[tuple[Node, Op], tuple[Layout, tuple[Dim, ...]] | None] = {}
        self.left: list[tuple[Node, Layout]] = []
        self.last_read: dict[Node, int] = {}  # by which group
        self.layouts: dict[Node, Layout] = {}
        self.exports: dict[Group, dict[Node, None]] = {group: {} for group in self.fusion.groups}

    def run(self) -> Plan:
        walks = {group: self._walk(group) for group in reversed(self.fusion.groups)}
        for group in self.fusion.groups:
            if group.anchor and isinstance(group.anchor.op, Control):
                self._control(group.anchor, group.anchor.op)
            elif group.anchor and stands_alone(group.anchor):
                self._standalone(group, group.anchor)
            elif walks[group]:
                self._step(group, walks[group])
        return self.plan

    def _walk(self, group: Group) -> list[Use]:
        """What the group reads and computes, operands first. Marks what it needs of others."""
        checks = [(check.failed, labels) for check, labels in group.checks]
        if checks and not group.stores and not self.exports[group]:
            self.exports[group][max(checks, key=lambda use: len(use[1]))[0]] = None
        exported = [(node, self._labels(group, node)) for node in self.exports[group]]
        summed = [(node.args[0], labels) for node, labels in group.column_sums.items()]
        roots = [*checks, *(store.use for store in group.stores), *exported, *summed]
        stack = [(use, False) for use in reversed(roots)]
        order: dict[Use, None] = {}
        seen: set[Use] = set()
        while stack:
            use, finished = stack.pop()
            if finished:
                order[use] = None
            elif use not in seen:
                seen.add(use)
                stack.append((use, True))
                if use in group.inline:
                    stack += [(operand, False) for operand in reversed(list(group.operands(use)))]
        read = [node for node, labels in order if (node, labels) not in group.inline]
        for node in map(beneath, (*read, *(group.anchor.args if group.anchor else ()))):
            self.last_read.setdefault(node, group.index)
            if node in self.fusion.owners:
                self.exports[self.fusion.owners[node][0]][node] = None
        return list(order)

    def _labels(self, group: Group, node: Node) -> Labels:
        return self.fusion.owners[node][1] if node in self.fusion.owners else ()

    def temporary(self, shape: Shape, dtype: DType, needed: Dim = 1) -> Layout:
        symbol = Symbol(f"temp{len(self.plan.temporaries)}")
        self.plan.temporaries[symbol] = needed * dtype.size * sizes.product(shape)
        return Layout.dense(symbol.size, shape, dtype)

    def _output(self, index: int, node: Node, read_back: bool = False) -> Layout:
        """Where to write `node`, which is an output, or what one reshapes or transposes."""
        layout = self.plan.outputs[index]
        if node is self.graph.outputs[index] and not read_back:
            return layout
        self.plan.contiguous.add(index)
        if node is not (output := self.graph.outputs[index]) and isinstance(output.op, View):
            dense = Layout.dense(layout.address, output.shape, layout.dtype)
            return dense.over_loops(output.op.sources, tuple(range(len(node.shape))), node.shape)
        return Layout.dense(layout.address, node.shape, layout.dtype)

    def layout(self, node: Node) -> Layout:
        views = []
        while node not in self.layouts and node.op.aliases:
            views.append(node)
            node = node.args[0]
        if node not in self.layouts:
            self.layouts[node] = self._home(node)
        layout = self.layouts[node]
        for view in reversed(views):
            layout = self.layouts[view] = self._rearranged(layout, view)
        return layout

    def _home(self, node: Node) -> Layout:
        match node.op:
            case Input(index):
                return self.plan.inputs[index]
            case Captured(constant):
                self.plan.constants[symbol := Symbol("constant")] = constant
                return Layout.dense(symbol.size, node.shape, node.dtype)
            case SizeValue(dim):
                self.plan.held_sizes[symbol := Symbol(f"&({dim})")] = dim
                return Layout.dense(symbol.size, (), INT64)
        if node in self.fusion.inner:
            return self._piece(*self.fusion.inner[node])
        if node in self.fusion.direct:
            return self._output(self.fusion.direct[node], node, read_back=True)
        if stands_alone(node) and (moved := node.args[node.op.moved]):
            return self.temporary(node.shape, self.layout(moved[0]).dtype)
        return self.temporary(node.shape, node.dtype if is_rounded(node) else node.dtype.compute)

    def _piece(self, whole: Node, index: int) -> Layout:
        op = whole.op
        assert isinstance(op, Concat)
        part = Slice.along(whole.args[index].shape, op.axis, *op.extents(whole)[index])
        return self.layout(whole).sliced(part)

    def _rearranged(self, source: Layout, node: Node) -> Layout:
        """A reshape is a view if the strides allow, which may only show when the program runs."""
        return self._dense(source, *source.through(node.op), node, _JOINS)

    def _dense(self, source: Layout, view: Layout, gaps: Dim, node: Node, reason: str) -> Layout:
        """`view` where `gaps` is zero, and else its shape over a copy of `source` in C order."""
        if gaps == 0:
            return view
        needed = _is_nonzero(gaps)
        copy = self.temporary(source.shape, source.dtype, needed)
        self.copy("copy", source, copy, node, reason, needed)
        dense = Layout.dense(copy.address, view.shape, source.dtype)
        old, new = ((layout.address, *layout.strides) for layout in (view, dense))
        address, *strides = (a + needed * (b - a) for a, b in zip(old, new, strict=True))
        return Layout(address, view.shape, tuple(strides), source.dtype)

    def copy(
        self, label: str, source: Layout, to: Layout, node: Node, reason: str, *repeats: Dim
    ) -> None:
        lines = (node.location,) if node.location else ()
        step = copy_step(label, source, to, *repeats)
        self.plan.steps.append(replace(step, lines=lines, reason=reason))

    def _start_overwriting(self, group: Group, node: Node) -> None:
        """It happens in place, if nothing else still has to read what was there."""
        base, *others = node.args
        source, layout = beneath(base, Reshape), self.layout(base)
        is_last = self.last_read.get(source) == group.index and source not in map(beneath, others)
        is_ours = sizes.lone_atom(layout.address) in self.plan.temporaries
        if is_last and is_ours and layout.dtype is node.dtype and node not in self.fusion.direct:
            self.layouts[node] = layout
        else:
            reason = f"the {node.op.name} changes a copy of its operand"
            self.copy("start", layout, self.layout(node), node, reason)

    def _destinations(self, group: Group) -> list[tuple[Use, Layout]]:
        found = []
        exports = dict(self.exports[group])
        for store in group.stores:
            node = store.use[0]
            if isinstance(store.target, int):
                # Later kernels can read an output, unless storing it rounds.
                read_back = node in exports and not node.dtype.is_half
                layout = self._output(store.target, node, read_back)
                if read_back:
                    self.layouts[node] = layout
                    del exports[node]
            else:
                layout = self._piece(*store.target)
            found.append((store.use, layout))
        return found + [((node, self._labels(group, node)), self.layout(node)) for node in exports]

    def _scalar_nodes(self, group: Group, order: list[Use]) -> tuple[dict[Use, Node], list[Node]]:
        """The group's work on one element, and its inputs: any product, and then what it reads."""
        inputs = [Node(Input(0), (), group.anchor.dtype)] if group.anchor else []
        new: dict[Use, Node] = {}
        for use in order:
            node = use[0]
            if use not in group.inline:
                inputs.append(Node(Input(len(inputs)), (), self.layout(node).dtype))
                new[use] = retyped(inputs[-1], node.dtype)
                continue
            args = tuple(new[operand] for operand in group.operands(use))
            if node.op.aliases or node is group.anchor:
                new[use] = args[0] if args else inputs[0]
            else:
                op = replace(node.op, axes=()) if isinstance(node.op, Fold) else node.op
                new[use] = Node(op, args, node.dtype, (), node.location)
        return new, inputs

    def _step(self, group: Group, order: list[Use]) -> None:
        new, inputs = self._scalar_nodes(group, order)
        read = [(use, self.layout(use[0])) for use in order if use not in group.inline]
        loops: Labels = tuple(
            sorted(range(len(group.sizes)), key=lambda x: (x not in group.folded, -x))
        )
        shape = tuple(group.sizes[loop] for loop in loops if loop is not None)
        factors: tuple[Layout, ...] = ()
        if product := group.anchor:
            nest, factors = self._anchored(product)
            own = natural_labels(product.shape)
            shape, loops = nest.shape, tuple(None if d is None else own[d] for d in nest.result)
        written = self._destinations(group)
        for node, labels in group.column_sums.items():
            use = node, tuple(x if x in group.folded else None for x in labels)
            new[use] = new[node.args[0], labels]
            written.append((use, self.layout(node)))
        graph = Graph(
            tuple(inputs),
            tuple(retyped(new[use], layout.dtype) for use, layout in written),
            tuple(replace(check, failed=new[check.failed, x]) for check, x in group.checks),
        )
        reads, writes = (
            tuple(layout.over_loops(use[1], loops, shape) for use, layout in side)
            for side in (read, written)
        )
        varying = [set(use[1]) - {None} for use, _ in read]
        stored, label, parameters = [Access.ELEMENT] * len(writes), "map", tuple[Dim, ...]()
        kernel: Kernel | Reduction | Product
        if product:
            # A convolution's driver may turn its sums, so that their rows are the outputs.
            by_row = Access.ELEMENT if isinstance(product.op, Convolution) else Access.ROW
            access = [
                Access.ELEMENT if loops[1] in x else by_row if x else Access.SCALAR for x in varying
            ]
            epilogue = Kernel(graph, (Access.ELEMENT, *access, *stored))
            op = product.op
            assert isinstance(op, Anchor)
            label, kernel = op.name, Product(epilogue, factors[0].dtype, factors[1].dtype, op)
            parameters = op.parameters(*(arg.shape for arg in product.args))
        elif folds := [node for node in new.values() if isinstance(node.op, Fold)]:
            uses = (use for use, _ in (*read, *written))
            arrays = [picked(own, self.orders.get(x, range(len(own)))) for x, own in uses]
            label, (kernel, parameters) = folds[0].op.name, _reduction(group, graph, shape, arrays)
        else:
            access = [Access.ELEMENT if x else Access.SCALAR for x in varying]
            kernel = Kernel(graph, (*access, *stored))
        computed = (use[0] for use in order if use in group.inline)
        places = (node.location for node in (*filter(None, [product]), *computed))
        lines, reads = tuple(dict.fromkeys(filter(None, places))), (*factors, *reads)
        self.plan.steps.append(
            Step(label, kernel, shape, reads, writes, parameters, lines, group.reason, len(factors))
        )

    def _unravelled(self, take: Node) -> tuple[Layout, tuple[Dim, ...]] | None:
        """For a take along dimensions that a reshape joins, as in `x[rows, cols]`. If they have
        gaps, only many indices repay a copy. Gives the source, and what native/indexed/take.h
        needs to unravel an index instead."""
        flat, op = take.args[0], take.op
        if not (type(op) is Take and isinstance(flat.op, Reshape) and self.fusion.unravels):
            return None
        if (flat, op) not in self.unravelled:
            self.unravelled[flat, op] = self._unravel(flat, op)
        return self.unravelled[flat, op]

    def _unravel(self, flat: Node, op: Take) -> tuple[Layout, tuple[Dim, ...]] | None:
        source, axis = self.layout(flat.args[0]), op.axis
        end = axis + 1 + len(source.shape) - len(flat.shape)
        joined = source.shape[axis:end]
        if flat in self.layouts or not 1 < len(joined) <= _MAX_UNRAVELLED:
            return None
        if flat.shape != (*source.shape[:axis], sizes.product(joined), *source.shape[end:]):
            return None
        view, gaps = source.reshaped(flat.shape)
        if gaps == 0:
            return None
        first, *later = (sizes.product(indices.shape) for indices in self.picks[flat, op])
        # A later take's size may have no value yet.
        picks = first + sum(x for x in later if sizes.symbols(x).isdisjoint(self.plan.running))
        spare = sizes.largest(flat.shape[axis] - 4 * picks, 0)
        unravels = _is_nonzero(gaps) * _is_nonzero(spare)
        layout = self._dense(source, view, _is_nonzero(gaps) - unravels, flat, _JOINS)
        digits = [*zip(joined, source.strides[axis:end], strict=True)][::-1]
        return layout, (1 + 2 * len(joined) * unravels, *chain(*digits))

    def _anchored(self, node: Node, *first: Layout) -> tuple[Loops, tuple[Layout, ...]]:
        """An anchor's loops, and its operands over them."""
        assert isinstance(node.op, Anchor)
        layouts = [*first, *map(self.layout, node.args[node.op.overwrites + len(first) :])]
        if node.op.reads_dense:
            reason = f"the {node.op.name} reads its operands in C order"
            layouts = [self._dense(x, x, x.gaps, node, reason) for x in layouts]
        nest = node.op.loops(*(arg.shape for arg in node.args))
        pairs = zip(layouts, nest.operands, strict=True)
        return nest, tuple(layout.picked(sources, nest.shape) for layout, sources in pairs)

    def leave(self, result: Node, layout: Layout) -> None:
        """Says where the loop that is being planned leaves a result."""
        self.left.append((result, layout))

    def _control(self, node: Node, op: Control) -> None:
        if isinstance(op, Bind):
            source = node.args[0].op  # a size needs no trip through memory
            known = (source.dim,) if isinstance(source, SizeValue) else ()
            reads = () if known else (self.layout(node.args[0]),)
            return self.plan.steps.append(Step(op.name, Standalone(op, ()), (), reads, (), known))
        self.plan.steps.append(self.plan_control(self, node))
        while self.left:
            result, layout = self.left.pop()
            if result in self.fusion.direct:
                self.copy("map", layout, self.layout(result), node, "it stores a loop's result")
            else:
                self.layouts[result] = layout

    def _standalone(self, group: Group, node: Node) -> None:
        op = node.op
        assert isinstance(op, Anchor)
        if op.overwrites:
            self._start_overwriting(group, node)
        if isinstance(op, Update):
            part = self.layout(node).sliced(op.part)
            return self.copy(op.name, self.layout(node.args[1]), part, node, group.reason)
        unravelled = self._unravelled(node)
        nest, reads = self._anchored(node, *unravelled[:1] if unravelled else ())
        writes: tuple[Layout, ...] = (self.layout(node).picked(nest.result, nest.shape),)
        if op.scratch:
            room = self.temporary((op.scratch,), UINT8)
            writes += (room.picked((None,) * len(nest.shape), nest.shape),)
        parameters = op.parameters(*(arg.shape for arg in node.args))
        if nest.indexed:
            k, axis = nest.indexed
            source, parameters = unravelled or (self.layout((*node.args, node)[k]), parameters)
            parameters = source.shape[axis], source.strides[axis], *parameters
        kernel = Standalone(op, tuple(layout.dtype for layout in (*reads, *writes)))
        lines, whole = (node.location,) if node.location else (), len(reads)
        self.plan.steps.append(
            Step(op.name, kernel, nest.shape, reads, writes, parameters, lines, group.reason, whole)
        )


def _reduction(
    group: Group, graph: Graph, shape: Shape, arrays: list[Labels]
) -> tuple[Reduction, tuple[Dim, ...]]:
    """The kernel, and its driver's parameters. Each array's labels are in its order in memory."""
    orders = [tuple(x for x in labels if x is not None) for labels in arrays]
    varies = tuple(
        Varies(bool(x - group.folded) * Varies.KEPT + bool(x & group.folded) * Varies.FOLDED)
        for x in map(set, orders)
    )
    count = len(group.folded)
    length = sizes.product(shape[:count])
    # If the body transposed its arrays, their own order is the one that memory likely has.
    whole = {order for order in orders if len(order) == len(group.sizes)}
    order = whole.pop() if len(whole) == 1 else range(len(group.sizes))
    inside = takewhile(lambda loop: loop not in group.folded, reversed(order))
    trailing = sizes.product(group.sizes[loop] for loop in inside)
    # The driver chooses by the strides, among the loops that the declared sizes leave.
    (shortest, longest), (fewest, most) = sizes.bounds(length), sizes.bounds(trailing)
    single = count == len(group.sizes)
    along = single or (fewest < 8 and longest >= 16)
    across = not single and (most >= 8 or shortest < 16)
    kernel = split_into_sweeps(
        graph,
        varies,
        length if isinstance(length, int) else None,
        along,
        across,
        column_sums=len(group.column_sums),
    )
    return replace(kernel, whole_array=single and count > 1 and longest > 4096), (count, trailing)


def make_plan(
    graph: Graph,
    fusion: Fusion,
    control: PlanControl,
    arrays: Sequence[Layout] | None = None,
    orders: Sequence[Order] = (),
) -> Plan:
    """`arrays` are the layouts of the inputs and then of the outputs, and `orders` are the
    inputs', if those are known."""
    return Planner(graph, fusion, arrays, control, orders).run()
