"""Errors. Each is an `OpsmithError` and also the built-in type that a caller would catch."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, ClassVar, NoReturn

import numpy as np

# Those made while a body is traced, so that its own `except` cannot hide one.
refusals: ContextVar[list["OpsmithError"] | None] = ContextVar("refusals", default=None)


class OpsmithError(Exception):
    """The base of every error that opsmith raises."""

    is_eager = False  # whether the same code fails in this way without opsmith

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not self.is_eager and (made := refusals.get()) is not None:
            made.append(self)


class ArgumentError(OpsmithError, TypeError):
    """An argument of the wrong kind or dtype."""


class InvalidValueError(OpsmithError, ValueError):
    """An argument of the right kind with a wrong shape or value."""


class TraceError(OpsmithError, TypeError, ValueError):
    """A function body that cannot become a kernel."""


class NeedsProcedure(TraceError):
    """A loop or a size that depends on the data, which a graph cannot hold."""


class Undecidable(NeedsProcedure):
    """A branch on the data, in code of a procedure that has not been rewritten for one."""


class NeedsRuntime(NeedsProcedure):
    """A container or a call that must exist as the procedure runs. Unrolling would not help."""


class Unfoldable(TraceError):
    """A trace cannot compile its operands in, so the error of the trace that took them stands."""


class NeedsGradient(Unfoldable):
    """A captured tensor that cannot be compiled in."""


class Unsupported(TraceError):
    """A library's function, or a form of one, that has no rule here."""


class ShapeError(TraceError):
    """Shapes that do not suit an operation."""

    is_eager = True


class BoundsError(OpsmithError, IndexError, ValueError):
    """An index that is out of range."""

    is_eager = True


class PlaceError(BoundsError, RuntimeError):
    """An index out of range in PyTorch's gathers and scatters, which raise a RuntimeError."""


class AxisError(OpsmithError, np.exceptions.AxisError):
    """An axis that a tensor does not have."""

    is_eager = True


class RangeError(OpsmithError, OverflowError, ValueError):
    """A Python integer that does not fit the dtype it meets."""


class WidthError(RangeError):
    """A Python integer that is too wide for compiled code. Python itself would go on."""


class FileError(OpsmithError, ValueError):
    """A file with problems in it."""


class UnknownOperatorError(OpsmithError, KeyError, AttributeError):
    """A name that a library does not have."""

    is_eager = True
    __str__ = Exception.__str__  # a KeyError would quote its message


class CompilerError(OpsmithError, RuntimeError):
    """A missing or failing C++ compiler."""


class PerformanceWarning(UserWarning):
    """Compiled code that is likely to be slower than its author thinks."""


class Signal(BaseException):
    """Leaves a part of a body for our own code round it. No handler of the body's may stop it."""


class Raised(Exception):
    """The kind of a check that stands for a body's own `raise`. Each has its own subclass."""

    original: ClassVar[Exception]
    remake: ClassVar[Callable[[], Exception]]


class Unfinished(Exception):
    """Among the classes of an error that only Python can raise in full. Its message lacks values,
    which a kernel cannot format, or the body had changed objects before it."""


def finish(error: Unfinished, in_python: Callable[[], Any]) -> NoReturn:
    """Raises the error that the body itself gives for the call, if that is the same one."""
    try:
        in_python()
    except Exception as own:
        if isinstance(error, type(own)):
            raise
    raise error


@contextmanager
def separate_refusals(made: list[OpsmithError] | None = None) -> Iterator[None]:
    """The block's refusals go to `made`, and do not count against the body round it."""
    token = refusals.set(made)
    try:
        yield
    finally:
        refusals.reset(token)


def raise_again(error: OpsmithError) -> NoReturn:
    """One that was made under `separate_refusals`. It now counts against the body."""
    if not error.is_eager and (made := refusals.get()) is not None:
        made.append(error)
    raise error


@cache
def _also(kind: Any) -> type[Exception]:
    """The `OpsmithError` that is of this kind too."""
    if issubclass(kind, OpsmithError):
        return kind  # type: ignore[no-any-return]
    members = {"__module__": __name__, "__reduce__": lambda self: (error_like, (kind, *self.args))}
    return type(kind.__name__, (OpsmithError, kind), {**members, "_made_by": (_also, kind)})


def error_like(kind: type[Exception], message: str) -> Exception:
    """An `OpsmithError` that `except kind` catches too, or a body's own error."""
    if issubclass(kind, Raised):
        return kind.remake()
    return _also(kind)(message)  # type: ignore[arg-type]


def eager(kind: type[Exception], message: str) -> Exception:
    """An error that the same code raises without opsmith, so a body may catch it."""
    with separate_refusals():
        error = error_like(kind, message)
    if isinstance(error, OpsmithError):
        error.is_eager = True
    return error


def is_refusal(error: Exception) -> bool:
    return isinstance(error, OpsmithError) and not error.is_eager


def builtin_kind(error: Exception) -> type[Exception]:
    """The closest class of `error` that is built in."""
    return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or nothing."""
    # A shared namespace would make any two names look alike.
    names = {name.rpartition("::")[2]: name for name in known}
    cutoff = 0.8 if "::" in word else 0.6
    close = difflib.get_close_matches(word.rpartition("::")[2][:200], names, 1, cutoff)
    return f" Did you mean {names[close[0]]!r}?" if close else ""


def listing(names: Iterable[object], most: int = 3) -> str:
    """The first few distinct names, and a count of the rest."""
    distinct = list(dict.fromkeys(map(str, names)))
    rest = len(distinct) - most
    return ", ".join(distinct[:most]) + f" and {rest} more" * (rest > 0)


@contextmanager
def own_errors(prefix: str) -> Iterator[None]:
    """Raises what NumPy or Python refuses inside the block as an `OpsmithError`."""
    try:
        yield
    except OpsmithError:
        raise
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise error_like(builtin_kind(error), f"{prefix}: {error}") from error
