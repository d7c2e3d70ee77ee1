"""The dtypes that Numba gives arithmetic, and what it does with a zero divisor."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from opsmith.frontend.array.elementwise import fn
from opsmith.frontend.capture.reads import is_number
from opsmith.frontend.tracing.conversion import astype, convert
from opsmith.frontend.tracing.dialect import Dialect
from opsmith.frontend.tracing.promotion import NUMPY
from opsmith.frontend.tracing.size_calls import on_sizes
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, apply, in_dialect, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT64, UINT64, DType
from opsmith.ir.leaves import SizeValue
from opsmith.numba import draws, missing, overlaps

_COMPARISONS = frozenset("less less_equal greater greater_equal equal not_equal".split())
_DIVISIONS = frozenset("divide floor_divide remainder divmod".split())
_LOGIC = frozenset("bitwise_and bitwise_or bitwise_xor bitwise_invert".split())
_SHIFTS = frozenset(("bitwise_left_shift", "bitwise_right_shift"))
_OPERATORS = _COMPARISONS | _DIVISIONS | _LOGIC | _SHIFTS
_OPERATORS |= frozenset("add subtract multiply pow negative positive".split())
_SYNONYMS = {
    **{"power": "pow", "true_divide": "divide", "mod": "remainder", "invert": "bitwise_invert"},
    **{"left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift"},
}
# These compute in float64, whatever they are given.
_IN_FLOAT64 = frozenset("var std median nanmean nanvar nanstd nanmedian linspace".split())


def _cast(x: Value, dtype: DType) -> Value:
    return x if x.type is dtype and not x.weak else Value(convert(Value(x.node), dtype))


def _unified(values: Sequence[Value]) -> DType:
    return reduce(NUMPY.pair, (x.type for x in values))


def _scalar_type(name: str, values: Sequence[Value]) -> DType:
    """Integers are widened to 64 bits, and are unsigned only if all are."""
    kinds = {x.type.kind for x in (values[:1] if name in _SHIFTS else values)}
    if name == "pow" and values[0].type.kind == "f" and values[1].type.kind in "biu":
        return values[0].type
    if kinds & {"f", "c"}:
        return _unified(values)
    if kinds == {"b"} and name in _LOGIC:
        return BOOL
    return FLOAT64 if name == "divide" else UINT64 if kinds == {"u"} else INT64


def _ufunc_type(name: str, values: Sequence[Value]) -> DType:
    """As NumPy's, but that any integer gives way to any float, and there is no float16."""
    dtype = _unified([x for x in values if x.type.kind in "fc"] or values)
    if dtype.kind in "fc":
        return dtype
    if name == "divide" or _takes_only_floats(name):
        return FLOAT32 if dtype.size < 4 else FLOAT64
    return INT8 if dtype is BOOL and name in (*_DIVISIONS, *_SHIFTS, "pow") else dtype


def _takes_only_floats(name: str) -> bool:
    ufunc = getattr(np, name, None)
    return isinstance(ufunc, np.ufunc) and not any(x[0] == "l" for x in ufunc.types)


def _on_sizes(name: str, values: Sequence[Value]) -> Value | None:
    """As a size, if it cannot wrap. A comparison stays one, so that both of its sides are typed."""
    if name in _COMPARISONS or (name in _DIVISIONS and (values[-1].node.number or 0) <= 0):
        return None
    found = on_sizes(name, values)
    if found is None or not isinstance(op := found.node.op, SizeValue):
        return found
    return found if max(map(abs, sizes.bounds(op.dim))) < 2**63 else None


def _integer_power(base: Value, exponent: Value) -> Any:
    """Only 1 and -1 have negative powers that are not 0."""
    if base.type.kind == "u" or (exponent.node.number or -1) >= 0 or exponent.node.number == 0:
        return fn.pow(base, exponent)
    is_negative = exponent < 0
    power = fn.pow(base, fn.where(is_negative, exponent & 1, exponent))
    return fn.where(is_negative & (abs(base) != 1), 0, power)


