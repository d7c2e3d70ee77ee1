"""Prepacks constant weights into the micro-panels that the microkernels read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.convolution import Axis, Convolution
from opsmith.ir.dtypes import BFLOAT16, FLOAT32, DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.indexed import Columns, GroupedMatmul
from opsmith.ir.layouts import Layout
from opsmith.ir.leaves import Captured
from opsmith.ir.operation import Op
from opsmith.ir.primitives import CONVERT
from opsmith.ir.sizes import Shape, Symbol
from opsmith.ir.structural import Array, Rearrangement, Take
from opsmith.passes.kernels import Product, Standalone
from opsmith.passes.panels import PACKED_BYTES, PAIRS, QUADS, Kind, Panels, make_panels
from opsmith.passes.plan import Plan, Step, copy_step
from opsmith.passes.rounding import GROUP

T = TypeVar("T")
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])  # as in conv_microkernels.h
# Winograd's weights are four times the size. With fewer windows, reading them takes the time saved.
_WINOGRAD_WINDOWS, _WINOGRAD_CHANNELS = 100, 32
STORE_AS = "store as"  # in a constant's cache, the Kind that a model wants it stored as
WINOGRAD = "winograd"  # and whether its convolutions may use Winograd's method
COMPENSATION = "compensation"  # and how its rounding to 4 bits makes up for its errors
QUANTISED = "quantised"  # and the Panels of its transpose, if it was widened from a file's integers
_OPTIONS = {STORE_AS, WINOGRAD}


def cached_on(constant: Constant, key: Any, make: Callable[[], T]) -> T:
    """Makes something from a constant once, so that every overload shares it."""
    if key not in constant.cache:
        constant.cache[key] = make()
    return constant.cache[key]  # type: ignore[no-any-return]


def is_fixed(node: Node) -> bool:
    while isinstance(node.op, Rearrangement) or node.op is CONVERT:
        if not all(isinstance(dim, int) for dim in (*node.shape, *getattr(node.op, "starts", ()))):
            return False
        node = node.args[0]
    return isinstance(node.op, Captured)


def held_by(node: Node) -> tuple[Constant, Any, Array]:
    """The constant that a fixed node comes from, the steps from there, and the node's elements."""
    if isinstance(node.op, Captured):
        return node.op.constant, (), node.op.constant.array
    constant, steps, array = held_by(node.args[0])
    if isinstance(node.op, Rearrangement):
        return constant, (*steps, node.op), node.op.reference(lambda dim: dim, array)
    return constant, (*steps, node.dtype), array.astype(node.dtype.numpy)


def fix_weights(graph: Graph) -> Graph:
    """A convolution's constant weights become one array, in the order that it reads them."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node.op, Convolution) and is_fixed(w := args[1]):
            source, steps, array = held_by(w)
            constant = cached_on(source, steps, lambda: Constant(np.ascontiguousarray(array)))
            constant.cache.update({k: source.cache[k] for k in source.cache.keys() & _OPTIONS})
            args = args[0], Node.of(Captured(constant), (), w.dtype, w.location)
            return Node.of(replace(node.op, is_fixed=True), args, node.dtype, node.location)
        return node.with_args(args)

    return graph.rewrite(rule)


def is_depthwise(op: Op, weights: Shape) -> bool:
    return isinstance(op, Convolution) and weights[-2:] == (1, op.groups) != (1, 1)


def _dots_kind(kernel: Product) -> Kind | None:
    """What a product's weights must be, if passes/precision.py narrowed its first factor."""
    if not kernel.op.precision or kernel.a.size > 2:
        return None
    return PAIRS if kernel.a is BFLOAT16 else QUADS


def _packed(source: Constant, matrices: Array, kind: Kind, acc: DType) -> Panels:
    """If the weights were rounded before, their errors go with them."""
    panels = make_panels(
        matrices, kind, acc, source.cache.get(COMPENSATION) if kind.bits == 4 else None
    )
    return (
        replace(panels, error=source.error, energy=source.energy)
        if isinstance(source, Panels)
        else panels
    )


