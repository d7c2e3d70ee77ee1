"""Writes to a tensor: assignment, `+=`, `out=`, and scatters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsmith.errors import ArgumentError, TraceError, eager
from opsmith.frontend.array import indexing, views
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.array.indexing import Picks
from opsmith.frontend.tracing.ambient import records_gradients
from opsmith.frontend.tracing.conversion import astype, convert, from_parts, parts
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.primitive_calls import where
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, apply, as_tuple, lift, unsupported
from opsmith.ir import sizes
from opsmith.ir.dtypes import DType
from opsmith.ir.graph import Marker, Node, Override, ordered
from opsmith.ir.indexed import Scatter, ScatterAlong, Update
from opsmith.ir.operation import Op
from opsmith.ir.primitives import ADD, PRIMITIVES, REAL, Elementwise, Primitive
from opsmith.ir.structural import Reshape, Slice, Take, View


def updated(base: Value, part: Slice, new: Value) -> Value:
    nodes = tuple(convert(x, base.type, rounded=True) for x in (base, new))
    return Value(current().emit(Update(part), nodes, base.type))


def scattered(
    base: Value, indices: Value, values: Any, axis: int, combine: Primitive | None = None
) -> Value:
    trace, size = current(), base.node.shape[axis]
    indices = indexing.guarded(indices, size)
    values = _fitted(lift(values), Take(axis).result_shape(base.node.shape, indices.node.shape))
    if trace.is_conditional() and trace.shapes.is_zero(size):
        return base
    return _emitted(Scatter(axis, combine), base, indices, values)


def scattered_along(
    base: Value, indices: Value, values: Any, axis: int, combine: Primitive | None, wraps: bool
) -> Value:
    """On the other axes, the indices are no longer than the base."""
    values = _fitted(lift(values), indices.node.shape)
    return _emitted(ScatterAlong(axis, wraps, combine), base, indexing.integers(indices), values)


def _emitted(op: Scatter | ScatterAlong, base: Value, indices: Value, values: Value) -> Value:
    trace, dtype = current(), base.type.compute
    if (
        op.combine is None and base.type.is_half
    ):  # it only moves them, and so need not widen the rest
        operands = base.node, indices.node, convert(values, base.type, rounded=True)
        return Value(trace.emit(op, operands, base.type))
    operands = convert(base, dtype), indices.node, convert(values, dtype)
    return astype(Value(trace.emit(op, operands, dtype)), base.type)


def _put_back(whole: Value, step: Op, new: Value) -> Value:
    """`whole`, with `new` for what the step makes of it."""
    if isinstance(step, Slice):
        return updated(whole, step, new)
    if isinstance(step, Reshape):
        return views.apply(Reshape(whole.node.shape), new)
    if isinstance(step, View):
        places = {source: d for d, source in enumerate(step.sources)}
        return views.view(new, [places.get(d) for d in range(whole.ndim)])
    real, imag = parts(whole)
    return from_parts(new, imag) if step is REAL else from_parts(real, new)


def _unseen_by_autograd(old: Node, new: Node) -> Node:
    """Under `no_grad`, a tensor that is updated keeps its gradient."""
    if not current().differentiating or records_gradients() or old.shape != new.shape:
        return new
    override = Override([old], lambda g: (g,), True)
    override.results.append(current().emit(Marker(override), (new,), new.dtype))
    return override.results[0]


def write(target: Value, new: Value) -> None:
    """`new` has the target's shape and dtype."""
    trace, place = current(), target.placed()
    memory = place.memory
    if not place.is_writable:
        raise eager(ValueError, located("the destination of an assignment is read-only"))
    memory.refuse_if_constant()
    node = new.node
    memory.outdate_others()
    if trace.procedure:
        return trace.procedure.store(place, node)
    if memory.birth or memory.buffer:
        raise TraceError(
            located("to write under a branch on the data, a function needs a source file")
        )
    olds, new = place.nodes(memory.content()), Value(node)
    for step, old in zip(place.steps[::-1], olds[-2::-1], strict=True):
        new = _put_back(Value(old), step, new)
    memory.change(_unseen_by_autograd(olds[0], new.node))
    if not trace.differentiating:
        target.last_node, target.seen = node, new.node


def _fitted(value: Value, shape: sizes.Shape) -> Value:
    """An assignment broadcasts, and also drops leading dimensions of size 1."""
    if (extra := value.ndim - len(shape)) > 0:
        value = views.squeeze(value, tuple(range(extra)))
    return views.broadcast_to(value, shape)


