"""Runs a Graph with NumPy. This is the oracle for passes and kernels, and never a fallback."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsmith.errors import error_like
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Graph, Marker, Node
from opsmith.ir.iteration import Iterate, Lookup
from opsmith.ir.leaves import Captured, Const, Input, SizeValue
from opsmith.ir.primitives import CAST, CONVERT, Primitive
from opsmith.ir.regions import Bind, Cond, Control, Loop, Region, bound_symbols
from opsmith.ir.sizes import Dim, Symbol
from opsmith.ir.structural import Array, Number, Structural


def interpret(graph: Graph, arguments: Sequence[Any]) -> list[Array]:
    declared = [dim for node in graph.inputs for dim in node.shape]
    shapes = (np.shape(x) for x, node in zip(arguments, graph.inputs, strict=False) if node.shape)
    with np.errstate(all="ignore"):
        return _run(graph, arguments, sizes.bind(declared, [n for shape in shapes for n in shape]))


def _run(graph: Graph, arguments: Sequence[Any], outer: Mapping[Symbol, Dim]) -> list[Array]:
    values: dict[Node, Any] = {}
    known = {x: n for x, n in outer.items() if x not in bound_symbols(graph)}
    number = partial(sizes.substitute, values=known)

    def require() -> None:
        for own in graph.requirements:
            if isinstance(violation := number(own.violation), int) and violation:
                raise error_like(own.kind, own.message)

    require()
    for node in graph.nodes():
        operands = [values[arg] for arg in node.args]
        match op := node.op:
            case Input(index):
                values[node] = np.asarray(arguments[index], node.dtype.numpy)
            case Bind(symbol):
                known[symbol] = int(operands[0])
                require()
            case Cond(yes, no):
                values[node] = _run((yes if operands[0] else no).graph, operands[1:], known)
            case Loop():
                values[node] = _loop_results(op, operands, known)
            case _:
                values[node] = np.asarray(evaluate(node, operands, number))
        if not isinstance(op, Control):
            values[node] = values[node].astype(node.dtype.compute.numpy)
    for check in graph.checks:
        if values[check.failed].any():
            raise error_like(check.kind, check.message)
    return [values[node].astype(node.dtype.numpy) for node in graph.outputs]


def _loop_results(loop: Loop, operands: list[Array], known: dict[Symbol, Dim]) -> list[Array]:
    (goes_on, *values), carried = operands, loop.body.carried
    count = None if loop.count is None else sizes.substitute(loop.count, known)
    number: Number = partial(sizes.substitute, values=known)
    stacks = [np.empty([*map(number, x.shape)], x.dtype.numpy) for x in loop.results()[carried:]]
    for trip in itertools.count():
        if not goes_on or trip == count:
            break
        goes_on, *found = _run(loop.body.graph, values, known | {loop.counter: trip})
        values[:carried] = found[:carried]
        for stack, row in zip(stacks, found[carried:], strict=True):
            stack[trip] = row
    return [*values[:carried], *stacks]


def evaluate(node: Node, operands: list[Array], number: Number) -> Any:
    match op := node.op:
        case Const(value):
            return np.asarray(value, node.dtype.compute.numpy)
        case Captured(constant):
            return constant.array
        case SizeValue(dim):
            return number(dim)
        case Structural():
            return op.reference(number, *operands)
        case Lookup(table):
            return table.array[operands[0]]
        case Iterate(trip, part):
            return _last_state(trip, operands)[part]
        case Marker():
            return operands[0]
        case Primitive() if op in (CAST, CONVERT):
            return cast(operands[0], node.dtype if op is CAST else node.dtype.compute)
        case Primitive():
            return op.reference(*operands)
    raise NotImplementedError(f"only a compiler can run {node}")


def _last_state(trip: Region, operands: list[Array]) -> list[Array]:
    running, *values = np.broadcast_arrays(*operands)
    while running.any():
        goes_on, *state = interpret(trip.graph, values)
        values[: len(state)] = [np.where(running, *x) for x in zip(state, values, strict=False)]
        running = running & goes_on
    return values


def cast(values: Array, dtype: DType) -> Array:
    """`astype`, with the cases that C leaves undefined filled in as the kernels do."""
    if values.dtype.kind != "f" or not dtype.is_integer:
        return values.astype(dtype.numpy)
    bits = 64 if dtype.size == 8 or dtype.name == "uint32" else 32
    top = 2**64 - 1 if dtype.name == "uint64" else 2 ** (bits - 1) - 1

    def saturate(x: float) -> int:
        return 0 if x != x else int(max(min(x, top), -(2 ** (bits - 1)))) % 2**64

    wrapped = np.array([saturate(x) for x in values.ravel().tolist()], np.uint64)
    return wrapped.reshape(values.shape).astype(dtype.numpy)
