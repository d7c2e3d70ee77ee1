"""Sums of products, as matrix products where they have the shape of one."""

import operator
import string
from collections.abc import Sequence
from typing import Any

from opsmith.errors import InvalidValueError
from opsmith.frontend.array import arranging, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.gathered import is_gathered
from opsmith.frontend.array.reductions import matmul
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.primitive_calls import promoted
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, lift, unsupported
from opsmith.ir import sizes
from opsmith.ir.primitives import Rule

Term = tuple[Value, list[Any]]  # with a name for each dimension


def _ordered(term: Term, names: Sequence[Any]) -> Value:
    """With a dimension of size 1 for each name that it lacks."""
    x, own = term
    return views.view(x, [own.index(name) if name in own else None for name in names])


def _only(term: Term, wanted: Sequence[Any]) -> Term:
    x, names = term
    axes = tuple(d for d, name in enumerate(names) if name not in wanted)
    return (fn.sum(x, axes, x.type), [name for name in names if name in wanted]) if axes else term


def _contracted(a: Term, b: Term, wanted: Sequence[Any]) -> Term:
    a, b = _only(a, (*wanted, *b[1])), _only(b, (*wanted, *a[1]))
    shared = [name for name in a[1] if name in b[1]]
    batch, summed = (
        [name for name in shared if (name in wanted) == kept] for kept in (True, False)
    )
    rows, cols = ([name for name in term[1] if name not in shared] for term in (a, b))
    is_product = (rows and (cols or is_gathered(a[0]))) or (cols and is_gathered(b[0]))
    if not (summed and is_product):
        names = list(dict.fromkeys(a[1] + b[1] if len(a[1]) >= len(b[1]) else b[1] + a[1]))
        return _only((_ordered(a, names) * _ordered(b, names), names), wanted)
    left, right = _ordered(a, (*batch, *rows, *summed)), _ordered(b, (*batch, *summed, *cols))
    first, count = len(batch), len(summed)
    tall, wide = left.node.shape[first:-count], right.node.shape[first + count :]
    depths = left.node.shape[-count:], right.node.shape[first : first + count]
    depth = views.broadcast_arrays(*(views.filled(own, 0, left.type) for own in depths))[
        0
    ].node.shape
    left = views.broadcast_to(left, (*left.node.shape[:-count], *depth))
    right = views.broadcast_to(right, (*right.node.shape[:first], *depth, *wide))
    product = matmul(
        views.reshape(left, (*left.node.shape[:first], *map(sizes.product, (tall, depth)))),
        views.reshape(right, (*right.node.shape[:first], *map(sizes.product, (depth, wide)))),
    )
    return views.reshape(product, (*product.node.shape[:first], *tall, *wide)), batch + rows + cols


def _named(x: Value, text: str) -> Term:
    """The dimensions of an ellipsis count from its end. A repeated letter takes a diagonal."""
    before, dots, after = text.partition("...")
    spare = x.ndim - len(before + after)
    if spare < 0 or (spare and not dots) or not set(before + after) <= set(string.ascii_letters):
        raise InvalidValueError(located(f"{text!r} does not suit {x.ndim} dimensions"))
    names = [*before, *range(-spare, 0), *after]
    while twice := next((name for name in names if names.count(name) > 1), None):
        a, b, *_ = (d for d, name in enumerate(names) if name == twice)
        current().match(x.node.shape[a], x.node.shape[b], "{} has no diagonal", x.node.shape)
        x = arranging.diagonal(x, 0, a, b)
        names = [*(name for d, name in enumerate(names) if d not in (a, b)), twice]
    return x, names


@traced(views=slice(1, 2))
def einsum(subscripts: str, /, *operands: Any, optimize: Any = False) -> Value:
    if not isinstance(subscripts, str):
        raise unsupported("einsum takes its subscripts as a string here")
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    if len(texts := given.split(",")) != len(operands):
        raise InvalidValueError(located(f"{subscripts!r} is not for {len(operands)} operands"))
    strong = (x if isinstance(x, Value) else Value(lift(x).node) for x in operands)
    values = promoted(Rule.COMMON, *strong) if len(operands) > 1 else list(strong)
    terms = list(map(_named, values, texts))
    known = {name for _, names in terms for name in names}
    if not arrow:
        result = "..." + "".join(sorted(x for x in known if given.count(str(x)) == 1))
    before, dots, after = result.partition("...")
    spread = sorted(name for name in known if isinstance(name, int))
    wanted = [*before, *spread, *after]
    if not known >= set(wanted) or len(set(wanted)) < len(wanted) or (spread and not dots):
        raise InvalidValueError(located(f"the result of {subscripts!r} does not suit its operands"))
    while len(terms) > 1:
        # An operand that shares a name comes next, so that no outer product is made early.
        a, *rest = terms
        k = next((k for k, (_, names) in enumerate(rest) if set(names) & set(a[1])), 0)
        b = rest.pop(k)
        terms = [_contracted(a, b, [*wanted, *(n for _, names in rest for n in names)]), *rest]
    found = _ordered(_only(terms[0], wanted), wanted)
    found = found.through(None, found.node)
    found.is_copy = not found.place
    return found


@traced(gives_arrays=True)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    a, b = promoted(Rule.COMMON, a, b)
    if not isinstance(axes, Sequence):
        axes = range(-operator.index(axes), 0), range(axes)
    ours, theirs = (views.all_axes(own, x.ndim) for own, x in zip(axes, (a, b), strict=True))
    problem = ("cannot sum the products of {} and {}", a.node.shape, b.node.shape)
    if len(ours) != len(theirs):
        raise current().mismatch(*problem)
    for i, j in zip(ours, theirs, strict=True):
        current().match(a.node.shape[i], b.node.shape[j], *problem)
    left = list(range(a.ndim))
    right = [ours[theirs.index(d)] if d in theirs else a.ndim + d for d in range(b.ndim)]
    wanted = [name for name in (*left, *right) if name not in ours]
    return _ordered(_contracted((a, left), (b, right), wanted), wanted)


@traced()
def dot(a: Any, b: Any, /) -> Value:
    if not (lift(a).ndim and lift(b).ndim):
        return fn.multiply(a, b)
    return matmul(a, b) if lift(b).ndim <= 2 else tensordot(a, b, (-1, -2))


@traced()
def inner(a: Any, b: Any, /) -> Value:
    return tensordot(a, b, (-1, -1)) if lift(a).ndim and lift(b).ndim else fn.multiply(a, b)


@traced()
def vdot(a: Any, b: Any, /) -> Value:
    return fn.vecdot(views.ravel(a), views.ravel(b))


@traced()
def cross(a: Any, b: Any) -> Value:
    if not all(current().shapes.is_zero(lift(x).node.shape[-1] - 3) for x in (a, b)):
        raise unsupported("cross takes only vectors of three here")
    p, q = ([lift(x)[..., k] for k in range(3)] for x in (a, b))
    return views.stack([p[k - 2] * q[k - 1] - p[k - 1] * q[k - 2] for k in range(3)], -1)
