"""Calls that a procedure leaves to Python, which makes them as often as without opsmith."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np

from opsmith.errors import PerformanceWarning, RangeError, error_like
from opsmith.frontend import frames
from opsmith.frontend.capture import encoded, natives, passing, structures, trials
from opsmith.frontend.capture.reads import dtype_of
from opsmith.frontend.capture.standins import Held
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import kind_of
from opsmith.frontend.staging.ranges import LARGEST
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.trace import located, refusal
from opsmith.frontend.tracing.value import Value
from opsmith.ir import sizes
from opsmith.ir.layouts import Layout
from opsmith.ir.procedure import Buffer, PythonCall, Variable
from opsmith.ir.sizes import Symbol

_NUMBERS = {int: np.int64, float: np.float64, complex: np.complex128, bool: np.bool_}


class Method:
    """Calls a method by its name."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.__name__,)

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.__name__)(*args, **kwargs)


def _is_operand(x: Any) -> bool:
    if type(x) in _NUMBERS:
        return True
    return (type(x) is np.ndarray or isinstance(x, np.generic)) and dtype_of(x) is not None


def _is_fixed(x: Any) -> bool:
    return x is None or isinstance(x, type | np.dtype)


def _outline(x: Any) -> structures.Outline | None:
    return structures.outline(x) if isinstance(x, tuple | list | dict) else None


def _kind(x: Any, found: list[Any]) -> Any:
    """All that the compiled code assumes of a result. This adds its parts to `found`."""
    if encoded.can_encode(x):
        found.append(encoded.encode(x))
        return x.dtype, x.ndim, type(x)
    if type(x) is np.ndarray:
        found.append(x)
        return x.dtype, x.ndim
    if like := type(x) not in _NUMBERS and _outline(x):
        return like, [_kind(part, found) for part in structures.parts(x)]
    if _is_fixed(x):
        return repr(x)
    found.append(x)
    return type(x)


def _described(kind: Any) -> str:
    if isinstance(kind, tuple) and isinstance(kind[1], list):
        return f"({', '.join(map(_described, kind[1]))})"
    if isinstance(kind, tuple):
        return f"a {kind[0]} array of {kind[1]} dimension(s)"
    return str(getattr(kind, "__name__", kind))


@dataclass
class _Runner:
    """What the compiled code calls. It gives an array for each result that is an operand."""

    function: Any
    build: passing.Builder
    place: str
    kind: Any  # of its result. None if that is not used.
    views: bool
    slots: list[int | None]  # for each part of the result, where it is held
    warning: tuple[str, str, int] | None = None  # with its file and its line, until it is given

    def __call__(self, operands: list[Any], context: passing.Context) -> list[Any]:
        if warning := self.warning:
            self.warning = None
            warnings.warn_explicit(warning[0], PerformanceWarning, *warning[1:])
        args, kwargs = self.build(operands, context)
        result, found = self.function(*args, **kwargs), list[Any]()
        if self.kind is None:
            return []
        if (kind := _kind(result, found)) != self.kind:
            given, wanted = _described(kind), _described(self.kind)
            raise error_like(
                TypeError,
                f"{self.place} gave {given:.200} this time, but is compiled for {wanted:.200}",
            )
        arrays = []
        for x, slot in zip(found, self.slots, strict=True):
            if slot is not None:
                if isinstance(earlier := context.held.get(slot), passing.Lease):
                    earlier.end()
                context.held[slot] = x
            else:
                arrays.append(
                    self._array(x, operands) if type(x) is np.ndarray else self._number(x)
                )
        return arrays

    def _number(self, x: Any) -> Any:
        try:
            return np.array(x, _NUMBERS.get(type(x)))
        except OverflowError:
            raise RangeError(f"{self.place} gave an integer of over 64 bits") from None

    def _array(self, x: Any, operands: list[Any]) -> Any:
        if self.views:
            return x
        arrays = [own for own in operands if type(own) is np.ndarray]
        if any(x is own or (x.base is not None and np.may_share_memory(x, own)) for own in arrays):
            raise error_like(
                TypeError, f"{self.place} gave a view this time, but is compiled for a new array"
            )
        return x if x.flags.carray else np.array(x, order="C")


def _result(x: Any, call: PythonCall, runner: _Runner, sources: list[Buffer] | None) -> Any:
    """What the body gets for a trial's result."""
    trace, recorder = current(), current().staged()
    if like := _outline(x):
        return structures.build(
            like, [_result(part, call, runner, sources) for part in structures.parts(x)]
        )
    if _is_fixed(x):
        return x
    if encoded.can_encode(x):
        held = _result(encoded.encode(x), call, runner, sources)
        return encoded.of_known_size(held, x.dtype, type(x))
    runner.slots.append(None if _is_operand(x) else len(recorder.held))
    if not _is_operand(x):
        recorder.held.append(Held(len(recorder.held), x))
        return recorder.held[-1]
    dtype = dtype_of(_NUMBERS[type(x)](0) if type(x) in _NUMBERS else x)
    if not isinstance(x, np.ndarray):
        call.results.append(node := trace.emit(Variable(), (), dtype))
        return Value(node, weak=not isinstance(x, np.generic))
    buffer = Buffer.dense(shape := tuple(Symbol("n", 0, LARGEST).size for _ in x.shape), dtype)
    if sources is not None:
        strides = tuple(Symbol("s").size for _ in shape)
        buffer = Buffer(Layout(buffer.layout.address, shape, strides, dtype), sources=sources)
    call.results.append(buffer)
    recorder.guesses |= sizes.bind(shape, x.shape)
    return recorder.over(buffer, x.flags.c_contiguous and sources is None)


