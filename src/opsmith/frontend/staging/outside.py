"""Calls of libraries. One that has no rule here runs in Python, between the compiled parts.

A trial on made-up arrays shows what kinds of result it has. Their sizes are only known as it runs.
"""

import builtins
import copy
import random
import re
import sys
import warnings
from collections.abc import (
    Callable,
    Iterator,
    MutableMapping,
    MutableSequence,
    MutableSet,
    Sequence,
)
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from opsmith.errors import TraceError, error_like
from opsmith.frontend import frames, python_calls
from opsmith.frontend.functions import traced
from opsmith.frontend.library_calls import call_library
from opsmith.frontend.registry import METHODS
from opsmith.frontend.staging.ranges import LARGEST
from opsmith.frontend.staging.results import Passed, kind_of, leaves, with_leaves
from opsmith.frontend.trace import Frozen, current, located
from opsmith.frontend.value import Value, handed_over, has_values, lift
from opsmith.ir import sizes
from opsmith.ir.dtypes import as_dtype
from opsmith.ir.procedure import Buffer, Call, Variable
from opsmith.ir.sizes import Symbol

# Their functions do nothing but return a result.
_PURE = frozenset(
    "builtins math cmath operator itertools functools collections numbers typing dataclasses copy "
    "fractions statistics string enum abc opsmith torch ml_dtypes numba".split()
)
_ARRAYS = ("numpy", "scipy")
_IMPURE = frozenset(
    "open input exec eval globals locals vars setattr delattr breakpoint id".split()
)
_UNSAFE = re.compile("save.*|load.*|genfromtxt|fromfile|set_.*|seterr.*|at")
_GENERATORS = (np.random.Generator, np.random.RandomState)
_GUESS = 4  # for a size that is not known yet


def _home(thing: Any) -> str:
    owner = getattr(thing, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType):
        return _home(owner)
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name if isinstance(name, str) else type(thing).__module__).lstrip("_")


def is_library(thing: Any) -> bool:
    """Whether it is Python's or a numerical library's, and so is not traced into."""
    home = _home(thing).partition(".")[0]
    if hasattr(thing, "py_func") or (
        not callable(thing) and home not in _ARRAYS and not isinstance(thing, ModuleType)
    ):
        return home in ("torch", "opsmith") and not hasattr(thing, "forward")
    return home in (*_PURE, *_ARRAYS) or home in sys.stdlib_module_names


def refuse_call(function: Any, /, *_: Any, **__: Any) -> NoReturn:
    name = getattr(function, "__name__", type(function).__name__)
    raise TraceError(located(f"{name} would run once, and not in each call. Call it outside"))


class _Callable(Frozen):
    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.stands_for, self._call = original, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.stands_for, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.stands_for, name)
        return member if isinstance(self.stands_for, np.ufunc) else stand_in(member)


def _numpy_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if has_values((*args, *kwargs.values())) or ".random" in _home(function):
        return call_library(function, args, kwargs)
    _refuse_unsafe(function)
    result = function(*args, **kwargs)
    if not current().procedure:
        return result
    return with_leaves(result, lambda x: handed_over(lift(x)) if type(x) is np.ndarray else x)


