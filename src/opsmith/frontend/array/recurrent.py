"""Recurrent layers, as scans over time. Gates are in PyTorch's order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opsmith.frontend.array import views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.indexing import flip, split
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.value import Value
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim

# Takes the input's share of the gates, the hidden state's share, and the state. Gives the new one.
Cell = Callable[[Value, Value, Sequence[Value]], list[Value]]


def lstm_cell(given: Value, own: Value, state: Sequence[Value]) -> list[Value]:
    enter, forget, candidate, leave = split(given + own, 4, 1)
    memory = fn.sigmoid(forget) * state[1] + fn.sigmoid(enter) * fn.tanh(candidate)
    return [fn.sigmoid(leave) * fn.tanh(memory), memory]


def gru_cell(given: Value, own: Value, state: Sequence[Value]) -> list[Value]:
    a, b = split(given, 3, 1), split(own, 3, 1)
    reset, update = fn.sigmoid(a[0] + b[0]), fn.sigmoid(a[1] + b[1])
    candidate = fn.tanh(a[2] + reset * b[2])
    return [candidate + update * (state[0] - candidate)]


def tanh_cell(given: Value, own: Value, state: Sequence[Value]) -> list[Value]:
    return [fn.tanh(given + own)]


def relu_cell(given: Value, own: Value, state: Sequence[Value]) -> list[Value]:
    return [fn.maximum(given + own, 0)]


class Weights(NamedTuple):
    """Of one direction of one layer. Each matrix is (outputs, inputs)."""

    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None  # of the new hidden state


def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product: Value = x @ weight.T
    return product if bias is None else product + bias


def layer(
    cell: Cell, x: Value, state: Sequence[Value], weights: Weights, time: int, is_reversed: bool
) -> tuple[Value, list[Value]]:
    """`x` has a batch, `time` as its axis 0 or 1, and features. Gives the hidden state after each
    step, in that shape, and the last state."""
    # One tall product serves every step.
    gates = views.swapaxes(_linear(x, weights.input, weights.input_bias), 0, time)
    length = gates.node.shape[0]

    def step(done: Dim, carried: Sequence[Node]) -> list[Node]:
        old = list(map(Value, carried))
        given = Value(regions.row(gates.node, length - 1 - done if is_reversed else done))
        hidden, *rest = cell(given, _linear(old[0], weights.hidden, weights.hidden_bias), old)
        hidden = hidden if weights.projection is None else _linear(hidden, weights.projection)
        return [convert(own, x.type) for own in (hidden, *rest, hidden)]

    *last, outputs = map(Value, regions.scan(length, [own.node for own in state], step))
    return views.swapaxes(flip(outputs, 0) if is_reversed else outputs, 0, time), last