def _by_squaring(base: Value, exponent: int) -> Any:
    """Numba's power of a float to a constant integer, with its roundings."""
    factors = []
    for bit in reversed(f"{abs(exponent):b}"):
        factors += [base] * (bit == "1")
        base = apply("multiply", base, base)
    power = reduce(lambda a, b: apply("multiply", a, b), factors)
    return power if exponent > 0 else apply("divide", _cast(lift(1), power.type), power)


def _by_scalar_rules(name: str, values: Sequence[Value]) -> Any:
    if name in _COMPARISONS:
        return apply(name, *map(in_dialect, values))
    dtype = _scalar_type(name, values)
    if name in ("negative", "bitwise_invert") and values[0].type.is_integer:
        return _cast(apply(name, in_dialect(values[0])), dtype)  # which is widened only afterwards
    exponent = values[-1].node.number if values[-1].type.is_integer else None
    if (
        name == "pow"
        and dtype.kind == "f"
        and 0 < abs(exponent or 0) <= 2**16
        and not values[0].ndim
    ):
        return _by_squaring(_cast(values[0], dtype), int(exponent or 0))
    values = [_cast(x, dtype) for x in values]
    return _integer_power(*values) if name == "pow" and dtype.is_integer else apply(name, *values)


def _for_ufunc(name: str, operands: Sequence[Any]) -> list[Value]:
    values = [in_dialect(lift(x)) for x in operands]
    if name in _COMPARISONS or name.startswith("logical") or name == "ldexp":
        return values
    dtype = _ufunc_type(name, values)
    return [_cast(x, dtype) for x in values]


def _refuse_some_nans(x: Value) -> None:
    """Numba's median of these is whichever element its partition leaves in the middle."""
    problem = "some of these numbers are NaN, so Numba's np.median would depend on their order"
    failed = apply("any", x != x) & apply("any", x == x)
    current().check(failed.node, ValueError, located(f"{problem}; use np.nanmedian"))


def _is_as_in_python(name: str, operands: Sequence[Any]) -> bool:
    """For Python's own numbers."""
    first, last = operands[0], operands[-1]
    if name == "invert":
        return type(first) is not bool
    if name in ("pow", "lshift") and isinstance(last, int) and not 0 <= last < 64:
        return False
    with suppress(ArithmeticError, ValueError):
        found = (divmod if name == "divmod" else getattr(operator, f"__{name}__"))(*operands)
        if type(found) is int:
            return -(2**63) <= found < 2**63
        return type(found) is not complex or complex in map(type, operands)
    return False


