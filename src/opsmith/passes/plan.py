"""Turns fused groups into steps: a kernel each, and the layout of every operand over its loops."""

from dataclasses import dataclass, field, replace
from itertools import takewhile

from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import INT64, DType
from opsmith.ir.graph import Check, Graph, Location, Node, Shape
from opsmith.ir.sizes import Dim, Symbol
from opsmith.passes.fuse import Policy, fuse
from opsmith.passes.groups import LAYOUTS, Group, Labels, Use, base, is_rounded, natural_labels
from opsmith.passes.kernels import Access, Attention, Kernel, Matmul, Reduction, Varies
from opsmith.passes.layouts import Layout
from opsmith.passes.sweeps import split_into_sweeps


@dataclass(frozen=True)
class Step:
    kind: str  # a group's, or "copy" for one that runs only if the strides call for it
    kernel: Kernel | Reduction | Matmul | Attention | None
    shape: Shape  # innermost loop first
    reads: tuple[Layout, ...]
    writes: tuple[Layout, ...]
    parameters: tuple[Dim, ...] = ()  # as program.h passes them on
    lines: tuple[Location, ...] = ()
    reason: str = ""


@dataclass
class Plan:
    inputs: list[Layout]
    outputs: list[Layout]
    steps: list[Step] = field(default_factory=list)
    contiguous: set[int] = field(default_factory=set)  # outputs that must be in C order
    # What each remaining address symbol stands for.
    temporaries: dict[Symbol, Dim] = field(default_factory=dict)  # this many bytes
    constants: dict[Symbol, Constant] = field(default_factory=dict)
    held_sizes: dict[Symbol, Dim] = field(default_factory=dict)  # an int64 with this value


def _argument(name: str, node: Node) -> Layout:
    strides = tuple(
        0 if n == 1 else Symbol(f"{name}.strides[{d}]").size for d, n in enumerate(node.shape)
    )
    return Layout(Symbol(name).size, node.shape, strides, node.dtype)