def _refuse_unknown_order(
    name: str, args: Any, kwargs: dict[str, Any], arrays: list[Value]
) -> None:
    """The orders "K" and "A" read an array as it lies, and ours need not lie as NumPy's would."""
    if name.rpartition(".")[2] not in ("ravel", "flatten", "reshape", "tobytes"):
        return
    if not any(type(x) is str and x.upper() in ("K", "A") for x in (*args, *kwargs.values())):
        return
    for memory in (x.placed().memory for x in arrays if x.ndim > 1):
        if not (memory.layout() or (memory.buffer and memory.buffer.operand is not None)):
            raise refusal(
                f'this array\'s order in memory is not known; give {name} order="C" or "F"'
            )


def later(
    function: Any,
    args: Any,
    kwargs: dict[str, Any],
    trial: trials.Trial | None,
    raises: bool = False,
    copies: bool = False,
    is_slow: bool = False,
) -> Any:
    """Without a trial, its result is not used. One that `copies` is ours: it keeps none of its
    arguments, and gets the caller's own objects."""
    trace, name = current(), natives.name_of(function)
    is_kept = not (trial or raises or copies or function is print)
    if not trace.procedure:
        raise refusal(f"{name} cannot be used here")
    recorder, passed = (
        trace.procedure,
        passing.Passed((args, kwargs), trial is not None and not copies, is_kept),
    )
    _refuse_unknown_order(name, args, kwargs, passed.values)
    if trial or raises:
        recorder.refuse_in_try()
    for x in passed.values:
        if x.place and trial and (trial.writes or trial.views):
            x.place.memory.refuse_if_constant(trial.writes)
            x.place.memory.outdate_others()
    operands, kind = passed.operands(), trial and _kind(trial.result, [])
    runner = _Runner(function, passed.build, located(name), kind, bool(trial and trial.views), [])
    if is_slow and (line := frames.user_location()):
        problem = f"{name} runs in Python on each trip of this compiled loop, at some microseconds"
        runner.warning = f"{problem} a call. Move it out of the loop, or spell it out", *line
    writes = bool(trial and trial.writes)
    call = recorder.add(
        PythonCall(runner, name, frames.user_location(), operands, [], writes, raises)
    )
    recorder.written()
    if is_kept:
        recorder.held.append(trace.effects.seal(tuple(args)))
    if not trial:
        return None
    sources = [x[0] for x in operands if isinstance(x, tuple)] if trial.views else None
    return trace.effects.born(_result(trial.result, call, runner, sources))


def pure(
    function: Any, args: Any, kwargs: dict[str, Any], stand_in: Callable[..., Any] | None = None
) -> Any:
    """The trial is of the function itself, or of a pure `stand_in` that has the same results."""
    name = natives.name_of(function)
    for x in structures.leaves((args, kwargs)):
        if isinstance(x, natives.Callback) or (hasattr(x, "__next__") and not isinstance(x, Value)):
            raise refusal(f"{name} has no rule here, and cannot be given a function or an iterator")
    if not current().procedure:
        raise refusal(f"{name} cannot be used here")
    trace = current()
    if trace.staged().loops and trace.staged().lessons and not (kwargs or trace.handlers()):
        if (found := FUNCTIONS["without_python"](function, args)) is not None:
            return found
    trial = trials.tried(stand_in or function, name, args, kwargs)
    return later(function, args, kwargs, trial, is_slow=bool(current().staged().loops))


FUNCTIONS["call_outside"] = pure


def effect(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Python may keep its arguments, so the body must leave its own objects among them alone."""
    later(function, args, kwargs, None)


def _raise(error: BaseException) -> None:
    raise error


def fail(error: Exception) -> None:
    """Ends the path at hand. An error that has values in it is built as the function runs."""
    if not passing.Passed(error).is_constant:
        later(_raise, (error,), {}, None, raises=True)
    current().staged().fail(1, error)


def member(held: Held, name: str) -> Any:
    if kind_of(held.stands_for) is None:
        held.concrete()
    own = getattr(held.stands_for, name, None)
    if callable(own) and hasattr(own, "__get__"):
        return MethodType(own, held)
    return (
        pure(getattr, (held, name), {})
        if hasattr(held.example, name)
        else frames.on_behalf(getattr, held.example, name)
    )