class Arithmetic(Dialect):
    """`casts` has a function for each variable whose type is declared."""

    def __init__(
        self,
        function: str,
        options: Mapping[str, Any],
        casts: Mapping[str, Callable[[Any], Any]],
    ) -> None:
        self._function, self._casts = function, casts
        self.key = function, repr(options)
        self.is_parallel = bool(options.get("parallel"))
        self._raises = options.get("error_model", "python") == "python"
        flags = options.get("fastmath", ())
        self.reorders_sums = not {"fast", "reassoc"}.isdisjoint(flags)
        self.contracts = not {"fast", "contract"}.isdisjoint(flags)
        # Numba computes an expression of arrays element by element, by its rules for scalars. Only
        # the last result gets its array's dtype. This has the wider ones, until they are named.
        self._unnamed: dict[int, tuple[Value, Value]] = {}

    def constants(self, name: str, *operands: Any) -> Sequence[Any]:
        if not all(is_number(x) or isinstance(x, int | float) for x in operands):
            return operands
        is_pythons = not any(isinstance(x, np.generic) for x in operands)
        if is_pythons and _is_as_in_python(name, operands):
            return operands
        return [in_dialect(lift(x)) for x in operands]

    def operated(self, name: str, operands: Sequence[Value]) -> Any:
        if name not in _OPERATORS:
            return apply(name, *map(in_dialect, operands))
        if any(x.ndim for x in operands):
            return _ordered(self._on_arrays(name, operands), operands)
        if (size := _on_sizes(name, operands)) is not None:
            return size
        if self._raises:
            self._refuse_zero(name, *map(in_dialect, operands))
        return _by_scalar_rules(name, operands)

    def written(self, name: str, out: Any, operands: Sequence[Any]) -> Any:
        if name == "matmul" or not overlaps.are_met(out, operands):
            return NotImplemented
        own = _SYNONYMS.get(name, name)
        return overlaps.in_turn(lambda *x: apply(name, *_for_ufunc(own, x)), out, operands)

    def _refuse_zero(self, name: str, first: Value, last: Value | None = None) -> None:
        if last is None or (last.node.number or 0) > 0:
            return
        if name in _DIVISIONS:
            failed = last == 0
        elif name == "pow" and last.type.kind == "i" and first.type.kind != "c":
            failed = (first == 0) & (last < 0)
        else:
            return
        if not last.node.number or name == "pow":
            current().check(failed.node, ZeroDivisionError, located("division by zero"))

    def _on_arrays(self, name: str, operands: Sequence[Value]) -> Any:
        wide = [self._unnamed.get(id(x), (x, x))[1] for x in operands]
        is_widened = any(map(operator.is_not, wide, operands))
        if name in _COMPARISONS:
            return _by_scalar_rules(name, wide)
        dtype = _ufunc_type(name, operands)
        if name == "divmod" or not (is_widened or dtype.kind in "biu"):
            return apply(name, *(_cast(x, dtype) for x in operands))
        full = _by_scalar_rules(name, wide)
        is_modular = name in ("add", "subtract", "multiply", *_LOGIC)
        if is_modular and dtype.is_integer and not is_widened:  # in narrow lanes
            result = apply(name, *(_cast(x, dtype) for x in operands))
        else:
            result = full if full.type is dtype else apply("astype", full, dtype)
        if full.type is not dtype and full.type.is_integer:
            self._unnamed[id(result)] = result, full
        return result

    def called(self, name: str, args: Sequence[Any], run: Callable[[Sequence[Any]], Any]) -> Any:
        ufunc, own = getattr(np, name, None), _SYNONYMS.get(name, name)
        are_numbers = all(isinstance(x, Value | int | float | complex | np.generic) for x in args)
        if isinstance(ufunc, np.ufunc) and not ufunc.signature and are_numbers:
            return run(_for_ufunc(own, args))
        if name == "median" and isinstance(args[0], Value) and args[0].type.kind == "f":
            _refuse_some_nans(args[0])
        if name in _IN_FLOAT64:
            return run([_widened(x) for x in args])
        if name == "clip" and isinstance(args[0], Value) and args[0].ndim:
            found = run([in_dialect(x) for x in args])
            return found if found.type is args[0].type else apply("astype", found, args[0].type)
        return run([in_dialect(x) for x in args] if name in ("where", "append") else args)

    def drawn(self, generator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return draws.drawn(generator, name, args, kwargs)

    def enter(self, function: Any) -> None:
        if function.__code__.co_name != self._function:
            missing.refuse_overloaded(function)

    def assigned(self, function: str, name: str, value: Any) -> Any:
        self.named(value)
        is_declared = function == self._function and name in self._casts
        return self._casts[name](value) if is_declared else value

    def named(self, value: Any) -> None:
        """An array is no longer a part of one expression."""
        for x in value if type(value) is tuple else (value,):
            self._unnamed.pop(id(x), None)


def _ordered(result: Any, operands: Sequence[Value]) -> Any:
    """Numba follows its operands' order in memory only if none is broadcast."""
    if isinstance(result, Value) and len({x.ndim for x in operands} - {0}) > 1 and result.place:
        result.place.memory.in_c_order, current().eager.orders[result.node] = True, ()
    return result


def _widened(x: Any) -> Any:
    if not isinstance(x, Value) or x.type.kind not in "fc":
        return x
    return astype(x, NUMPY.pair(x.type, FLOAT64))
