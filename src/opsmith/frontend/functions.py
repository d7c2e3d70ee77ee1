"""The table of every function that can be traced, and how one enters it."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Each is under its Array API name, and under NumPy's and SciPy's.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
VIEWS: set[str] = set()


def traced(*aliases: str, views: bool = False) -> Callable[[F], F]:
    """Registers a function under its name, less a trailing underscore, and under any others.
    If it `views`, NumPy's result shares the memory of the first argument."""

    def register(function: F) -> F:
        names = (function.__name__.rstrip("_"), *aliases)
        FUNCTIONS.update(dict.fromkeys(names, function))
        VIEWS.update(names * views)
        return function

    return register
