"""Gives each product that has a `precision` its factors in that type.

A factor is narrowed where it is computed, beneath any views, so the kernel that makes it stores
only the narrow type. Bytes take a calibration, and passes/scales.py chooses their scales.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from opsmith.ir import sizes
from opsmith.ir.constants import Constant
from opsmith.ir.convolution import Convolution
from opsmith.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8, DType, as_dtype
from opsmith.ir.graph import Graph, Node
from opsmith.ir.leaves import Captured, Const
from opsmith.ir.precision import Observed
from opsmith.ir.primitives import (
    ADD,
    CAST,
    CONVERT,
    SHORTEN,
    XOR,
    Elementwise,
)
from opsmith.ir.structural import (
    Anchor,
    Attention,
    Matmul,
    Rearrangement,
    Reshape,
    View,
    beneath,
    is_rounded,
)
from opsmith.passes import scales
from opsmith.passes.channel_maps import Linear, linear, nearest_bytes
from opsmith.passes.pack import held_by, is_depthwise, is_fixed
from opsmith.passes.panels import NR
from opsmith.passes.scales import Grid, Weights


def weights_of(product: Node) -> Node | None:
    """A matmul's or a convolution's second factor, if it is one constant for the whole batch."""
    weights, op = product.args[1], product.op
    if isinstance(op, Matmul) and (view := op.shared(product)):
        weights = Node.of(view, weights.args, weights.dtype, weights.location)
    is_one = isinstance(op, Convolution) or (isinstance(op, Matmul) and len(weights.shape) == 2)
    return weights if is_one and is_fixed(weights) else None


def broadcast(constant: Constant, shape: sizes.Shape, user: Node) -> Node:
    node = Node.of(Captured(constant), (), as_dtype(constant.array.dtype), user.location)
    if node.shape == shape:
        return node
    return Node.of(View.broadcasting(node.shape, shape), (node,), node.dtype, user.location)


def _is_bare(product: Node) -> bool:
    op = product.op
    return bool(isinstance(op, Anchor) and op.precision and op.precision.core)


def _is_depthwise(product: Node) -> bool:
    """Whether it takes the kernel that has weights of float32. A microcontroller has none."""
    return is_depthwise(product.op, product.args[1].shape) and not _is_bare(product)


def _has_kernel(product: Node, dtype: DType) -> bool:
    """Whether the narrow microkernels suit it. Few columns are quicker in float32."""
    op, (inputs, outputs) = product.op, product.args[1].shape[-2:]
    if _is_bare(product):
        return dtype is not BFLOAT16 and not (isinstance(op, Convolution) and op.transposed)
    if not isinstance(op, Convolution):
        return dtype is BFLOAT16 or sizes.bounds(outputs)[0] >= NR // 2
    if _is_depthwise(product):
        return op.is_fixed and sizes.bounds(outputs)[0] >= NR // 2
    if op.groups != 1 and not isinstance(inputs, int):
        return False  # it may yet be depthwise
    # A transposed one uses other taps from pixel to pixel, and so no one offset would serve bytes.
    if op.transposed and (dtype is not BFLOAT16 or not isinstance(inputs, int) or inputs % 2):
        return False
    return sizes.bounds(sizes.floordiv(outputs, op.groups))[1] >= NR


def has_byte_kernel(product: Node) -> bool:
    """For a model whose own factors are bytes, with constant weights."""
    is_plain = weights_of(product) and 0 not in product.args[1].shape and not _is_depthwise(product)
    return bool(is_plain) and _has_kernel(product, product.args[0].dtype)


def _is_computed(node: Node) -> bool:
    """Whether it comes from a kernel that can just as well store another type."""
    op = beneath(node).op
    return isinstance(op, Elementwise) or (isinstance(op, Anchor) and op.takes_epilogue)


def _keeps_channels(node: Node) -> bool:
    """Whether it is a view whose last dimension is its operand's."""
    if isinstance(node.op, View):
        return node.op.sources[-1] == len(node.args[0].shape) - 1
    return isinstance(node.op, Reshape) and node.shape[-1:] == node.args[0].shape[-1:]


def source_of(factor: Node) -> Node:
    """Beneath the views that keep its channels last."""
    while _keeps_channels(factor):
        factor = factor.args[0]
    return factor


def viewed_like(factor: Node, source: Node) -> Node:
    """`source`, through the views that lead from `source_of(factor)` to it."""
    if not _keeps_channels(factor):
        return source
    return replace(factor, args=(viewed_like(factor.args[0], source),), dtype=source.dtype)


def _byte_type(product: Node) -> DType | None:
    """If its first factor is to be bytes."""
    op = product.op
    if not (isinstance(op, Anchor) and op.precision and (seen := op.precision.observed)):
        return None
    if not (weights_of(product) and _has_kernel(product, op.precision.dtype)):
        return None
    if _is_depthwise(product):  # its kernel skips the padding, so zero must be the byte 0
        return UINT8 if seen.low.min() >= 0 else None
    return op.precision.dtype


def _observed(product: Node) -> Observed:
    assert isinstance(product.op, Anchor) and product.op.precision
    assert product.op.precision.observed
    return product.op.precision.observed


def _weights(product: Node) -> Weights:
    node, groups = weights_of(product), getattr(product.op, "groups", 1)
    assert node
    return Weights(held_by(node)[2].astype(np.float32, copy=False), groups)


