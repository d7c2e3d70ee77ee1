"""Python's operators on Python's numbers, whose integers never wrap.

A kernel computes an integer in 64 bits. If it may need more, a float64 estimate goes beside it: a
wrapped integer is off by a multiple of 2**64, which the estimate shows. As a float, the number then
takes the estimate. As an integer, it raises OverflowError. `conversion.py` does both.
"""

import math
from typing import Any

from opsmith.errors import InvalidValueError
from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.tracing.conversion import (
    convert,
    estimate,
    has_wrapped,
    refuse_fraction,
    refuse_wide,
)
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.size_calls import insist, on_sizes
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.trace_state import Wide
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import FLOAT64, INT64, UINT64
from opsmith.ir.leaves import SizeValue
from opsmith.ir.primitives import CONVERT, Elementwise

_SIZE_BITS = 48  # no memory holds more elements
_GROWING = ("add", "subtract", "multiply", "negative", "bitwise_left_shift", "pow")
_EXACT = ("floor_divide", "remainder", "divmod", "bitwise_right_shift")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert")


def bits_of(x: Value) -> float:
    """The most that its magnitude needs."""
    node = x.node
    if node in current().numbers.wide:
        return current().numbers.wide[node].bits
    if node.number is not None:
        return int(node.number).bit_length()
    if isinstance(node.op, SizeValue):
        most = max(map(abs, sizes.bounds(node.op.dim)))
        return (
            int(most).bit_length()
            if most < math.inf
            else current().numbers.bits.get(node, _SIZE_BITS)
        )
    if node in current().numbers.choices and node not in current().numbers.bits:
        current().numbers.bits[node] = max(bits_of(Value(x)) for x in node.args[1:])
    source = node.args[0].dtype if node.op is CONVERT else node.dtype
    return current().numbers.bits.get(node, 1 if source.kind == "b" else 8 * source.size)


def _result_bits(name: str, values: list[Value]) -> float:
    first, last, count = bits_of(values[0]), bits_of(values[-1]), values[-1].node.number
    if name in ("pow", "bitwise_left_shift"):
        return math.inf if count is None else first * count if name == "pow" else first + count
    return first + last if name == "multiply" else max(first, last) + (name in _GROWING)


def _wrapping(name: str, values: list[Value]) -> Value:
    """The low 64 bits of the result."""
    if (symbolic := on_sizes(name, values)) is not None:
        return symbolic
    dtype = UINT64 if any(x.type is UINT64 for x in values) else INT64
    operands = [Value(convert(Value(x.node), dtype)) for x in values]
    if name == "pow":
        operands[1] = fn.maximum(operands[1], 0)
    return Value(FUNCTIONS[name](*operands).node, weak=True)


def _estimated(name: str, values: list[Value], result: Value) -> Value:
    if name in _BITWISE:  # the high bits are lost
        lost = has_wrapped(values[0]) | has_wrapped(values[-1])
        return fn.where(lost, math.inf, Value(convert(Value(result.node), FLOAT64)))
    a, b = estimate(values[0]), estimate(values[-1])
    if name == "bitwise_left_shift":
        return a * fn.exp2(b)
    found: Value = FUNCTIONS[name](*[a, b][: len(values)])
    if name in ("add", "subtract") and min(map(bits_of, values)) > 100:
        found = fn.where((abs(a) > 2.0**100) & (abs(found) < abs(a) / 1024), math.inf, found)
    return found


def _is_mask(name: str, x: Value) -> bool:
    """Whether only low bits of the other operand count."""
    number = x.node.number
    if number is None or not 0 < number < 2**64:
        return False
    return name == "bitwise_and" or (name == "remainder" and number & (number - 1) == 0)


def _narrowed(name: str, values: list[Value], result: Any) -> Any:
    """Notes the bits of a result that is no larger than its operands."""
    if isinstance(result, Value) and result.type is INT64 and result.node.args:
        first, last = bits_of(values[0]), bits_of(values[-1])
        masks = [bits_of(x) for x in values if name == "bitwise_and" and _is_mask(name, x)]
        shifted = max(first - max(values[-1].node.number or 0, 0), 1)
        own = {"remainder": last, "floor_divide": first, "bitwise_right_shift": shifted}
        if (bits := min(masks, default=own.get(name, max(first, last) + 1))) < 64:
            current().numbers.bits.setdefault(result.node, bits)
    return result


