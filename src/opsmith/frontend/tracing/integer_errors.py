"""What each framework does with a zero divisor or a negative power among integers.

A primitive never fails: it divides by zero as NumPy does, to 0.
"""

from opsmith.errors import InvalidValueError
from opsmith.frontend.tracing.conversion import convert
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.size_calls import insist
from opsmith.frontend.tracing.trace import current, located
from opsmith.frontend.tracing.value import Value, lift

# Paddle's own class of error has no name to import, so it gets PyTorch's.
_BY_ZERO = {"torch": "ZeroDivisionError", "paddle": "Integer division by zero"}
_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."
_JAX_EXPONENT_BITS = 6  # that its integer power reads


def _framework() -> str:
    """Whose rules hold. Paddle shares PyTorch's promotion, but not its errors."""
    trace = current()
    is_paddle = trace.promotion.name == "torch" and trace.ambient.framework == "paddle"
    return "paddle" if is_paddle else trace.promotion.name


def divided(name: str, dividend: Value, divisor: Value, result: Value) -> Value:
    """The `result` of the primitive `name`, as the caller's framework has it."""
    trace, framework = current(), _framework()
    if divisor.node.number:
        return result
    if framework == "jax" and name == "floor_divide":
        # XLA's quotient has every bit set, and JAX floors it if there is a remainder.
        ones = ~Value(convert(lift(0), result.type))
        where = FUNCTIONS["where"]
        floored = where(dividend == 0, ones, ones - 1) if result.type.kind == "i" else ones
        return lift(where(divisor == 0, floored, result))
    if framework in _BY_ZERO and not trace.on_gpu:
        failed = trace.expand((divisor == 0).node, result.node)  # an empty result has no error
        trace.check(failed, RuntimeError, located(_BY_ZERO[framework]))
    return result


def raised(base: Value, exponent: Value, given: Value) -> tuple[Value, Value]:
    """Operands with an exponent that is not negative, which give the caller's framework's power.
    `given` is the exponent before its promotion."""
    framework, where = "numpy" if base.weak else _framework(), FUNCTIONS["where"]
    if framework not in ("torch", "jax"):
        message = "integers to negative integer powers are not allowed"
        current().check((exponent < 0).node, InvalidValueError, message)
    elif given.weak:
        if given.node.number is None or given.node.number < 0:
            kind = RuntimeError if framework == "torch" else TypeError
            insist(given >= 0, located(_NEGATIVE_POWER), kind)
    elif base.type.kind == "i" and framework == "jax":
        return base, where(exponent < 0, exponent & (2**_JAX_EXPONENT_BITS - 1), exponent)
    elif base.type.kind == "i":  # only 1 and -1 have negative powers that are integers
        vanishes = (exponent < 0) & (abs(base) != 1)
        return where(vanishes, 0, base), where(exponent < 0, 2 - (exponent & 1), exponent)
    return base, exponent