class _Narrower:
    def __init__(self, graph: Graph) -> None:
        self.uses = graph.uses()
        self.halves: dict[Node, Node] = {}
        self.bytes: dict[tuple[Node, bool], tuple[Node, Grid]] = {}
        # Products that share a first factor share its bytes. A depthwise one has its own.
        self.readers: dict[tuple[Node, bool], list[Node]] = defaultdict(list)
        for node in filter(_byte_type, self.uses):
            self.readers[source_of(node.args[0]), _is_depthwise(node)].append(node)
        self.shared: set[Node] = set()  # new nodes that have several uses
        self.scaled: set[Node] = set()  # integer products, with their scales and offsets
        self.restored: dict[Node, Node] = {}  # an image, from the narrow copy of it

    def _half(self, node: Node) -> Node:
        if node.dtype is BFLOAT16 and is_rounded(node):
            return node
        if node not in self.halves:
            op = node.op
            if op is CONVERT and node.args[0].dtype is BFLOAT16:
                half = self._half(node.args[0])
            elif isinstance(op, View) or (isinstance(op, Rearrangement) and _is_computed(node)):
                half = replace(node, args=(self._half(node.args[0]),), dtype=BFLOAT16)
            else:
                # A bfloat16 tensor is rounded as eager code does it.
                how = CAST if node.dtype is BFLOAT16 else SHORTEN
                half = Node.of(how, (node,), BFLOAT16, node.location)
            self.halves[node] = half
        return self.halves[node]

    def _in_bfloat16(self, node: Node) -> Node:
        op, (a, b, *rest) = node.op, node.args
        assert isinstance(op, Matmul | Convolution | Attention) and op.precision
        if isinstance(op, Attention):  # its driver rounds the queries
            # Rounding a cache of keys and values would take longer than reading it.
            if all(x.dtype is BFLOAT16 or _is_computed(x) for x in (b, rest[0])):
                return node.with_args((a, self._half(b), self._half(rest[0]), *rest[1:]))
        elif _has_kernel(node, BFLOAT16):
            half = self._half(a)
            if isinstance(op, Convolution) and op.precision.is_lossy and _is_computed(a):
                self.restored[a] = Node.of(CONVERT, (half,), a.dtype)
            # Constant weights are rounded as they are packed.
            is_packed = op.is_fixed if isinstance(op, Convolution) else weights_of(node)
            return node.with_args((half, b if is_packed else self._half(b)))
        return replace(node, op=replace(op, precision=None))

    def _bytes(self, old: Node, factor: Node, dtype: DType) -> tuple[Node, Grid]:
        key = source_of(old.args[0]), _is_depthwise(old)
        if key not in self.bytes:
            source, readers, seen = source_of(factor), self.readers[key], _observed(old)
            windows = [x.op for x in readers if isinstance(x.op, Convolution)]
            is_padded = any(axis.padding != 0 for op in windows for axis in op.axes)
            grid = (
                scales.depthwise_grid(seen)
                if _is_depthwise(old)
                else scales.grid_for(seen, list(map(_weights, readers)), not is_padded)
            )
            place = source.location
            wide = (
                source if source.dtype is FLOAT32 else Node.of(CONVERT, (source,), FLOAT32, place)
            )
            own = nearest_bytes(wide, 1 / grid.steps, grid.zeros, self.shared)
            if dtype is INT8:
                flipped = Node.of(XOR, (own, Node(Const(128), (), UINT8)), UINT8, place)
                own, grid = (
                    Node.of(CONVERT, (flipped,), INT8, place),
                    Grid(grid.steps, grid.zeros - 128),
                )
            if windows and wide is source:
                levels = Node.of(CONVERT, (own,), FLOAT32)
                self.restored[source] = Linear(
                    [(levels, grid.steps)], -grid.zeros * grid.steps
                ).node()
            self.bytes[key] = own, grid
        own, grid = self.bytes[key]
        return viewed_like(factor, own), grid

    def _in_bytes(self, old: Node, node: Node, dtype: DType) -> Node:
        (a, grid), weights, op = self._bytes(old, node.args[0], dtype), _weights(old), node.op
        if _is_depthwise(old):
            scaled = Constant((weights.array * grid.steps).astype(np.float32))
            return node.with_args((a, broadcast(scaled, scaled.array.shape, node)))
        stored, factors, offsets = scales.quantised(weights, grid, _observed(old))
        if isinstance(op, Convolution):
            op = replace(op, fill=int(grid.zeros[0]))
        args = a, broadcast(stored, node.args[1].shape, node)
        sums = Node.of(
            CONVERT, (replace(node, op=op, args=args, dtype=INT32),), FLOAT32, node.location
        )
        self.scaled.add(result := Linear([(sums, factors)], offsets).node())
        return result

    def rule(self, old: Node, args: tuple[Node, ...]) -> Node:
        node = self._rewritten(old, args)
        if self.uses[old] > 1:
            self.shared.add(node)
        return node

    def _rewritten(self, old: Node, args: tuple[Node, ...]) -> Node:
        node = old.with_args(args)
        if isinstance(op := node.op, Anchor) and op.precision and node.dtype is not INT32:
            dtype = _byte_type(old)
            return self._in_bytes(old, node, dtype) if dtype else self._in_bfloat16(node)
        if not isinstance(op, Elementwise):
            return node
        # A skip connection reads the narrow image too, so that no other is stored.
        node = node.with_args(tuple(self.restored.get(arg, arg) for arg in args))
        if op is ADD and not self.scaled.isdisjoint(args):  # a bias joins the product's offsets
            return linear(node, np.ones(()), np.zeros(()), self.shared).node()
        return node


def narrow_products(graph: Graph) -> Graph:
    if not any(isinstance(x.op, Anchor) and x.op.precision for x in graph.nodes()):
        return graph
    return graph.rewrite(_Narrower(graph).rule)
