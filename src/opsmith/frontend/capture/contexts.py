"""Context variables. A body may set one, as long as it resets it too."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from opsmith.frontend import frames
from opsmith.frontend.capture.guards import ABSENT, Path
from opsmith.frontend.capture.state import current
from opsmith.frontend.tracing.trace import Frozen, refusal


@dataclass(frozen=True, eq=False)
class _Token(Frozen):
    before: list[Any]


def _settings(variable: ContextVar[Any], is_changed: bool = False) -> list[Any]:
    """The body's, newest last."""
    trace = current()
    if is_changed:
        trace.effects.touch(variable, variable.name)
        trace.stores.settings.setdefault(variable, [])
    return trace.stores.settings.get(variable, [])


def get(variable: ContextVar[Any], /, *default: Any) -> Any:
    if own := _settings(variable):
        return own[-1]
    path = Path.root(variable, variable.name)
    is_set = not default or current().reads.fixed(path.apply(_is_set))
    found = current().reads.see(path.apply(ContextVar.get)) if is_set else default[0]
    return frames.on_behalf(variable.get) if found is ABSENT else found  # which raises


def _is_set(variable: ContextVar[Any]) -> bool:
    return variable.get(ABSENT) is not ABSENT


def set_(variable: ContextVar[Any], value: Any, /) -> _Token:
    own = _settings(variable, True)
    own.append(value)
    return _Token(own[:-1])


def reset(variable: ContextVar[Any], token: Any, /) -> None:
    if not isinstance(token, _Token):
        raise refusal(f"`{variable.name}` can only be reset by a token of this body's")
    _settings(variable, True)[:] = token.before
