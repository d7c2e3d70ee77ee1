"""The steps of tracing that elementwise operators and compiled functions share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from opsmith.errors import TraceError
from opsmith.frontend.autodiff.markers import overridden
from opsmith.frontend.capture import callables
from opsmith.frontend.capture.state import current
from opsmith.frontend.frames import is_ours
from opsmith.frontend.registry import TRACERS
from opsmith.frontend.tracing.body import adopted, place_of, prepare, run_body
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.promotion import TORCH
from opsmith.frontend.tracing.trace import Trace
from opsmith.frontend.tracing.value import Value, as_tuple, constant, tuple_like
from opsmith.ir.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, UINT64
from opsmith.ir.graph import Node, ordered
from opsmith.ir.leaves import Input
from opsmith.ir.primitives import Elementwise
from opsmith.ir.sizes import Shape
from opsmith.operators.definition import MAX_ARGUMENTS, MAX_OPERANDS, Definition
from opsmith.operators.engine.arguments import Argument, Static


def _as_number(node: Node) -> Value:
    """A keyword that is a tensor on a GPU comes in its own dtype, which may not be Python's."""
    own = {"f": FLOAT64, "c": COMPLEX128}.get(node.dtype.kind, INT64)
    return Value(node if node.dtype is UINT64 else convert(Value(node), own), weak=True)


def trace_inputs(
    definition: Definition, arguments: Sequence[Argument], shapes: Sequence[Shape] = ()
) -> tuple[tuple[Node, ...], list[Any], dict[str, Any]]:
    """The input nodes, and the tensors and keywords that the body gets."""
    inputs: list[Node] = []
    values: list[Any] = []
    for argument in arguments:
        if isinstance(argument, Static):
            values.append(argument.value)
        else:
            shape = shapes[len(inputs)] if shapes else ()
            inputs.append(current().emit(Input(len(inputs), shape), (), argument.dtype))
            values.append(_as_number(inputs[-1]) if argument.weak else Value(inputs[-1]))
            if isinstance(argument.seen_as, bool):
                values[-1] = constant(argument.seen_as, BOOL, weak=True)
            elif argument.seen_as:
                values[-1].is_boxed = True
            if not shapes and not argument.scalar:
                current().eager.arrays.add(inputs[-1])
    count = len(definition.tensors)
    current().reads.room -= len(arguments) - len(definition.captured or ())
    return (
        tuple(inputs),
        values[:count],
        dict(zip(definition.keywords, values[count:], strict=True)),
    )


def _as_passed(tensor: Value | None) -> Any:
    """A body gets Python's own True and False, which it may test with `is`."""
    if tensor is None or not tensor.weak or tensor.type is not BOOL or tensor.node.number is None:
        return tensor
    return bool(tensor.node.number)


def _in_framework(definition: Definition, /, *tensors: Any, **keywords: Any) -> Any:
    return TRACERS[str(definition.framework)](definition.function, tensors, adopted(keywords))


def _with_gradient(
    definition: Definition,
    result: Any,
    tensors: list[Any],
    keywords: dict[str, Any],
    elementwise: bool,
) -> Any:
    several, function = isinstance(result, tuple), definition.gradient.function

    def rule(*grads: Value) -> list[Any]:
        def run(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            found = callables.outermost(function, *args, **adopted(kwargs))
            found = found if isinstance(found, tuple | list) else (found,)
            if len(found) != len(tensors):
                raise TraceError(
                    f"{definition.name}: its vjp must return {len(tensors)} gradient(s)"
                )
            return tuple(0 if item is None else item for item in found)

        with current().following(definition.promotion):
            found: Any = run_body(run, [*grads, *tensors], keywords, False, elementwise)
        return [g for g, tensor in zip(found, tensors, strict=True) if tensor is not None]

    given = [tensor for tensor in tensors if tensor is not None]
    trace, arguments = current(), {tensor.node for tensor in given}
    inside = ordered([x.node for x in as_tuple(result)], lambda x: x not in arguments)
    if trace.ambient.grad_enabled and any(
        trace.eager.tracked.get(x) for x in set(inside) - arguments
    ):
        problem = "its vjp gives no gradient to a tensor that it captures; pass that in"
        raise TraceError(f"{place_of(definition.function)}{definition.name}: {problem}")
    marked = overridden(result if several else [result], given, rule, elementwise)
    return tuple_like(result)(marked) if several else marked[0]


def _note_packing(definition: Definition, result: Any) -> None:
    """Compiled code gives a lone result bare, and several in a plain tuple."""
    captures, count = current().captures, len(as_tuple(result))
    make = tuple_like(result) if isinstance(result, tuple) else None
    if captures.packings.setdefault(count, make) != make:
        raise TraceError(
            f"{place_of(definition.function)}{definition.name} has returned its {count} result(s) "
            "in another kind of tuple, or in none. Keep to one, or use @ops.jit"
        )
    if make and (count == 1 or make is not tuple):
        captures.makers[count] = make


def inline(
    definition: Definition, tensors: list[Any], keywords: dict[str, Any], elementwise: bool = False
) -> Value | tuple[Value, ...]:
    """Adds one call to the current trace."""
    every, own = tensors, len(tensors) - len(definition.captured or ())
    tensors, names = tensors[:own], definition.tensors[:own]
    if definition.captured is not None:
        prepare(current()).reads.take_operands(every[own:])
    named = [pair for pair in zip(names, tensors, strict=True) if pair[1] is not None]
    for name, tensor in [pair for pair in named if not pair[1].weak] or named:
        definition.check_dtype(name, tensor.type)
    function = definition.function
    if definition.framework:
        function = partial(_in_framework, definition)
    if ambient := definition.promotion and definition.promotion.ambient:
        given = (pair for pair in enumerate(every) if pair[1] is not None)
        current().eager.tracked |= {tensor.node: k in ambient.tracked for k, tensor in given}
    with current().following(definition.promotion):
        is_own = is_ours(definition.function) or definition.promotion is TORCH
        watched = [None if is_own or x in definition.mutates else x for x in names]
        args = tensors if is_ours(definition.function) else list(map(_as_passed, tensors))
        result = run_body(function, args, keywords, definition.strict, elementwise, watched)
    if definition.is_users and not (current().python.root or definition.mutates):
        _note_packing(definition, result)
    if definition.gradient.function:
        result = _with_gradient(definition, result, tensors, keywords, elementwise)
    count = len(result) if isinstance(result, tuple) else 1
    if count < len(definition.mutates):
        raise TraceError(
            f"{definition.name}: the body must return a new value for each of "
            f"{', '.join(definition.mutates)}, in that order"
        )
    most = MAX_OPERANDS if elementwise or current().elementwise else MAX_ARGUMENTS
    if len(every) + len(keywords) + count > most:
        raise TraceError(f"{definition.name}: more than {most} arguments and results")
    return result


def followed_inputs(trace: Trace, outputs: Sequence[Node]) -> set[Node]:
    """Those whose order in memory eager results take: only elementwise steps lead from them."""
    found = ordered(
        outputs, lambda x: isinstance(x.op, Elementwise) and x not in trace.eager.orders
    )
    return {node for node in found if isinstance(node.op, Input)} - trace.eager.orders.keys()
