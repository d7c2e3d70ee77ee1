"""Works out, as a model is traced, what depends on its constants alone."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opsmith.frontend.array import views
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value
from opsmith.ir.convolution import Convolution
from opsmith.ir.graph import Graph, Node, ordered
from opsmith.ir.interpret import interpret
from opsmith.ir.leaves import Captured, Const
from opsmith.ir.primitives import ADD
from opsmith.ir.regions import Control, Result, symbols_of
from opsmith.ir.structural import Array

SMALL = 1 << 16  # elements; a folded constant may grow to this, whatever it came from
TINY = 1 << 10


def _count(node: Node) -> int:
    return math.prod(node.shape)  # type: ignore[arg-type]


class Folder:
    """`constant` makes a model's constant of an array.

    A large result is only worked out once something that is not constant uses it. Until then, a
    product can see that its weights come from a narrow type, and read those instead.
    """

    def __init__(self, constant: Callable[[Array], Value]) -> None:
        self._constant = constant
        self._held: dict[Node, int | None] = {}  # the elements that a constant is made from
        self._arrays: dict[Node, Array] = {}  # the tiny ones
        self._folded: dict[Node, Node] = {}
        self._stored: dict[Node, Node] = {}

    def is_constant(self, node: Node) -> bool:
        for x in ordered([node], lambda x: x not in self._held):
            if x in self._held:
                continue
            parts = [self._held[arg] for arg in x.args]
            if isinstance(x.op, Const | Captured):
                self._held[x] = _count(x)
            elif not parts or None in parts or isinstance(x.op, Control) or symbols_of(x):
                self._held[x] = None
            else:
                self._held[x] = max(filter(None, parts), default=0)
        return self._held[node] is not None

    def array(self, node: Node) -> Array:
        """Of a constant node."""
        if isinstance(node.op, Captured):
            return node.op.constant.array
        if (found := self._arrays.get(node)) is None:
            (found,) = interpret(Graph((), (node,)), [])
            if found.size <= TINY:
                self._arrays[node] = found
        return found

    def _store(self, node: Node) -> Node:
        """A view of a constant shares its memory. One that is far larger is left to the kernels."""
        if node.args and node not in self._stored:
            if node.op.aliases or _count(node) > max(self._held[node] or 0, SMALL):
                self._stored[node] = self._emitted(node, list(map(self._store, node.args)))
            else:
                self._stored[node] = self._constant(self.array(node)).node
        return self._stored.get(node, node)

    @staticmethod
    def _emitted(like: Node, args: Sequence[Node]) -> Node:
        if tuple(args) == like.args:
            return like
        return current().emit(like.op, tuple(args), like.dtype, like.shape, like.location)

    def folded(self, value: Value, is_final: bool = False) -> Value:
        """With a constant for each constant part, or for all of it if it is tiny or final."""
        if self.is_constant(root := value.node):
            return Value(self._store(root) if is_final or _count(root) <= TINY else root)

        def enters(x: Node) -> bool:
            return not (x in self._folded or self.is_constant(x) or isinstance(x.op, Result))

        for x in filter(enters, ordered([root], enters)):
            args = [
                self._store(y) if self.is_constant(y) else self._folded.get(y, y) for y in x.args
            ]
            new = self._folded[x] = self._emitted(x, args)
            self._folded.setdefault(new, new)
        return Value(self._folded.get(root, root))

    def batch_norm(self, x: Value, vectors: Sequence[Value | None], eps: float) -> Value | None:
        """If `x` is a convolution's result, the same with the norm in its weights and its bias. The
        vectors are the scale, the shift, the mean and the variance."""
        last = views.moveaxis(x, 1, -1).node
        conv, bias = last.args if last.op is ADD else (last, None)
        if not isinstance(conv.op, Convolution) or (bias and bias.shape != conv.shape[-1:]):
            return None
        given = conv.args[1], bias, *(None if own is None else own.node for own in vectors)
        if not all(own is None or self.is_constant(own) for own in given):
            return None
        weight, offset, scale, shift, mean, variance = (
            np.array(default) if own is None else self.array(own).astype(np.float64)
            for own, default in zip(given, (1, 0, 1, 0, 0, 1), strict=True)
        )
        with np.errstate(all="ignore"):
            scale = scale / np.sqrt(variance + eps)
            exact = weight * scale, (offset - mean) * scale + shift
            arrays = [own.astype(x.type.numpy) for own in exact]
        # A half type would be rounded again, and a product that is not finite may be otherwise.
        if x.type.size < 4 or not all(np.isfinite(own).all() for own in arrays):
            return None
        weights, biases = map(self._constant, arrays)
        result = Value(current().emit(conv.op, (conv.args[0], weights.node), conv.dtype)) + biases
        return views.moveaxis(result, -1, 1)