def _product_modulo(x: Value, modulus: Value) -> Value | None:
    """`(a * b + c) % modulus`, or with a difference, computed in 128 bits. Else None."""
    trace, node = current(), x.node
    if not (trace.records_statements and trace.staged().lessons and node in trace.numbers.wide):
        return None
    terms = node.args if node.op.name in ("add", "subtract") else (node, lift(0).node)
    product, addend = terms if terms[0].op.name == "multiply" else terms[::-1]
    parts = [Value(own, weak=True) for own in (*product.args, addend, modulus.node)]
    if product.op.name != "multiply" or any(own.type is not INT64 for own in parts):
        return None
    if product not in trace.numbers.wide:  # it is small, or NumPy's, which wraps
        return None
    if node.op.name == "subtract":
        negated = 2 if product is terms[0] else 0
        parts[negated] = _on_integers("subtract", [lift(0), parts[negated]])
    for own in parts:
        refuse_wide(own)
    (found,) = trace.staged().call("foreign.h", "product_modulo", parts, [INT64])
    return Value(found.node, weak=True)


def _on_integers(name: str, values: list[Value]) -> Any:
    trace, first, last = current(), values[0], values[-1]
    if name == "pow" and (count := last.node.number) is not None and 0 < count <= 8:
        return first if count == 1 else _on_integers("multiply", [first, _power(first, count - 1)])
    if name == "bitwise_left_shift":
        insist(last >= 0, located("negative shift count"), InvalidValueError)
    if name in ("pow", "bitwise_left_shift"):
        refuse_wide(last)
    masks = _is_mask(name, last) or (name == "bitwise_and" and _is_mask(name, first))
    if name == "remainder" and not masks and (found := _product_modulo(first, last)) is not None:
        return _narrowed(name, values, found)
    if name not in _GROWING and not (
        (masks or name in _BITWISE) and max(map(bits_of, values)) > 64
    ):
        for x in values if name in _EXACT else ():
            refuse_wide(x)
        return _narrowed(name, values, FUNCTIONS[name](*values))
    fractions = [wide.fraction for x in values if (wide := trace.numbers.wide.get(x.node))]
    if name not in _GROWING[:4]:
        fractions = []
        for x in values:
            refuse_fraction(x)
    if name == "pow" and last.node.number is None:
        fractions.append((last < 0).node)
    result, bits = _wrapping(name, values), _result_bits(name, values)
    if masks or result.node.number is not None:
        return _narrowed(name, values, result)
    if bits < 64 and result.type is INT64:
        trace.numbers.bits[result.node] = bits
    elif all(result.node is not x.node for x in values):
        if isinstance(result.node.op, Elementwise):  # NumPy's integers may share it, and do wrap
            result = Value(trace.twin(result.node), weak=True)
        flags = [Value(node) for node in fractions if node]
        fraction = (flags[0] | flags[-1]).node if flags else None
        trace.numbers.wide[result.node] = Wide(
            _estimated(name, values, result).node, max(bits, 65), fraction
        )
    return result


def _power(base: Value, count: int) -> Any:
    return _on_integers("pow", [base, lift(count)])


def _is_not_zero(x: Value) -> Any:
    return x != (0.0 if x.node in current().numbers.wide else 0)


def raises_as_python() -> bool:
    """Whether arithmetic raises Python's errors. Elsewhere a kernel gives NaN or an infinity."""
    trace = current()
    return not trace.dialect and bool(
        trace.handlers() or (trace.is_exact and not trace.elementwise)
    )


@traced()
def python_operator(name: str, /, *values: Value) -> Any:
    first, last = values[0], values[-1]
    if name in ("divide", "floor_divide", "remainder", "divmod") and not last.node.number:
        insist(_is_not_zero(last), located("division by zero"), ZeroDivisionError)
    if name == "pow" and "c" not in (first.type.kind, last.type.kind):
        count = last.node.number
        if not first.node.number and (count is None or count < 0):
            valid = _is_not_zero(first) if count else _is_not_zero(first) | (last >= 0.0)
            insist(valid, located("0 cannot be raised to a negative power"), ZeroDivisionError)
        if last.type.kind == "f" and (count is None or count % 1) and (first.node.number or -1) < 0:
            negative = first < (0.0 if first.node in current().numbers.wide else 0)
            if count is None and negative.node.number is not False:
                negative &= fn.floor(last) < last
            message = "a negative number to a fractional power is complex; write complex(x) ** y"
            if negative.node.number is not False:
                insist(~negative, located(message), InvalidValueError)
        if count is not None and count < 0 and first.type.kind != "f":
            return fn.pow(Value(convert(first, FLOAT64), weak=True), last)
    if any(x.type.kind in "fc" for x in values) or name == "divide":
        result = FUNCTIONS[name](*values)
        if name == "pow" and result.type.kind == "f" and raises_as_python():
            overflows = fn.isinf(result) & fn.isfinite(first) & fn.isfinite(last)
            current().check(overflows.node, OverflowError, located("a float's power is too large"))
        return result
    if all(x.type.kind == "b" for x in values) and name in _BITWISE[:3]:
        return FUNCTIONS[name](*values)
    whole = [Value(convert(x, INT64), True) if x.type.kind == "b" else x for x in values]
    return _on_integers(name, whole)