class _Planner:
    def __init__(self, graph: Graph, policy: Policy) -> None:
        self.graph, self.fusion = graph, fuse(graph, policy)
        self.plan = Plan(
            [_argument(f"in{k}", node) for k, node in enumerate(graph.inputs)],
            [_argument(f"out{k}", node) for k, node in enumerate(graph.outputs)],
        )
        self.layouts: dict[Node, Layout] = {}
        self.exports: dict[Group, dict[Node, None]] = {group: {} for group in self.fusion.groups}

    def run(self) -> Plan:
        walks = {group: self._walk(group) for group in reversed(self.fusion.groups)}
        for group in self.fusion.groups:
            if group.anchor and group.kind == "take":
                self._take(group, group.anchor)
            elif group.anchor and group.kind == "attention":
                self._attention(group, group.anchor)
            elif walks[group]:
                self._step(group, walks[group])
        return self.plan

    def _walk(self, group: Group) -> list[Use]:
        """What the group reads and computes, operands first. Marks what it needs of others."""
        checks = [(check.failed, labels) for check, labels in group.checks]
        if checks and not group.stores and not self.exports[group]:
            self.exports[group][max(checks, key=lambda use: len(use[1]))[0]] = None
        exported = [(node, self._labels(group, node)) for node in self.exports[group]]
        stack = [
            (use, False) for use in reversed([*checks, *(s.use for s in group.stores), *exported])
        ]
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
        for node in map(base, (*read, *(group.anchor.args if group.anchor else ()))):
            if node in self.fusion.owners:
                self.exports[self.fusion.owners[node][0]][node] = None
        return list(order)

    def _labels(self, group: Group, node: Node) -> Labels:
        return self.fusion.owners[node][1] if node in self.fusion.owners else ()

    def _temporary(self, shape: Shape, dtype: DType, needed: Dim = 1) -> Layout:
        symbol = Symbol(f"temp{len(self.plan.temporaries)}")
        self.plan.temporaries[symbol] = needed * dtype.size * sizes.product(shape)
        return Layout.dense(symbol.size, shape, dtype)

    def _output(self, index: int, node: Node, read_back: bool = False) -> Layout:
        """Where to write `node`, which is an output or what an output is a reshape of."""
        layout = self.plan.outputs[index]
        if node is self.graph.outputs[index] and not read_back:
            return layout
        self.plan.contiguous.add(index)
        return Layout.dense(layout.address, node.shape, layout.dtype)

    def _layout(self, node: Node) -> Layout:
        chain = []
        while node not in self.layouts and node.op in LAYOUTS:
            chain.append(node)
            node = node.args[0]
        if node not in self.layouts:
            self.layouts[node] = self._home(node)
        layout = self.layouts[node]
        for view in reversed(chain):
            layout = self._reshape(layout, view) if view.op == "reshape" else layout.through(view)
            self.layouts[view] = layout
        return layout

    def _home(self, node: Node) -> Layout:
        if node.op == "input":
            return self.plan.inputs[node.attr]  # type: ignore[no-any-return]
        if node.op == "array":
            self.plan.constants[symbol := Symbol("constant")] = node.attr
            return Layout.dense(symbol.size, node.shape, node.dtype)
        if node.op == "size":
            self.plan.held_sizes[symbol := Symbol(f"&({node.attr})")] = node.attr
            return Layout.dense(symbol.size, (), INT64)
        if node in self.fusion.direct:
            return self._output(self.fusion.direct[node], node, read_back=True)
        if node.op == "take":
            return self._temporary(node.shape, self._layout(node.args[0]).dtype)
        return self._temporary(node.shape, node.dtype if is_rounded(node) else node.dtype.compute)

    def _reshape(self, source: Layout, node: Node) -> Layout:
        """A reshape is a view if the strides allow, which may only show when the program runs."""
        view, gaps = source.reshaped(node.shape)
        if gaps == 0:
            return view
        needed = 1 - sizes.largest(1 - gaps, 0)
        copy = self._temporary(source.shape, source.dtype, needed)
        value = Node("input", (), source.dtype, (), 0)
        kernel = Kernel(Graph((value,), (value,)), (Access.ELEMENT,) * 2)
        loops, shape = (*reversed(range(len(source.shape))), None), (*source.shape[::-1], needed)
        lines = (node.location,) if node.location else ()
        reason = "a reshape joins dimensions that do not follow each other in memory"
        reads, writes = (source.picked(loops, shape),), (copy.picked(loops, shape),)
        self.plan.steps.append(Step("copy", kernel, shape, reads, writes, (), lines, reason))
        dense = Layout.dense(copy.address, node.shape, source.dtype)
        old, new = ((layout.address, *layout.strides) for layout in (view, dense))
        address, *strides = (a + needed * (b - a) for a, b in zip(old, new, strict=True))
        return Layout(address, node.shape, tuple(strides), source.dtype)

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
                whole, piece = store.target
                offset = sum(arg.shape[whole.attr] for arg in whole.args[:piece])
                starts = tuple(offset if d == whole.attr else 0 for d in range(len(node.shape)))
                layout = self._layout(whole).sliced(starts, (1,) * len(starts), node.shape)
            found.append((store.use, layout))
        return found + [((node, self._labels(group, node)), self._layout(node)) for node in exports]

    def _step(self, group: Group, order: list[Use]) -> None:
        product = group.anchor
        inputs = [Node("input", (), product.dtype, (), 0)] if product else []
        arrays: list[tuple[Use, Layout]] = []
        new: dict[Use, Node] = {}

        def retyped(node: Node, dtype: DType) -> Node:
            return node if node.dtype is dtype else Node("convert", (node,), dtype)

        for use in order:
            node = use[0]
            args = (
                tuple(new[operand] for operand in group.operands(use))
                if use in group.inline
                else ()
            )
            if use not in group.inline:
                arrays.append((use, self._layout(node)))
                inputs.append(Node("input", (), arrays[-1][1].dtype, (), len(inputs)))
                new[use] = retyped(inputs[-1], node.dtype)
            elif node.op in ("view", "matmul"):
                new[use] = args[0] if args else inputs[0]
            else:
                attr = node.attr[0] if node in group.folds else node.attr
                new[use] = Node(node.op, args, node.dtype, (), attr, node.location)
        read_count = len(arrays)
        factors = [self._layout(arg) for arg in product.args] if product else []
        arrays += self._destinations(group)
        graph = Graph(
            tuple(inputs),
            tuple(retyped(new[use], layout.dtype) for use, layout in arrays[read_count:]),
            tuple(
                replace(check, failed=new[check.failed, labels]) for check, labels in group.checks
            ),
        )

        labels = [set(use[1]) - {None} for use, _ in arrays]
        loops: Labels = tuple(
            sorted(range(len(group.sizes)), key=lambda x: (x not in group.folded, -x))
        )
        if product:
            loops = (None, *natural_labels(product.shape)[::-1])
        shape = tuple(1 if loop is None else group.sizes[loop] for loop in loops)
        shape = (product.args[0].shape[-1], *shape[1:]) if product else shape
        operands = [layout.over_loops(use[1], loops, shape) for use, layout in arrays]
        lines = tuple(
            dict.fromkeys(n.location for n, x in order if n.location and (n, x) in group.inline)
        )
        reads, writes = tuple(operands[:read_count]), tuple(operands[read_count:])
        step = Step(group.kind, None, shape, reads, writes, (), lines, group.reason)
        written = [Access.ELEMENT] * len(writes)
        if product:
            access = [
                Access.ELEMENT if loops[1] in x else Access.ROW if x else Access.SCALAR
                for x in labels
            ]
            epilogue = Kernel(graph, (Access.ELEMENT, *access[:read_count], *written))
            step = _with_factors(step, epilogue, *factors)
        elif any(node.op in ("reduce", "scan") for node in new.values()):
            step = _with_sweeps(step, group, graph, [use[1] for use, _ in arrays])
        else:
            access = [Access.ELEMENT if x else Access.SCALAR for x in labels[:read_count]]
            step = replace(step, kind="map", kernel=Kernel(graph, (*access, *written)))
        self.plan.steps.append(step)

    def _take(self, group: Group, node: Node) -> None:
        source, indices = map(self._layout, node.args)
        axis, count, shape = node.attr, len(indices.shape), node.shape[::-1]
        after = len(source.shape) - axis - 1
        from_source = (*range(axis), *[None] * count, *range(axis + 1, axis + 1 + after))
        from_indices = (*[None] * axis, *range(count), *[None] * after)
        reads = source.picked(from_source[::-1], shape), indices.picked(from_indices[::-1], shape)
        result = self._layout(node).picked(tuple(reversed(range(len(shape)))), shape)
        parameters = (source.dtype.size, source.shape[axis], source.strides[axis])
        lines = (node.location,) if node.location else ()
        self.plan.steps.append(
            Step("take", None, shape, reads, (result,), parameters, lines, group.reason)
        )

    def _attention(self, group: Group, node: Node) -> None:
        """Its loops are the depth, the width of a value, the keys, the queries and the batch."""
        q, k, v, *mask = operands = list(map(self._layout, node.args))
        (scale, causal, at), cols = node.attr, len(q.shape) - 1
        rows, batch = cols - 1, tuple(reversed(range(cols - 1)))
        shape = (q.shape[-1], v.shape[-1], k.shape[-2], *q.shape[-2::-1])
        roles = (cols, None, None, rows), (cols, None, rows, None), (None, cols, rows, None)
        pairs = zip(operands, (*roles, (None, None, cols, rows)), strict=False)
        reads = tuple(x.picked((*role, *batch), shape) for x, role in pairs)
        places = (None, cols, None, at, *(d + (d >= at) for d in batch))
        writes = (self._layout(node).picked(places, shape),)
        kernel = Attention(node.dtype, mask[0].dtype if mask else None, scale, causal)
        lines = (node.location,) if node.location else ()
        self.plan.steps.append(
            Step("attention", kernel, shape, reads, writes, (), lines, group.reason)
        )