def _stored_as(given: Any, dtype: DType) -> Value:
    """NumPy casts an array, but takes a scalar into signed integers through Python's `int`."""
    trace, value = current(), lift(given)
    if trace.dialect:
        return astype(Value(value.node), dtype)
    if value.has_two_types:
        return FUNCTIONS["for_each_type"](lambda x: _stored_as(x, dtype), [value])  # type: ignore[no-any-return]
    if value.weak and value.type.kind == "c" and dtype.kind in "iuf":
        raise eager(TypeError, located(f"a complex number cannot be stored as {dtype}"))
    is_number = value.weak or (dtype.kind == "i" and not value.ndim and not value.place)
    if is_number and dtype.is_integer and trace.promotion.name == "numpy":
        low, high = dtype.bounds
        if value.type.kind == "f":
            trace.check(fn.isnan(value).node, ValueError, located("NaN is no integer"))
            whole = fn.trunc(astype(value, np.float64))
            outside = (whole < float(low)) | (whole >= float(high + 1))
            trace.check(outside.node, OverflowError, located(f"a number is too large for {dtype}"))
        elif value.type.is_integer and not np.can_cast(value.type.numpy, dtype.numpy):
            value = Value(value.node, weak=True)
    return astype(value, dtype)


def _expanded(root: Node, mask: Node, axis: int) -> Node | None:
    """An expression of `x[mask]`s as the same expression of whole arrays, if it is one."""
    trace, new = current(), dict[Node, Node]()
    count = sizes.symbols(root.shape[axis])

    def is_picked(node: Node) -> bool:
        return any(not count.isdisjoint(sizes.symbols(dim)) for dim in node.shape)

    for node in ordered([root], lambda x: isinstance(x.op, Elementwise) and is_picked(x)):
        if not is_picked(node):
            new[node] = node
        elif len(node.shape) != len(root.shape) or node.shape[axis] != root.shape[axis]:
            return None
        elif node in trace.data_sizes.masked and trace.data_sizes.masked[node][1] is mask:
            new[node] = trace.data_sizes.masked[node][0]
        elif isinstance(node.op, Elementwise) and not isinstance(node.op, Marker):
            new[node] = trace.emit(node.op, tuple(new[arg] for arg in node.args), node.dtype)
        else:
            return None
    return new[root]


def _selected(picks: Picks, value: Value) -> Value | None:
    """An assignment under a mask as a choice for each element, where that needs no count."""
    if (mask := picks.mask) is None:
        return None
    x, axis = picks.view, picks.tensors[0][0]
    after = x.node.shape[axis + mask.ndim :]
    if value.ndim <= len(after) or set(value.node.shape[: value.ndim - len(after)]) == {1}:
        value = _fitted(value, after)
    elif value.ndim != axis + 1 + len(after):
        return None
    elif value.node.shape[axis] != indexing.positions(mask).node.shape[0]:
        return None
    elif whole := _expanded(value.node, mask.node, axis):
        value = views.broadcast_to(Value(whole), x.node.shape)
    else:
        return None
    return where(views.expand_dims(mask, range(-len(after), 0)), value, x)


def _scatter(picks: Picks, value: Value, combine: Primitive | None = None) -> None:
    moved, flat, axis, indices = indexing.joined(picks)
    buffer = moved.placed().memory.buffer
    if buffer and (buffer.operand is not None or buffer.sources is not None):
        indexing.check_bounds(indices, flat.node.shape[axis])  # before the caller's array changes
    new = scattered(flat, indices, value, axis, combine)
    if current().procedure and flat.placed().gaps(False) == 0:
        return write(flat, new)  # which spares it a copy
    write(moved, views.reshape(new, moved.node.shape))


def _target(x: Any) -> Value:
    trace = current()
    if trace.elementwise:
        raise TraceError(located("an elementwise body cannot write to an array; use @ops.jit"))
    if not isinstance(x, Value):
        trace.strategy.wants_values = True
        raise TraceError(located("this writes to a captured array, which needs @ops.jit"))
    if not x.ndim and not x.place:
        raise eager(TypeError, located("a scalar cannot be assigned to"))
    x.placed()
    return x


@traced()
def setitem(x: Value, key: Any, given: Any, /) -> None:
    picks = indexing.picks_of(_target(x), key)
    if not picks.tensors and isinstance(given, Value) and given.place == picks.view.place:
        return  # the end of `x[1:] += y`
    value = _stored_as(given, x.type)
    if not picks.tensors:
        write(picks.view, _fitted(value, picks.view.node.shape))
    elif (selected := _selected(picks, value)) is not None:
        write(picks.view, selected)
    else:
        _scatter(picks, value)


@traced()
def set_shape(x: Value, shape: Any, /) -> None:
    """`x.shape = ...` changes an object, which a branch or a loop could not undo."""
    procedure, before = current().procedure, _target(x).through(None, x.node)
    new = apply("reshape", before, shape)
    if (
        not procedure
        or not procedure.is_new(x.placed().memory)
        or new.place.memory is not x.placed().memory
    ):
        raise TraceError(located("this array's shape cannot be set; write `x = x.reshape(...)`"))
    x.last_node, x.place, x.seen = new.node, new.place, new.seen


