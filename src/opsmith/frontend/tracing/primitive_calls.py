"""Applies a primitive to traced values: promotes its operands, then makes its node."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opsmith.errors import ArgumentError
from opsmith.frontend.tracing import integer_errors
from opsmith.frontend.tracing.conversion import convert, estimate, from_parts, parts
from opsmith.frontend.tracing.functions import FUNCTIONS, traced
from opsmith.frontend.tracing.size_calls import on_sizes
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.trace_state import Wide
from opsmith.frontend.tracing.value import Value, constant, lift
from opsmith.ir.dtypes import BOOL, INT64, UINT64, DType
from opsmith.ir.graph import Node
from opsmith.ir.primitives import PRIMITIVES, STRICT, WHERE, Primitive, Rule

# What a function does for complex operands, which all have one dtype.
ON_COMPLEX: dict[str, Callable[..., Value]] = {}

_LOGIC: dict[str, Callable[..., Value]] = {
    "add": operator.or_,
    "maximum": operator.or_,
    "multiply": operator.and_,
    "minimum": operator.and_,
    "abs": lambda a: a,
    "less": lambda a, b: ~a & b,
    "less_equal": lambda a, b: ~a | b,
}
_COMPARE: dict[str, Callable[[Any, Any], Any]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
}


def operand_type(rule: Rule, values: Sequence[Value]) -> DType:
    promotion = current().promotion
    dtype = promotion.common(values)
    weak = all(value.weak for value in values)
    if dtype.kind in "fc":
        return dtype
    if rule is Rule.QUOTIENT:
        return promotion.quotient(values)
    if rule in (Rule.FLOATING, Rule.PREDICATE):
        return promotion.floating(values)
    if rule is Rule.NUMBER and dtype is BOOL:
        return INT64 if weak else promotion.counts_bools_as
    return dtype


def promoted(rule: Rule, *operands: Any) -> list[Value]:
    """The operands in the dtype that `rule` gives them."""
    values = [lift(operand) for operand in operands]
    dtype = operand_type(rule, values)
    weak = all(value.weak for value in values)
    # `x == 0.1` should hold for the float16 nearest to 0.1.
    exact = rule is Rule.COMPARISON
    return [Value(convert(x, dtype, rounded=exact and x.type is not dtype), weak) for x in values]


def finish(node: Node, weak: bool) -> Value:
    """The value of one step of a body, which strict mode rounds."""
    value = Value(node, weak)
    return Value(convert(value, node.dtype), weak) if node.dtype.is_half else value


def _like(value: Value, *others: Value) -> Value:
    """A result that did not need its operands still has their shape."""
    return Value(current().expand(value.node, *(other.node for other in others)), value.weak)


def refuse(name: str, dtype: DType) -> ArgumentError:
    return ArgumentError(located(f"{name} is not defined for {dtype}"))


def call(primitive: Primitive, *operands: Any) -> Value:
    name, rule, trace = primitive.name, primitive.rule, current()
    if len(operands) != primitive.arity:
        raise ArgumentError(located(f"{name} takes {primitive.arity} operands in an operator"))
    values = [lift(operand) for operand in operands]
    if (symbolic := on_sizes(name, values)) is not None:
        return symbolic
    if name in _COMPARE and (exact := _compare_integers(_COMPARE[name], *values)) is not None:
        return exact
    if name in ("add", "subtract", "negative") and all(value.weak for value in values):
        rule = Rule.NUMBER  # True + True is 2 in Python
    values = promoted(rule, *values)
    dtype, weak = values[0].type, values[0].weak
    if dtype.kind == "c" and name in ON_COMPLEX:
        return ON_COMPLEX[name](*values)
    if dtype.kind not in primitive.kinds:
        raise refuse(name, dtype)
    if dtype is BOOL and name in _LOGIC:
        return _LOGIC[name](*values)
    result = BOOL if rule in (Rule.COMPARISON, Rule.PREDICATE) else dtype
    op = STRICT.get(primitive, primitive) if trace.strict else primitive
    return finish(trace.emit(op, tuple(value.node for value in values), result), weak)


def _compare_integers(compare: Callable[[Any, Any], Any], a: Value, b: Value) -> Value | None:
    """Compares integers that no promoted dtype holds both of. Returns None for all others."""
    if not (a.type.is_integer and b.type.is_integer):
        return None
    sides = ((a, b, compare), (b, a, lambda y, x: compare(x, y)))
    for x, y, ordered in sides:
        if y.weak and (number := y.node.number) is not None:
            low, high = x.type.bounds
            if not low <= number <= high:
                return _like(constant(ordered(0, number), BOOL, x.weak), x)
            if y.type is not x.type:
                result: Value = ordered(x, constant(number, x.type, x.weak))
                return result
    for x, y, ordered in sides:
        if x.type is UINT64 and y.type.kind == "i":
            unsigned = Value(convert(Value(y.node), UINT64), y.weak)
            return where(y < 0, ordered(1, 0), ordered(x, unsigned))
        if y.weak and y.type is INT64 and x.type.size < 8:
            # Every element compares with an outlying number as the nearest bound does.
            bound = FUNCTIONS["clip"](y, *x.type.bounds)
            narrow = Value(convert(Value(bound.node), x.type))
            return where(bound == y, ordered(x, narrow), ordered(bound, y))
    return None


def _where_wide(mask: Value, yes: Value, no: Value) -> Value | None:
    """Only the Python integer that is chosen may overflow."""
    wides = [current().numbers.wide.get(x.node) for x in (yes, no)]
    if not any(wides) or not all(x.weak and x.type is INT64 for x in (yes, no)):
        return None
    node = where(mask, Value(yes.node), Value(no.node)).node
    flags = [Value(x.fraction) if x and x.fraction else constant(False, BOOL) for x in wides]
    fraction = where(mask, *flags).node if any(x and x.fraction for x in wides) else None
    if node not in (yes.node, no.node):
        current().numbers.wide[node] = Wide(
            where(mask, estimate(yes), estimate(no)).node, math.inf, fraction
        )
    return Value(node, weak=True)


@traced()
def where(condition: Any, x1: Any, x2: Any, /) -> Value:
    trace, mask = current(), convert(lift(condition), BOOL)
    if (wide := _where_wide(Value(mask), lift(x1), lift(x2))) is not None:
        return wide
    yes, no = promoted(Rule.COMMON, x1, x2)
    if yes.type.kind == "c":
        return from_parts(*map(partial(where, Value(mask)), parts(yes), parts(no)))
    if yes.node is no.node or mask.number is not None:
        return _like(no if mask.number == 0 else yes, Value(mask), yes, no)
    node = trace.emit(WHERE, (mask, yes.node, no.node), yes.type)
    if yes.weak:
        trace.numbers.choices.add(node)
    return Value(node, yes.weak)


def branch(condition: Value, yes: Any, no: Any) -> Value:
    """A select that stands for Python's `if`, so eager autograd never sees the other side."""
    trace = current()
    chosen = where(condition, yes, no)
    if not trace.elementwise and chosen.node not in (lift(yes).node, lift(no).node):
        selects = chosen.node.args if chosen.type.kind == "c" else [chosen.node]
        trace.eager.branches.update(x for x in selects if x.args[:1] == (condition.node,))
    return chosen


