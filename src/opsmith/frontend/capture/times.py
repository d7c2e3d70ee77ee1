"""The arithmetic of `datetime64` and `timedelta64`, on their ticks, by NumPy's rules."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from opsmith.frontend import frames
from opsmith.frontend.capture.encoded import NAT, Times, tick, ticks_of
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.placing import handed_over
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value, apply, lift

_COMPARISONS = (np.less, np.less_equal, np.equal, np.not_equal, np.greater, np.greater_equal)
_OPERATORS = "lt le eq ne gt ge add sub mul truediv floordiv mod neg abs".split()
_ARITHMETIC = np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder
UFUNCS = dict(zip(_OPERATORS, (*_COMPARISONS, *_ARITHMETIC, np.negative, np.abs), strict=True))
_KNOWN = {*UFUNCS.values(), np.minimum, np.maximum, np.isnat}


def is_time(thing: Any) -> bool:
    return isinstance(thing, Times | np.datetime64 | np.timedelta64)


def are_traced(operands: Sequence[Any]) -> bool:
    """Whether an operation on them is one on times, which a procedure must compute."""
    is_later = any(isinstance(x, Times | Value) for x in operands)
    return is_later and any(map(is_time, operands)) and current().records_statements


def _example(thing: Any) -> Any:
    dtype = thing.dtype if is_time(thing) else lift(thing).type.numpy
    return np.ones(0, np.int64).view(dtype) if is_time(thing) else np.ones(0, dtype)


def _in_unit(thing: Any, unit: tuple[str, int]) -> Any:
    kind = thing.dtype.kind if is_time(thing) else "m"
    return ticks_of(thing, np.dtype(f"{kind}8" + f"[{unit[1]}{unit[0]}]" * (unit[0] != "generic")))


def _result(ticks: Value, dtype: np.dtype[Any]) -> Any:
    ticks = handed_over(ticks) if ticks.ndim else ticks
    return (
        Times(ticks, dtype, np.ndarray if ticks.ndim else np.generic)
        if dtype.kind in "mM"
        else ticks
    )


def _ticks(ufunc: np.ufunc, dtype: np.dtype[Any], ticks: Sequence[Any], is_nat: Any) -> Any:
    if ufunc is np.isnat:
        return is_nat
    if ufunc in _COMPARISONS:
        return apply("where", is_nat, ufunc is np.not_equal, apply(ufunc.__name__, *ticks))
    if ufunc in (np.floor_divide, np.remainder):
        is_nat = is_nat | apply("equal", ticks[1], 0)
        ticks = ticks[0], apply("where", is_nat, 1, ticks[1])
    missing = {"f": np.nan, "i": 0}.get(dtype.kind, NAT)
    return apply("where", is_nat, missing, apply(ufunc.__name__, *ticks))


def _scaled(ufunc: np.ufunc, ticks: Value, factor: Value) -> Any:
    """Either division by a number rounds toward zero."""
    is_nat, is_product = ticks == NAT, ufunc is np.multiply
    if factor.type.kind == "f":
        x, by = (apply("astype", own, np.float64) for own in (ticks, factor))
        exact = apply("multiply" if is_product else "divide", x, by)
        is_nat = is_nat | ~(abs(exact) < 2.0**63)
        found = apply("astype", apply("where", is_nat, 0.0, exact), np.int64)
    elif is_product:
        found = ticks * apply("astype", factor, np.int64)
    else:
        is_nat = is_nat | (factor == 0)
        by = apply("astype", apply("where", is_nat, 1, factor), np.int64)
        found = abs(ticks) // abs(by) * apply("sign", ticks) * apply("sign", by)
    return apply("where", is_nat, NAT, found)


def computed(ufunc: Any, operands: Sequence[Any]) -> Any:
    """None if there is no rule for it."""
    is_plain = all(is_time(x) or isinstance(x, Value | int | float | np.number) for x in operands)
    if ufunc not in _KNOWN or len(operands) != ufunc.nin or not is_plain:
        return None
    examples = list(map(_example, operands))
    try:
        dtype = frames.on_behalf(ufunc, *examples).dtype
    except TypeError:
        return None  # `==` still has an answer, and Python raises the others' errors
    if ufunc in (np.multiply, np.divide, np.floor_divide) and dtype.kind == "m":
        duration, factor = operands if is_time(operands[0]) else operands[::-1]
        with current().setting(dialect=None):
            return _result(_scaled(ufunc, lift(ticks_of(duration, dtype)), lift(factor)), dtype)
    durations = (tick(x.dtype) for x in operands if is_time(x))
    try:
        unit = np.datetime_data(
            dtype if dtype.kind in "mM" else reduce(operator.add, durations).dtype
        )
    except TypeError:  # months beside days
        return None
    with current().setting(dialect=None):
        ticks = [_in_unit(x, unit) for x in operands]
        if any(x is None for x in ticks):
            return None
        missing = (apply("equal", lift(x), NAT) for x in ticks)
        return _result(_ticks(ufunc, dtype, ticks, reduce(operator.or_, missing)), dtype)


def extreme(function: Any, things: Sequence[Any]) -> Any:
    """Python's `min` or `max`, in the finest unit. It keeps the first unless a later is better."""

    def better(best: Any, other: Any) -> Any:
        wins = computed(np.less if function is min else np.greater, (other, best))
        return _result(apply("where", wins, *(ticks_of(x, dtype) for x in (other, best))), dtype)

    dtype = np.result_type(*(x.dtype for x in things))
    if any(ticks_of(x, dtype) is None for x in things):
        raise refusal(f"months and years must first be cast to {dtype}")
    return reduce(better, things)
