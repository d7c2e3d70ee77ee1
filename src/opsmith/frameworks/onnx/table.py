"""The table of ONNX's operators.

A body takes a node's inputs by position, with None for those that are left out, and its attributes
by name. A node with an attribute that the body does not name is refused. A body may also name
`version`, for the operator's, and `outputs`, for how many results the node asks for.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
MICROSOFT = "com.microsoft."


class Row(NamedTuple):
    body: Callable[..., Any]
    signature: inspect.Signature
    takes_codes: bool  # an operand may have one of the types of narrow_types.py
    moves: bool  # it only moves its first operand's elements, of any type


ROWS: dict[str, Row] = {}  # by name, after any domain


def row(*names: str, takes_codes: bool = False, moves: bool = False) -> Callable[[F], F]:
    def register(body: F) -> F:
        ROWS.update(dict.fromkeys(names, Row(body, inspect.signature(body), takes_codes, moves)))
        return body

    return register


def with_options_of(other: Callable[..., Any]) -> Callable[[F], F]:
    """For a body that passes its `**options` on: its signature gets the other's attributes."""

    def decorate(body: F) -> F:
        own = list(inspect.signature(body).parameters.values())[:-1]
        shared = (
            x for x in inspect.signature(other).parameters.values() if x.kind is x.KEYWORD_ONLY
        )
        body.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        return body

    return decorate