def flat_in(x: Value, result: Value) -> Value:
    """For a result that was not computed from `x`, so that its gradient is zeros and not None."""
    trace = current()
    if not trace.differentiating or x.weak or x.type.kind != "f" or result.type is not x.type:
        return result
    return Value(trace.emit(WHERE, (lift(True).node, result.node, x.node), x.type))


@traced("power")
def pow_(x1: Any, x2: Any, /) -> Value:
    base, exponent = promoted(Rule.NUMBER, x1, x2)
    fixed = exponent.node.number
    # An array to the power of the number 0.5 is its square root, which differs at -inf and -0.0.
    if base.type.kind == "f" and lift(x2).weak and lift(x2).type.kind == "f" and not base.weak:
        is_torch = current().promotion.name == "torch"
        if fixed == 0.5 and (is_torch or not current().elementwise):
            return FUNCTIONS["sqrt"](base)  # type: ignore[no-any-return]
        if is_torch and fixed in (None, -0.5):
            is_root, power = abs(exponent) == 0.5, call(PRIMITIVES["pow"], base, exponent)
            power = where(is_root & (base == 0), FUNCTIONS["copysign"](power, base), power)
            return where(is_root & (base == -math.inf), math.nan, power)
    if base.type.is_integer:
        if fixed is not None and fixed >= 0 and (lift(x2).node.number or 0) >= 0:
            return _repeated_product(base, fixed)
        base, exponent = integer_errors.raised(base, exponent, lift(x2))
    elif base.type.kind == "f" and not (base.type.is_half and current().strict and fixed != 2):
        # Each of these is within the error of pow itself, for every input.
        if fixed == 0:
            return flat_in(base, _repeated_product(base, 0))
        if fixed in (0, 1, 2, 3, 4):
            return _repeated_product(base, int(fixed))
        if fixed in (-1, -2):
            return _repeated_product(1 / base, -int(fixed))
        if fixed == 0.5:
            return where(base == -float("inf"), -base, FUNCTIONS["sqrt"](base) + 0.0)
        if base.node.number == 2:
            return call(PRIMITIVES["exp2"], exponent)
    elif base.type.kind == "c" and (fixed := lift(x2).node.number) in range(-100, 101):
        product = _repeated_product(base, abs(int(fixed)))
        return product if fixed >= 0 else 1 / product
    return call(PRIMITIVES["pow"], base, exponent)


def _repeated_product(base: Value, count: int) -> Value:
    if count < 2:
        return base if count else _like(Value(convert(lift(1), base.type), base.weak), base)
    root = _repeated_product(base, count // 2)
    return root * root * base if count % 2 else root * root


def _division(name: str, *operands: Any) -> Value:
    result = call(PRIMITIVES[name], *operands)
    if not result.type.is_integer or result.weak:
        return result
    dividend, divisor = promoted(Rule.NUMBER, *operands)
    return integer_errors.divided(name, dividend, divisor, result)


# For our own index arithmetic: a zero divisor gives 0, whoever the caller is.
unchecked_quotient = partial(call, PRIMITIVES["floor_divide"])
unchecked_remainder = partial(call, PRIMITIVES["remainder"])

FUNCTIONS.update({name: partial(_division, name) for name in ("floor_divide", "remainder", "fmod")})
_NUMPY_NAMES = {
    "absolute": "abs",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "expit": "sigmoid",
    "gammaln": "lgamma",
    "arctan2": "atan2",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
for _row in PRIMITIVES.values():
    if _row.rule is not Rule.INTERNAL:
        FUNCTIONS.setdefault(_row.name, partial(call, _row))
FUNCTIONS.update({alias: FUNCTIONS[name] for alias, name in _NUMPY_NAMES.items()})
