"""Changes of dtype: the implicit ones of promotion, and explicit casts."""

import math
from typing import Any

import numpy as np

from opsmith.errors import InvalidValueError, RangeError, WidthError
from opsmith.frontend.tracing.callers import SharedDType
from opsmith.frontend.tracing.functions import traced
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, constant, lift
from opsmith.ir.casting import cast
from opsmith.ir.dtypes import BOOL, FLOAT64, DType, as_dtype, find
from opsmith.ir.graph import Node, ordered
from opsmith.ir.leaves import Captured, Const, Input
from opsmith.ir.primitives import CAST, COMPLEX, CONVERT, IMAG, REAL, WHERE


def parts(z: Value) -> tuple[Value, Value]:
    """The real and imaginary parts."""
    trace = current()
    if z.type.kind != "c":
        real, imag = z.node, constant(z.type.compute.numpy.type(0).item(), z.type).node
    elif z.node.op is COMPLEX:
        real, imag = z.node.args
    else:
        real, imag = (trace.emit(op, (z.node,), z.type.real) for op in (REAL, IMAG))
    return Value(trace.expand(real, z.node), z.weak), Value(trace.expand(imag, z.node), z.weak)


def from_parts(real: Value, imag: Value) -> Value:
    node = current().emit(COMPLEX, (real.node, imag.node), find("c", 2 * real.type.size))
    return Value(node, real.weak and imag.weak)


def estimate(integer: Value) -> Value:
    """A Python integer as a float64, roughly if it is wide."""
    wide = current().numbers.wide.get(integer.node)
    return Value(convert(Value(wide.estimate if wide else integer.node), FLOAT64))


def has_wrapped(integer: Value) -> Value:
    if integer.node not in current().numbers.wide:
        return constant(False, BOOL)
    return abs(estimate(integer) - Value(convert(Value(integer.node), FLOAT64))) > 2.0**62


def refuse_fraction(integer: Value) -> None:
    if (wide := current().numbers.wide.get(integer.node)) and wide.fraction:
        message = "a negative power of an integer is a float, which this cannot take; write 2.0**n"
        current().check(wide.fraction, InvalidValueError, located(message))


def refuse_wide(integer: Value) -> None:
    refuse_fraction(integer)
    message = located("a Python integer is over 64 bits")
    current().check(has_wrapped(integer).node, WidthError, message)


def _convert_wide(integer: Value, dtype: DType, rounded: bool) -> Node:
    trace, wide = current(), current().numbers.wide[integer.node]
    if wide.is_exact:
        return convert(Value(wide.estimate) + 0.0, dtype, rounded=rounded)
    rough, unfit = estimate(integer), has_wrapped(integer)
    trace.check((abs(rough) == math.inf).node, RangeError, located("a Python integer is too large"))
    unfit = unfit | Value(wide.fraction) if wide.fraction else unfit
    operands = unfit.node, rough.node, convert(Value(integer.node), FLOAT64)
    return convert(Value(trace.emit(WHERE, operands, FLOAT64)), dtype, rounded=rounded)


def _wraps() -> bool:
    """Whether a Python integer wraps into a narrower dtype, as in a dialect it always does."""
    return current().promotion.wraps_numbers or current().dialect is not None


