"""LSTM, GRU and RNN, as scans over time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from opsmith.frameworks.onnx.operands import (
    choice,
    knowledge,
)
from opsmith.frameworks.onnx.table import row, with_options_of
from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import located
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim, Shape
from opsmith.library.aten.common import (
    same_shape,
    wide,
)

Activation = Callable[[Value], Any]
# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: fn.relu(x), ()),
    "tanh": (lambda x: fn.tanh(x), ()),
    "sigmoid": (lambda x: fn.sigmoid(x), ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: fn.softplus(x), ()),
    "leakyrelu": (lambda x, alpha: fn.leaky_relu(x, negative_slope=alpha), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: fn.where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda x, alpha: fn.elu(x, alpha=alpha), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * fn.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: fn.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
}


def activations_of(names: Sequence[str], *given: Sequence[float]) -> Iterator[Activation]:
    """The alphas and the betas go in order to those that take them."""
    numbers = list(map(iter, given))
    for name in names:
        function, defaults = choice("activation", name.lower(), _ACTIVATIONS)
        own = list(map(next, numbers, defaults))
        yield partial(lambda x, function, own: function(x, *own), function=function, own=own)


class Weights(NamedTuple):
    shape: Shape  # directions, gates and features
    multiply: Callable[[Value, int, slice], Any]  # takes the features, a direction and some gates


def _weights(w: Value | Weights) -> Weights:
    if isinstance(w, Weights):
        return w
    return Weights(w.node.shape, lambda x, k, rows: x @ wide(w[k])[rows].T)


class _Direction(NamedTuple):
    number: int
    hidden: Weights
    hidden_bias: Value
    activations: list[Activation]
    clipped: Activation  # for a gate, before its activation

    def gates(self, h: Value, rows: slice = slice(None)) -> Any:
        """The hidden state's share of them."""
        return self.hidden.multiply(h, self.number, rows) + self.hidden_bias[rows]


# Takes the input's share of the gates, and the state. Gives the new state.
Cell = Callable[[_Direction, Value, Sequence[Value]], list[Value]]


def _one_way(
    step: Callable[[Value, Sequence[Value]], list[Value]],
    gates: Value,
    starts: Sequence[Value],
    lengths: Value | None,
    is_reversed: bool,
) -> list[Value]:
    """The hidden state after each step, and then the last state."""
    count = gates.node.shape[0]

    def trip(done: Dim, carried: Sequence[Node]) -> list[Node]:
        time, old = count - 1 - done if is_reversed else done, list(map(Value, carried))
        new = step(Value(regions.row(gates.node, time)), old)
        new.append(new[0])
        if lengths is not None:
            is_on = from_dim(time) < lengths[:, None]
            new = [fn.where(is_on, a, b) for a, b in zip(new, (*old, 0), strict=True)]
        return [knowledge().folder.folded(x, True).node for x in new]

    *last, outputs = map(Value, regions.scan(count, [x.node for x in starts], trip))
    if lengths is not None:
        last = [fn.where(lengths[:, None] > 0, x, 0) for x in last]
    return [indexing.flip(outputs, 0) if is_reversed else outputs, *last]


def _layer(
    cell: Cell,
    defaults: list[str],
    operands: Sequence[Any],
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
) -> list[Value]:
    x, w, r, bias, lengths, *firsts = operands
    ways = choice("direction", direction, {"forward": [0], "reverse": [1], "bidirectional": [0, 1]})
    dtype, x = x.type, views.swapaxes(wide(x), 0, layout)
    w, r = _weights(w), _weights(r)
    (_, rows, size), batch = r.shape, x.node.shape[1]
    same_shape(views.filled(r.shape, 0, x.type), (len(ways), rows, hidden_size or size), "R")
    bias = views.filled((len(ways), 2 * rows), 0, x.type) if bias is None else wide(bias)
    same_shape(bias, (len(ways), 2 * rows), "B")
    shape, count = (len(ways), batch, size), len(defaults)
    starts = [
        views.broadcast_to(
            astype(0, x.type) if own is None else views.swapaxes(wide(own), 0, layout), shape
        )
        for own in firsts
    ]
    if lengths is not None:
        insist(
            fn.all((lengths >= 0) & (lengths <= x.shape[0])), located("a length is out of range")
        )
    functions = list(activations_of(activations or defaults * 2, activation_alpha, activation_beta))
    clipped: Activation = (lambda x: x) if clip is None else (lambda x: fn.clip(x, -clip, clip))
    fold, found = knowledge().folder.folded, []
    for k, is_reversed in enumerate(ways):
        halves = indexing.split(bias[k], 2)
        own = _Direction(k, r, halves[1], functions[k * count :][:count], clipped)
        # One tall product serves every step.
        gates = fold(w.multiply(x, k, slice(None)) + halves[0], True)
        state = [fold(start[k], True) for start in starts]
        found.append(_one_way(partial(cell, own), gates, state, lengths, bool(is_reversed)))
    outputs, *lasts = zip(*found, strict=True)
    y = views.stack(outputs, 1)
    results = views.moveaxis(y, 2, 0) if layout else y, *(views.stack(own, layout) for own in lasts)
    return [astype(own, dtype) for own in results]


@row("RNN")
@with_options_of(_layer)
def _rnn(
    x: Value, w: Value, r: Value, b: Any = None, lengths: Any = None, h: Any = None, **options: Any
) -> list[Value]:
    def cell(own: _Direction, given: Value, state: Sequence[Value]) -> list[Value]:
        return [own.activations[0](own.clipped(given + own.gates(state[0])))]

    return _layer(cell, ["Tanh"], (x, w, r, b, lengths, h), **options)


@row("GRU")
@with_options_of(_layer)
def _gru(
    x: Value,
    w: Value,
    r: Value,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Value]:
    def cell(own: _Direction, given: Value, state: Sequence[Value]) -> list[Value]:
        (old,), (f, g), mine, size = state, own.activations, indexing.split(given, 3, 1), r.shape[2]
        count = 2 + bool(linear_before_reset)
        theirs = indexing.split(own.gates(old, slice(count * size)), count, 1)
        update, reset = (f(own.clipped(mine[k] + theirs[k])) for k in (0, 1))
        last = (
            reset * theirs[2]
            if linear_before_reset
            else own.gates(reset * old, slice(2 * size, None))
        )
        return [(1 - update) * g(own.clipped(mine[2] + last)) + update * old]

    return _layer(cell, ["Sigmoid", "Tanh"], (x, w, r, b, lengths, h), **options)


@row("LSTM")
@with_options_of(_layer)
def lstm(
    x: Value,
    w: Value | Weights,
    r: Value | Weights,
    b: Any = None,
    lengths: Any = None,
    h: Any = None,
    c: Any = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> list[Value]:
    def cell(own: _Direction, given: Value, state: Sequence[Value]) -> list[Value]:
        gates, (f, g, last) = indexing.split(given + own.gates(state[0]), 4, 1), own.activations

        def gate(k: int, memory: Value) -> Any:
            if peepholes is None:
                return f(own.clipped(gates[k]))
            return f(
                own.clipped(gates[k] + indexing.split(wide(peepholes[own.number]), 3)[k] * memory)
            )

        enter = gate(0, state[1])
        forget = 1 - enter if input_forget else gate(2, state[1])
        memory = forget * state[1] + enter * g(own.clipped(gates[3]))
        return [gate(1, memory) * last(memory), memory]

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths, h, c), **options)
