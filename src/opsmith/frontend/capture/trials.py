"""Learns what kinds of result a pure function has, by trying it on tiny made-up arrays."""

import itertools
import math
import operator
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opsmith.frontend.capture import structures
from opsmith.frontend.capture.encoded import Encoded, decode
from opsmith.frontend.capture.standins import Deferred, Held
from opsmith.frontend.capture.state import current
from opsmith.frontend.capture.table import Kind, kind_of
from opsmith.frontend.tracing.trace import refusal
from opsmith.frontend.tracing.value import Value
from opsmith.ir import sizes

_GUESS = 4  # for a size that is not known yet
_SMALL = 8  # sizes up to this are kept
_LARGE_INTEGER = 4096  # a constant from here on may be a size
_MOST_ELEMENTS = 1 << 16  # of an array that has its true shape, and its own memory


class Trial(NamedTuple):
    result: Any
    writes: bool  # to an argument
    views: bool  # a result may share an argument's memory


class _Attempt(NamedTuple):
    smallest: int | None = _SMALL  # that larger sizes shrink to, keeping their order
    is_normalised: bool = False  # no integer is 0, and a vector of floats adds up to 1
    is_writable: bool = False
    order: Any = "C"


def _now(dim: sizes.Dim) -> int:
    recorder = current().staged()
    known = {**recorder.guesses, **recorder.shapes.examples}
    guesses = {symbol: known.get(symbol, _GUESS) for symbol in sizes.symbols(dim)}
    return int(sizes.substitute(dim, guesses))  # type: ignore[arg-type]


def _array(x: Value, shape: list[int], attempt: _Attempt) -> Any:
    """One that most functions take: positive, in order, and as a matrix positive definite."""
    if math.prod(shape) > _MOST_ELEMENTS:
        return np.broadcast_to(x.type.numpy.type(1), shape)
    array = np.random.default_rng(0).random(shape)
    if x.ndim > 1 and shape[-1] == shape[-2]:
        array = (array + array.mT) / (2 * shape[-1] or 1) + np.eye(shape[-1])
    array = np.sort(array) if x.ndim == 1 else array
    if attempt.is_normalised:
        array = array + 1 if x.type.is_integer else array / (array.sum() or 1)
    array = np.array(
        array > 0.5 if x.type.kind == "b" else array, x.type.numpy, order=attempt.order
    )
    array.flags.writeable = attempt.is_writable
    return array


class _Trials:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._function, self._given, self._exactly = (
            function,
            (args, kwargs),
            current().staged().exactly,
        )
        leaves = [x.held if isinstance(x, Encoded) else x for x in structures.leaves(self._given)]
        self.values = [x for x in leaves if isinstance(x, Value)]
        dims = [dim for x in self.values for dim in (*x.node.shape, self._exactly(x.node))]
        self._sizes = {_now(dim) for dim in dims if dim is not None}
        self._sizes |= {x for x in leaves if type(x) is int and x >= _LARGE_INTEGER}
        self.error: Exception | None = None

    def _example(self, x: Any, attempt: _Attempt, shrunk: dict[int, int]) -> Any:
        if isinstance(x, Encoded):
            shape = [max(shrunk.get(n, n), 0) for n in map(_now, x.dims)]
            is_time, count = x.dtype.kind in "mM", min(math.prod(shape), _MOST_ELEMENTS)
            ticks = np.resize(np.arange(1, count + 1), shape)
            held = ticks if is_time else np.zeros((*shape, x.dtype.itemsize), np.uint8)
            held.flags.writeable = attempt.is_writable
            return decode(held, x.dtype, x.stands_for)
        if not isinstance(x, Value):
            own = x.example if isinstance(x, Held) else "" if isinstance(x, Deferred) else x
            return shrunk.get(x, x) if type(x) is int else own
        if x.place or x.ndim:
            return _array(x, [max(shrunk.get(n, n), 0) for n in map(_now, x.node.shape)], attempt)
        number = current().staged().examples.get(x.node, 0.5 if x.type.kind in "fc" else 1)
        if (dim := self._exactly(x.node)) is not None:
            number = shrunk.get(_now(dim), _now(dim))
        number = x.type.numpy.type(number if x.node.number is None else x.node.number)
        return number.item() if x.weak else number

    def run(self, attempt: _Attempt) -> Trial | None:
        """It leaves the shared sources of random numbers as they were."""
        large = sorted(n for n in self._sizes if n > _SMALL) if attempt.smallest else ()
        shrunk = {n: min(n, k) for k, n in enumerate(large, (attempt.smallest or 0) + 1)}
        args, kwargs = structures.with_leaves(
            self._given, lambda x: self._example(x, attempt, shrunk)
        )
        arrays = [x for x in structures.leaves((args, kwargs)) if isinstance(x, np.ndarray)]
        state = np.random.get_state(), random.getstate()
        try:
            with warnings.catch_warnings(action="ignore"), current().resumed(False):
                result = self._function(*args, **kwargs)
        except Exception as error:
            self.error = error
            return None
        finally:
            np.random.set_state(state[0])
            random.setstate(state[1])
        results = (x for x in structures.leaves(result) if isinstance(x, np.ndarray))
        views = any(
            a is b or a.base is b or np.may_share_memory(a, b) for a in results for b in arrays
        )
        return Trial(result, attempt.is_writable, views)

    def first(self, *smallest: int | None) -> tuple[_Attempt, Trial] | None:
        ways = (False, False), (True, False), (False, True)
        attempts = (_Attempt(size, *way) for size, way in itertools.product(smallest, ways))
        return next(((x, trial) for x in attempts if (trial := self.run(x))), None)


def _lengths(result: Any) -> list[int]:
    """Of the lists in it."""
    if not isinstance(result, list | tuple):
        return []
    return [len(result)] * isinstance(result, list) + [n for x in result for n in _lengths(x)]


def tried(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Trial:
    trials, shapes = _Trials(function, args, kwargs), current().shapes
    current().staged().has_trials = True
    for x in structures.leaves((args, kwargs)):  # the trial sees more of it than any guard
        is_seen = current().reads.path_of(x) and kind_of(type(x)) is Kind.LIBRARY
        current().captures.is_portable &= not is_seen
    if not (found := trials.first(_SMALL, None)):
        raise refusal(f"{name} has no rule here, and fails on made-up numbers: {trials.error}")
    attempt, trial = found
    if lengths := _lengths(trial.result):  # they may follow the sizes, which must then stay
        other = trials.run(attempt._replace(smallest=2 * _SMALL))
        for x in trials.values:
            if x.is_size and not shapes.is_declared(x.node.op.dim):  # type: ignore[attr-defined]
                operator.index(x)
        if not other or _lengths(other.result) != lengths:
            if any(math.prod(map(_now, x.node.shape)) > _LARGE_INTEGER for x in trials.values):
                raise refusal(f"{name} gives too long a list here; use an array")
            attempt, trial = trials.first(None) or found
        if (
            not all(isinstance(x, np.ndarray) for x in structures.leaves(trial.result))
            or attempt.smallest is None
        ):
            for dim in (dim for x in trials.values for dim in x.node.shape):
                shapes.pinned(dim)
    if not trial.views and any(x.ndim > 1 for x in trials.values):
        other = trials.run(attempt._replace(order="F"))
        trial = trial._replace(views=bool(other and other.views))
    return trial
