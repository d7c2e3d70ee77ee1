"""Fits weights of 8 or 4 bits to the inputs that they meet, in an example or a calibration.

A channel of outliers is divided by a factor before its product, and its weights are multiplied by
that. With enough samples, passes/rounding.py also gets their correlations.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opsmith.build.calibration import Calls, is_observable
from opsmith.ir.constants import Constant
from opsmith.ir.dtypes import FLOAT32, DType
from opsmith.ir.graph import Graph, Node
from opsmith.ir.leaves import Captured
from opsmith.ir.primitives import CONVERT, MULTIPLY
from opsmith.ir.structural import Array, Matmul, Take, View
from opsmith.passes.pack import COMPENSATION, QUANTISED, STORE_AS, held_by
from opsmith.passes.precision import broadcast, source_of, viewed_like, weights_of
from opsmith.passes.rounding import Compensation, Moments, outlier_factors

# In the cache of a model's constant. All the files of a build then share what the first one made.
_FITTED, _AS_TABLE = "fitted", "fitted table"


class _Matrix(NamedTuple):
    source: Constant
    key: Any  # in its cache
    array: Array

    @property
    def is_table(self) -> bool:
        """Whether its columns are the source's rows, as those of a tied output head are."""
        own, table = self.array.T, self.source.array
        is_alike = (own.shape, own.strides) == (table.shape, table.strides)
        return is_alike and np.may_share_memory(own, table)


class _Fitted(NamedTuple):
    columns: Constant  # the weights times the factors, transposed
    inverses: Constant  # of the factors


def _matrix_of(node: Node, graph: Graph) -> _Matrix | None:
    """A product's weights, if they are to be integers."""
    if not (
        isinstance(node.op, Matmul) and node.dtype is FLOAT32 and (weights := weights_of(node))
    ):
        return None
    source, steps, array = held_by(weights)
    kind = None if QUANTISED in source.cache else source.cache.get(STORE_AS)
    if not (kind and kind.bits and min(array.shape) > 1):
        return None
    is_possible = is_observable(node.args[0], graph) and np.isfinite(array).all()
    return _Matrix(source, (_FITTED, steps), array) if is_possible else None


def _fit(matrices: list[_Matrix], moments: Moments | None) -> None:
    """They all multiply one tensor."""
    bits, depth = min(x.source.cache[STORE_AS].bits for x in matrices), len(matrices[0].array)
    factors, compensation = np.ones(depth, np.float32), None
    if moments:
        factors = outlier_factors([x.array for x in matrices], moments.squares, bits)
        if bits == 4 and moments.products is not None and 4 * moments.rows >= depth:
            compensation = Compensation(moments.scaled(1 / factors))
    inverses = Constant(1 / factors)
    for own in matrices:
        columns = Constant(np.multiply(own.array.T, factors, dtype=np.float32, order="C"))
        columns.cache.update({STORE_AS: own.source.cache[STORE_AS], COMPENSATION: compensation})
        fitted = own.source.cache.setdefault(own.key, _Fitted(columns, inverses))
        if own.is_table:
            own.source.cache.setdefault(_AS_TABLE, fitted)


def _as(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node.of(CONVERT, (x,), dtype, x.location)


def _divided(x: Node, fitted: _Fitted) -> Node:
    inverses = broadcast(fitted.inverses, x.shape[-1:], x)
    return Node.of(MULTIPLY, (_as(x, FLOAT32), inverses), FLOAT32, x.location)


def move_outliers(graph: Graph, calls: Callable[[], Calls | None], is_calibrated: bool) -> Graph:
    """The code is the same whatever the calls show, so fine-tunes still share a library."""
    matrices = {node: own for node in graph.nodes() if (own := _matrix_of(node, graph))}
    readers: dict[Node, list[_Matrix]] = defaultdict(list)
    for node, own in matrices.items():
        if own.key not in own.source.cache:
            readers[source_of(node.args[0])].append(own)
    if readers:
        needs_products = is_calibrated and any(
            x.source.cache[STORE_AS].bits == 4 for x in matrices.values()
        )
        moments = seen.moments(graph, list(readers), needs_products) if (seen := calls()) else {}
        for factor, group in readers.items():
            _fit(group, moments.pop(factor, None))
    divided: dict[tuple[Node, Constant], Node] = {}

    def rule(old: Node, args: tuple[Node, ...]) -> Node:
        if own := matrices.get(old):
            fitted, source = own.source.cache[own.key], source_of(args[0])
            left = divided.setdefault((source, fitted.inverses), _divided(source, fitted))
            columns = broadcast(fitted.columns, own.array.T.shape, old)
            view = View((*[None] * (len(old.shape) - 2), 1, 0), args[1].shape)
            right = Node.of(view, (columns,), FLOAT32, old.location)
            return old.with_args((viewed_like(args[0], left), right))
        table = args[0].op if old.op == Take(0) else None
        if isinstance(table, Captured) and (fitted := table.constant.cache.get(_AS_TABLE)):
            rows = Node.of(
                old.op,
                (broadcast(fitted.columns, args[0].shape, old), args[1]),
                FLOAT32,
                old.location,
            )
            return _as(_divided(rows, fitted), old.dtype)
        return old.with_args(args)

    return graph.rewrite(rule) if matrices else graph