def _suits_winograd(op: Convolution, weights: Array) -> bool:
    inputs, outputs = weights.shape[-2:]
    return (
        not op.transposed
        and (op.groups, weights.dtype) == (1, FLOAT32.numpy)
        and [axis._replace(padding=0) for axis in op.axes] == [Axis(3, 1, 1, 0)] * 2
        and inputs % 16 == 0
        and min(inputs, outputs) >= _WINOGRAD_CHANNELS
        and sizes.bounds(sizes.product(op.places))[1] >= _WINOGRAD_WINDOWS
        and bool(np.isfinite(weights).all())
    )


def _winograd_transformed(weights: Array) -> Array:
    """The filter transform, G w G^T."""
    denominators = (_POINTS[:, None] - _POINTS + np.eye(5)).prod(1, keepdims=True)
    g = np.vstack([np.vander(_POINTS, 3, increasing=True) / denominators, [0, 0, 1]])
    return (np.kron(g, g) @ weights.reshape(9, -1)).reshape(-1, weights.shape[-1])


class _Packer:
    def __init__(self, plan: Plan) -> None:
        self.plan = replace(
            plan, constants=dict(plan.constants), temporaries=dict(plan.temporaries)
        )

    def _constant(self, layout: Layout) -> tuple[Constant | None, int]:
        offset = sizes.terms(layout.address).get((), 0)
        return self.plan.constants.get(sizes.lone_atom(layout.address - offset)), offset  # type: ignore[arg-type]

    def _placed(self, layout: Layout, panels: Panels) -> Layout:
        self.plan.constants[symbol := Symbol("panels")] = panels
        return replace(layout, address=symbol.size, dtype=panels.kind.dtype)

    def _matrix(
        self,
        layout: Layout,
        acc: DType,
        is_stack: bool = False,
        dots: Kind | None = None,
        is_table: bool = False,
    ) -> Panels | None:
        """The panels of a layout's first two dimensions, if those are all that it has. A stack has
        its last one too. `dots` is the kind that a narrow product would take. A table
        shares a product's panels, even those."""
        constant, offset = self._constant(layout)
        shape = (layout.shape[-1] if is_stack else 1, *layout.shape[:2])
        strides = (layout.strides[-1] if is_stack else 0, *layout.strides[:2])
        if not constant or not all(isinstance(dim, int) for dim in (*shape, *strides)):
            return None
        matrices = np.ndarray(shape, layout.dtype.numpy, constant.array, offset, strides)  # type: ignore[arg-type]
        _, k, n = matrices.shape
        if any(layout.strides[2 : len(layout.strides) - is_stack]) or not matrices.size:
            return None
        if n * acc.size < PACKED_BYTES // 2:
            return None  # or it would be mostly padding
        given, own = constant.cache.get(QUANTISED), constant.array.T
        if given and acc is FLOAT32 and not (is_table or is_stack or offset):
            if (shape[1:], strides[1:]) == (own.shape, own.strides):
                return cast(Panels, given)
        kind = constant.cache.get(STORE_AS)
        if not kind or acc is not FLOAT32 or (kind.bits and k < GROUP // 2):
            kind = Kind(layout.dtype)
        kind = dots if dots and not kind.bits else kind
        if (
            is_table
            and kind == Kind(BFLOAT16)
            and (offset, shape, strides, PAIRS, acc) in constant.cache
        ):
            kind = PAIRS
        key = offset, shape, strides, kind, acc
        return cached_on(constant, key, lambda: _packed(constant, matrices, kind, acc))

    def _matmul(self, step: Step, kernel: Product) -> list[Step]:
        left, right, *others = step.reads
        is_stack = isinstance(kernel.op, GroupedMatmul)
        dots = _dots_kind(kernel)
        if not (panels := self._matrix(right, kernel.acc, is_stack, dots)):
            return [
                replace(step, kernel=replace(kernel, dots=dots is PAIRS and kernel.b is BFLOAT16))
            ]
        if is_stack:
            each = sizes.floordiv(panels.array.nbytes, right.shape[-1])
            right = replace(right, strides=(*right.strides[:-1], each))
        kernel = replace(kernel, b=None, bits=panels.kind.bits, dots=panels.kind.group > 1)
        kernel = replace(kernel, rounds_left=panels.rounds_left)
        return [replace(step, kernel=kernel, reads=(left, self._placed(right, panels), *others))]

    def _take(self, step: Step) -> list[Step]:
        (table, indices), (length, stride, _, *digits) = step.reads, step.parameters
        constant = None if digits else self._constant(table)[0]
        if not (constant and STORE_AS in constant.cache and step.shape and indices.strides[0] == 0):
            return [step]
        whole = replace(
            table,
            shape=(step.shape[0], length),
            strides=(table.strides[0], stride, *table.strides[1:]),
        )
        if table.dtype.compute is not FLOAT32 or not (
            panels := self._matrix(whole, FLOAT32, is_table=True)
        ):
            return [step]
        table = replace(self._placed(table, panels), strides=(0,) * len(step.shape))
        kernel = Standalone(
            Columns(0, panels.kind.bits, panels.kind.group),
            (table.dtype, indices.dtype, whole.dtype),
        )
        parameters = length, panels.array[0].nbytes
        return [replace(step, kernel=kernel, reads=(table, indices), parameters=parameters)]

    def _convolution(self, step: Step, kernel: Product, op: Convolution) -> list[Step]:
        left, right, *others = step.reads
        (constant, _), groups, acc = self._constant(right), op.groups, kernel.acc
        dots = (
            None
            if is_depthwise(op, constant.array.shape if constant else ())
            else _dots_kind(kernel)
        )
        kernel = replace(kernel, dots=bool(dots))
        if not (op.is_fixed and isinstance(groups, int) and constant and constant.array.size):
            return [replace(step, kernel=kernel)]
        weights = constant.array
        inputs, outputs = weights.shape[-2:]
        kind = constant.cache.get(STORE_AS, Kind(acc)) if acc is FLOAT32 else Kind(acc)
        # Only matmul has microkernels for weights with a scale for each group.
        kind = dots or Kind(kind.dtype if kernel.a is acc else acc)
        winograd = WINOGRAD in constant.cache and kind.dtype is acc and _suits_winograd(op, weights)
        # Depthwise weights are packed as one matrix, and others as one for each group.
        count = 1 if (inputs, outputs) == (1, groups) else groups

        def make() -> Panels:
            matrix = _winograd_transformed(weights) if winograd else weights
            return _packed(
                constant, matrix.reshape(-1, count, outputs // count).swapaxes(0, 1), kind, acc
            )

        panels = cached_on(constant, (count, winograd, kind), make)
        right, before = self._placed(right, panels), []
        if right.dtype is not acc and not dots:
            narrow = Layout.dense(right.address, (panels.array.size,), right.dtype)
            wide = Layout.dense((symbol := Symbol("widened")).size, narrow.shape, acc)
            self.plan.temporaries[symbol] = wide.bytes
            before = [copy_step("widen", narrow, wide)]
            right = replace(right, address=wide.address, dtype=acc)
        label = step.label + " by Winograd's method" * winograd
        kernel = replace(kernel, b=None, winograd=winograd)
        return [*before, replace(step, label=label, kernel=kernel, reads=(left, right, *others))]

    def steps(self, step: Step) -> list[Step]:
        match kernel := step.kernel:
            case Product(op=Convolution() as op):
                return self._convolution(step, kernel, op)
            case Product():
                return self._matmul(step, kernel)
            case Standalone(op=Take()):
                return self._take(step)
        return [step]


def pack_constants(plan: Plan) -> Plan:
    packer = _Packer(plan)
    # Products choose their layouts first.
    order = sorted(enumerate(plan.steps), key=lambda pair: not isinstance(pair[1].kernel, Product))
    new = {k: packer.steps(step) for k, step in order}
    return replace(packer.plan, steps=[step for k in sorted(new) for step in new[k]])