def convert(value: Value, dtype: DType, *, rounded: bool = False) -> Node:
    """`value` as `dtype`. A half type stays in float32 unless `rounded`."""
    trace, node = current(), value.node
    rounded = (rounded or trace.strict) and dtype.is_half
    if isinstance(node.op, Const):
        return _convert_constant(value, dtype, rounded)
    if value.weak and node in trace.numbers.wide and dtype.kind != "c":
        if dtype.kind == "f":
            return _convert_wide(value, dtype, rounded)
        if not trace.numbers.wide[node].is_exact:  # which saturates, as any cast of a float does
            refuse_wide(value)
    if node.dtype is dtype and (not rounded or node.op is CAST or isinstance(node.op, Input)):
        return node
    widens = node.dtype.kind == "f" == dtype.kind and dtype.size > max(node.dtype.size, 4)
    if isinstance(node.op, Captured) and widens:  # now, so that it can be packed
        wider = trace.constant(node.op.constant.array.astype(dtype.numpy))
        return trace.emit(Captured(wider), (), dtype)
    if dtype.kind == "c":
        real, imag = (Value(convert(part, dtype.real)) for part in parts(value))
        return from_parts(real, imag).node
    if node.dtype.kind == "c":
        real, imag = parts(value)
        return convert((real != 0) | (imag != 0) if dtype is BOOL else real, dtype, rounded=rounded)
    if dtype is BOOL:
        return (value != 0).node
    if node.dtype is BOOL:
        one, zero = (convert(lift(number), dtype) for number in (1, 0))
        return trace.emit(WHERE, (node, one, zero), dtype)
    if value.weak and node in trace.numbers.choices and not _needs_check(node, dtype):
        return _convert_choice(node, dtype, rounded)
    checked = value.weak and not _wraps()
    if checked and node.dtype.is_integer and dtype.is_integer:
        low, high = max(dtype.bounds[0], node.dtype.bounds[0]), dtype.bounds[1]
        outside = (value < low) | (value > min(high, node.dtype.bounds[1]))
        trace.check(outside.node, RangeError, f"a Python integer is out of bounds for {dtype}")
    return trace.emit(CAST if rounded else CONVERT, (node,), dtype)


def _convert_constant(value: Value, dtype: DType, rounded: bool) -> Node:
    number = value.node.number
    if dtype.kind == "c":
        real = Value(_convert_constant(value, dtype.real, False))
        return from_parts(real, constant(0.0, dtype.real)).node
    if value.weak and isinstance(number, int) and dtype is not BOOL:
        low, high = dtype.bounds if dtype.is_integer else (-(2**1023), 2**1023)
        if dtype.is_integer and _wraps():
            number = (number - low) % (high - low + 1) + low
        if not low <= number <= high:
            raise RangeError(located(f"Python integer {number} is out of bounds for {dtype}"))
        number = int(number) if dtype.is_integer else float(number)
    with np.errstate(all="ignore"):
        result = cast(np.asarray(number), dtype if rounded else dtype.compute)
    return constant(result.item(), dtype).node


def _needs_check(choice: Node, dtype: DType) -> bool:
    """Only the number that is chosen has to fit."""
    choices = current().numbers.choices
    leaves = (x for x in ordered([choice], choices.__contains__) if x not in choices)
    return dtype.is_integer and any(
        x.dtype.is_integer
        and not (x.number is not None and dtype.bounds[0] <= x.number <= dtype.bounds[1])
        for x in leaves
    )


def _convert_choice(root: Node, dtype: DType, rounded: bool) -> Node:
    """Converts the numbers that are chosen from, so that the kernel holds no 64-bit lanes."""
    trace = current()
    new: dict[Node, Node] = {}

    def converted(node: Node) -> Node:
        return new.get(node) or convert(Value(node, weak=True), dtype, rounded=rounded)

    for node in ordered([root], lambda node: node in trace.numbers.choices):
        if node in trace.numbers.choices:
            condition, yes, no = node.args
            new[node] = trace.emit(WHERE, (condition, converted(yes), converted(no)), dtype)
    return new[root]


@traced()
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Value:
    return Value(convert(lift(x), as_dtype(dtype), rounded=True))


@traced()
def result_type(*operands: Any) -> np.dtype[Any]:
    values = [
        Value(Node.of(Input(0, (1,)), (), as_dtype(x))) if _is_dtype(x) else lift(x)
        for x in operands
    ]
    return current().promotion.common(values).numpy


def _is_dtype(thing: Any) -> bool:
    return isinstance(thing, str | type | np.dtype | SharedDType)
