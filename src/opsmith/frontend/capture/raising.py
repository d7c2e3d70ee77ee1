"""The errors that a body raises. Each keeps its class and its arguments."""

from functools import cache, partial
from typing import Any

from opsmith.errors import OpsmithError, Raised, Unfinished, builtin_kind, eager, error_like
from opsmith.frontend import frames
from opsmith.frontend.capture import structures
from opsmith.frontend.tracing.functions import FUNCTIONS
from opsmith.frontend.tracing.trace import current
from opsmith.ir.graph import Node

# Python and its libraries also raise these for a traced value that they do not know.
_OF_TRACING = (TypeError, AttributeError, RuntimeError)


def as_in_python(error: Exception) -> Exception:
    """Rewriting has made each local variable a free one."""
    if type(error) is NameError and "free variable" in str(error):
        return eager(
            UnboundLocalError, f"{frames.place_of_error(error)}`{error.name}` has not been set"
        )
    return error


def is_eager(error: Exception) -> bool:
    """Whether plain Python would raise it here too, and so only where this path is taken."""
    if isinstance(error, OpsmithError) or frames.is_raised_by_user(error):
        return True
    if any(isinstance(kind.original, type(error)) for kind in current().python.raised.values()):
        return True
    return frames.is_raised_by_python(error) and not isinstance(error, _OF_TRACING)


@cache
def _unfinished(kind: Any) -> type[Exception]:
    members = {"__module__": kind.__module__, "_made_by": (_unfinished, kind)}
    return type(kind.__name__, (kind, Unfinished), members)


def unfinished(error: Exception, parts: Any = None) -> Exception:
    """The same error, on which the call has Python run the body again."""
    like = structures.outline(error)
    if not like or isinstance(error, Unfinished):
        return error
    parts = structures.parts(error) if parts is None else parts
    own: Exception = structures.build(like._replace(cls=_unfinished(like.cls)), parts)
    return own.with_traceback(error.__traceback__)


def for_caller(error: Exception) -> Exception:
    """Without traced values, which a graph can only sketch."""
    parts = structures.parts(error)
    return error if (shown := FUNCTIONS["sketch"](parts)) is parts else unfinished(error, shown)


def _kind_of_check(error: Exception) -> type[Exception]:
    members = {"original": error, "remake": partial(structures.remade, error)}
    bases: Any = Raised, builtin_kind(error), *[Unfinished] * isinstance(error, Unfinished)
    own = tuple(x for x in bases if x is not Exception)
    return type(type(error).__name__, own, {**members, "_made_by": (_kind_of_check, error)})


def as_check(error: Exception) -> tuple[type[Exception], str]:
    """The kind and the message of a check that stands for it."""
    if isinstance(error, OpsmithError):
        return type(error), str(error)
    own, known = structures.remade(for_caller(error)), current().python.raised
    key = structures.outline(own), repr(structures.parts(own))
    if key not in known:
        known[key] = _kind_of_check(own)
    return known[key], BaseException.__str__(own)


def fail_where(reached: Node, error: Exception) -> None:
    trace, check = current(), as_check(error)
    if trace.procedure and not reached.shape and not trace.handlers():
        return FUNCTIONS["fail_if"](reached, error)  # type: ignore[no-any-return]
    trace.check(reached, *check, error if trace.handlers() else for_caller(error))


def escaped(error: Exception, place: str) -> Exception:
    """What the caller gets for an error that has ended a trace."""
    error = as_in_python(error)
    if isinstance(error, OpsmithError):
        return error
    if is_eager(error):
        return for_caller(error)
    if isinstance(error, RecursionError):
        return error_like(
            RecursionError, f"{place}its calls go too deep to be traced; write a loop"
        )
    if not isinstance(error, (*_OF_TRACING, ValueError, LookupError)):
        return error
    own = error_like(builtin_kind(error), f"{frames.place_of_error(error) or place}{error}")
    own.__cause__ = error
    return own
