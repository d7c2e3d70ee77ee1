"""Branches and loops. A subgraph comes as a function that traces it."""

from collections.abc import Callable, Sequence
from typing import Any

from opsmith.frameworks.onnx import narrow_types
from opsmith.frameworks.onnx.operands import (
    dim,
    knowledge,
)
from opsmith.frameworks.onnx.table import row
from opsmith.frontend.array import indexing, views, writes
from opsmith.frontend.array.windows import part
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.trace import current, refusal
from opsmith.frontend.tracing.value import Value, from_dim
from opsmith.ir import sizes
from opsmith.ir.dtypes import INT64
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim
from opsmith.ir.structural import Slice

Subgraph = Callable[..., list[Value]]
_MOST_TRIPS = 1 << 31  # exporters write a `while` with the largest count


def _nodes(values: Sequence[Value]) -> list[Node]:
    for x in (x for x in values if isinstance(x, narrow_types.Coded)):
        raise refusal(f"a branch or a loop cannot give {x.stands_for}")
    return [x.node for x in values]


def _test(x: Value) -> Node:
    return knowledge().simplified(Value(regions.as_test(x))).node


def _in_trip(done: Dim, body: Subgraph, *inputs: Any) -> list[Value]:
    knowledge().trips.append(done)
    try:
        return body(*(Value(x) if isinstance(x, Node) else x for x in inputs))
    finally:
        knowledge().trips.pop()


@row("If")
def _if(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    """A back end compiles in a test of a small input, so the sides may differ in rank."""
    test = _test(condition)
    if test.number is None and (pinned := knowledge().pin(test)) is not None:
        test = regions.known(bool(pinned))
    found = regions.cond(test, lambda: _nodes(then_branch()), lambda: _nodes(else_branch()))
    return list(map(Value, found))


@row("Loop")
def _loop(
    most: Value | None = None, condition: Value | None = None, *starts: Value, body: Subgraph
) -> list[Value]:
    count = None if most is None else sizes.positive_part(dim(most, 0))
    count = None if isinstance(count, int) and count >= _MOST_TRIPS - 1 else count
    begins, carried = regions.known(True) if condition is None else _test(condition), len(starts)

    def trip(done: Dim, state: Sequence[Node]) -> list[Node]:
        counter = astype(from_dim(done), INT64)
        goes_on, *others = _in_trip(done, body, counter, regions.known(True), *state[:carried])
        return [_test(goes_on), *_nodes(others)]

    trips = regions.trips(begins, count, _nodes(starts), trip)
    goes_on, *outputs = trips.body.outputs
    rows = outputs[carried:]
    if not rows or (count is not None and goes_on.number and begins.number):
        return list(map(Value, trips.results()))
    if count is None:
        raise refusal("a loop that stacks values needs a largest count of trips")

    # It may end early, so it carries the stacks, and how much of them is filled.
    def filling(done: Dim, state: Sequence[Node]) -> list[Node]:
        found = trip(done, state)
        pairs = zip(map(Value, state[carried + 1 :]), map(Value, found[1 + carried :]), strict=True)
        stacks = [
            writes.updated(x, Slice.along(x.node.shape, 0, done, 1), new[None]) for x, new in pairs
        ]
        return [*found[: 1 + carried], *_nodes([astype(from_dim(done + 1), INT64), *stacks])]

    empty = astype(0, INT64), *(views.filled((count, *x.shape), 0, x.dtype) for x in rows)
    found = list(map(Value, regions.loop(begins, count, _nodes((*starts, *empty)), filling)))
    length = regions.size_of(found[carried], "trips", 0, count)
    return [*found[:carried], *(part(x, 0, 0, length) for x in found[carried + 1 :])]


@row("Scan")
def _scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    starts, xs = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for k, axis in enumerate(scan_input_axes):
        xs[k] = views.moveaxis(xs[k], axis, 0)
    for k in (k for k, is_reversed in enumerate(scan_input_directions) if is_reversed):
        xs[k] = indexing.flip(xs[k], 0)
    for x in xs:
        current().match(xs[0].node.shape[0], x.node.shape[0], "what it goes over differs in length")

    def trip(done: Dim, state: Sequence[Node]) -> list[Node]:
        return _nodes(_in_trip(done, body, *state, *(regions.row(x.node, done) for x in xs)))

    found = list(map(Value, regions.scan(xs[0].node.shape[0], _nodes(starts), trip)))
    for k in (
        k for k, is_reversed in enumerate(scan_output_directions, len(starts)) if is_reversed
    ):
        found[k] = indexing.flip(found[k], 0)
    for k, axis in enumerate(scan_output_axes, len(starts)):
        found[k] = views.moveaxis(found[k], 0, axis)
    return found
