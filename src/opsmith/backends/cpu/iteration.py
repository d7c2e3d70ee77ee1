"""Writes a per-element loop over whole vectors. A mask says which lanes still run."""

from collections.abc import Sequence

from opsmith.backends.cpp import braced
from opsmith.backends.cpu.expressions import Scope
from opsmith.ir.dtypes import BOOL
from opsmith.ir.graph import Node
from opsmith.ir.iteration import Iterate
from opsmith.ir.leaves import Input
from opsmith.ir.native import NativeCall


def iterated(node: Node, copies: Sequence[tuple[Scope, str]]) -> list[str]:
    """Each copy has a mask of its live lanes. They share one loop, which hides their latency."""
    assert isinstance(node.op, Iterate)
    key, lines = (node.op.trip, node.args), []
    if key not in copies[0][0].loops:
        lines = _loop(node, node.op, copies)
    for scope, _ in copies:
        scope.names[node] = scope.loops[key][node.op.part]
    return lines


def _select(mask: str, new: str, old: str, is_complex: bool) -> str:
    if not is_complex:
        return f"where({mask}, {new}, {old})"
    parts = (_select(mask, f"{new}.{x}", f"{old}.{x}", False) for x in ("real", "imag"))
    return f"complex({', '.join(parts)})"


def _loop(node: Node, op: Iterate, copies: Sequence[tuple[Scope, str]]) -> list[str]:
    graph, state, lines, inner = op.trip.graph, op.trip.state, [], []
    for scope, live in copies:
        own = Scope(f"{scope.prefix}{len(scope.names)}_", scope.lanes, scope.width)
        begins, *given = (scope[arg] for arg in node.args)
        names = scope.loops[op.trip, node.args] = [f"{own.prefix}s{k}" for k in range(len(state))]
        own.names = dict(zip(graph.inputs, [*names, *given[len(names) :]], strict=True))
        lines += [f"auto {name} = {first};" for name, first in zip(names, given, strict=False)]
        lines.append(f"{scope.type(BOOL)} {own.prefix}on = {begins} & {live};")
        inner.append((own, f"{own.prefix}on"))
    body = []
    for x in (x for x in graph.nodes() if x.number is None and not isinstance(x.op, Input)):
        if isinstance(x.op, Iterate):
            body += iterated(x, inner)
        else:
            is_call = isinstance(x.op, NativeCall)
            body += (own.call(x, x.op, "") if is_call else own.define(x) for own, _ in inner)  # type: ignore[arg-type]
    condition, *carried = graph.outputs
    for own, on in inner:
        pairs = [(own[old], own[new], old.dtype) for old, new in zip(state, carried, strict=True)]
        body += (
            f"const auto {old}n = {_select(on, new, old, t.kind == 'c')};" for old, new, t in pairs
        )
        body += [f"{on} &= {own[condition]};", *(f"{old} = {old}n;" for old, _, _ in pairs)]
    return [*lines, *braced(f"while (any({' | '.join(on for _, on in inner)}))", body)]