def _torch_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A factory, which PyTorch does not hand to its arguments."""
    name = function.__name__
    if name in ("zeros", "ones", "empty") and args and not isinstance(args[0], Sequence):
        args = (args,)
    return METHODS["torch"].call("zeros" if name == "empty" else name, args, kwargs)


def _print(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    call_outside(function, args, kwargs, has_trial=False)


def _errstate(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not set(kwargs.values()) <= {"ignore", "warn"}:
        raise TraceError(located("a kernel does not report floating-point errors"))
    return function(*args, **kwargs)


def stand_in(thing: Any) -> Any:
    """For a member of a library."""
    home, name = _home(thing).partition(".")[0], getattr(thing, "__name__", "")
    if thing is builtins.print:
        return _Callable(thing, _print)
    if (known := python_calls.rule_for(thing)) is not None and thing is not warnings.warn:
        return known
    if isinstance(thing, _GENERATORS):
        return _Callable(thing, refuse_call)
    if not callable(thing) or isinstance(thing, Frozen):
        return thing
    if thing is np.errstate:
        return _Callable(thing, _errstate)
    owner = getattr(thing, "__self__", None)
    if owner is random.random.__self__:  # type: ignore[attr-defined]
        return _Callable(thing, call_outside)
    if isinstance(owner, MutableSequence | MutableSet | MutableMapping | Iterator):
        return _Callable(thing, refuse_call)
    if home in _ARRAYS and not isinstance(thing, type):
        return _Callable(thing, _numpy_call)
    if home == "torch" and name in ("zeros", "ones", "empty", "full", "arange"):
        return _Callable(thing, _torch_call)
    is_pure = home in (*_PURE, *_ARRAYS) and not (home == "builtins" and name in _IMPURE)
    return thing if is_pure else _Callable(thing, refuse_call)


def _refuse_unsafe(function: Any) -> None:
    if _UNSAFE.fullmatch(getattr(function, "__name__", "")) or _home(function).startswith(
        "scipy.io"
    ):
        refuse_call(function)


def _example(x: Value, rng: np.random.Generator, is_other: bool) -> Any:
    """One that most functions take: positive, in order, and as a matrix positive definite.
    The other kind has no integer of 0, and a vector of floats adds up to 1."""
    recorder = current().staged()
    known = {**recorder.guesses, **recorder.shapes.examples}

    def now(dim: sizes.Dim) -> int:
        guesses = {symbol: known.get(symbol, _GUESS) for symbol in sizes.symbols(dim)}
        return int(sizes.substitute(dim, guesses))  # type: ignore[arg-type]

    if not x.place:
        dim = recorder.exactly(x.node)
        number = recorder.examples.get(x.node, 0.5 if x.type.kind in "fc" else 1)
        number = x.type.numpy.type(number if dim is None else now(dim))
        return number.item() if x.weak else number
    shape = [max(now(dim), 0) for dim in x.node.shape]
    array = rng.random(shape)
    if x.ndim > 1 and shape[-1] == shape[-2]:
        array = (array + array.mT) / (2 * shape[-1] or 1) + np.eye(shape[-1])
    array = np.sort(array) if x.ndim == 1 else array
    if is_other:
        array = array + 1 if x.type.is_integer else array / (array.sum() or 1)
    array = np.array(array > 0.5 if x.type.kind == "b" else array, x.type.numpy)
    array.flags.writeable = False
    return array


def _tried(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It leaves any source of random numbers as it was."""
    if isinstance(owner := getattr(function, "__self__", None), _GENERATORS):
        function = getattr(copy.deepcopy(owner), function.__name__)
    state = np.random.get_state(), random.getstate()
    try:
        with warnings.catch_warnings(action="ignore"), current().resumed(False):
            return function(*args, **kwargs)
    except Exception as error:
        name = getattr(function, "__name__", "this")
        problem = f"{name} has no rule here, and fails on read-only arrays of made-up numbers"
        raise TraceError(located(f"{problem}: {error}")) from error
    finally:
        np.random.set_state(state[0])
        random.setstate(state[1])


def _run(
    function: Any, passed: Passed, kinds: list[Any], place: str, /, *operands: Any
) -> list[Any]:
    args, kwargs = passed.rebuilt(operands)
    results = [x for x in leaves(function(*args, **kwargs)) if x is not None]
    if (found := list(map(kind_of, results))) != kinds:
        raise error_like(TypeError, f"{place} gave {found} this time, but is compiled for {kinds}")
    return [np.asarray(x, order="C") for x in results]


@traced()
def call_outside(function: Any, args: Any, kwargs: dict[str, Any], has_trial: bool = True) -> Any:
    trace, name = current(), getattr(function, "__name__", "a function")
    if not trace.procedure or not trace.is_exact:
        raise TraceError(located(f"{name} cannot be used here"))
    recorder, (args, kwargs) = trace.procedure, with_leaves((args, kwargs), python_calls.plain)
    _refuse_unsafe(function)
    recorder.refuse_in_try()
    for x in leaves((args, kwargs)):
        if (callable(x) and not is_library(x)) or isinstance(x, _GENERATORS):
            raise TraceError(located(f"{name} has no rule here, and cannot be given {x!r:.40}"))
    rng, examples = np.random.default_rng(0), list[tuple[Value, Any]]()

    def example(x: Any, is_other: bool = False) -> Any:
        examples.extend([(x, _example(x, rng, is_other))] if isinstance(x, Value) else [])
        return examples[-1][1] if isinstance(x, Value) else x

    try:
        with recorder.attempt():
            found = _tried(function, *with_leaves((args, kwargs), example)) if has_trial else None
    except TraceError:
        found = _tried(function, *with_leaves((args, kwargs), partial(example, is_other=True)))
    passed = Passed((args, kwargs))
    kinds = [kind_of(x) for x in leaves(found) if x is not None]
    if None in kinds:
        raise TraceError(located(f"{name} returns {found!r:.60}, and not arrays or numbers"))
    run = partial(_run, function, passed, kinds, located(name))
    call = recorder.add(Call(run, name, frames.user_location(), passed.operands, []))

    def result(x: Any) -> Any:
        if x is None:
            return None
        dtype = as_dtype(np.asarray(x).dtype)
        if not isinstance(x, np.ndarray):
            call.results.append(node := trace.emit(Variable(), (), dtype))
            return Value(node, weak=not isinstance(x, np.generic))
        buffer = Buffer.dense(tuple(Symbol("n", 0, LARGEST).size for _ in x.shape), dtype)
        call.results.append(buffer)
        recorder.guesses |= sizes.bind(buffer.layout.shape, x.shape)
        value = recorder.over(buffer, x.flags.c_contiguous)
        for given, array in examples:
            if given.place and np.may_share_memory(x, array):
                value.placed().memory.may_be(given.place.memory)
        return value

    return with_leaves(found, result)
