"""A procedure's way to a generator of NumPy's. Compiled code draws from its bit generator with
NumPy's own C functions, so the numbers are NumPy's, and Python goes on from where it stops."""

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from opsmith.frontend.capture import outside, passing
from opsmith.frontend.capture.standins import Held
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.trials import Trial
from opsmith.frontend.tracing.conversion import astype
from opsmith.frontend.tracing.value import Value, lift
from opsmith.ir.dtypes import BOOL, FLOAT64, INT64

# Those of `numpy/random/distributions.h`, less their prefix, with the dtypes of their parameters.
_FUNCTIONS = {
    **dict.fromkeys(("standard_normal", "standard_exponential"), ""),
    **dict.fromkeys(("standard_gamma", "chisquare", "standard_t"), "f"),
    **dict.fromkeys(("beta", "laplace", "gumbel", "logistic"), "ff"),
    **{"poisson": "f", "geometric": "f", "interval": "i", "bounded_uint64": "iiii"},
    "binomial": "fii",
}
_WHOLE = frozenset("poisson geometric interval bounded_uint64 binomial".split())  # in their results
_FIRST_FUNCTION = 3  # after the words of native/runtime/draws.h, and the address of some scratch
_SCRATCH = 32  # words, for a `binomial_t`
_ANY_GENERATOR = threading.RLock()


@cache
def _addresses() -> list[int] | None:
    """None if this NumPy does not export them."""
    try:
        library = ctypes.CDLL(sys.modules["numpy.random._generator"].__file__)
        found = (library[f"random_{name}"] for name in _FUNCTIONS)
        return [ctypes.cast(x, ctypes.c_void_p).value or 0 for x in found]
    except (AttributeError, KeyError, OSError):
        return None


@cache
def _spare_normal_offset() -> int | None:
    """Where a `RandomState` has its flag. No interface says so, and so one is searched for it."""
    sample, mark = np.random.RandomState(0), np.float64(0.123456789)
    sample.set_state({**sample.get_state(legacy=False), "has_gauss": 1, "gauss": mark})
    memory = ctypes.string_at(id(sample), type(sample).__basicsize__)
    at = memory.find(mark.tobytes()) - 8
    return at if at > 0 and memory[at : at + 4] == np.int32(1).tobytes() else None


@cache
def _new_words() -> Any:
    return np.array([*[0] * _FIRST_FUNCTION, *(_addresses() or ()), *[0] * _SCRATCH], np.int64)


def _opened(generator: Any) -> tuple[passing.Lease, Any]:
    """It runs in Python, as the function does."""
    is_legacy = isinstance(generator, np.random.RandomState)
    bits = generator._bit_generator if is_legacy else generator.bit_generator  # noqa: SLF001
    words = _new_words().copy()
    words[0] = pointer_in(bits.capsule, b"BitGenerator")
    words[1] = id(generator) + (_spare_normal_offset() or 0)
    words[2] = ctypes.addressof(ctypes.c_char.from_buffer(words, words.nbytes - 8 * _SCRATCH))
    # An older NumPy's lock would stop the function's own calls of Python.
    lock = bits.lock if isinstance(bits.lock, type(_ANY_GENERATOR)) else _ANY_GENERATOR
    return passing.Lease(lock, (generator, bits)), words


pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(generator: Any) -> Value:
    trial = Trial((passing.Lease(None, None), np.zeros(1, np.int64)), False, False)
    return outside.later(_opened, (generator,), {}, trial, copies=True)[1]  # type: ignore[no-any-return]


def once(key: Any, make: Callable[[], Any]) -> Any:
    """What a call of Python gives as the function starts."""
    recorder = current().staged()
    if key not in recorder.started:
        with recorder.inside(recorder.start):
            recorder.started[key] = make()
    return recorder.started[key]


def is_open(generator: Any) -> bool:
    key = generator if isinstance(generator, Held) else current().reads.path_of(generator)
    return key in current().staged().started


def stream_of(generator: Any) -> Value | None:
    """None if Python must draw."""
    trace = current()
    if not (trace.staged().lessons and _addresses() and _spare_normal_offset()) or trace.handlers():
        return None
    if isinstance(generator, Held):
        if generator not in trace.staged().made_in:
            return None
        if generator not in (recorder := trace.staged()).started:
            with recorder.inside(recorder.made_in[generator]):
                recorder.started[generator] = _open(generator)
        return recorder.started[generator]  # type: ignore[no-any-return]
    path = trace.reads.path_of(generator)
    return once(path, lambda: _open(generator)) if path else None


# The steps that distributions.py is written in.


def _call(name: str, stream: Value, operands: list[Any], results: list[Any]) -> list[Any]:
    given = [stream, *(Value(lift(x).node) for x in operands)]
    found = current().staged().call("draws.h", name, given, results, writes=True)
    return [Value(x.node, weak=True) for x in found]


def uniform(stream: Value) -> Any:
    return _call("draw_uniform", stream, [], [FLOAT64])[0]


def draw(stream: Value, name: str, *parameters: Any) -> Any:
    if name == "binomial":
        parameters = *parameters, stream[_FIRST_FUNCTION - 1]
    dtypes = (FLOAT64 if letter == "f" else INT64 for letter in _FUNCTIONS[name])
    given = [astype(Value(lift(x).node), t) for x, t in zip(parameters, dtypes, strict=True)]
    function = _FIRST_FUNCTION + list(_FUNCTIONS).index(name)
    return _call("draw_by", stream, [function, *given], [INT64 if name in _WHOLE else FLOAT64])[0]


def swap_spare_normal(stream: Value, has: bool, spare: Any) -> tuple[Any, ...]:
    return tuple(_call("swap_spare_normal", stream, [has, spare], [BOOL, FLOAT64]))