def _with_factors(step: Step, epilogue: Kernel, a: Layout, b: Layout) -> Step:
    rank = len(a.shape)
    batch = tuple(reversed(range(rank - 2)))
    left = a.picked((rank - 1, None, rank - 2, *batch), step.shape)
    right = b.picked((rank - 2, rank - 1, None, *batch), step.shape)
    return replace(
        step, kernel=Matmul(epilogue, a.dtype, b.dtype), reads=(left, right, *step.reads)
    )


def _with_sweeps(step: Step, group: Group, graph: Graph, arrays: list[Labels]) -> Step:
    orders = [tuple(x for x in labels if x is not None) for labels in arrays]
    varies = tuple(
        Varies(bool(x - group.folded) * Varies.KEPT + bool(x & group.folded) * Varies.FOLDED)
        for x in map(set, orders)
    )
    count = len(group.folded)
    length = sizes.product(step.shape[:count])
    # If the body transposed its arrays, their own order is the one that memory likely has.
    whole = {order for order in orders if len(order) == len(group.sizes)}
    order = whole.pop() if len(whole) == 1 else range(len(group.sizes))
    inside = takewhile(lambda loop: loop not in group.folded, reversed(order))
    trailing = sizes.product(group.sizes[loop] for loop in inside)
    # The rule of reduce.h, as far as the declared sizes settle it.
    (shortest, longest), (fewest, most) = sizes.bounds(length), sizes.bounds(trailing)
    single = count == len(group.sizes)
    along = single or (fewest < 8 and longest >= 16)
    across = not single and (most >= 8 or shortest < 16)
    kernel = split_into_sweeps(
        graph, varies, length if isinstance(length, int) else None, along, across
    )
    return replace(step, kernel=kernel, parameters=(count, trailing))


def checks_of(step: Step) -> tuple[Check, ...]:
    """In the order of the statuses that the step returns."""
    kernel = step.kernel
    if isinstance(kernel, Reduction):
        return tuple(check for part in kernel.parts for check in part.graph.checks)
    if kernel is None or isinstance(kernel, Attention):
        return ()
    return (kernel.epilogue if isinstance(kernel, Matmul) else kernel).checks


def make_plan(graph: Graph, policy: Policy | None = None) -> Plan:
    return _Planner(graph, policy or Policy()).run()
