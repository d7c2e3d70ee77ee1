"""Quantises or narrows constant weights as a build asks, for targets that do not prepack them."""

import numpy as np

from opsmith.ir.constants import Constant
from opsmith.ir.convolution import Convolution
from opsmith.ir.dtypes import FLOAT32, INT8
from opsmith.ir.graph import Graph, Node
from opsmith.ir.primitives import MULTIPLY
from opsmith.ir.structural import Array, Matmul
from opsmith.passes.pack import STORE_AS, cached_on, held_by
from opsmith.passes.panels import Kind, Panels, squares
from opsmith.passes.precision import broadcast, weights_of


@np.errstate(all="ignore")
def _narrowed(weights: Array, kind: Kind) -> tuple[Panels, Constant | None] | None:
    """With a scale for each column, if they become bytes. None if the kind cannot hold them."""
    if weights.dtype.kind != "f":
        narrow = np.ascontiguousarray(weights, np.int8)
        return (Panels(narrow, kind=kind), None) if (narrow == weights).all() else None
    wide, scales = weights.astype(np.float32), None
    if kind.bits:
        scales = np.abs(wide).reshape(-1, wide.shape[-1]).max(0) / 127
        narrow = np.ascontiguousarray(np.rint(wide / np.where(scales, scales, 1)), np.int8)
    else:
        narrow = np.ascontiguousarray(wide, kind.dtype.numpy)
    error = squares(narrow.astype(np.float32) * (1 if scales is None else scales) - wide)
    stored = Panels(narrow, kind=kind, error=error, energy=squares(wide))
    return (stored, None if scales is None else Constant(scales)) if np.isfinite(error) else None


def narrow_weights(graph: Graph) -> Graph:
    def rule(old: Node, args: tuple[Node, ...]) -> Node:
        node = old.with_args(args)
        if not isinstance(node.op, Matmul | Convolution) or not (weights := weights_of(node)):
            return node
        source, steps, array = held_by(weights)
        kind = Kind(INT8) if node.dtype.is_integer else source.cache.get(STORE_AS)
        if not kind or kind == Kind(FLOAT32) or not array.size:
            return node
        if not (found := cached_on(source, (steps, kind), lambda: _narrowed(array, kind))):
            return node
        stored, scales = found
        product = node.with_args((args[0], broadcast(stored, args[1].shape, node)))
        if not scales:
            return product
        factors = product, broadcast(scales, product.shape, node)
        return Node.of(MULTIPLY, factors, node.dtype, node.location)

    return graph.rewrite(rule)
