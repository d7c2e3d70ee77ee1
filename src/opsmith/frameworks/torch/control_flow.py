"""An exported model's branches and loops, and the numbers that it reads from its tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from opsmith.errors import InvalidValueError, TraceError
from opsmith.frameworks.torch import importer
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.staging import regions
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import current
from opsmith.frontend.tracing.value import Value, as_tuple, from_dim, lift
from opsmith.ir.dtypes import INT64
from opsmith.ir.graph import Node
from opsmith.ir.sizes import Dim

# Traces a subgraph on its operands, and gives its results.
Subgraph = Callable[..., Sequence[Any]]
_higher = torch.ops.higher_order
ITEMS = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default


def _nodes(things: Sequence[Any]) -> list[Node]:
    if not all(isinstance(x, Value) and not x.weak for x in things):
        raise TraceError("a branch or a loop must give and carry tensors alone")
    return [x.node for x in things]


def _values(nodes: Sequence[Node]) -> list[Value]:
    return list(map(Value, nodes))


def _cond(test: Any, yes: Subgraph, no: Subgraph, operands: Sequence[Any]) -> list[Value]:
    sides = (lambda side=side: _nodes(side(*operands)) for side in (yes, no))
    return _values(regions.cond(regions.as_test(lift(test)), *sides))


def _while_loop(
    test: Subgraph, body: Subgraph, starts: Sequence[Any], others: Sequence[Any]
) -> list[Value]:
    def holds(state: Sequence[Node]) -> Node:
        return regions.as_test(lift(test(*_values(state), *others)[0]))

    def trip(_: Dim, state: Sequence[Node]) -> list[Node]:
        following = _nodes(body(*_values(state), *others))
        return [holds(following), *following]

    return _values(regions.loop(holds(first := _nodes(starts)), None, first, trip))


def _scan(
    body: Subgraph, starts: Sequence[Any], xs: Sequence[Value], others: Sequence[Any]
) -> list[Value]:
    count = xs[0].node.shape[0]
    for x in xs:
        current().match(count, x.node.shape[0], "the tensors that it goes over differ in length")

    def trip(done: Dim, state: Sequence[Node]) -> list[Node]:
        rows = [regions.row(x.node, done) for x in xs]
        return _nodes(body(*_values([*state, *rows]), *others))

    return _values(regions.scan(count, _nodes(starts), trip))


LOWERINGS: dict[Any, Callable[..., Any]] = {
    _higher.cond: _cond,
    _higher.while_loop: _while_loop,
    _higher.scan: _scan,
    _higher.map_impl: lambda body, xs, others: _scan(body, (), xs, others),
}


def subgraph_of(node: fx.Node) -> fx.Graph | None:
    found = getattr(node.graph.owning_module, str(node.target), None)
    return found.graph if node.op == "get_attr" and isinstance(found, fx.GraphModule) else None


def with_subgraphs(nodes: Sequence[fx.Node]) -> Iterator[fx.Node]:
    for node in nodes:
        yield node
        if graph := subgraph_of(node):
            yield from with_subgraphs(list(graph.nodes))


def _as_size(number: Value, fake: torch.SymInt) -> Any:
    """The export's checks may have narrowed its range. The result stays within that."""
    known = fake.node.shape_env.var_to_range.get(fake.node.expr)
    low, high = (float(known.lower), float(known.upper)) if known else (-math.inf, math.inf)
    least, most = (int(x) if abs(x) < 2**53 else None for x in (low, high))
    if least is not None:
        insist(number >= least, f"a number must be at least {least}")
        number = fn.maximum(number, least)
    if most is not None:
        insist(number <= most, f"a number must be at most {most}")
        number = fn.minimum(number, most)
    return from_dim(regions.size_of(number, "item", -math.inf if least is None else least, most))


def note_item(fake: Any, x: Value, symbols: dict[Any, Any], is_size: bool = True) -> None:
    """Gives PyTorch's symbol for `x.item()` its value. An integer may become a symbolic size."""
    if not isinstance(fake, importer.SYMBOLIC):
        return
    number, expression = x.item(), fake.node.expr
    fresh = expression.free_symbols - symbols.keys()
    if isinstance(fake, torch.SymBool) and len(fresh) == 1:  # it is `u == 1`
        symbols[fresh.pop()] = Value(astype(number, INT64).node, weak=True)
    elif fresh == {expression}:
        if is_size and isinstance(fake, torch.SymInt):
            number = _as_size(number, fake)
        symbols[expression] = number
    else:  # a check has made it equal to another size
        is_equal = number == importer.evaluate(expression, symbols)
        insist(is_equal, f"a number must be {expression}", InvalidValueError)


def note_sizes(fakes: Any, values: Any, symbols: dict[Any, Any]) -> None:
    """Later nodes take a size that depends on the data from the tensor that first has it."""
    for fake, value in zip(as_tuple(fakes), as_tuple(values), strict=False):
        if isinstance(fake, torch.Tensor) and free_unbacked_symbols(fake):
            importer.bind_sizes(fake, value, symbols)
