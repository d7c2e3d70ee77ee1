"""The table of every function that can be traced, and how one enters it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Traits(NamedTuple):
    """What eager code's result is, besides its values."""

    views: slice | None = None  # the arguments whose memory the results share, one each
    needs_dense: bool = False  # it is a view only if that takes no strides
    gives_arrays: bool = False  # NumPy's result is no scalar, even without dimensions
    keeps_arrays: bool = False  # that holds for an argument that is an array
    # Given an array and its framework, whether the method or the operator gives that very object.
    gives_self: Callable[[Any, str], bool] = lambda x, framework: False


# Each is under its Array API name, and under NumPy's and SciPy's.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
_TRAITS: dict[str, Traits] = {}
_PLAIN = Traits()


def traits_of(name: str) -> Traits:
    return _TRAITS.get(name, _PLAIN)


def traced(*aliases: str, views: bool | slice = False, **traits: Any) -> Callable[[F], F]:
    """Registers a function under its name, less a trailing underscore, and under any others.
    `views=True` stands for the first argument."""
    own = Traits(slice(1) if views is True else views or None, **traits)

    def register(function: F) -> F:
        names = (function.__name__.rstrip("_"), *aliases)
        FUNCTIONS.update(dict.fromkeys(names, function))
        _TRAITS.update(dict.fromkeys(names, own))
        return function

    return register
