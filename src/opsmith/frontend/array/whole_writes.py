"""Turns a write to a view of an array into one to the whole array, which can then be in place.

A functional program writes to a copy of the view, and stores that copy back. It also copies to join
the dimensions that several indices go into. Either costs the whole view, however little changes.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.primitive_calls import unchecked_quotient, unchecked_remainder, where
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, from_dim, lift
from opsmith.ir import sizes
from opsmith.ir.graph import Node
from opsmith.ir.indexed import Scatter, Update
from opsmith.ir.layouts import Layout
from opsmith.ir.sizes import Dim, Shape
from opsmith.ir.structural import Reshape, Slice, Take, View, resized

Step = Slice | View | Reshape
_OUT_OF_RANGE = 2**62


class _Viewed(NamedTuple):
    whole: Node  # a version of an array in C order
    steps: tuple[Step, ...] = ()

    def shapes(self) -> list[Shape]:
        """Before each step, and after the last."""
        return [self.whole.shape, *(step.shape for step in self.steps)]

    def then(self, step: Step) -> "_Viewed":
        own = self
        if isinstance(step, Reshape) and self.steps and isinstance(self.steps[-1], Reshape):
            own = self._replace(steps=self.steps[:-1])
        is_idle = isinstance(step, Reshape) and step.shape == own.shapes()[-1]
        return own if is_idle else own._replace(steps=(*own.steps, step))

    def layout(self) -> Layout | None:
        """None if no strides describe it."""
        layout = Layout.dense(0, self.whole.shape, self.whole.dtype)
        for step in self.steps:
            layout, gaps = layout.through(step)
            if gaps != 0:
                return None
        longs = tuple(None if n == 1 else d for d, n in enumerate(layout.shape))
        return layout.picked(longs, layout.shape)

    def prefixes(self) -> list[Layout | None]:
        return [
            x.layout() for x in accumulate(self.steps, _Viewed.then, initial=_Viewed(self.whole))
        ]

    def node(self) -> Node:
        x = Value(self.whole)
        for step in () if self.layout() == _Viewed(self.whole).layout() else self.steps:
            is_view = isinstance(step, View)
            x = views.view(x, step.sources, step.shape) if is_view else views.apply(step, x)  # type: ignore[union-attr]
        return x.node


class _Line(NamedTuple):
    """A coordinate that follows one axis of the elements that are written, or none."""

    start: Dim = 0
    step: int = 1
    axis: int | None = None


Coordinates = list[_Line | Value]


class _Elements:
    """Where each element that a step reads or writes lies."""

    def __init__(self, shape: Shape, coordinates: Coordinates) -> None:
        self.shape, self.coordinates = shape, coordinates
        self.is_outside: Value | None = None

    @classmethod
    def at(cls, indices: Value, axis: int, old: Shape) -> "_Elements":
        shape, size = resized(old, axis, *indices.node.shape), from_dim(old[axis])
        after = range(axis + indices.ndim, len(shape))
        at = views.view(indices, (*[None] * axis, *range(indices.ndim), *[None] * len(after)))
        lines: Coordinates = [_Line(axis=d) for d in (*range(axis), *after)]
        own = cls(shape, [*lines[:axis], where(at < 0, at + size, at), *lines[axis:]])
        own.is_outside = (at < -size) | (at >= size)
        return own

    def _value(self, x: _Line | Value) -> Any:
        if isinstance(x, Value):
            return x
        if x.axis is None:
            return from_dim(x.start)
        sources = [0 if d == x.axis else None for d in range(len(self.shape))]
        counter = views.view(fn.counted(from_dim(self.shape[x.axis])), sources)
        return counter if x[:2] == (0, 1) else counter * x.step + from_dim(x.start)

    def _flat(self, coordinates: Sequence[_Line | Value], shape: Shape) -> Value:
        total = lift(self._value(coordinates[0]) if coordinates else 0)
        for x, size in zip(coordinates[1:], shape[1:], strict=False):
            total = total * from_dim(size) + self._value(x)
        return total

    def _before_reshape(self, old: Shape, new: Shape) -> Coordinates:
        """Only the dimensions that it changes need arithmetic."""
        most = min(len(old), len(new))
        first = next((k for k in range(most) if old[k] != new[k]), most)
        kept = next((k for k in range(most - first) if old[~k] != new[~k]), most - first)
        own, middle = self.coordinates, old[first : len(old) - kept]
        flat, found = self._flat(own[first : len(new) - kept], new[first:]), Coordinates()
        for size in map(from_dim, middle[:0:-1]):
            found.insert(0, unchecked_remainder(flat, size))
            flat = unchecked_quotient(flat, size)
        return [*own[:first], *[flat] * bool(middle), *found, *own[len(new) - kept :]]

    def step_back(self, step: Step, old: Shape) -> None:
        own = self.coordinates
        if isinstance(step, Reshape):
            self.coordinates = self._before_reshape(old, step.shape)
        elif isinstance(step, View):
            by_source = dict(zip(step.sources, own, strict=True))
            self.coordinates = [by_source.get(d, _Line()) for d in range(len(old))]
        else:
            self.coordinates = [
                x * pace + from_dim(start)
                if isinstance(x, Value)
                else _Line(start + pace * x.start, pace * x.step, x.axis)
                for x, start, pace in zip(own, step.starts, step.steps, strict=True)
            ]

    def within(self, viewed: _Viewed) -> Shape:
        """Goes back to the whole array, or to a reshape of it, whose shape it gives."""
        shapes = viewed.shapes()
        free = int(bool(viewed.steps) and isinstance(viewed.steps[0], Reshape))
        for k in reversed(range(free, len(viewed.steps))):
            self.step_back(viewed.steps[k], shapes[k])
        return shapes[free]

    def rows(self, shape: Shape) -> tuple[Shape, Value]:
        """The array as rows that are as long as they can be, and the indices of these."""
        rank, kept = len(self.shape), 0
        while kept < min(rank, len(shape)) and shape[~kept] == self.shape[~kept]:
            line = self.coordinates[~kept]
            if not isinstance(line, _Line) or line != _Line(axis=rank - 1 - kept):
                break
            kept += 1
        count = len(shape) - kept
        indices = self._flat(self.coordinates[:count], shape)
        if self.is_outside is not None:
            indices = where(self.is_outside, _OUT_OF_RANGE, indices)
        indices = views.broadcast_to(Value(indices.node), (*self.shape[: rank - kept], *[1] * kept))
        return (sizes.product(shape[:count]), *shape[count:]), views.view(
            indices, range(rank - kept)
        )


def _reshaped(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else current().emit(Reshape(shape), (x,), x.dtype)


class WholeWrites:
    """For some arrays of one trace."""

    def __init__(self, arrays: Iterable[Node]) -> None:
        self._known: dict[Node, _Viewed | None] = {x: _Viewed(x) for x in arrays}
        self._made_from: dict[Node, _Viewed] = {}  # the view that each version's write went through

    def rewritten(self, node: Node) -> Node:
        """An equal node, in which no view of those arrays is copied to be indexed or written to."""
        if viewed := self._viewed(node):
            return viewed.node()
        op, trace = node.op, current()
        if isinstance(op, Step) and (own := self.rewritten(node.args[0])) is not node.args[0]:
            return trace.emit(op, (own,), node.dtype)
        if isinstance(op, Take) and (viewed := self._viewed(node.args[0])) and not viewed.layout():
            elements = _Elements.at(Value(node.args[1]), op.axis, node.args[0].shape)
            shape, indices = elements.rows(elements.within(viewed))
            return trace.emit(Take(0), (_reshaped(viewed.whole, shape), indices.node), node.dtype)
        return node

    def _viewed(self, node: Node) -> _Viewed | None:
        if node not in self._known:
            op = node.op
            base = self._viewed(node.args[0]) if isinstance(op, Step | Scatter | Update) else None
            if base and isinstance(op, Step):
                repeats = isinstance(op, View) and node.squeezed_rank > node.args[0].squeezed_rank
                base = None if repeats else base.then(op)
            elif base:
                base = base._replace(
                    whole=self._stored_back(node, base) or self._written(node, base)
                )
            self._known.setdefault(node, base)
        return self._known[node]

    def _stored_back(self, node: Node, base: _Viewed) -> Node | None:
        """The version that an update gives, if its value is that same part after some writes."""
        if not isinstance(node.op, Update) or not (value := self._viewed(node.args[1])):
            return None
        part, version = base.then(node.op.part).layout(), value.whole
        if not part or value.layout() != part:
            return None
        while version is not base.whole:
            if version not in self._made_from or part not in self._made_from[version].prefixes():
                return None
            version = self._made_from[version].whole
        return value.whole

    def _written(self, node: Node, base: _Viewed) -> Node:
        """The next version."""
        op, values, whole = node.op, node.args[-1], base.whole
        if isinstance(op, Update):
            base = base.then(op.part)
            elements = _Elements(values.shape, [_Line(axis=d) for d in range(len(values.shape))])
            op = Scatter(0)
        else:
            assert isinstance(op, Scatter)
            elements = _Elements.at(Value(node.args[1]), op.axis, node.shape)
        shape = elements.within(base)
        lines = [x for x in elements.coordinates if isinstance(x, _Line)]
        if len(lines) == len(shape) and elements.is_outside is None:
            values = views.view(Value(values), [x.axis for x in lines]).node
            starts, steps = tuple(x.start for x in lines), tuple(x.step for x in lines)
            op = Update(Slice(starts, steps, values.shape))
            operands: tuple[Node, ...] = (values,)
        elif all(isinstance(x, Reshape) for x in base.steps):
            operands = node.args[1:]
        else:
            shape, indices = elements.rows(shape)
            op, operands = Scatter(0, op.combine), (indices.node, values)
        new = current().emit(op, (_reshaped(whole, shape), *operands), node.dtype)
        version = _reshaped(new, whole.shape)
        self._known |= {new: _Viewed(version).then(Reshape(shape)), version: _Viewed(version)}
        self._made_from[version] = base
        return version