@traced()
def fill(x: Value, value: Any, /) -> None:
    setitem(x, ..., value)


@traced()
def copyto(dst: Any, src: Any, casting: str = "same_kind") -> None:
    if casting != "unsafe":
        _refuse_cast(lift(src), _target(dst))
    setitem(dst, ..., src)


@traced()
def fill_diagonal(a: Any, val: Any) -> None:
    if lift(val).ndim or lift(a).ndim != 2:
        raise unsupported("fill_diagonal takes a matrix and one number here")
    at = fn.counted(
        fn.minimum(*a.shape) if any(isinstance(n, Value) for n in a.shape) else min(a.shape)
    )
    setitem(a, (at, at), val)


@traced()
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    key = indexing.along_axis(_target(arr), lift(indices), views.one_axis(axis, arr.ndim))
    setitem(arr, key, values)


@traced()
def ufunc_at(ufunc: np.ufunc, x: Any, key: Any, given: Any = None, /) -> None:
    combine_at(ufunc.__name__, x, key, given)


def combine_at(name: str, x: Any, key: Any, given: Any) -> None:
    picks = indexing.picks_of(_target(x), key)
    exact = ("add", "subtract") if x.type.kind == "c" else ("add", "subtract", *_COMBINED)
    if name not in exact:
        raise unsupported(f"{name}.at cannot be used in an operator")
    value = lift(given)
    wide = current().promotion.common([x, value])
    if wide.kind != x.type.kind and (wide.kind in "fc" or name in ("minimum", "maximum")):
        raise unsupported(f"{name}.at cannot put {wide} into {x.type} here")
    if not picks.tensors:
        return write(picks.view, astype(FUNCTIONS[name](picks.view, value), x.type))
    value = astype(value, x.type)
    combine = ADD if name == "subtract" else PRIMITIVES[name]
    _scatter(picks, -value if name == "subtract" else value, combine)


_COMBINED = ("multiply", "minimum", "maximum")


def _can_store(result: Value, target: Value) -> bool:
    promotion = current().promotion
    own = promotion.common([result, target]) if result.weak else result.type
    is_whole = bool(current().dialect) and own.is_integer and target.type.is_integer
    return is_whole or promotion.can_store(own, target.type)


def _refuse_cast(result: Value, target: Value) -> None:
    if not _can_store(result, target):
        raise eager(TypeError, located(f"cannot cast {result.type} to {target.type} in place"))


@traced()
def updated_by(x: Value, result: Value, /) -> Value:
    """What `x += y` gives, where `result` is `x + y`."""
    trace = current()
    if trace.elementwise or not (x.ndim or x.place):  # numbers do not change in place
        if x.weak or result.has_two_types:
            return result
        return Value(_unseen_by_autograd(x.node, result.node), result.weak)
    if trace.promotion.name == "jax" and not x.placed().memory.is_numpys:  # nor do JAX's arrays
        return result
    same = x.ndim == result.ndim and all(
        trace.shapes.is_same(a, b) for a, b in zip(x.node.shape, result.node.shape, strict=True)
    )
    if not trace.is_exact and not (same and _can_store(result, x) and x.placed().is_writable):
        # Eager code raises here. An operator's body goes on, with a new tensor.
        kinds = {item.type.kind.replace("u", "i") for item in (x, result)}
        return result.astype(x.type) if result.type != x.type and len(kinds) == 1 else result
    return overwrite(x, result)


def overwrite(x: Value, result: Value) -> Value:
    """As an operation's `out=` does."""
    _refuse_cast(result, _target(x))
    new = result if result.type is x.type else astype(result, x.type)
    write(x, views.broadcast_to(new, x.node.shape))
    return x


@traced()
def masked_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call with NumPy's `out=`, `where=` or `initial=`."""
    kwargs = dict(kwargs)
    outs, mask = as_tuple(kwargs.pop("out", None)), kwargs.pop("where", True)
    is_ufunc = isinstance(getattr(np, name, None), np.ufunc) or name == "ufunc_outer"
    if mask is not True and name == "copyto":
        return masked_call("unchanged", args[1:], {"out": args[0], "where": mask})
    if (mask is not True and not is_ufunc and name != "unchanged") or "initial" in kwargs:
        args, mask = (name, mask, kwargs.pop("initial", None), *args), True
        name = "reduced_where"
    results = as_tuple(apply(name, *args, **kwargs))
    if mask is not True and any(out is None for out in outs):
        raise ArgumentError(located("`where=` leaves elements as they were, so it needs `out=`"))
    found = []
    for result, out in zip(results, outs * len(results) if outs[0] is None else outs, strict=True):
        if mask is not True:
            _refuse_cast(result, _target(out))
            result = where(mask, astype(result, out.type), out)
        found.append(result if out is None else overwrite(out, result))
    return tuple(found) if len(found) > 1 else found[0]


FUNCTIONS["unchanged"] = lift
